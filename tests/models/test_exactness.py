"""The shared-context path against the plain one."""

from dataclasses import replace
from itertools import groupby

import pytest
import torch

from mmrl.models import linear_attention, shared_attention, shared_path
from mmrl.models.attention_patterns import AttentionPattern
from mmrl.models.path_choice import choose_path, path_mismatch
from mmrl.models.request import Request
from mmrl.rollout.sampler import LocalSampler
from mmrl.types import Step
from tests.support.policies import (
    REAL_MODEL,
    ask,
    gradient,
    learn,
    make_groups,
    make_policy,
    mixed_prompts,
    relative_error,
    sample,
    steps_of,
)
from tests.support.rows import picture
from tests.support.tiny_models import FAMILIES, build

LOG_PROB_TOLERANCE, GRADIENT_TOLERANCE = 1e-5, 1e-4


def differences(policy, groups):
    """The largest difference in log-prob, and that in gradient over the largest gradient."""
    results = []
    for shared in (True, False):
        policy.share_context(shared)
        with torch.no_grad():
            log_probs = policy.log_probs(steps_of(groups))
        results.append((log_probs, gradient(policy, groups)[0]))
    (fast, fast_gradient), (plain, plain_gradient) = results
    return (fast - plain).abs().max().item(), relative_error(fast_gradient, plain_gradient)


def assert_exact(policy, groups, tolerance=LOG_PROB_TOLERANCE):
    log_probs, gradients = differences(policy, groups)
    assert log_probs <= tolerance
    assert gradients <= GRADIENT_TOLERANCE


@pytest.mark.parametrize("family", FAMILIES)
def test_log_probs_and_gradients_match(tiny, family):
    policy = make_policy(tiny(family))
    assert_exact(policy, make_groups(policy))


@pytest.mark.parametrize(
    ("family", "tuning"),
    [("smolvlm", "lora"), ("qwen2_5_vl", "lora"), ("qwen3_vl", "full"), ("qwen3_5", "full"), ("gemma4", "full")],
)
def test_they_match_with_every_part_trained_and_activations_checkpointed(tiny, family, tuning):
    parts = dict.fromkeys(("model.language", "model.connector", "model.tower"), tuning)
    policy = make_policy(tiny(family), parts | {"train.activation_checkpointing": True})
    groups = make_groups(policy)
    assert_exact(policy, groups)
    stored = make_policy(tiny(family), parts)
    assert relative_error(gradient(policy, groups)[0], gradient(stored, groups)[0]) <= GRADIENT_TOLERANCE


@pytest.mark.parametrize("family", ["smolvlm", "qwen3_vl"])
def test_the_tokens_that_all_answers_begin_with_are_computed_once_and_still_match(tiny, family):
    policy = make_policy(tiny(family))
    groups, widths = make_groups(policy), []
    policy.family.language.register_forward_hook(lambda _, __, out: widths.append(out.last_hidden_state.shape[1]))
    policy.log_probs(steps_of(groups))
    opening = steps_of(groups)[-1].action.tokens[:5]
    for episode in (episode for group in groups for episode in group.episodes):
        (step,) = episode.steps
        action = replace(step.action, tokens=opening + step.action.tokens, log_probs=(0.0,) * 5 + step.action.log_probs)
        episode.steps = [Step(step.context, action)]
    assert_exact(policy, groups)
    assert widths[1] == widths[0] + 5 * len(groups)


def test_equal_answers_are_computed_once_and_still_match(tiny):
    policy = make_policy(tiny())
    groups = make_groups(policy)
    groups[0].episodes[2].steps = groups[0].episodes[1].steps
    assert_exact(policy, groups)


@pytest.mark.slow
def test_the_real_model_matches():
    policy = make_policy(REAL_MODEL, {"data.max_pixels": 128**2})
    prompts = [ask("What colour is this?", picture("red", (170, 60))), ask("Name a colour.")]
    assert_exact(policy, make_groups(policy, prompts, lengths=(1, 7, 3)), tolerance=1e-3)


def count_positions_along_the_row(monkeypatch):
    def positions(self, segments):
        right, end = real(self, segments), 0
        for _, siblings in groupby(segments, lambda segment: (segment.seq.context, segment.start)):
            lengths = [segment.length for segment in siblings]
            start, end = end, end + sum(lengths)
            if len(lengths) > 1:
                right[..., start:end] = right[..., start : start + 1] + torch.arange(end - start)
        return right

    real = shared_path._Positions.of
    monkeypatch.setattr(shared_path._Positions, "of", positions)


