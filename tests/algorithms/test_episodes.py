"""The formulas for episodes of many steps, against worked examples."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch

from mmrl.algorithms import curricula, spear
from mmrl.algorithms.advantages import centred
from mmrl.algorithms.batch import TokenBatch
from mmrl.algorithms.step_advantages import Gigpo, UiS1, discounted
from mmrl.config.recipes import config_from
from mmrl.rewards.scoring import Scorer
from mmrl.types import Action, Context, Ending, Episode, Group, Observation, Step
from tests.support.algorithms import prepared
from tests.support.rollouts import live

close = partial(pytest.approx, abs=1e-4)
TASK = live()


def episode_of(rewards, states="abcd", ending=Ending.FAILURE, corrected=(), invalid=()):
    steps = [
        Step(Context((), (place,)), Action((0,)), reward, states[place], place in invalid, place in corrected)
        for place, reward in enumerate(rewards)
    ]
    return Episode(TASK, steps, ending, reward=sum(rewards))


def test_gigpo():
    group = Group(TASK, [episode_of([0, 1], "01"), episode_of([0, 0, 0], "021")])
    found = Gigpo(0.95)(group.scored, centred)
    assert found.tolist() == close([1.075, 1.1, -0.875, -0.4, -0.9])


def test_gigpo_charges_an_invalid_action_to_its_own_step():
    group = Group(TASK, [episode_of([0, 0], "01"), episode_of([0, 0], "01", invalid=[1])])
    assert Gigpo(0.95)(group.scored, centred).tolist() == close([0.025, 0.075, 0.025, -0.125])


def test_ui_s1():
    assert discounted([1, 1, 0.55, 1], 0.5, [False, False, True, False]) == close([1.5, 1, 0.55, 1])
    group = Group(TASK, [episode_of([1, 1]), episode_of([1, 0.55], corrected=[1])])
    assert UiS1(0.5)(group.scored, centred).tolist() == close([0.3625, 0.3375, -0.1375, -0.5625])


def test_the_recipes_gamma_is_used():
    group = Group(TASK, [episode_of([0, 1], "01"), episode_of([0, 0, 1], "021")])
    first = [prepared([group], name="gigpo", gamma=gamma).samples[0].advantage for gamma in (0.9, 1)]
    assert first == close([0.7071, 0])


def test_a_time_limit_is_neither_a_success_nor_a_failure_to_the_critic():
    """Each ends at its second step. Only the one that was cut off is still worth what the critic expected."""
    won, lost, cut = (episode_of([0, reward]) for reward in (1, 0, 0))
    cut.ending, cut.last_observation = Ending.CUT_OFF, Observation(())
    samples = prepared([Group(TASK, [won, lost, cut])], lambda seen: [0.5] * len(seen), name="ppo", gamma=1).samples
    assert [sample.target for sample in samples[1::2]] == close([1, 0, 0.5])


@pytest.mark.parametrize(
    ("settings", "rewards"),
    [
        ({}, [1.3, 0.3, 0.3]),
        ({"env.step_rewards": "gated"}, [1.3, 0, 0]),
        ({"rewards": ["return"]}, [0.3, 0.3, 0.3]),
    ],
)
def test_step_rewards_are_counted_once_and_can_be_gated(settings, rewards):
    episodes = [episode_of([0.1, 0.2], ending=end) for end in (Ending.SUCCESS, Ending.FAILURE, Ending.CUT_OFF)]
    Scorer(config_from({"env": "miniwob", **settings}).task_settings()).apply(episodes)
    assert [episode.reward for episode in episodes] == close(rewards)
    assert [sum(episode.step_rewards) for episode in episodes] == close(rewards)


def test_dart():
    """The paper's count reaches 2 at a rate of 1."""
    assert [curricula.dart_count(rate, 8) for rate in (0, 0.6, 0.7, 0.8, 1)] == [8, 8, 5, 4, 2]


def test_scaling_inter():
    contexts = [SimpleNamespace(stage_step=step) for step in (1, 100, 101, 501)]
    for context in contexts:
        curricula.Horizons((10, 20, 30), 100).wrap_sampling(list, context)
    assert [context.max_steps for context in contexts] == [10, 10, 20, 30]


def test_spear():
    assert [spear.ramp(step, 100) for step in (25, 500)] == close([0.1464, 1])
    episode = episode_of([0] * 4, invalid=[1])
    spear.Exploration(0.1, 100).wrap_sampling(lambda: [Group(TASK, [episode])], SimpleNamespace(stage_step=50))
    assert episode.reward == close(0.2561)


def test_clip_cov_silences_at_most_two_tokens_in_a_hundred():
    log_probs = torch.tensor([-9.0, -8, -7, -99] + [-1] * 96)
    signs = torch.tensor([-1.0] * 4 + [0.1] * 96)
    inputs = TokenBatch(log_probs, log_probs, signs, torch.tensor([100]))
    (term,) = prepared([], name="spear").terms
    found = term.token_loss(inputs, **term.calibration(inputs))
    assert (found == 0).nonzero().flatten().tolist() == [0, 1]
