"""The CPU's kernel and the compiled step, against the fused step and the trainer."""

import platform
from functools import cache

import pytest
import torch

from mmrl.models.decoding import cpu_step
from mmrl.models.decoding.loop import DecodingLoop
from mmrl.models.device import choose_dtype
from mmrl.rollout.sampler import LocalSampler
from mmrl.types import Step
from tests.models.test_decoding import assert_same, mixed_requests
from tests.models.test_sampling import gap
from tests.support import DEVICE
from tests.support.policies import make_policy
from tests.support.tiny_models import INTERLEAVED_MROPE, MROPE, build

on_a_cpu = pytest.mark.skipif(DEVICE != "cpu", reason="the kernel is the CPU's")
# The kernel needs heads of 32.
HEADS = {"hidden_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1}
WIDE = {
    "smolvlm": {"head_dim": 64, "num_attention_heads": 16, "num_key_value_heads": 2},
    "qwen2_5_vl": HEADS
    | {"rope_parameters": MROPE | {"mrope_section": [4, 6, 6]}}
    | {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1},
    "qwen3_vl": {"head_dim": 32, "rope_parameters": INTERLEAVED_MROPE | {"mrope_section": [8, 4, 4]}},
}


@pytest.fixture
def steps_of_the_kernel(monkeypatch):
    calls, run = [], cpu_step.CpuStep.__call__
    monkeypatch.setattr(cpu_step.CpuStep, "__call__", lambda *given: calls.append(1) or run(*given))
    return calls


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return cache(lambda family: str(build(family, tmp_path_factory.mktemp(family), vocab_size=512, text=WIDE[family])))


def wide_policy(wide, family, settings=None):
    """Its norms and biases are not the ones and zeros that would hide a fault."""
    policy, random = make_policy(wide(family), settings), torch.Generator().manual_seed(0)
    for weight in (own for own in policy.family.language.parameters() if own.dim() == 1):
        weight.data += 0.2 * torch.randn(weight.shape, generator=random).to(weight)
    return policy


def sampled(policy, **settings):
    policy.sample_with(policy.rollout.model_copy(update=settings))
    requests = mixed_requests(policy, 14)
    actions = LocalSampler(policy).sample(requests)
    return actions, [Step(request.context, action) for request, action in zip(requests, actions, strict=True)]


@on_a_cpu
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("smolvlm", {}),
        ("smolvlm", {"model.language": "full"}),
        ("qwen2_5_vl", {"model.lora_rank": 5, "model.lora_targets": ["v_proj", "up_proj"]}),
        ("qwen3_vl", {"model.lora_rank": 24, "model.lora_variant": "rslora"}),
    ],
)
def test_the_kernel_samples_what_the_fused_step_does(wide, steps_of_the_kernel, family, settings):
    policy = wide_policy(wide, family, settings)
    expected, _ = sampled(policy, cpu_kernel=False)
    assert not steps_of_the_kernel
    for rows in (128, 5):
        found, steps = sampled(policy, cpu_kernel=True, batch_size=rows)
        assert_same(found, expected)
    assert steps_of_the_kernel
    assert gap(policy, steps) < 5e-5


@on_a_cpu
@pytest.mark.skipif(choose_dtype("auto", torch.device("cpu")) != torch.bfloat16, reason="needs bfloat16 in hardware")
@pytest.mark.parametrize(("family", "language"), [("smolvlm", "full"), ("qwen2_5_vl", "lora"), ("qwen3_vl", "lora")])
def test_in_bfloat16_it_is_as_near_the_trainer(wide, steps_of_the_kernel, family, language):
    policy = wide_policy(wide, family, {"model.dtype": "bfloat16", "model.language": language})

    def mean_gap(steps):
        return (policy.log_probs(steps) - torch.tensor([p for step in steps for p in step.log_probs])).abs().mean()

    kernel, fused = (mean_gap(sampled(policy, cpu_kernel=on, min_new_tokens=40)[1]) for on in (True, False))
    assert steps_of_the_kernel
    assert kernel <= 1.25 * fused


@on_a_cpu
@pytest.mark.skipif(platform.machine() != "x86_64", reason="names x86 processors")
@pytest.mark.parametrize("flag", ["-march=haswell", "-march=x86-64", "-no-such-option"])
def test_other_processors_and_a_failed_build_sample_the_same(wide, steps_of_the_kernel, monkeypatch, capsys, flag):
    policy = wide_policy(wide, "qwen3_vl")
    expected, _ = sampled(policy, cpu_kernel=False)
    monkeypatch.setattr(cpu_step, "_FLAGS", (*cpu_step._FLAGS, flag))
    monkeypatch.setattr(cpu_step, "_library", cache(cpu_step._library.__wrapped__))
    assert_same(sampled(policy, cpu_kernel=True)[0], expected)
    assert bool(steps_of_the_kernel) == flag.startswith("-march") != ("gcc could not" in capsys.readouterr().err)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"])
def test_a_whole_step_is_one_graph(tiny, monkeypatch, family):
    policy, graphs = make_policy(tiny(family), {"rollout.top_p": 0.9, "rollout.min_new_tokens": 6}), []
    contexts = [request.context for request in mixed_requests(policy, 4)]
    expected = policy.act(contexts, range(4), 6)
    whole = torch.compile(DecodingLoop.step, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    monkeypatch.setattr(DecodingLoop, "step", whole)
    assert_same(policy.act(contexts, range(4), 6), expected)
    assert len(graphs) == 1


@pytest.mark.slow
def test_compiled_layers_sample_the_same_in_every_shape(tiny):
    policy = make_policy(tiny("qwen3_vl"), {"rollout.min_new_tokens": 40})
    requests = [own for own in mixed_requests(policy) if own.max_new_tokens > 1]
    expected = LocalSampler(policy).sample(requests)
    policy.sample_with(policy.rollout.model_copy(update={"compile": True}))
    before = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    assert_same(LocalSampler(policy).sample(requests), expected)
    assert 1 <= torch._dynamo.utils.counters["stats"]["unique_graphs"] - before <= 3
