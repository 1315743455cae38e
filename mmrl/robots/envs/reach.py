"""A point that must reach a target, which only the camera shows. It needs no simulator and no renderer."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mmrl.envs.base import Transition
from mmrl.robots.envs.base import RobotEnv
from mmrl.types import Camera, Ending, RobotState, Task, Values

_STRIDE, _NEAR = 0.12, 0.2  # on a table that runs from -1 to 1


class Reach(RobotEnv):
    """A toy robot: a point on a table that must reach a red disc. It can be batched."""

    low, high = (-1.0, -1.0), (1.0, 1.0)

    def __init__(self, size: int = 64, time_limit: int = 8, dense: bool = False, slots: int = 1) -> None:
        """`dense` rewards each move with the distance that it gains."""
        self.time_limit, self._dense = time_limit, dense
        self._hands, self._targets = np.zeros((2, slots, 2), np.float32)
        self._table = np.stack(np.meshgrid(*[np.linspace(-1, 1, size)] * 2), axis=-1)

    def start_slot(self, slot: int, task: Task) -> None:
        angle = np.random.default_rng(task.seed).uniform(0, 2 * np.pi)
        self._hands[slot], self._targets[slot] = 0, (0.7 * np.cos(angle), 0.7 * np.sin(angle))

    def observe_slots(self, slots: Sequence[int]) -> list[list[Any]]:
        return [[Camera(self._draw(slot)), RobotState(self._hands[slot]), "Reach the red disc."] for slot in slots]

    def move_slots(self, moves: Mapping[int, Values]) -> dict[int, Transition]:
        outcomes = {}
        for slot, move in moves.items():
            before = self._distance(slot)
            self._hands[slot] = (self._hands[slot] + _STRIDE * move).clip(-1, 1)
            after = self._distance(slot)
            outcomes[slot] = Transition(None, (before - after) * self._dense, Ending.SUCCESS if after < _NEAR else None)
        return outcomes

    def expert_slot(self, slot: int) -> Any:
        return (self._targets[slot] - self._hands[slot]) / self._distance(slot)

    def _distance(self, slot: int) -> float:
        return float(np.linalg.norm(self._targets[slot] - self._hands[slot]))

    def _draw(self, slot: int) -> Any:
        frame = np.full((*self._table.shape[:2], 3), 230, np.uint8)
        frame[np.linalg.norm(self._table - self._targets[slot], axis=-1) < 1.25 * _NEAR] = (220, 30, 30)
        frame[np.linalg.norm(self._table - self._hands[slot], axis=-1) < 0.4 * _NEAR] = (30, 30, 220)
        return frame
