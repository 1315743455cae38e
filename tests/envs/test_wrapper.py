import pytest

import mmrl
from mmrl.envs.wrapper import EnvWrapper
from mmrl.errors import InputError
from tests.support.rollouts import live


class Maze(mmrl.Env):
    """Its attributes have names that any author might choose."""

    def reset(self, task):
        self.start, self.end, self.solved = 0, 1, False
        return "Go."

    def step(self, action):
        return mmrl.Transition(ending="success")


def test_ordinary_attributes_hide_no_hook():
    host = EnvWrapper(Maze())
    assert host.reset(live(), False).ending is None
    assert host.step(mmrl.Action(text="go"), False).ending == "success"


def test_actions_of_another_meaning_are_explained():
    env = Maze()
    env.actions = ["left", "right"]
    with pytest.raises(InputError, match="give yours another name"):
        EnvWrapper(env).spec()


@pytest.mark.parametrize("reward", [float("nan"), 1e308, -1e13])
def test_a_reward_that_cannot_be_trained_on_is_the_environments_fault(reward):
    env = Maze()
    env.step = lambda action: mmrl.Transition("On.", reward)
    host = EnvWrapper(env)
    host.reset(live(), False)
    with pytest.raises(InputError, match="step gave the reward"):
        host.step(mmrl.Action(text="go"), False)
