"""Pairs a run's cameras with the inputs of a pretrained policy, which tells them apart by their order alone."""

import re
from collections.abc import Sequence

from mmrl.config.robot import RobotConfig
from mmrl.errors import InputError
from mmrl.log import log
from mmrl.robots.policy.checkpoints import VlaCheckpoint, loading
from mmrl.robots.policy.conventions import recorded_cameras

_WRIST = re.compile(r"wrist|hand|gripper")
_SCENE = re.compile(r"agentview|base|front|top|high|exterior")
_SIDE = re.compile(r"left|right")
_LIBERO_IN_LEROBOT = {"image": "agentview", "image2": "eye_in_hand"}


def check_cameras(checkpoint: VlaCheckpoint, robot: RobotConfig, cameras: Sequence[str]) -> None:
    """Logs the pairing. Refuses known cameras in another order, and another number of them on the policy's robot."""
    with loading(checkpoint.name):
        inputs, count = recorded_cameras(checkpoint)
    if not (inputs and cameras):  # a blind policy is meant to be so
        return
    remedy = "Correct robot.cameras, or if it is right, say so with the same list in model.trained_with.cameras."
    # With other statistics than its own, it is being fitted to another robot.
    if count not in (None, len(cameras)) and robot.statistics == "auto":
        raise InputError(f"{checkpoint.name} was trained on the cameras {inputs}, and is given {cameras}. {remedy}")
    named = enumerate(zip(cameras, robot.recorded_cameras or cameras, strict=False))
    found = [_place(index, name, recorded, inputs) for index, (name, recorded) in named]
    places = [place for place in found if place is not None]
    is_misplaced = len(cameras) == len(inputs) and any(place not in (None, at) for at, place in enumerate(found))
    if is_misplaced or places != sorted(places):
        raise InputError(f"{checkpoint.name} takes its cameras in the order {inputs}, and is given {cameras}. {remedy}")
    pairs = ", ".join(f"{own} as {name}" for own, name in zip(cameras, inputs, strict=False))
    log.info(f"The policy is given the camera {pairs}.")


def _place(index: int, name: str, recorded: str, inputs: list[str]) -> int | None:
    """The input that a camera is for, by either of its names, and its own `index` if that will do. None if unknown."""
    if same := [place for place, own in enumerate(inputs) if own in (name, recorded)]:
        return same[0]
    if set(inputs) == set(_LIBERO_IN_LEROBOT):
        inputs = [_LIBERO_IN_LEROBOT[own] for own in inputs]
    alike = [place for place, own in enumerate(inputs) if _are_alike(name, own)]
    return index if index in alike else next(iter(alike), None)


def _are_alike(name: str, other: str) -> bool:
    """Whether the names say that both cameras are on the same wrist, or that both view the scene."""
    (mount, side), (other_mount, other_side) = _mount(name.lower()), _mount(other.lower())
    return bool(mount) and mount == other_mount and (side == other_side or not (side and other_side))


def _mount(name: str) -> tuple[str, str]:
    if _WRIST.search(name):
        return "wrist", side[0] if (side := _SIDE.search(name)) else ""
    return "scene" if _SCENE.search(name) else "", ""
