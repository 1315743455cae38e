"""A question is an episode of one step."""

from mmrl.envs.base import Env, Transition
from mmrl.types import Action, Ending, Observation, Task


class Question(Env):
    def reset(self, task: Task) -> Observation:
        return Observation(())  # there is nothing to see but the task's prompt

    def step(self, action: Action) -> Transition:
        """Only the rewards know whether an answer is right; they turn a failure into a success."""
        return Transition(ending=Ending.CUT_OFF if action.cut_off else Ending.FAILURE)
