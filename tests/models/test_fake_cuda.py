"""Each family on fake CUDA tensors: nothing is left on another device, and the host does not wait within a pass."""

from itertools import count

import pytest
import torch
from torch.utils import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

import mmrl
from mmrl.models import shared_attention
from mmrl.models.decoding.batch import Row, Shape
from mmrl.models.decoding.prefill import EpisodeCache
from mmrl.models.loading import load_on_meta
from mmrl.models.packing import TokenSequence
from mmrl.models.path_choice import choose_path
from mmrl.models.plain_path import PlainPath
from mmrl.models.request import Request
from mmrl.rollout.sampler import LocalSampler
from tests.models.test_heads import robot_policy, sampled
from tests.models.test_video_inputs import about, clip
from tests.support import DEVICE, other_models
from tests.support.fake_cuda import CUDA, FakeCuda, with_card
from tests.support.fake_graphs import FakeGraph
from tests.support.policies import ask, configure, make_groups, make_policy, mixed_prompts, steps_of
from tests.support.robots import HEADS, TOKEN_HEADS
from tests.support.rows import picture
from tests.support.runs import metrics
from tests.support.tiny_models import FAMILIES
from tests.support.tiny_pi import build_pi

pytestmark = pytest.mark.skipif(DEVICE != "cpu", reason="the other tests then run on a real device")

EVERY_DAY = ("qwen3_vl", "qwen3_5", "gemma3", "glm4v")
ON_CUDA = {"model.device": "cuda"}
SAMPLING = {"rollout.max_new_tokens": 3, "rollout.min_new_tokens": 3, "rollout.top_p": 0.9, "rollout.temperature": 0.8}
# On the plain path, transformers asks whether a batch is padded, and a sliding layer's cache uploads its window once.
IN_TRANSFORMERS = ("_ignore_causal_mask_sdpa", "create_recurrent_attention_mask", "lazy_initialization")


@pytest.fixture
def gpu(monkeypatch):
    with_card(monkeypatch)
    # Checkpointing notes a tensor's device inside an operator, where the real one shows.
    monkeypatch.setitem(checkpoint._allowed_determinism_checks_to_fns, "default", lambda own: (own.shape, own.dtype))
    return FakeCuda()


def policy_and_steps(model, overrides=None, sees_images=True):
    policy = make_policy(model, ON_CUDA | SAMPLING | (overrides or {}))
    prompts = [ask("Name a colour."), ask("Why?")]
    if sees_images:
        prompts[1:] = ask("And these?", picture("blue", (60, 115)), picture("red")), about(clip("red", "blue"))
    return policy, steps_of(make_groups(policy, prompts, lengths=(1, 5)))


def waits_of(gpu, policy, steps):
    """Those of scoring, and those of reading the prompts, once sampling has cached the images' features."""
    contexts = list(dict.fromkeys(step.context for step in steps))
    rows = [Row(number, TokenSequence(context), limit=1) for number, context in enumerate(contexts)]
    shape = Shape(len(rows), 1, len(rows), max(len(context.tokens) for context in contexts), 1)
    with gpu.recording(policy.layers) as scoring:
        assert policy.score(steps, entropies=True).log_probs.device == CUDA
    with torch.no_grad(), gpu.recording(policy.layers) as prefill:
        assert policy.path.decoder(EpisodeCache(0), policy.rollout).arrange(rows, shape).device == CUDA
    return scoring, prefill


def assert_no_needless_wait(gpu, policy, steps):
    """Before the first layer nothing is queued, so an upload costs little. After a prefill, sampling waits anyway."""
    allowed = () if policy.shares_context else IN_TRANSFORMERS
    scoring, prefill = ([w for w in own if not w.caller.endswith(allowed)] for own in waits_of(gpu, policy, steps))
    assert [wait for wait in scoring + prefill if wait.kind == "read"] == []
    assert [wait for wait in scoring if wait.layers] == []
    assert [wait for wait in prefill if 0 < wait.layers < len(policy.layers)] == []


def sample_each(policy, steps, limit=None):
    return policy.act([step.context for step in steps], range(len(steps)), limit)


