"""A question as an environment of one step."""

from mmrl.envs.base import Env, Transition
from mmrl.types import Action, Ending, Observation, Task


class Question(Env):
    """Shows nothing but the task's prompt, and ends with the first response."""

    def reset(self, task: Task) -> Observation:
        return Observation(())

    def step(self, action: Action) -> Transition:
        """Ends in failure, which the rewards turn into success if the answer is right."""
        return Transition(ending=Ending.CUT_OFF if action.cut_off else Ending.FAILURE)
