"""Causal language models that see no images."""

import pytest
import torch

from mmrl.errors import InputError
from mmrl.models.families.text import SHARING_DECODERS
from mmrl.models.loading import load_on_meta
from mmrl.models.path_choice import choose_path
from tests.support.other_models import TEXT_MODELS, build
from tests.support.policies import ask, configure, gradient, make_groups, make_policy, relative_error, sample

EVERY_DAY = ("llama", "qwen3_moe", "gpt_neox")


def test_every_decoder_that_shares_is_tested():
    assert set(SHARING_DECODERS) <= set(TEXT_MODELS)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in EVERY_DAY else pytest.mark.long) for name in TEXT_MODELS]
)
def test_a_text_model_samples_and_trains_as_its_own_pass_does(tmp_path, name):
    policy = make_policy(str(build(name, tmp_path)), {"rollout.max_new_tokens": 6}, shared=False)
    groups = make_groups(policy, [ask("Name a colour, any colour at all."), ask("And <|im_end|> one more?")])
    expected = gradient(policy, groups)[0]
    choose_path(policy, True)
    assert policy.shares_context == (name in SHARING_DECODERS)
    assert relative_error(gradient(policy, groups)[0], expected) < 1e-4
    steps = sample(policy, ask("Name a colour, any colour at all."))
    sampled = torch.tensor([value for step in steps for value in step.action.log_probs], device=policy.device)
    policy.share_context(False)
    assert (policy.log_probs(steps) - sampled).abs().max() < 1e-4
    assert any(".mlp." in weight for weight in policy.trained) == (name not in ("qwen3_moe", "gpt_oss", "lfm2"))


def test_a_family_for_images_is_refused_with_the_base_that_fits(tmp_path):
    folder = str(build("llama", tmp_path))
    with pytest.raises(InputError, match=r"must subclass mmrl\.TextFamily"):
        load_on_meta(configure(folder, {"model.family": "mmrl:GenericFamily"}))
    assert not load_on_meta(configure(folder, {"model.family": "mmrl:TextFamily"})).sees_images
