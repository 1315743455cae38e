"""The worked examples of OpenVLA, RLinf-VLA, π_RL and RL-Co."""

import numpy as np
import pytest
import torch

from mmrl.algorithms import losses
from mmrl.robots.embodiment import Embodiment, Scale
from mmrl.robots.policy.flow import bounded_deviation, sde_step
from mmrl.robots.policy.heads import bin_of, centre_of
from mmrl.robots.policy.layers import normal_log_density
from mmrl.types import Action, Context, Ending, Episode, Group, Observation, Step
from tests.support.algorithms import prepared
from tests.support.rollouts import live

TASK = live()

NO_STATE = np.zeros(0, np.float32)


def near(expected):
    return pytest.approx(expected, abs=1e-4)


def step(moves=None, values=1, room=4):
    action = Action(chunk=np.zeros((room, values), np.float32), log_probs=(0.0,) * room * values)
    return Step(Context((), ()), action, move_rewards=(0.0,) * (moves or room))


def robot(low, high, actions, **keys):
    return Embodiment(
        cameras=[], state_size=0, state=Scale.between([], []), actions=actions, low=low, high=high, **keys
    )


def test_moves_are_normalised_by_their_quantiles_and_a_constant_becomes_zero():
    moves = np.stack([np.linspace(-0.2 - 0.8 / 98, 0.6 + 0.8 / 98, 101), np.full(101, 3.0)], axis=1).astype(np.float32)
    assert Scale.by_quantiles(moves).normalise(np.float32([0.4, 3])).tolist() == near([0.5, 0])


def test_a_value_that_changes_in_under_one_move_in_a_hundred_is_not_taken_for_a_constant():
    assert Scale.by_quantiles(np.float32([[0]] * 999 + [[4]])).radius == [2]


def test_a_lopsided_range_survives_the_round_trip_and_is_clipped_only_for_the_robot():
    own = robot([0, -1], [4, 1], Scale.between([1, -1], [3, -1]))
    chunk = own.to_chunk(np.float32([[2.5, -1], [1, -1]]), NO_STATE)
    assert chunk.tolist() == [[0.5, 0], [-1, 0]]
    assert own.to_controls(chunk, NO_STATE).tolist() == [[2.5, -1], [1, -1]]
    assert own.to_controls(np.float32([[9, 9], [-9, 9]]), NO_STATE).tolist() == [[4, -1], [0, -1]]


@pytest.mark.parametrize(
    ("value", "token", "decoded"), [(-1, 31999, -0.9961), (0, 31872, 0), (0.5, 31808, 0.5020), (1, 31745, 0.9961)]
)
def test_bins_are_openvlas(value, token, decoded):
    """Its last two tokens decode alike, and here are one bin."""
    found = bin_of(torch.tensor(float(value)))
    assert (31999 - found.item(), centre_of(found).item()) == (token, near(decoded))


def test_every_centre_lies_in_its_own_bin():
    assert bin_of(centre_of(torch.arange(255))).tolist() == list(range(255))


@pytest.mark.parametrize(("written", "sent"), [(0.9, -1), (0.1, 1), (0.5, 0)])
def test_a_gripper_that_opens_at_one_is_turned_round_for_libero(written, sent):
    own = robot([-1], [1], Scale.between([-1], [1]), gripper="open_is_1", gripper_open=-1)
    assert own.to_controls(np.float32([[written]]), NO_STATE).item() == sent
    assert own.to_chunk(np.float32([[-1], [1]]), NO_STATE).ravel().tolist() == [1, 0]


@pytest.mark.parametrize("opened", [-1, 1])
def test_a_binary_gripper_goes_all_the_way(opened):
    own = robot([-1], [1], Scale.between([-1], [1]), gripper="binary", gripper_open=opened)
    assert own.to_controls(np.float32([[0.2], [-0.1]]), NO_STATE).ravel().tolist() == [1, -1]