def let_answers_see_each_other(monkeypatch):
    def span(tree, segment):
        own = real(tree, segment)
        return own._replace(keys=range(own.keys[-1] + 1)) if segment.start else own

    real = shared_attention._span
    monkeypatch.setattr(shared_attention, "_span", span)


@pytest.mark.parametrize("family", ["smolvlm", "qwen2_5_vl"])
@pytest.mark.parametrize("fault", [count_positions_along_the_row, let_answers_see_each_other])
def test_the_tolerances_catch_a_wrong_packing(tiny, monkeypatch, capsys, family, fault):
    policy = make_policy(tiny(family))
    groups = make_groups(policy)
    fault(monkeypatch)
    log_probs, gradients = differences(policy, groups)
    assert log_probs > 100 * LOG_PROB_TOLERANCE
    assert gradients > 100 * GRADIENT_TOLERANCE

    choose_path(policy, True, steps_of(groups)[0].context)
    assert not policy.shares_context
    assert "Taking the plain path" in capsys.readouterr().err


@pytest.mark.parametrize("family", ["smolvlm", "qwen2_5_vl", "qwen3_vl"])
def test_a_trained_connector_over_a_cached_tower_matches_across_two_updates(tiny, family):
    fast, plain = (make_policy(tiny(family), {"model.connector": "full"}, shared) for shared in (True, False))
    groups = make_groups(fast)
    make_groups(plain)
    before = fast.snapshot()
    for _ in range(2):
        assert relative_error(gradient(fast, groups)[0], gradient(plain, groups)[0]) <= GRADIENT_TOLERANCE
        learn(fast, groups, {"train.learning_rate": 1e-3})
        plain.load_weights(fast.trained)  # Adam would magnify the rounding of gradients that are near zero
        with torch.no_grad():
            found, expected = (policy.log_probs(steps_of(groups)) for policy in (fast, plain))
        assert (found - expected).abs().max() <= LOG_PROB_TOLERANCE
    assert any(not torch.equal(before[name], weight) for name, weight in fast.trained.items() if "lora" not in name)
    assert fast.vision.images_encoded == 4


@pytest.mark.parametrize("family", ["smolvlm", "qwen2_5_vl", "qwen3_vl", "qwen3_5", "gemma3", "gemma4"])
def test_alone_padded_packed_and_decoded_agree(tiny, family):
    """Also after sampling at another batch size, which Qwen's own position ids would remember."""
    policy = make_policy(tiny(family), {"rollout.max_new_tokens": 9})
    contexts = [policy.renderer.start(prompt) for prompt in mixed_prompts()]
    requests = [Request(context, seed) for context in contexts for seed in range(4)]
    sampled = {}
    for shared in (True, False):
        policy.share_context(shared)
        sampled[shared] = actions = LocalSampler(policy).sample(requests)
        steps = [Step(request.context, action) for request, action in zip(requests, actions, strict=True)]
        decoded = torch.tensor([value for action in actions for value in action.log_probs], device=policy.device)
        with torch.no_grad():
            torch.testing.assert_close(policy.log_probs(steps), decoded, atol=2e-5, rtol=0)
            torch.testing.assert_close(torch.cat([policy.log_probs([s]) for s in steps]), decoded, atol=2e-5, rtol=0)
    assert [action.tokens for action in sampled[True]] == [action.tokens for action in sampled[False]]


@pytest.mark.parametrize(
    ("family", "whole"),
    [
        *(
            (family, None)
            for family in ("smolvlm", "qwen2_5_vl", "qwen3_vl", "qwen3_5", "qwen3_vl_moe", "gemma3", "gemma4")
        ),
        *((family, whole) for family in ("smolvlm", "internvl") for whole in ("language", "tower")),
    ],
)
def test_the_start_up_comparison_keeps_sharing_on_in_bfloat16(tiny, family, whole):
    """A part that is trained whole is held in float32, beside the others in bfloat16."""
    tuning = {f"model.{whole}": "full"} if whole else {}
    policy = make_policy(tiny(family), {"model.dtype": "bfloat16", **tuning}, shared=False)
    choose_path(policy, True, policy.renderer.start(mixed_prompts()[0]))
    assert policy.shares_context


@pytest.mark.slow
def test_it_keeps_sharing_on_for_the_real_model_in_bfloat16():
    policy = make_policy(REAL_MODEL, {"model.dtype": "bfloat16", "data.max_pixels": 64**2}, trained=False)
    assert path_mismatch(policy, policy.renderer.start(mixed_prompts()[0])) is None


