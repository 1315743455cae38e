"""Engines in the trainer's own process."""

import threading
from contextlib import closing
from dataclasses import replace
from importlib.util import find_spec

import peft
import pytest
import torch

from mmrl.errors import RunError
from mmrl.models.language_policy import LanguagePolicy
from mmrl.models.request import Request
from mmrl.ranks import Ranks
from mmrl.rollout.sampler import LocalSampler
from mmrl.rollout.samplers import open_sampler
from mmrl.rollout.vllm.messages import Commit, Generate
from mmrl.types import Episode, Group, Step, Task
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
from tests.support.policies import REAL_MODEL, ask, configure, gradient, perturb, relative_error
from tests.support.rows import picture
from tests.support.vllm_cpu import OPTIONS


@pytest.fixture
def ready(engines):
    policy, sampler = engines.sampler("smolvlm", {"model.connector": "full"})
    sampler.refresh()
    return policy, sampler, engines.engine


def calls_of(engine, monkeypatch):
    seen, call = [], engine.call

    def watched(message, tensors):
        seen.append((message, call(message, tensors)))
        return seen[-1][1]

    monkeypatch.setattr(engine, "call", watched)
    return seen


@pytest.mark.parametrize("only", ["vision_model", "connector"])
def test_the_same_image_is_seen_anew_when_only_vision_weights_change(engines, only):
    tuning = {"model.language": "frozen", "model.tower": "full", "model.connector": "full"}
    follows_an_update(*engines.sampler("smolvlm", tuning), f"{only} alone", only)


def test_a_short_tower_small_tiles_a_merged_adapter_and_a_value_head(engines, tmp_path):
    model = LanguagePolicy(configure(engines.model("smolvlm"), ALL_FULL)).model
    settings = peft.LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    peft.get_peft_model(model, settings).save_pretrained(tmp_path)
    overrides = {"model.adapter": str(tmp_path), "model.tower_layers": 1, "data.max_pixels": 32**2, "algorithm": "ppo"}
    overrides |= {"model.connector": "full"}
    follows_an_update(*engines.sampler("smolvlm", overrides), "merged adapter")


@pytest.mark.skipif(not find_spec("bitsandbytes"), reason="needs bitsandbytes")
def test_the_engine_is_given_the_values_of_four_bit_weights(engines):
    follows_an_update(*engines.sampler("smolvlm", {"model.quantization": "4bit"}), "4 bits")


@pytest.mark.parametrize("only", ["connector", "text_model"])
def test_a_cache_that_outlives_its_weights_is_caught(engines, monkeypatch, only):
    policy, sampler = engines.sampler("smolvlm", ALL_FULL)
    sampler.refresh()
    monkeypatch.setattr(engines.engine, "_clear_caches", lambda: None)
    update(policy, only)
    with pytest.raises(RunError, match="log-probs differ from the trainer's"):
        sampler.refresh()


def test_a_sync_that_did_not_arrive_is_caught_and_nothing_is_sampled(ready, monkeypatch):
    policy, sampler, engine = ready
    monkeypatch.setattr(engine, "_replace_adapter", lambda *_: None)
    update(policy, "lora")
    with pytest.raises(RunError, match="weights of step 1, vLLM's log-probs differ"):
        sampler.refresh()
    with pytest.raises(RunError, match="does not hold the policy's weights"):
        roll_out(sampler, contexts_of(policy))


def test_a_prompt_that_is_processed_twice_is_caught(ready, monkeypatch):
    policy, sampler, engine = ready
    add = engine._llm.add_request

    def with_second_ending(name, prompt, *rest, **options):
        return add(name, prompt | {"prompt_token_ids": [*prompt["prompt_token_ids"], 7]}, *rest, **options)

    monkeypatch.setattr(engine._llm, "add_request", with_second_ending)
    context = contexts_of(policy)[0]
    with pytest.raises(RunError, match=f"{len(context.tokens) + 1} tokens where the trainer's has"):
        roll_out(sampler, [context])


