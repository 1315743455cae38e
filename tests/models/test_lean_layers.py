"""The lean layers and the fused step of decoding, against PEFT's and transformers' own."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from mmrl.models import loading
from mmrl.models.families import Family, qwen
from tests.support.policies import ask, gradient, make_groups, make_policy, relative_error, sample, steps_of
from tests.support.rows import picture
from tests.support.tiny_models import build

USUAL = ("smolvlm", "idefics3", "qwen2_vl", "qwen2_5_vl", "qwen3_vl", "internvl", "llava")  # with decoders like Llama's


@pytest.fixture
def both(tiny, monkeypatch, tmp_path):
    def make(family, overrides=None):
        model = tiny(family) if family in USUAL else str(build("internvl", tmp_path, text={"model_type": family}))
        lean = make_policy(model, overrides)
        for module, name in ((loading, "lean_linear_layers"), (qwen, "batch_windows")):
            monkeypatch.setattr(module, name, lambda _: None)
        assert lean.family.has_llama_decoder
        monkeypatch.setattr(Family, "has_llama_decoder", False)
        return lean, make_policy(model, overrides)

    return make


@pytest.mark.parametrize(
    ("family", "tuning"),
    [*((family, "lora") for family in (*USUAL, "qwen3")), ("qwen2_5_vl", "full"), ("smolvlm", "frozen")],
)
def test_they_sample_and_learn_the_same(both, family, tuning):
    tower = "full" if tuning == "frozen" else tuning
    policies = both(family, {"model.language": tuning, "model.tower": tower, "rollout.max_new_tokens": 5})
    lean, own = ([step.action for step in sample(p, ask("Colour?", picture("red", (300, 200))), 8)] for p in policies)
    for found, expected in zip(lean, own, strict=True):
        assert found.tokens == expected.tokens
        assert found.log_probs == pytest.approx(expected.log_probs, abs=1e-5)
    assert relative_error(*(gradient(policy, make_groups(policy))[0] for policy in policies)) <= 1e-4


@pytest.mark.parametrize(("family", "tuning"), [("qwen2_5_vl", "lora"), ("qwen3_vl", "lora"), ("qwen3_vl", "full")])
def test_in_bfloat16_the_sampler_strays_no_further_from_the_trainer(both, family, tuning):
    def gap(policy):
        steps = sample(policy, ask("Colour?", picture()), 8)
        sampled = torch.tensor([value for step in steps for value in step.action.log_probs])
        return (policy.log_probs(steps).cpu() - sampled).abs().mean().item()

    settings = {"model.dtype": "bfloat16", "model.language": tuning, "rollout.max_new_tokens": 12}
    fused, own = map(gap, both(family, settings))
    assert fused <= 1.25 * own


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("smolvlm", {}),
        ("qwen3_vl", {"model.lora_targets": ["k_proj", "v_proj", "up_proj"], "model.lora_variant": "rslora"}),
        ("qwen2_5_vl", {"model.language": "frozen", "model.connector": "full"}),
    ],
)
def test_in_bfloat16_fused_layers_give_a_gradient_as_near_the_exact_one(tiny, both, family, settings):
    exact = make_policy(tiny(family), settings, shared=False)
    expected = gradient(exact, make_groups(exact))[0]
    policies = both(family, settings | {"model.dtype": "bfloat16"})
    fused, own = ((gradient(policy, make_groups(policy))[0] - expected).norm() for policy in policies)
    assert 0 < fused <= 1.25 * own


def test_scores_are_the_same_with_gradients_and_without(tiny):
    policy = make_policy(tiny(), {"model.dtype": "bfloat16"})
    steps = steps_of(make_groups(policy))
    with torch.no_grad():
        expected = policy.log_probs(steps)
    assert torch.equal(policy.log_probs(steps), expected)


def test_they_save_less_for_the_backward_pass_and_multiply_little_more(both):
    def cost(policy):
        policy.share_context(False)  # the counter cannot follow the other path's masks
        steps, saved = steps_of(make_groups(policy)), {}
        with FlopCounterMode(display=False) as counter:
            with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.setdefault(id(t), t), lambda t: t):
                log_probs = policy.log_probs(steps)
            log_probs.sum().backward()
        wide = (policy.path.cost(steps) // 2, policy.family.config.get_text_config().intermediate_size)
        kept = {t.data_ptr() for t in saved.values() if t.shape[-1:] == wide[1:] and t.numel() > wide[0] * wide[1]}
        return len(kept), counter.get_total_flops()

    (lean, more), (own, fewer) = map(cost, both("smolvlm", {"model.lora_rank": 1}))
    assert 0 < lean == own // 2
    assert more < 1.01 * fewer