@pytest.mark.parametrize(
    "family", [pytest.param(f, marks=() if f in EVERY_DAY else pytest.mark.slow) for f in FAMILIES]
)
def test_a_family_scores_and_samples_on_every_path(tiny, gpu, family):
    folder = tiny(family)
    with gpu:
        policy, steps = policy_and_steps(folder, {"model.connector": "full", "video.frames": 2})
        blocks = [own for own in policy.family.tower.modules() if isinstance(own, GradientCheckpointingLayer)]
        with gpu.recording(blocks) as waits:
            policy.vision.features(steps[-1].context.media[0])
        assert len(blocks) > 1
        assert [wait for wait in waits if 0 < wait.layers < len(blocks)] == []
        sample_each(policy, steps)
        assert_no_needless_wait(gpu, policy, steps)
        policy.share_context(False)
        sample_each(policy, steps, limit=2)  # through the model's whole forward pass
        policy.path = PlainPath(policy.family, policy.vision, reuses_features=True)
        assert_no_needless_wait(gpu, policy, steps)


def test_a_tower_with_flash_attention_gets_nothing_from_the_host(tiny):
    family = load_on_meta(configure(tiny("qwen3_vl")))
    family.tower.config._attn_implementation = "flash_attention_2"
    with FakeCuda():
        arguments = family.tower_arguments({"image_grid_thw": torch.tensor([[1, 4, 4]])}, CUDA)
        assert {own.device for own in arguments.values()} == {CUDA}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llava_next", "qwen3"])
def test_a_model_without_a_family_passes_its_self_check(gpu, tmp_path, name):
    folder = str(other_models.build(name, tmp_path))
    with gpu:
        policy, steps = policy_and_steps(folder, sees_images=name in other_models.OTHERS)
        policy.share_context(False)
        choose_path(policy, True)
        sample_each(policy, steps)
        assert_no_needless_wait(gpu, policy, steps)


@pytest.mark.parametrize(
    ("kind", "head"), [*((None, head) for head in HEADS), ("pi0", "flow_sde"), ("smolvla", "flow_sde")]
)
def test_an_action_head_acts_and_scores(tiny, gpu, tmp_path, kind, head):
    folder = str(build_pi(kind, tmp_path)) if kind == "pi0" else tiny()
    with gpu:
        policy = robot_policy(folder, head, model__device="cuda", model__new_expert=None if kind == "pi0" else kind)
        steps = sampled(policy)
        found = policy.log_probs(steps)
        assert found.device == CUDA
    assert found.tolist() == pytest.approx([value for step in steps for value in step.log_probs], abs=1e-3)


@pytest.mark.parametrize("head", TOKEN_HEADS)
def test_a_token_head_acts_and_scores(tiny, gpu, head):
    with gpu:
        policy = robot_policy(tiny(), head, model__device="cuda", robot__grid=4)
        policy.share_context(True)
        steps = sampled(policy)
        found = policy.log_probs(steps)
    assert found.tolist() == pytest.approx([value for step in steps for value in step.log_probs], abs=1e-3)


