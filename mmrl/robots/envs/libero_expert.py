"""Scripted experts for two of LIBERO's tasks. They have no memory, so that a policy can learn them from the state."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

_GAIN, _OPEN, _SHUT = 12, -1, 1
_CLOSING = 0.075  # metres between the fingers, once they have begun to close
_APPROACH = 0.12  # metres above the object


@dataclass(frozen=True)
class PickAndPlace:
    """Picks one object up from above and lowers it onto another, without turning the hand. Lengths are in metres."""

    moved: str
    target: str
    grip: tuple[float, float, float]  # where to hold the moved object, from its origin
    held_gap: float  # the fingers are closer than this when they hold it
    carry_height: float

    def __call__(self, readings: Mapping[str, Any]) -> Any:
        hand, moved, target = (readings[f"{name}_pos"] for name in ("robot0_eef", self.moved, self.target))
        gap, to_grip = np.ptp(readings["robot0_gripper_qpos"]), moved + self.grip - hand
        # The object shifts as the fingers close on it.
        at_grip = np.linalg.norm(to_grip) < (0.04 if gap < _CLOSING else 0.012)
        if not (at_grip and gap < self.held_gap):
            return _move(_arc(to_grip, _APPROACH), _SHUT if at_grip else _OPEN)
        way = _arc(target - moved, self.carry_height)
        way[:2] *= np.clip(1 - way[2] / self.carry_height, 0, 1)  # lift it before carrying it
        return _move(way, _SHUT)


EXPERTS = {
    ("libero_goal", 6): PickAndPlace("cream_cheese_1", "akita_black_bowl_1", (0, 0, 0), 0.047, 0.12),
    ("libero_goal", 8): PickAndPlace("akita_black_bowl_1", "plate_1", (0, 0.045, 0.025), 0.02, 0.08),
}


def _arc(way: Any, height: float) -> Any:
    """Aims above the goal, less so the nearer it is, so as to come straight down on it."""
    return way + np.array([0, 0, np.clip(3 * (np.linalg.norm(way[:2]) - 0.008), 0, height)])


def _move(way: Any, gripper: int) -> Any:
    push = _GAIN * way
    return np.array([*push / max(1, np.abs(push).max()), 0, 0, 0, gripper])
