"""Continuous batching, paused responses and episodes' caches. None of them may change what is sampled."""

import gc
import random
from dataclasses import replace

import pytest
import torch

from mmrl.models import device
from mmrl.models.decoding.batch import Shape, bucket
from mmrl.models.decoding.shared import SharedDecoder
from mmrl.models.language_policy import LanguagePolicy
from mmrl.models.memory import BatchLimits
from mmrl.models.request import EpisodeKey, Request
from mmrl.rollout.sampler import LocalSampler
from mmrl.types import Step
from tests.models.test_sampling import favour, gap
from tests.support.policies import ask, make_policy, mixed_prompts
from tests.support.rows import picture
from tests.support.tiny_models import FAMILIES

EVERY_DAY = ("smolvlm", "qwen3_vl", "qwen3_5", "gemma4")
EACH_FAMILY = [pytest.param(own, marks=() if own in EVERY_DAY else pytest.mark.slow) for own in FAMILIES]


def mixed_requests(policy, count=20):
    rng, contexts = random.Random(0), [policy.renderer.start(prompt) for prompt in mixed_prompts() * 3]
    owners = sorted(rng.randrange(len(contexts)) for _ in range(count))
    return [Request(contexts[n], seed, max_new_tokens=rng.choice([1, 2, 5, 9, 40])) for seed, n in enumerate(owners)]


def assert_same(found, expected):
    assert [(own.tokens, own.cut_off) for own in found] == [(own.tokens, own.cut_off) for own in expected]
    for own, other in zip(found, expected, strict=True):
        assert own.log_probs == pytest.approx(other.log_probs, abs=2e-5)


def tokens_read(policy):
    """Fills with the tokens of each pass that reads prompts."""
    read = []

    def count(module, arguments, named, output):
        read.extend(size for size in output.last_hidden_state.shape[1:2] if size > 1)

    policy.family.language.register_forward_hook(count, with_kwargs=True)
    return read


@pytest.mark.parametrize(
    ("family", "shared"), [("qwen2_5_vl", True), ("qwen3_5", True), ("gemma4", True), ("qwen3_vl", False)]
)
def test_a_small_batch_that_is_refilled_samples_what_a_large_one_does(tiny, family, shared):
    policy = make_policy(tiny(family), {}, shared)
    favour(policy, policy.family.stop_token_ids(), by=1)
    requests = mixed_requests(policy)
    expected = LocalSampler(policy).sample(requests)
    assert gap(policy, [Step(r.context, action) for r, action in zip(requests, expected, strict=True)]) < 5e-5
    longest = max(len(request.context.tokens) for request in requests)
    assert_same(
        LocalSampler(policy, BatchLimits(cached_tokens={"rollout": 2 * longest + 300})).sample(requests), expected
    )
    policy.sample_with(policy.rollout.model_copy(update={"batch_size": 5}))
    assert_same(LocalSampler(policy).sample(requests), expected)


def test_finished_rows_give_their_places_to_waiting_requests(tiny, monkeypatch):
    policy = make_policy(tiny(), {"rollout.batch_size": 4, "rollout.min_new_tokens": 64})
    limits = [64, 4, 4, 4] * 4
    requests = [Request(policy.renderer.start(ask(f"{n}?")), n, max_new_tokens=own) for n, own in enumerate(limits)]
    shapes, advance = [], SharedDecoder.advance
    monkeypatch.setattr(SharedDecoder, "advance", lambda own, *rest: shapes.append(own._shape) or advance(own, *rest))
    assert [len(action.tokens) for action in LocalSampler(policy).sample(requests)] == limits
    assert len(shapes) < 2 * 64  # batch after batch would take four times 63
    assert max(shape.rows for shape in shapes) == 4
    assert len(set(shapes)) <= 10


def test_shapes_are_few_and_hold_what_is_needed():
    assert sorted({bucket(size) for size in range(1, 65)}) == [1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64]
    rng, shape, most = random.Random(0), Shape(), Shape(*[100] * 5)
    for _ in range(500):
        needed = Shape(*(rng.randint(1, 100) for _ in most))
        shape = shape.fitted(needed, most, rng.choice([1, 2]), bucket)
        assert all(need <= size <= min(100, 2 * need) for need, size in zip(needed, shape, strict=True))


@pytest.mark.parametrize(("family", "shared"), [("qwen3_vl", True), ("qwen3_5", True), ("qwen3_vl", False)])
def test_a_response_goes_on_after_a_pause_as_if_there_were_none(tiny, family, shared):
    policy = make_policy(tiny(family), {"rollout.batch_size": 6, "rollout.min_new_tokens": 7}, shared)
    requests, sampler = mixed_requests(policy, 10), LocalSampler(policy)
    reported = {}
    found = sampler.sample(requests, pause=lambda finished: reported.update(finished) or len(reported) >= 3)
    assert {n: own.tokens for n, own in reported.items()} == {
        n: own.tokens for n, own in enumerate(found) if not own.paused
    }
    assert {bool(action.tokens) for action in found if action.paused} == {True, False}
    paused = {n: replace(requests[n], resumed=action) for n, action in enumerate(found) if action.paused}
    for number, action in zip(paused, sampler.sample(list(paused.values())), strict=True):
        found[number] = action
    assert_same(found, sampler.sample(requests))