def long_tailed(policy):
    """Requests of three groups, for a batch that holds half of them."""
    contexts = [policy.renderer.start(prompt) for prompt in mixed_prompts()[:3]]
    limits = (5, 20, 3, 90, 30, 1)
    return [Request(contexts[seed // 4], seed, max_new_tokens=limits[seed % 6]) for seed in range(12)]


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_5", pytest.param("gemma4", marks=pytest.mark.slow)])
def test_captured_steps_sample_what_a_cpu_does(tiny, gpu, family, monkeypatch):
    folder, settings, replays = tiny(family), {"rollout.batch_size": 6, "rollout.min_new_tokens": 18}, []
    on_cpu = make_policy(folder, settings)
    expected = LocalSampler(on_cpu).sample(long_tailed(on_cpu))
    replay = FakeGraph.replay
    monkeypatch.setattr(FakeGraph, "replay", lambda graph: replays.append(graph) or replay(graph))
    with gpu:
        policy = make_policy(folder, settings | ON_CUDA)
        found = LocalSampler(policy).sample(long_tailed(policy))
    assert len(replays) > 4 * len(set(replays)) > 4
    for own, other in zip(found, expected, strict=True):
        assert own.tokens == other.tokens
        assert own.log_probs == pytest.approx(other.log_probs, abs=2e-5)


def test_decoding_waits_less_than_once_in_eight_tokens(tiny, gpu):
    folder, counts = tiny("qwen3_vl"), []
    with gpu:
        policy, steps = policy_and_steps(folder, {"rollout.max_new_tokens": 99, "rollout.min_new_tokens": 99}, False)
        for limit in (1, 97):
            with gpu.recording(policy.layers) as waits:
                sample_each(policy, steps, limit)
            counts.append(len(waits))
    assert 0 < counts[1] - counts[0] <= 96 / 8


@pytest.mark.parametrize(("first_wait", "reason"), [(1, "reads a value back"), (4, "capturing its step failed")])
def test_a_step_that_waits_is_not_captured(tiny, gpu, capsys, first_wait, reason):
    folder, calls = tiny(), count(1)
    with gpu:
        policy, steps = policy_and_steps(folder, {"rollout.max_new_tokens": 8, "rollout.min_new_tokens": 8}, False)
        expected = sample_each(policy, steps)
        policy.model.get_output_embeddings().register_forward_hook(
            lambda _, __, logits: (next(calls) >= first_wait and logits.sum().item(), None)[1]
        )
        assert [own.tokens for own in sample_each(policy, steps)] == [own.tokens for own in expected]
    assert reason in capsys.readouterr().err


@pytest.mark.slow
def test_a_whole_run_evaluates_saves_and_resumes_as_on_a_cpu(settings, gpu, tmp_path):
    settings |= {"algorithm.kl": 0.1, "model.connector": "full", "eval.limit": 2}
    on_cpu = mmrl.train("image_qa", settings | {"run.dir": tmp_path / "cpu"}).dir
    with gpu:
        mmrl.train("image_qa", settings | ON_CUDA | {"train.steps": 1})
        run = mmrl.train("image_qa", settings | ON_CUDA).dir
    for found, expected in zip(metrics(run), metrics(on_cpu), strict=True):
        assert "device_bytes" in found
        assert found["grad_norm"] == pytest.approx(expected["grad_norm"], rel=1e-3)
    assert "--max-num-seqs" in mmrl.export(run, tmp_path / "out")


# Planted faults


@pytest.mark.parametrize("device", ["cpu", "cuda:1"])
def test_a_tensor_on_another_device_is_caught(tiny, gpu, monkeypatch, device):
    folder, real = tiny(), shared_attention.Branches.of
    monkeypatch.setattr(shared_attention.Branches, "of", lambda lengths, _: real(lengths, torch.device(device)))
    with gpu:
        policy, steps = policy_and_steps(folder)
        with pytest.raises(RuntimeError, match="on the same device"):
            policy.score(steps)


WAITS = {
    "item": lambda states: states.sum().item(),
    "branch": lambda states: bool(states.any()),
    "tolist": lambda states: states.tolist(),
    "download": lambda states: states.cpu(),
    "nonzero": lambda states: states.nonzero(),
    "mask": lambda states: states[states > 0],
    "upload": lambda states: torch.tensor([1], device=states.device),
    "list as index": lambda states: states[[0]],
}


def test_each_kind_of_wait_in_a_layer_is_caught(tiny, gpu):
    folder = tiny()
    with gpu:
        policy, steps = policy_and_steps(folder, sees_images=False)
        assert_no_needless_wait(gpu, policy, steps)
        for wait in WAITS.values():

            def waiting(_, inputs, __, wait=wait):
                wait(inputs[0])

            with policy.layers[0].register_forward_hook(waiting), pytest.raises(AssertionError, match="Wait"):
                assert_no_needless_wait(gpu, policy, steps)


def test_transformers_own_way_to_add_deep_features_is_caught_and_gives_the_same(tiny, gpu):
    folder = tiny("qwen3_vl")
    with gpu:
        policy, steps = policy_and_steps(folder)
        found = policy.log_probs(steps)
        del policy.family.language._deepstack_process
        assert torch.equal(found, policy.log_probs(steps))
        with pytest.raises(AssertionError, match="_deepstack_process"):
            assert_no_needless_wait(gpu, policy, steps)
