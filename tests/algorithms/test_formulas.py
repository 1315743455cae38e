"""Each formula against worked examples, and at its edges."""

import math
from dataclasses import replace
from functools import partial
from itertools import product

import pytest
import torch

from mmrl.algorithms import advantages, aggregations, curricula, guidance, losses
from mmrl.algorithms.objective import Objective
from mmrl.config.recipes import config_from
from mmrl.errors import RunError
from mmrl.types import Action, Context, Episode, Group, Observation, Step, Task
from tests.support.rollouts import live

close = partial(pytest.approx, abs=1e-4)
TASK = Task("1", Observation(()))


def tensor(*values):
    return torch.tensor(values, dtype=torch.float64)


def step_of(length=1, reward=0.0):
    return Step(Context((), ()), Action((0,) * length), reward)


def group_of(rewards, lengths=None, baseline=None):
    pairs = zip(rewards, lengths or [1] * len(rewards), strict=True)
    return Group(TASK, [Episode(TASK, [step_of(n)], reward=r, solved=r >= 1) for r, n in pairs], baseline)


def found(name, *groups):
    groups = [group if isinstance(group, Group) else group_of(group) for group in groups]
    return torch.cat(advantages.over_groups(advantages.ADVANTAGES[name])(groups)).tolist()


def inputs(ratios, signs, lengths=None, **others):
    log_ratios = tensor(*ratios).log().requires_grad_()
    lengths = torch.tensor(lengths or [len(ratios)])
    return losses.TokenBatch(log_ratios, torch.zeros(len(ratios)), tensor(*signs), lengths, **others)


@pytest.mark.parametrize(
    ("name", "groups", "expected"),
    [
        ("grpo", [[1, 0, 0, 0]], [1.5, -0.5, -0.5, -0.5]),
        ("centred", [[1, 0, 0, 0]], [0.75, -0.25, -0.25, -0.25]),
        ("rloo", [[1, 0, 0, 0]], [1, -0.3333, -0.3333, -0.3333]),
        ("reinforce_pp", [group_of([1, 0], [1, 3])], [1.5, -0.5]),
        ("lite_ppo", [[1, 0], [1, 1]], [1, -1, 0, 0]),
        ("ngrpo", [[0, 0, 0, 0]], [-0.4472] * 4),
        ("ngrpo", [[1, 0, 0, 0]], [1.0954, -0.7303, -0.7303, -0.7303]),
        ("ngrpo", [[1, 1, 1, 1]], [0] * 4),
        ("ngrpo", [[2, 1]], [0.5774, -1.1547]),
        ("baseline", [group_of([1, 1, 0, 0], baseline=2 / 16)], [0.875, 0.875, -0.125, -0.125]),
        ("baseline", [group_of([1], baseline=2.5 / 9)], [0.7222]),
        ("spo", [group_of([1], baseline=0.5), group_of([1], baseline=0.9)], [0.7071, -0.7071]),
    ],
)
def test_advantages(name, groups, expected):
    assert found(name, *groups) == close(expected)


def test_bnpo():
    values = found("bnpo", [1, 0, 0, 0], [1, 1, 0, 0], [1, 1, 1, 0])
    assert values[:8] == close([0.6802, -0.2267, -0.2267, -0.2267, 0.3927, 0.3927, -0.3927, -0.3927])
    assert found("bnpo", [1, 0]) == found("bnpo", [1, 0], [0, 1])[:2] == close([0.5, -0.5])
    assert found("bnpo", [0, 0], [1, 0], [1, 0], [1, 0], [1, 1])[:2] == [0, 0]


@pytest.mark.parametrize("name", ["grpo", "centred", "rloo", "lite_ppo", "reinforce_pp", "bnpo", "spo"])
@pytest.mark.parametrize("reward", [0.0, 0.1, 0.35, 1e9 / 3])
def test_equal_rewards_give_exactly_no_advantage(name, reward):
    assert not any(found(name, [reward] * 7))
    assert max(map(abs, found(name, [reward] * 7 + [reward + 0.1]))) < math.sqrt(8)


