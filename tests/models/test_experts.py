"""Models with experts: what gets LoRA, what stays in float32, and what is refused."""

from dataclasses import replace

import pytest
import torch

from mmrl.errors import InputError
from mmrl.models.loading import load_on_meta
from tests.support.policies import ask, configure, learn, make_groups, make_policy, sample
from tests.support.rows import picture
from tests.support.tiny_models import SPECS, build

DENSE_MLPS = {"qwen3_vl_moe": None, "qwen3_5_moe": "shared_expert", "gemma4_moe": "mlp", "glm4v_moe": "shared_experts"}


@pytest.mark.parametrize("family", DENSE_MLPS)
def test_lora_is_on_attention_and_dense_mlps_and_trains_in_bfloat16(tiny, family):
    policy = make_policy(tiny(family), {"model.dtype": "bfloat16", "model.connector": "frozen"})
    owners = {name.split(".")[-5] for name in policy.trained if ".layers.1." in name}
    assert owners == {"self_attn", DENSE_MLPS[family]} - {None}
    assert 0 < learn(policy, make_groups(policy, [ask("?", picture())], lengths=(2, 3))).grad_norms[0] < torch.inf


@pytest.mark.parametrize("family", ["qwen3_vl_moe", "glm4v_moe"])
def test_experts_and_routers_train_whole_in_bfloat16(tiny, family):
    policy = make_policy(
        tiny(family), {"model.dtype": "bfloat16", "model.language": "full", "rollout.max_new_tokens": 6}
    )
    steps = sample(policy, ask("?", picture()), count=2)
    (found := policy.log_probs(steps)).sum().backward()
    assert (found - torch.tensor([p for step in steps for p in step.log_probs], device=found.device)).abs().mean() < 0.1
    block = policy.family.language.layers[1].mlp
    assert all(weight.grad.any() for weight in (block.gate.weight, block.experts.down_proj))


def test_glms_router_scores_in_float32_under_autocast(tiny):
    policies = (make_policy(tiny("glm4v_moe"), {"model.dtype": dtype}) for dtype in ("float32", "bfloat16"))
    scores = []
    for policy in policies:
        with policy.autocast():
            states = torch.linspace(-1, 1, 3 * 64, device=policy.device).view(3, 64)
            scores.append(policy.family.language.layers[1].mlp.gate(states)[0])
    torch.testing.assert_close(*scores, atol=0, rtol=0)


@pytest.mark.parametrize("family", DENSE_MLPS)
def test_four_bits_are_refused_before_any_weight_is_read(tiny, family):
    with pytest.raises(InputError, match=r"model\.quantization: its experts hold \d+% .* Unset it"):
        load_on_meta(configure(tiny(family), {"model.quantization": "4bit"}))


@pytest.mark.parametrize(("tuning", "family"), [("lora", None), ("full", None), ("full", "mmrl:GenericFamily")])
def test_gemmas_audio_tower_is_not_trained(tmp_path, tuning, family):
    audio = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "output_proj_dims": 16}
    spec = replace(SPECS["gemma4"], config={"audio_config": audio | {"subsampling_conv_channels": [8, 4]}})
    policy = make_policy(str(build("gemma4", tmp_path, spec=spec)), {"model.language": tuning, "model.family": family})
    assert any("audio" in name for name, _ in policy.model.named_parameters())
    assert policy.trained
    assert not any("audio" in name for name in policy.trained)
