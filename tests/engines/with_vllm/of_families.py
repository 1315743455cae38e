"""Each family's log-probs in vLLM, from an engine that began with nothing but the trainer's weights."""

from contextlib import closing

import pytest
import torch
from torch import nn

from mmrl.errors import InputError, RunError
from mmrl.models.sizes import engine_size
from mmrl.ranks import Ranks
from mmrl.rollout.samplers import check_sampler, open_sampler
from mmrl.rollout.vllm.launch import OTHER_TYPES
from mmrl.types import Episode, Group, Task
from tests.engines.with_vllm.comparing import (
    ALL_FULL,
    TOLERANCE,
    VLLM,
    contexts_of,
    follows_an_update,
    gap,
    policy_of,
    roll_out,
    update,
)
from tests.support import LONG
from tests.support.other_models import TEXT_MODELS
from tests.support.policies import ask, configure, gradient, relative_error
from tests.support.rows import picture
from tests.support.tiny_models import FAMILIES
from tests.support.vllm_cpu import UNSIZED

# Between them: three axes, transposed experts, linear attention, images that attend both ways, buffers, and no images.
USUAL = ["qwen2_5_vl", "qwen3_vl_moe", "qwen3_5_moe", "gemma4_moe", "glm4v_moe", "llama", "llava_next"]
TUNINGS = {
    "lora": {"model.connector": "full"},
    "all full": ALL_FULL,
    "all lora": {"model.connector": "lora", "model.tower": "lora", "model.lora_rank": 4, "model.lora_alpha": 6},
    "some rslora": {
        "model.lora_targets": r".*language_model.*(q_proj|in_proj_z|o_proj)",
        "model.lora_variant": "rslora",
    },
}
WITH_LINEAR_CONNECTOR = set(FAMILIES) - {"gemma3"}
OF_TEXT = {"lora": {}, "all full": {"model.language": "full"}}


def tunings_of(family):
    if family in TEXT_MODELS:
        return OF_TEXT
    further = ["all lora"] * (family in WITH_LINEAR_CONNECTOR and (LONG or family == "qwen2_5_vl"))
    further += ["some rslora"] * (family == "qwen3_5_moe" or (LONG and family in ("qwen3_vl", "gemma4", "gemma4_moe")))
    return {name: TUNINGS[name] for name in [*OF_TEXT, *further]}


CASES = [(family, tuning) for family in ([*FAMILIES, *OTHER_TYPES] if LONG else USUAL) for tuning in tunings_of(family)]


@pytest.mark.parametrize(("family", "tuning"), CASES)
def test_log_probs_are_the_trainers_before_and_after_an_update(engines, family, tuning):
    follows_an_update(*engines.sampler(family, tunings_of(family)[tuning]), f"{family}, {tuning}")


@pytest.mark.long
@pytest.mark.parametrize("family", [name for name in FAMILIES if name.startswith(("qwen3", "gemma4", "glm4v"))])
def test_each_kind_of_linear_layer_can_be_the_only_target(engines, family):
    layers = engines.sampler(family, {"model.language": "frozen", "model.connector": "full"})[0].family.language
    ends = {name.rpartition(".")[2] for name, layer in layers.named_modules() if isinstance(layer, nn.Linear)}
    for end in sorted(ends):
        policy, sampler = engines.sampler(family, {"model.lora_targets": [end]})
        sampler.refresh()
        earlier = roll_out(sampler, contexts := contexts_of(policy)[:1])
        update(policy, scale=0.1)
        sampler.refresh()
        assert gap(policy, roll_out(sampler, contexts)) < 1e-4 < gap(policy, earlier) / 10, end


