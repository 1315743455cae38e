"""Which layers get LoRA, and its variants."""

import peft
import pytest
import torch
import transformers as hf

from mmrl.errors import InputError
from mmrl.models.loading import load_on_meta
from mmrl.models.lora import lora_targets
from tests.support.policies import (
    configure,
    gradient,
    make_groups,
    make_policy,
    mixed_prompts,
    relative_error,
    sample,
    steps_of,
)


@pytest.fixture(scope="module")
def targets(tiny):
    family = load_on_meta(configure(tiny("llava")))
    return lambda settings: lora_targets(family, configure("unused", settings).model)


def test_targets_are_chosen_within_the_parts_that_have_lora(targets):
    layers = [f"model.language_model.layers.{number}.self_attn" for number in (0, 1)]
    assert list(targets({"model.lora_targets": ["q_proj"]})) == [f"{layer}.q_proj" for layer in layers]
    assert list(targets({"model.lora_targets": r".*\.1\..*[qv]_proj"})) == [f"{layers[1]}.{x}_proj" for x in "qv"]
    both = targets({"model.lora_targets": ["self_attn.q_proj"], "model.tower": "lora"})
    assert sorted(both.values()) == ["language"] * 2 + ["tower"] * 2


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model.lora_targets": ["q_proj", "qkv"]}, r"qkv matches no linear layer.*\[down_proj, gate_proj"),
        ({"model.lora_targets": ["proj"]}, "proj matches no"),
        ({"model.lora_targets": "q_proj"}, "Give a list"),
        ({"model.family": "mine.py"}, "write it as file.py:Class"),
        ({"model.lora_targets": "(q_proj"}, "no regular expression"),
        ({"model.lora_targets": ["q_proj"], "model.connector": "lora"}, "model.connector is lora, but"),
        ({"model.lora_variant": "dora", "rollout.sampler": "vllm"}, "DoRA does not work with rollout.sampler"),
        ({"train.optimizer": "adamw_8bit", "train.backend": "zero2"}, "cannot shard 8-bit moments"),
    ],
)
def test_settings_that_cannot_hold_are_refused(targets, settings, message):
    with pytest.raises(InputError, match=message):
        targets(settings)


def test_check_refuses_a_target_that_matches_nothing(settings, cli):
    assert "qkv matches no linear layer" in cli("check", "image_qa", settings | {"model.lora_targets": ["qkv"]}).err


@pytest.mark.parametrize(
    "settings",
    [{"model.lora_variant": "dora"}, {"model.lora_variant": "rslora", "model.lora_targets": ["v_proj", "up_proj"]}],
    ids=["dora", "rslora"],
)
def test_a_variant_is_the_same_in_sampling_training_peft_and_a_merge(tiny, tmp_path, settings):
    name = tiny("qwen2_vl")  # some of its layers have a bias
    policy = make_policy(name, settings)
    with torch.no_grad():
        for weight in (weight for key, weight in policy.trained.items() if "magnitude" in key):
            weight.mul_(torch.linspace(0.8, 1.2, len(weight), device=weight.device))
    steps = sample(policy, mixed_prompts()[1], count=2)
    sampled = torch.tensor([value for step in steps for value in step.action.log_probs], device=policy.device)
    assert (policy.log_probs(steps) - sampled).abs().max() < 1e-4
    with torch.no_grad():
        assert (make_policy(name).log_probs(steps) - sampled).abs().max() > 0.1

    groups = make_groups(policy, mixed_prompts()[1:2])
    found = gradient(policy, groups)[0]
    for layer in policy.model.modules():
        if isinstance(layer, peft.tuners.lora.Linear):
            layer.__class__ = peft.tuners.lora.Linear
    assert relative_error(found, gradient(policy, groups)[0]) < 1e-4

    policy.save(tmp_path)
    policy.merge_lora()
    assert (policy.log_probs(steps) - sampled).abs().max() < 1e-4
    loaded = peft.PeftModel.from_pretrained(hf.AutoModelForImageTextToText.from_pretrained(name), tmp_path)
    torch.testing.assert_close(loaded.merge_and_unload().to(policy.device).state_dict(), policy.model.state_dict())


def test_dora_starts_from_the_model_itself_in_bfloat16(tiny):
    settings = [{"model.dtype": "bfloat16", "model.lora_variant": variant} for variant in ("lora", "dora")]
    policies = [make_policy(tiny("llava"), own, trained=False) for own in settings]
    plain, dora = (policy.log_probs(steps_of(make_groups(policy, mixed_prompts()[1:2]))) for policy in policies)
    assert torch.equal(plain, dora)