@pytest.mark.parametrize(
    ("level", "expected"),
    [("token", [1.1052, 1.1052, 0.9512, 1.0513]), ("action", [1.2214, 1.2214, 1, 1]), ("chunk", [1.2214] * 4)],
)
def test_ratios_at_each_level(level, expected):
    """A second, shorter sample must stay apart."""
    log_ratios = torch.tensor([0.1, 0.1, -0.05, 0.05, 0, 0])
    inputs = losses.TokenBatch(
        log_ratios, 0 * log_ratios, 0 * log_ratios, torch.tensor([4, 2]), moves=torch.tensor([2, 1])
    )
    ratios = (inputs if level == "token" else losses.CoarserRatio(level).summed(inputs)).log_ratios.exp()
    assert ratios.tolist() == near([*expected, 1, 1])


def test_only_moves_up_to_the_one_that_ends_the_episode_count():
    assert (step(moves=2, values=3).length, len(step(moves=2, values=3).log_probs)) == (6, 6)


def loss_of(aggregation, by_episode):
    episodes = [Episode(TASK, [step(len(own))], reward=index) for index, own in enumerate(by_episode)]
    batch = prepared([Group(TASK, episodes)], aggregation=aggregation)
    weights = batch.terms[0].aggregation([sample.length for sample in batch.samples])
    return sum(w * s.weight * sum(own) for w, s, own in zip(weights, batch.samples, by_episode, strict=True))


def test_length_normalisation_weighs_every_episode_alike():
    assert (loss_of("episode_mean", [[4], [2, 2, 2]]), loss_of("token_mean", [[4], [2, 2, 2]])) == (near(3), near(2.5))


@pytest.mark.parametrize("wins", range(9))
def test_the_success_filter_keeps_groups_with_one_to_seven_of_eight(wins):
    episodes = [Episode(TASK, [step()], reward=index, solved=index < wins) for index in range(8)]
    batch = prepared([Group(TASK, episodes)], name="rlinf_vla")
    assert len(batch.samples) == 8
    assert any(map(batch.terms[0].can_move, batch.samples)) == (1 <= wins <= 7)


@pytest.mark.parametrize(("time", "mean", "deviation"), [(0.5, -0.09375, 0.25), (1.0, -0.075, 0.5)])
def test_a_step_of_flow_sde(time, mean, deviation):
    found = sde_step(*torch.tensor([0.2, 1, time]), stride=0.25, noise=0.5)
    assert [value.item() for value in found] == near([mean, deviation])
    assert time == 1 or normal_log_density(torch.tensor(0.0), *found).item() == near(0.3970)


def test_a_step_of_flow_noise():
    low, middle, high = bounded_deviation(torch.tensor([-99.0, 0, 99]), (0.08 * 0.16) ** 0.5)
    assert [low.item(), middle.item(), high.item()] == near([0.08, 0.1131, 0.16])
    assert normal_log_density(torch.tensor(0.0), torch.tensor(0.2 - 0.25), middle).item() == near(1.1626)


def test_rl_co_adds_a_share_of_the_cloning_loss():
    weights = {term.name: term.weight for term in prepared([], name="rl_co", sft_weight=0.2).terms}
    assert 0.5 * weights["policy_loss"] + 1.5 * weights["sft_loss"] == near(0.8)


@pytest.mark.parametrize(
    ("ending", "bootstrap", "target"), [("success", True, 1), ("cut_off", True, 4), ("cut_off", False, 1)]
)
def test_only_a_time_limit_is_credited_with_the_value_of_the_state_that_it_left(ending, bootstrap, target):
    episode = Episode(TASK, [step(), step()], Ending(ending), reward=1)
    if ending == "cut_off":
        episode.last_observation, episode.last_context = Observation(()), Context((), (1,))
    keys = {"name": "ppo", "gamma": 0.5, "bootstrap": bootstrap}
    batch = prepared(
        [Group(TASK, [episode])], lambda seen: [6.0 if s.step.context.tokens else 2.0 for s in seen], **keys
    )
    assert batch.samples[-1].target == target