@pytest.mark.parametrize("family", ["qwen3_5", *["gemma4", "qwen3_vl", "mistral"] * LONG])
def test_an_engine_has_the_planned_weights_and_runs_on_the_least_cache(engines, family):
    engines.close()
    model, lengths = engines.model(family), {"data.max_prompt_tokens": 3000, "model.language": "full"}
    policy, config = policy_of(model, lengths | ({"data.max_pixels": 4096} if family == "gemma4" else {}))
    size = engine_size(config, policy.family.config, policy.dtype, card=1)
    assert size.cache == size.least_cache
    options = UNSIZED | {"kv_cache_memory_bytes": size.cache, "max_num_seqs": size.requests}
    config = config.model_copy(update={"vllm": config.vllm.model_copy(update={"options": options})})
    with closing(open_sampler(policy, config, Ranks())) as sampler:
        sampler.refresh()
        assert gap(policy, roll_out(sampler, contexts_of(policy)[:2])) < TOLERANCE
        (held,) = sampler._engine._llm.apply_model(lambda own: sum(w.nbytes for w in own.parameters() if not w.is_meta))
    assert size.weights == pytest.approx(held, abs=32 << 10)  # vLLM pads the vocabulary to a multiple of 64


def test_what_vllm_lacks_is_named_before_weights_are_read(engines):
    own_family = {"model.family": "mmrl.models.families.generic:GenericFamily"}
    for family, overrides, complaint in [
        ("llava_onevision", own_family, "no LoRA for LlavaOnevision.*model.language=full"),
        ("gemma3", {"model.dtype": "float16"}, "'gemma3' does not support float16"),
        ("llama", {"vllm.options": {"no_such": 1}}, "could not start.*no_such"),
    ]:
        with pytest.raises(InputError, match=complaint):
            check_sampler(configure(engines.model(family), VLLM | overrides), Ranks())


@pytest.mark.long
def test_an_untested_type_can_be_tried_and_is_stopped_where_it_differs(engines):
    engines.close()
    policy, config = policy_of(engines.model("phi3"), {"model.family": "mmrl:TextFamily"})
    with closing(open_sampler(policy, config, Ranks())) as sampler:
        sampler.refresh()
        update(policy)
        with pytest.raises(RunError, match="log-probs differ from the trainer's"):
            sampler.refresh()


@pytest.mark.parametrize(("dtype", "most"), [("bfloat16", 0.5), ("float16", 0.05)])
def test_half_precision_passes_its_own_check(engines, dtype, most):
    engines.close()
    policy, config = policy_of(engines.model("qwen3_vl"), {"model.dtype": dtype, "model.connector": "full"})
    with closing(open_sampler(policy, config, Ranks())) as sampler:
        update(policy)
        sampler.refresh()
        largest = gap(policy, roll_out(sampler, contexts_of(policy)))
    print(f"\nGap, {dtype}: {largest:.1e}")
    assert TOLERANCE < largest < most


def test_truncated_importance_sampling_weighs_tokens_that_met_other_experts(engines):
    """The engine's routers are a little off, as rounding leaves them, so some near ties fall the other way."""
    policy, sampler = engines.sampler("qwen3_vl_moe", {})
    routers = {name: weight for name, weight in policy.model.named_parameters() if name.endswith("mlp.gate.weight")}
    sampler.refresh()
    random = torch.Generator().manual_seed(0)
    for weight in routers.values():
        weight.data += 0.03 * torch.randn(weight.shape, generator=random)
    task = Task("0", ask("What?", picture()))
    steps = roll_out(sampler, [policy.renderer.start(task.prompt)], count=8)
    group = Group(task, [Episode(task, [step], reward=number % 2) for number, step in enumerate(steps)])

    log_probs, lengths = policy.log_probs(steps), torch.tensor([len(step.action.tokens) for step in steps])
    ratios = (log_probs.detach() - torch.tensor([own for step in steps for own in step.action.log_probs])).exp()
    assert ratios.log().abs().max() > 5 * ratios.log().abs().median()  # a few tokens stand out
    signs = torch.tensor([-1, 1] * 4).repeat_interleave(lengths)
    slopes = torch.autograd.grad(-(ratios.clamp(max=2) * signs * log_probs).sum(), list(policy.trained.values()))
    expected = torch.cat([slope.flatten() for slope in slopes])

    def error(overrides):
        found, _ = gradient(policy, [group], VLLM | {"algorithm.aggregation": "token_mean"} | overrides)
        return relative_error(found / found.norm(), expected / expected.norm())

    assert error({}) < 1e-4 < 1e-2 < error({"algorithm.correction": "none"})
