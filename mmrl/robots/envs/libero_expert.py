"""A scripted expert for "put the bowl on the plate". It has no memory, so that a policy can learn it from the state."""

from collections.abc import Mapping
from typing import Any

import numpy as np

_RIM = (0, 0.045, 0.025)  # where to hold the bowl, from its base
_GAIN, _OPEN, _SHUT = 12, -1, 1
_HOLDING, _CLOSING = 0.02, 0.075  # metres between the fingers
_OVER_BOWL, _OVER_PLATE = 0.12, 0.08


def bowl_on_plate(readings: Mapping[str, Any]) -> Any:
    hand, bowl, plate = (readings[f"{name}_pos"] for name in ("robot0_eef", "akita_black_bowl_1", "plate_1"))
    gap, to_rim = np.ptp(readings["robot0_gripper_qpos"]), bowl + _RIM - hand
    # The bowl shifts as the fingers close on it.
    at_rim = np.linalg.norm(to_rim) < (0.04 if gap < _CLOSING else 0.012)
    if not (at_rim and gap < _HOLDING):
        return _move(_arc(to_rim, _OVER_BOWL), _SHUT if at_rim else _OPEN)
    way = _arc(plate - bowl, _OVER_PLATE)
    way[:2] *= np.clip(1 - way[2] / _OVER_PLATE, 0, 1)  # lift it before carrying it
    return _move(way, _SHUT)


def _arc(way: Any, height: float) -> Any:
    """Aims above the goal, less so the nearer it is, so as to come straight down on it."""
    return way + np.array([0, 0, np.clip(3 * (np.linalg.norm(way[:2]) - 0.008), 0, height)])


def _move(way: Any, gripper: int) -> Any:
    push = _GAIN * way
    return np.array([*push / max(1, np.abs(push).max()), 0, 0, 0, gripper])