def test_gae():
    assert advantages.gae([0, 1], [0.5, 0.6], gamma=0.9, lam=0.95).tolist() == close([0.382, 0.4])
    objective = Objective(config_from({"algorithm": {"name": "ppo", "gamma": 0.9}}), lambda _: [0.5, 0.6])
    episode = Episode(TASK, [step_of(), step_of()], reward=1)
    samples = objective.prepare([Group(TASK, [episode])]).samples
    assert [sample.target for sample in samples] == close([0.882, 1])
    assert [sample.advantage for sample in samples] == close([-0.7071, 0.7071])
    episode.last_observation = Observation(())
    assert objective.prepare([Group(TASK, [episode])]).samples[1].target == close(1)  # an answer that was cut off
    episode.task = live()
    assert objective.prepare([Group(TASK, [episode])]).samples[1].target == close(0.6)


def test_the_value_loss_is_clipped():
    given = inputs([1, 1], [0, 0], values=tensor(0.9, 0.2), old_values=tensor(0.5, 0.5), returns=tensor(1, 1))
    assert losses.value_error(given, clip=0.1).tolist() == close([0.16, 0.64])


def test_clip_higher_and_dual_clip():
    given = inputs([1.5, 0.5, 0.5, 5], [1, 1, -1, -1])
    assert losses.clipped(given, 0.8, 1.28, dual=3).tolist() == close([-1.28, -0.5, 0.8, 3])
    assert losses.clipped(given, 0.8, 1.28)[3].item() == close(5)


def test_gspo():
    ratios = [math.exp(0.3), math.exp(-0.1)] * 2
    given = inputs(ratios, [1, 1, -1, -1], lengths=[2, 2])
    values = losses.gspo(given, 1 - 3e-4, 1 + 4e-4)
    values.sum().backward()
    assert values.tolist() == close([-1.0004, -1.0004, 1.1052, 1.1052])
    assert given.log_probs.grad.tolist() == close([0, 0, 1.1052, 1.1052])


def test_cispo():
    given = replace(inputs([0.5], [1]), old_log_probs=tensor(0.5 / 1.5).log())
    value = losses.cispo(given, cap=1.2)
    value.backward()
    assert (value.item(), given.log_probs.grad.item()) == close((0.8318, -1.2))


def test_bapo():
    given = inputs([1.8, 0.5], [1, -2.1])
    assert losses.bapo_bounds(given) == close({"low": 0.8, "high": 1.7})
    assert losses.clipped(given, 0.8, 1.7, dual=3).mean().item() == close(-0.01)
    assert losses.bapo_bounds(inputs([1.8], [1])) == close({"low": 0.6, "high": 1.2})


def test_kl_estimators():
    given = inputs([0.5], [0], reference_log_probs=tensor(0.25).log())
    values = (given.reference_log_ratios, losses.kl_k2(given), losses.kl_k3(given))
    assert [value.item() for value in values] == close([0.6931, 0.2402, 0.1931])


def test_a_huge_log_ratio_gives_a_finite_loss_and_gradient():
    log_probs, zeros = torch.tensor([100.0, -100.0, 100.0, -100.0], requires_grad=True), torch.zeros(4)
    given = losses.TokenBatch(log_probs, zeros, torch.tensor([1.0, 1, -1, -1]), torch.ones(4).long(), zeros)
    terms = (losses.clipped(given, 0.8, 1.2), losses.gspo(given, 0.8, 1.2), losses.cispo(given, 5), losses.kl_k3(given))
    total = sum(terms).sum()
    total.backward()
    assert total.isfinite()
    assert log_probs.grad.isfinite().all()


def test_preferences():
    given = inputs([math.exp(0.5)] * 2 + [math.exp(-1)], [0] * 3, [2, 1], reference_log_probs=torch.zeros(3))
    dpo, bco = losses.dpo(given, 0.1)[0].item(), losses.bco(given, 0.1)[0].item()
    assert (dpo, bco) == close((0.5981, 1.2888))
    mpo = config_from({"algorithm": "mpo"}).algorithm
    assert mpo.dpo * dpo + mpo.bco * bco + mpo.sft_weight * 0.5 == close(1.2363)
    assert losses.dpo(replace(given, reference_log_probs=given.log_probs), 0.1)[0].item() == close(0.6931)