def test_truncated_importance_sampling_weighs_the_gap_that_remains(engines):
    """The trainer's weights move and the engine is not told, so their probabilities truly differ."""
    policy, sampler = engines.sampler("smolvlm", {})
    sampler.refresh()
    task = Task("0", ask("What?", picture()))
    steps = roll_out(sampler, [policy.renderer.start(task.prompt)], count=8)
    group = Group(task, [Episode(task, [step], reward=number % 2) for number, step in enumerate(steps)])
    perturb(policy, 0.1)

    log_probs, lengths = policy.log_probs(steps), torch.tensor([len(step.action.tokens) for step in steps])
    ratios = (log_probs.detach() - torch.tensor([own for step in steps for own in step.action.log_probs])).exp()
    assert ratios.min() < 0.5 < 2 < ratios.max()
    signs = torch.tensor([-1, 1] * 4).repeat_interleave(lengths)
    slopes = torch.autograd.grad(-(ratios.clamp(max=2) * signs * log_probs).sum(), list(policy.trained.values()))
    expected = torch.cat([slope.flatten() for slope in slopes])

    def error(overrides):
        found, _ = gradient(policy, [group], VLLM | {"algorithm.aggregation": "token_mean"} | overrides)
        return relative_error(found / found.norm(), expected / expected.norm())

    assert error({}) < 1e-4
    assert min(error({"algorithm.correction": "none"}), error({"algorithm.correction_cap": 100})) > 1e-2


