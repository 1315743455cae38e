import pytest

from mmrl.envs.gym import Gym
from mmrl.errors import InputError, InvalidAction
from mmrl.types import Action
from tests.support.rollouts import live, roll_out, runner_for

LAKE = {"is_slippery": False, "action_names": ["left", "down", "right", "up"]}


@pytest.mark.parametrize(
    ("moves", "ending", "reward"),
    [("down down right right down right", "success", 1), ("right down", "failure", 0), ("up " * 7, "cut_off", 0)],
)
def test_an_id_is_enough_and_its_endings_stay_apart(tiny, moves, ending, reward):
    with runner_for(tiny(), "FrozenLake-v1", workers=1, options=LAKE | {"max_episode_steps": 7}) as runner:
        ((episode,),) = roll_out(runner, [live()], say=lambda one: f"I go {moves.split()[one.turn].title()}.")
    assert (episode.ending, len(episode.steps), episode.steps[-1].reward) == (ending, len(moves.split()), reward)
    assert "left, down, right, up" in runner.renderer.decode(episode.steps[0].context.tokens)


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("CartPole-v1", "<answer>1</answer>", ["2", "0 1", "0.5", "", "9" * 30]),
        ("Pendulum-v1", "[-1.5]", ["3", "1, 1"]),
    ],
)
def test_actions_outside_the_space_are_refused(name, good, bad):
    env = Gym(name)
    first, _, again = (env.reset(live(seed=seed)) for seed in (1, 2, 1))
    assert first == again
    assert env.step(Action(text=good)).ending is None
    for text in bad:
        with pytest.raises(InvalidAction, match="Reply with"):
            env.step(Action(text=text))


def test_names_must_fit_the_space():
    with pytest.raises(InputError, match="action_names has 1"):
        Gym("CartPole-v1", action_names=["left"])


def test_a_name_may_hold_another():
    env = Gym("FrozenLake-v1", action_names=["left", "down", "down-left", "up"], is_slippery=False)
    env.reset(live())
    assert env.step(Action(text="Down-left.")).observation == ["1"]
    with pytest.raises(InvalidAction):
        env.step(Action(text="down, left"))