@pytest.mark.parametrize(
    "text",
    [
        {"model_type": "mistral", "sliding_window": 6},
        {"model_type": "qwen2", "use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1},  # fused
    ],
)
def test_other_language_models_windows_match(tmp_path, text):
    policy = make_policy(str(build("llava", tmp_path, text=text)), {"rollout.max_new_tokens": 9})
    steps = sample(policy, mixed_prompts()[0])
    assert_exact(policy, make_groups(policy))
    assert not policy.shares_context
    assert policy.log_probs(steps).tolist() == pytest.approx([p for step in steps for p in step.log_probs], abs=2e-5)


def detach_the_prompts_state(monkeypatch):
    real = shared_attention.state_after
    monkeypatch.setattr(shared_attention, "state_after", lambda *place: tuple(own.detach() for own in real(*place)))


def test_the_gradients_tolerance_catches_a_recurrent_state_that_is_cut_off(tiny, monkeypatch):
    policy = make_policy(tiny("qwen3_5"))
    detach_the_prompts_state(monkeypatch)
    log_probs, gradients = differences(policy, make_groups(policy))
    assert log_probs <= LOG_PROB_TOLERANCE
    assert gradients > 100 * GRADIENT_TOLERANCE


@pytest.mark.parametrize("fault", [{"window": 17}, {"whole_images": False}])
def test_the_tolerances_catch_a_wrong_mask(tiny, monkeypatch, fault):
    def allows(self, *arguments):
        return real(replace(self, **fault) if self.window else self, *arguments)

    policy, real = make_policy(tiny("gemma3")), AttentionPattern.allows
    monkeypatch.setattr(AttentionPattern, "allows", allows)
    log_probs, gradients = differences(policy, make_groups(policy))
    assert log_probs > 100 * LOG_PROB_TOLERANCE
    assert gradients > 10 * GRADIENT_TOLERANCE


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_it_catches_layers_that_ignore_the_layout(tiny, monkeypatch, capsys, dtype):
    monkeypatch.setattr(linear_attention, "_DELTA_NETS", ())
    policy = make_policy(tiny("qwen3_5"), {"model.dtype": dtype}, shared=False)
    for wish, reason in ((True, "it has linear attention layers"), ("force", "log-probs differ")):
        choose_path(policy, wish, policy.renderer.start(mixed_prompts()[0]))
        assert not policy.shares_context
        assert reason in capsys.readouterr().err


@pytest.mark.parametrize("family", ["smolvlm", "qwen3_vl", "gemma3", "gemma4"])
def test_cached_features_serve_the_plain_path(tiny, family):
    settings = {"model.connector": "full", "rollout.max_new_tokens": 4}
    cached, own = (make_policy(tiny(family), settings, shared=False) for _ in range(2))
    choose_path(cached, False, cached.renderer.start(mixed_prompts()[0]))
    cached.vision.clear_cache()
    groups = make_groups(cached)
    make_groups(own)
    assert relative_error(gradient(cached, groups)[0], gradient(own, groups)[0]) <= GRADIENT_TOLERANCE
    requests = [Request(step.context, seed) for seed, step in enumerate(steps_of(groups))]
    for found, expected in zip(*(LocalSampler(policy).sample(requests) for policy in (cached, own)), strict=True):
        assert found.log_probs == pytest.approx(expected.log_probs, abs=LOG_PROB_TOLERANCE)
    assert cached.vision.images_encoded == 4
    assert own.vision.images_encoded >= 16


def test_features_that_are_not_the_models_own_are_used_on_neither_path(tiny, monkeypatch, capsys):
    policy = make_policy(tiny("llava"), shared=False)
    real = policy.family.stack_features
    monkeypatch.setattr(policy.family, "stack_features", lambda *arguments: real(*arguments).flip(1))
    choose_path(policy, True, policy.renderer.start(mixed_prompts()[0]))
    assert not policy.shares_context
    assert not policy.path.reuses_features
    assert "Images are encoded at every pass" in capsys.readouterr().err


@pytest.mark.parametrize("family", ["smolvlm", "qwen3_5", "gemma3"])
def test_operator_calls_do_not_grow_with_the_group(tiny, family):
    policy = make_policy(tiny(family))

    def calls(size):
        steps = steps_of(make_groups(policy, mixed_prompts()[:1], lengths=(15,) * size))  # one chunk of logits
        policy.log_probs(steps)  # fills the cache
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            policy.log_probs(steps)
        return sum(event.cpu_parent is None for event in profile.events())

    assert calls(16) == calls(2)