def test_a_group_shares_its_prompt_and_its_image(engines, monkeypatch):
    policy, sampler = engines.sampler("smolvlm", {})
    sampler.refresh()
    seen, context = calls_of(engines.engine, monkeypatch), policy.renderer.start(ask("What?", picture(size=(99, 99))))
    steps = roll_out(sampler, [context], count=4)
    ((message, (answer,)),) = seen
    assert len(message.prompts) == 1
    assert answer.prompt == list(context.tokens)
    assert [own.cached for own in answer.completions] == [0] + [(len(context.tokens) - 1) // 32 * 32] * 3
    assert answer.completions[1].cached > 0
    assert len({step.action.tokens for step in steps}) == 4
    policy.share_context(True)
    encoded = policy.vision.images_encoded
    assert gap(policy, steps) < TOLERANCE
    assert policy.vision.images_encoded == encoded


def test_seeds_alone_decide_and_greedy_responses_are_the_local_samplers(ready):
    policy, sampler, _ = ready
    contexts = contexts_of(policy)
    requests = [Request(context, seed) for context in contexts for seed in (None, 2**63 - 1)]
    together = [action.tokens for action in sampler.sample(requests)]
    assert [action.tokens for action in sampler.sample(requests[::-1])] == together[::-1]
    assert [action.tokens for action in LocalSampler(policy).sample(requests[::2])] == together[::2]
    assert sampler.sample([]) == []


@pytest.mark.parametrize("least", [0, 3])
def test_bans_stops_and_top_p_are_the_trainers_even_when_the_model_is_sure(engines, least):
    policy, sampler = engines.sampler("smolvlm", {"model.language": "full", "rollout.min_new_tokens": least})
    head, language = policy.head, policy.family.language
    with torch.no_grad():  # every state points one way, along which banned tokens lead, and then stop tokens
        language.get_input_embeddings().weight[:, 0] = 300
        leads = policy.model.get_output_embeddings().weight[:, 0]
        leads[head.banned], leads[head.is_stop] = 4.0, 3.0
    policy.sample_with(policy.rollout.model_copy(update={"top_p": 0.5}))
    sampler.refresh()
    steps = roll_out(sampler, contexts_of(policy)[1:2], count=16)
    assert gap(policy, steps) < TOLERANCE
    assert {(len(step.action.tokens), step.action.cut_off) for step in steps} == {(least + 1, False)}
    assert all(step.action.log_probs[-1] > -1e-6 for step in steps)


def test_new_settings_are_taken_up_and_an_idle_refresh_costs_nothing(ready, monkeypatch):
    policy, sampler, engine = ready
    seen, contexts = calls_of(engine, monkeypatch), contexts_of(policy)[:1]
    sampler.refresh()
    policy.version = 5
    sampler.refresh()
    assert not seen
    policy.sample_with(policy.rollout.model_copy(update={"temperature": 1.6, "top_p": 1e-6, "max_new_tokens": 3}))
    sampler.refresh()
    assert [type(message) for message, _ in seen] == [Commit, Generate]
    first, second = roll_out(sampler, contexts)
    assert (first.action.tokens, first.action.version, len(first.action.tokens)) == (second.action.tokens, 5, 3)
    assert gap(policy, [first]) < TOLERANCE < -sum(first.action.log_probs)


def test_each_action_carries_the_version_that_sampled_it_while_weights_change(engines):
    policy, sampler = engines.sampler("smolvlm", {"model.connector": "full", "rollout.staleness": 1})
    sampler.refresh()
    context, steps, weights, done = contexts_of(policy)[0], [], {0: policy.snapshot()}, threading.Event()
    arrived = threading.Semaphore(0)

    def keep_sampling():
        while not done.wait(0.001):
            steps.extend(roll_out(sampler, [context], count=1))
            arrived.release()

    (thread := threading.Thread(target=keep_sampling)).start()
    try:
        for _ in range(3):
            update(policy)
            weights[policy.version] = policy.snapshot()
            sampler.refresh()
            while not any(step.action.version == policy.version for step in steps):
                assert arrived.acquire(timeout=60)
    finally:
        done.set()
        thread.join()
    for version in {step.action.version for step in steps}:
        with policy.with_weights(weights[version]):
            assert gap(policy, [step for step in steps if step.action.version == version]) < TOLERANCE


@pytest.mark.parametrize("family", ["smolvlm", "qwen3_vl"])
def test_a_response_pauses_between_slices_and_goes_on_under_new_weights(engines, monkeypatch, family):
    monkeypatch.setattr("mmrl.rollout.vllm.sampler.SLICE_TOKENS", 5)
    sizes = {"max_new_tokens": 8, "min_new_tokens": 7, "prompts_per_step": 1, "group_size": 3}
    policy, sampler = engines.sampler(family, {f"rollout.{key}": size for key, size in sizes.items()})
    policy.version, context, finished = 3, contexts_of(policy)[0], {}
    sampler.refresh()
    requests = [Request(context, 1, max_new_tokens=2), *(Request(context, seed) for seed in (None, 2, 3))]
    sliced = sampler.sample(requests, lambda found: finished.update(found) or False)
    assert [own.tokens for own in sliced] == [own.tokens for own in sampler.sample(requests)]
    assert finished == dict(enumerate(sliced))
    assert gap(policy, [Step(context, action) for action in sliced]) < TOLERANCE

    begun = sampler.sample(requests, lambda _: True)
    assert [(len(own.tokens), own.paused) for own in begun] == [(2, False), (5, True), (5, True), (0, True)]
    update(policy)
    sampler.refresh()
    (whole,) = sampler.sample([replace(requests[2], resumed=begun[2])])
    assert (whole.versions, whole.version) == ((3, 3, 3, 3, 3, 4, 4, 4), 3)
    rest = policy.log_probs([Step(context, whole)])[5:].tolist()
    assert whole.log_probs == pytest.approx([*begun[2].log_probs, *rest], abs=TOLERANCE)


def test_a_prompt_without_room_and_weights_that_are_not_finite_are_named(ready):
    policy, sampler, _ = ready
    context = contexts_of(policy)[1]
    with pytest.raises(RunError, match="raise max_model_len"):
        roll_out(sampler, [replace(context, tokens=context.tokens * 200)])
    update(policy, scale=torch.nan)
    with pytest.raises(RunError, match="not finite"):
        sampler.refresh()


def test_an_engine_that_breaks_says_so_to_every_caller(ready, engines, monkeypatch):
    policy, sampler, engine = ready

    def out_of_memory():
        raise torch.OutOfMemoryError("CUDA out of memory.")

    monkeypatch.setattr(engine._llm, "step", out_of_memory)
    for _ in range(2):
        with pytest.raises(RunError, match=r"(?s)OutOfMemoryError.*vllm\.memory"):
            roll_out(sampler, contexts_of(policy)[:1])
    engines.close()


def test_the_comparison_tells_a_videos_times_apart_and_a_full_cache_changes_nothing(engines):
    engines.close()
    tight = OPTIONS | {"num_gpu_blocks_override": 12, "max_model_len": 320}  # so requests are put off, and resumed
    overrides = {"vllm.options": tight, "rollout.max_new_tokens": 70, "rollout.min_new_tokens": 70}
    policy, config = policy_of(engines.model("qwen2_5_vl"), overrides)
    early, late = contexts_of(policy)[3:5]
    with closing(open_sampler(policy, config, Ranks())) as sampler:
        sampler.refresh()
        steps = roll_out(sampler, [early], count=4)
    assert early.tokens == late.tokens
    assert gap(policy, steps) < TOLERANCE < gap(policy, [Step(late, step.action) for step in steps]) / 10


@pytest.mark.long
def test_a_pretrained_model_follows_an_update(engines):
    engines.close()
    overrides = {"data.max_pixels": 128**2, "vllm.options": OPTIONS | {"max_model_len": 1024}}
    policy, config = policy_of(REAL_MODEL, overrides)
    with closing(open_sampler(policy, config, Ranks())) as sampler:
        follows_an_update(policy, sampler, REAL_MODEL, scale=0.02)
