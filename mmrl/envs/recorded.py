"""UI-S1's semi-online episodes: the screens come from a recording, and the history from the policy."""

import math

from mmrl.envs.base import Env, Transition
from mmrl.envs.wrapper import Corrected
from mmrl.modalities.image import image_size
from mmrl.syntax.commands import holds
from mmrl.types import Action, Command, Ending, Observation, RecordedStep, Task

NEAR = 0.03  # of the screen's diagonal: how far a point may be from one that was recorded with no box
MATCHED, RIGHT_KIND, READABLE = 1.0, 0.55, 0.19  # 0.1 for the form, and 0.9 times 1, 0.5 or 0.1 for the action


class Recorded(Env):
    """Replays a recording, and rewards each action by how well it matches the recorded one."""

    def __init__(self, max_corrections: int | None = 2) -> None:
        self._max_corrections = math.inf if max_corrections is None else max_corrections

    def reset(self, task: Task) -> Observation:
        self._left, self._misses = list(task.recording), 0
        return self._left[0].observation

    def step(self, action: Action) -> Transition:
        assert action.command is not None
        if action.command.name != self._left[0].command.name:
            return self._go_on(READABLE)
        return self._go_on(MATCHED if _agrees(action.command, self._left[0]) else RIGHT_KIND)

    def refused(self, reason: str) -> Transition:
        return self._go_on(0.0)

    def expert(self) -> Command:
        return self._left[0].command

    def _go_on(self, reward: float) -> Transition:
        recorded = self._left.pop(0).command
        correction = None if reward == MATCHED else recorded
        self._misses += correction is not None
        if self._left and self._misses <= self._max_corrections:
            return Corrected(self._left[0].observation, reward, correction=correction)
        return Corrected(None, reward, Ending.FAILURE if self._misses else Ending.SUCCESS, correction)


def _agrees(command: Command, step: RecordedStep) -> bool:
    recorded, reach = step.command, NEAR * math.hypot(*image_size(step.observation.images[0].source))

    def same(argument: str) -> bool:
        given, wanted = command.arguments.get(argument), recorded[argument]
        if (recorded.name, argument) == ("scroll", "point"):  # which was only where the pointer happened to be
            return True
        if isinstance(wanted, str):
            return wanted.casefold().split() == (given or "").casefold().split()
        if given is not None and argument == "point" and recorded.target:
            return holds(recorded.target, given)
        return given is not None and math.dist(given, wanted) <= reach

    return all(map(same, recorded.arguments))