@pytest.mark.parametrize(
    ("aggregation", "expected"),
    [(aggregations.token_mean, 2.5), (aggregations.response_mean, 3), (aggregations.response_sum, 5)],
)
def test_aggregations_ignore_a_response_that_is_all_masked(aggregation, expected):
    weights = aggregation([1, 0, 3])
    assert weights[0] * 4 + weights[2] * 6 == close(expected)


def test_dr_grpos_aggregation():
    first, second = aggregations.constant([1, 3], max_tokens=4)
    assert first * 4 + second * 6 == close(1.25)


def test_high_entropy_selection():
    entropies = list(tensor(0.1, 0.9, 0.5, 0.3, 0.7).split(1))
    assert torch.cat(aggregations.high_entropy(entropies, steps=0.8)).tolist() == [False, True, True, True, True]
    assert torch.cat(aggregations.high_entropy(entropies, tokens=0.2)).tolist() == [False, True, False, False, False]


def test_ahpo():
    assert [0.2 + 1.5 * guidance.ahpo(group_of(r)) for r in ([0, 0, 0.1, 1], [1, 0.1, 1, 0])] == close([1.7, 0.2])


def test_sasr_decay_and_hints():
    assert (guidance.sasr_probability(0.5, 2), guidance.sasr_probability(0, 0)) == (0.2, 0)
    assert [guidance.decay(step, 4) for step in range(1, 7)] == [1, 0.75, 0.5, 0.25, 0, 0]
    assert [len(guidance.hint("x" * 40, share)) for share in guidance.HINT_SHARES] == [10, 20, 30]


def test_care():
    assert guidance.care_bonuses([1, 1, 1, 0], [0.99, 0.8, 0.9, 0.99], 0.5) == [0.5, 0, 0.5, 0]
    assert guidance.care_bonuses([0, 0], [0.9, 0.9], 0.5) == [0, 0]


def test_spos_belief():
    belief = curricula.Belief(8 * 2.5 / 9, 8 * 6.5 / 9)
    assert (belief.value, belief.weight, belief.after(1, drift=0.006).value) == close((0.2778, 0.4979, 0.3631))


def test_dump():
    assert curricula.dump_probabilities([0.5, 0.3], [300, 100]) == close([0.6343, 0.3657])
    assert curricula.dump_probabilities([0, 0], [0, 0]) == [0.5, 0.5]


def test_replay_and_reinforce_ada():
    assert curricula.replay_probabilities([1.5, -0.5, 0, 1]) == close([0.5, 0.1667, 0, 0.3333])
    assert curricula.evenly_split([False] * 9 + [True] + [False] * 5 + [True], 4) == [0, 1, 9, 15]
    assert curricula.evenly_split([False] * 7 + [True], 4) == [0, 1, 2, 7]


def test_knapsack():
    assert curricula.rollout_value(0.25, 4) == close(0.0956)
    assert curricula.knapsack_counts([0.1, 0.5, 0.9], each=4) == [5, 5, 2]
    assert curricula.knapsack_counts([None, 0.0, 1.0, 0.5], each=8) == [8, 17, 2, 5]


@pytest.mark.parametrize("rates", [(0.05, 0.3, 0.6), (0.2, 0.25, 0.95), (0.5, 0.5, 0.1)])
def test_the_knapsack_is_solved_exactly(rates):
    def value(counts):
        return sum(map(curricula.rollout_value, rates, counts))

    best = max(value(counts) for counts in product(range(2, 21), repeat=3) if sum(counts) == 24)
    assert value(curricula.knapsack_counts(rates, each=8)) == pytest.approx(best)


@pytest.mark.parametrize("wrong", ["inputs.log_probs.mean()", "inputs.log_probs[:, None]", "None"])
def test_a_users_loss_must_give_one_for_each_token(tmp_path, wrong):
    (code := tmp_path / "own.py").write_text(f"def loss(inputs): return {wrong}")
    (term,) = Objective(config_from({"algorithm.loss": f"{code}:loss"})).prepare([]).terms
    with pytest.raises(RunError, match=r"a loss for each token: a tensor \[2\]"):
        term.token_loss(inputs([1, 1], [1, -1]))
