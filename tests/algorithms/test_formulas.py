"""Each formula against worked examples, and at its edges."""

import math
from dataclasses import replace
from functools import partial
from itertools import product

import pytest
import torch

from mmrl.algorithms import aggregations, curricula, knapsack, losses, replay, resampling, sft, spo
from mmrl.algorithms.batch import Sample, TokenBatch
from mmrl.algorithms.care import Care
from mmrl.algorithms.entropy import HighEntropy
from mmrl.algorithms.kl import Kl
from mmrl.algorithms.ppo import Gae
from mmrl.config.recipes import config_from
from mmrl.errors import RunError
from mmrl.types import Action, Context, Episode, Group, Observation, Step, Task
from tests.support.algorithms import prepared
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
    return [sample.advantage for sample in prepared(groups, advantage=name).samples]


def inputs(ratios, signs, lengths=None, samples=(), **needed):
    log_ratios = tensor(*ratios).log().requires_grad_()
    lengths = torch.tensor(lengths or [len(ratios)])
    return TokenBatch(log_ratios, torch.zeros(len(ratios)), tensor(*signs), lengths, samples, needed=needed)


@pytest.mark.parametrize(
    ("name", "groups", "expected"),
    [
        ("grpo", [[1, 0, 0, 0]], [1.5, -0.5, -0.5, -0.5]),
        ("centred", [[1, 0, 0, 0]], [0.75, -0.25, -0.25, -0.25]),
        ("rloo", [[1, 0, 0, 0]], [1, -0.3333, -0.3333, -0.3333]),
        ("reinforce_pp", [group_of([1, 0], [1, 3])], [1.5, -0.5]),
        ("lite_ppo", [[1, 0], [1, 1]], [1, -1, 0, 0]),
        ("maxrl", [[1, 0, 0, 0]], [3, -1, -1, -1]),
        ("maxrl", [[0, 0, 0, 0]], [0] * 4),
        ("maxrl", [[1, -3, -3, -3]], [3, -1, -1, -1]),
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
    prepare = partial(prepared, values=lambda _: [0.5, 0.6], name="ppo", gamma=0.9)
    episode = Episode(TASK, [step_of(), step_of()], reward=1)
    samples = prepare([Group(TASK, [episode])]).samples
    assert [sample.target for sample in samples] == close([0.882, 1])
    assert [sample.advantage for sample in samples] == close([-0.7071, 0.7071])
    episode.last_observation = Observation(())
    assert prepare([Group(TASK, [episode])]).samples[1].target == close(1)  # an answer that was cut off
    episode.task = live()
    assert prepare([Group(TASK, [episode])]).samples[1].target == close(0.6)


def test_the_value_loss_is_clipped():
    given = inputs([1, 1], [0, 0], samples=[Sample(TASK, step_of(2), value=0.5, target=1)], critic=tensor(0.9, 0.2))
    assert Gae(value_clip=0.1).value_loss(given).tolist() == close([0.16, 0.64])


def test_clip_higher_and_dual_clip():
    given = inputs([1.5, 0.5, 0.5, 5], [1, 1, -1, -1])
    assert losses.Clipped(clip_high=0.28, dual_clip=3)(given).tolist() == close([-1.28, -0.5, 0.8, 3])
    assert losses.Clipped(clip_high=0.28)(given)[3].item() == close(5)


def test_gspo():
    ratios = [math.exp(0.3), math.exp(-0.1)] * 2
    given = inputs(ratios, [1, 1, -1, -1], lengths=[2, 2])
    values = prepared([], name="gspo").terms[0].token_loss(given)
    values.sum().backward()
    assert values.tolist() == close([-1.0004, -1.0004, 1.1052, 1.1052])
    assert given.log_probs.grad.tolist() == close([0, 0, 1.1052, 1.1052])


def test_cispo():
    given = replace(inputs([0.5], [1]), old_log_probs=tensor(0.5 / 1.5).log())
    value = prepared([], name="cispo", ratio_cap=1.2).terms[0].token_loss(given)
    value.backward()
    assert (value.item(), given.log_probs.grad.item()) == close((0.8318, -1.2))


def test_bapo():
    given = inputs([1.8, 0.5], [1, -2.1])
    (term,) = prepared([], name="bapo").terms
    assert term.calibration(given) == close({"low": 0.8, "high": 1.7})
    assert term.token_loss(given, low=0.8, high=1.7).mean().item() == close(-0.01)
    assert term.calibration(inputs([1.8], [1])) == close({"low": 0.6, "high": 1.2})


def test_kl_estimators():
    given = inputs([0.5], [0], reference=tensor(0.25).log())
    assert [Kl(1, name).estimate(given).item() for name in ("k2", "k3")] == close([0.2402, 0.1931])


def test_a_huge_log_ratio_gives_a_finite_loss_and_gradient():
    log_probs, zeros = torch.tensor([100.0, -100.0, 100.0, -100.0], requires_grad=True), torch.zeros(4)
    given = TokenBatch(
        log_probs, zeros, torch.tensor([1.0, 1, -1, -1]), torch.ones(4).long(), needed={"reference": zeros}
    )
    total = sum(loss(given) for loss in (losses.Clipped(), losses.Gspo(), losses.Cispo(), Kl().estimate)).sum()
    total.backward()
    assert total.isfinite()
    assert log_probs.grad.isfinite().all()


def test_preferences():
    given = inputs([math.exp(0.5)] * 2 + [math.exp(-1)], [0] * 3, [2, 1], reference=torch.zeros(3))
    terms = {term.name: term for term in prepared([], name="mpo").terms}
    values = {name: term.token_loss(given)[0].item() for name, term in terms.items()} | {"sft_loss": 0.5}
    assert (values["dpo_loss"], values["bco_loss"]) == close((0.5981, 1.2888))
    assert sum(term.weight * values[name] for name, term in terms.items()) == close(1.2363)
    assert terms["dpo_loss"].token_loss(replace(given, needed={"reference": given.log_probs}))[0].item() == close(
        0.6931
    )


@pytest.mark.parametrize(
    ("aggregation", "expected"),
    [(aggregations.token_mean, 2.5), (aggregations.response_mean, 3), (aggregations.response_sum, 5)],
)
def test_aggregations_ignore_a_response_that_is_all_masked(aggregation, expected):
    weights = aggregation([1, 0, 3])
    assert weights[0] * 4 + weights[2] * 6 == close(expected)


def test_dr_grpos_aggregation():
    first, second = aggregations.constant([1, 3], config_from({"rollout.max_new_tokens": 4}))
    assert first * 4 + second * 6 == close(1.25)


def test_high_entropy_selection():
    entropies = list(tensor(0.1, 0.9, 0.5, 0.3, 0.7).split(1))
    assert torch.cat(HighEntropy(entropy_steps=0.8).masks(entropies)).tolist() == [False, True, True, True, True]
    assert torch.cat(HighEntropy(entropy_tokens=0.2).masks(entropies)).tolist() == [False, True, False, False, False]


def test_ahpo():
    assert [0.2 + 1.5 * sft.ahpo(group_of(r)) for r in ([0, 0, 0.1, 1], [1, 0.1, 1, 0])] == close([1.7, 0.2])


def test_sasr_and_decay():
    assert [sft.Sasr().chance(21, memory) for memory in ({"norm": 0.5, "warm_norm": 2}, {})] == [0.2, 0]
    assert [sft.Decay(4).weight(step) for step in range(1, 7)] == [1, 0.75, 0.5, 0.25, 0, 0]


def test_care():
    assert Care(0.5).bonuses([1, 1, 1, 0], [0.99, 0.8, 0.9, 0.99]) == [0.5, 0, 0.5, 0]
    assert Care(0.5).bonuses([0, 0], [0.9, 0.9]) == [0, 0]


def test_spos_belief():
    belief = spo.Belief(8 * 2.5 / 9, 8 * 6.5 / 9)
    assert (belief.value, belief.weight, belief.after(1, drift=0.006).value) == close((0.2778, 0.4979, 0.3631))


def test_dump():
    assert curricula.dump_probabilities([0.5, 0.3], [300, 100]) == close([0.6343, 0.3657])
    assert curricula.dump_probabilities([0, 0], [0, 0]) == [0.5, 0.5]


def test_replay_and_reinforce_ada():
    kept = [{"advantage": advantage} for advantage in (1.5, -0.5, 0, 1)]
    assert replay.replay_probabilities(kept) == close([0.5, 0.1667, 0, 0.3333])
    assert resampling.evenly_split([False] * 9 + [True] + [False] * 5 + [True], 4) == [0, 1, 9, 15]
    assert resampling.evenly_split([False] * 7 + [True], 4) == [0, 1, 2, 7]


def test_knapsack():
    assert knapsack.rollout_value(0.25, 4) == close(0.0956)
    assert knapsack.knapsack_counts([0.1, 0.5, 0.9], each=4) == [5, 5, 2]
    assert knapsack.knapsack_counts([None, 0.0, 1.0, 0.5], each=8) == [8, 17, 2, 5]


@pytest.mark.parametrize("rates", [(0.05, 0.3, 0.6), (0.2, 0.25, 0.95), (0.5, 0.5, 0.1)])
def test_the_knapsack_is_solved_exactly(rates):
    def value(counts):
        return sum(map(knapsack.rollout_value, rates, counts))

    best = max(value(counts) for counts in product(range(2, 21), repeat=3) if sum(counts) == 24)
    assert value(knapsack.knapsack_counts(rates, each=8)) == pytest.approx(best)


@pytest.mark.parametrize("wrong", ["inputs.log_probs.mean()", "inputs.log_probs[:, None]", "None"])
def test_a_users_loss_must_give_one_for_each_token(tmp_path, wrong):
    (code := tmp_path / "own.py").write_text(f"def loss(inputs): return {wrong}")
    (term,) = prepared([], loss=f"{code}:loss").terms
    with pytest.raises(RunError, match=r"a loss for each token: a tensor \[2\]"):
        term.token_loss(inputs([1, 1], [1, -1]))
