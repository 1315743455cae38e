"""The shared-context path against the plain one."""

from dataclasses import replace

import pytest
import torch

from mmrl.models import shared_attention
from mmrl.models.shared_path import SharedPath
from mmrl.models.sharing import choose_path, compare_paths
from mmrl.rollout.sampler import LocalSampler, Request
from mmrl.types import Step
from tests.support.policies import (
    REAL_MODEL,
    SHARING,
    ask,
    gradient,
    learn,
    make_groups,
    make_policy,
    mixed_prompts,
    relative_error,
    steps_of,
)
from tests.support.rows import picture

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


@pytest.mark.parametrize("family", SHARING)
def test_log_probs_and_gradients_match(tiny, family):
    policy = make_policy(tiny(family))
    assert_exact(policy, make_groups(policy))


@pytest.mark.parametrize("family", ["smolvlm", "qwen2_5_vl", "qwen3_vl"])
@pytest.mark.parametrize("tuning", ["lora", "full"])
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
    def positions(self, row):
        right, end = real(self, row), 0
        for block in row.blocks:
            start, end = end, end + sum(piece.length for piece in block.pieces)
            if len(block.pieces) > 1:
                right[..., start:end] = right[..., start : start + 1] + torch.arange(end - start)
        return right

    real = SharedPath._positions
    monkeypatch.setattr(SharedPath, "_positions", positions)


def let_answers_see_each_other(monkeypatch):
    real = shared_attention.Branches.of
    monkeypatch.setattr(shared_attention.Branches, "of", lambda lengths, device: real([sum(lengths)], device))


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


@pytest.mark.parametrize("family", ["smolvlm", "qwen2_vl", "qwen2_5_vl", "qwen3_vl"])
def test_alone_padded_packed_and_decoded_agree(tiny, family):
    """Also after sampling at another batch size, which Qwen's own position ids would remember."""
    policy = make_policy(tiny(family), {"rollout.max_new_tokens": 9})
    contexts = [policy.encoder.start(prompt) for prompt in mixed_prompts()]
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


@pytest.mark.parametrize("family", SHARING)
def test_the_start_up_comparison_keeps_sharing_on_in_bfloat16(tiny, family):
    policy = make_policy(tiny(family), {"model.dtype": "bfloat16"}, shared=False)
    choose_path(policy, True, policy.encoder.start(mixed_prompts()[0]))
    assert policy.shares_context


@pytest.mark.slow
def test_it_keeps_sharing_on_for_the_real_model_in_bfloat16():
    policy = make_policy(REAL_MODEL, {"model.dtype": "bfloat16", "data.max_pixels": 64**2}, trained=False)
    assert compare_paths(policy, policy.encoder.start(mixed_prompts()[0])).agrees


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_it_catches_linear_attention_when_sharing_is_forced(tiny, capsys, dtype):
    policy = make_policy(tiny("qwen3_5"), {"model.dtype": dtype}, shared=False)
    choose_path(policy, "force", policy.encoder.start(mixed_prompts()[0]))
    assert not policy.shares_context
    assert "log-probs differ" in capsys.readouterr().err


def test_operator_calls_do_not_grow_with_the_group(tiny):
    policy = make_policy(tiny())

    def calls(size):
        steps = steps_of(make_groups(policy, mixed_prompts()[:1], lengths=(40,) * size))
        policy.log_probs(steps)  # fills the cache
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            policy.log_probs(steps)
        return sum(event.cpu_parent is None for event in profile.events())

    assert calls(16) == calls(2)