def converse(policy, sampler, keys, turns=3):
    """The steps of episodes that start alike, and each get a picture of their own at every turn."""
    contexts, steps = [policy.renderer.start(ask("Watch.", picture()))] * len(keys), []
    for turn in range(turns):
        pairs = enumerate(zip(contexts, keys, strict=True))
        actions = sampler.sample([Request(context, 10 * turn + n, episode=key) for n, (context, key) in pairs])
        steps += map(Step, contexts, actions)
        shown = [ask("Now" + "?" * n, picture("blue", seed=10 * turn + n)) for n in range(len(keys))]
        contexts = list(map(policy.renderer.extend, contexts, actions, shown))
    return steps


@pytest.mark.parametrize("family", EACH_FAMILY)
def test_a_turn_reads_only_what_is_new(tiny, family):
    thinking = {"model.chat_template_kwargs": {"enable_thinking": True}} if family == "qwen3_5" else {}
    policy = make_policy(tiny(family), {"rollout.max_new_tokens": 4} | thinking)
    expected, read = converse(policy, LocalSampler(policy), [None] * 3), tokens_read(policy)
    steps = converse(policy, LocalSampler(policy), [EpisodeKey() for _ in range(3)])
    assert_same(*([step.action for step in own] for own in (steps, expected)))
    distinct = sum(len(step.context.tokens) for step in steps[-3:]) - 2 * len(steps[0].context.tokens)
    again = sum(len(step.context.begun) for step in steps)  # an opening <think>, which a later turn drops
    assert distinct <= sum(read) <= distinct + again
    assert gap(policy, steps) < 5e-5


def test_an_episodes_cache_is_not_used_with_other_weights_or_another_past(tiny):
    policy = make_policy(tiny(), {"rollout.max_new_tokens": 3})
    sampler, key = LocalSampler(policy), EpisodeKey()
    red, blue = (policy.renderer.start(ask("Colour?", picture(colour))) for colour in ("red", "blue"))
    assert red.tokens == blue.tokens
    sampler.sample([Request(red, 0, episode=key)])
    assert gap(policy, [Step(blue, *sampler.sample([Request(blue, 0, episode=key)]))]) < 2e-5
    policy.load_weights({name: 2 * weight for name, weight in policy.snapshot().items()})
    assert gap(policy, [Step(blue, *sampler.sample([Request(blue, 0, episode=key)]))]) < 2e-5


def test_caches_stay_within_their_limit_and_end_with_their_episodes(tiny):
    policy = make_policy(tiny(), {"rollout.max_new_tokens": 3})
    roomy, keys = LocalSampler(policy), [EpisodeKey() for _ in range(3)]
    expected = converse(policy, roomy, keys)
    tight = LocalSampler(policy, BatchLimits(episode_bytes=roomy._episodes.nbytes // 2))
    assert_same(*([step.action for step in own] for own in (converse(policy, tight, keys), expected)))
    assert 0 < tight._episodes.nbytes <= roomy._episodes.nbytes // 2
    gc.disable()
    try:
        keys.clear()
        assert roomy._episodes.nbytes == 0
    finally:
        gc.enable()


def test_an_evaluation_on_a_cpu_keeps_its_batch_within_the_hosts_memory(tiny, monkeypatch):
    policy, generate, rows = make_policy(tiny(), {"rollout.max_new_tokens": 2}), LanguagePolicy.generate, []
    requests = [Request(policy.renderer.start(ask(f"{n}?")), phase="evaluation") for n in range(9)]
    a_row = (len(requests[0].context.tokens) + 2) * 2 * 2 * 2 * 16 * 4  # keys and values, layers, heads, size, bytes
    monkeypatch.setattr(device, "_host_bytes", lambda: 4 * 3 * a_row)
    monkeypatch.setattr(LanguagePolicy, "generate", lambda *given: rows.append(given[2].rows) or generate(*given))
    assert len(LocalSampler(policy).sample(requests)) == 9
    assert rows == [3 if policy.device.type == "cpu" else 9]


def test_caches_give_way_when_memory_runs_out(tiny, monkeypatch):
    policy, generate, rows = make_policy(tiny(), {"rollout.max_new_tokens": 3}), LanguagePolicy.generate, set()
    expected = converse(policy, LocalSampler(policy), [None] * 3)

    def with_little_memory(own, requests, capacity, cache, pause):
        rows.add(capacity.rows)
        actions = generate(own, requests, capacity, cache, pause)
        if cache.nbytes:
            raise torch.OutOfMemoryError("out of memory")
        return actions

    monkeypatch.setattr(LanguagePolicy, "generate", with_little_memory)
    steps = converse(policy, LocalSampler(policy), [EpisodeKey() for _ in range(3)])
    assert_same(*([step.action for step in own] for own in (steps, expected)))
    assert rows == {3}
