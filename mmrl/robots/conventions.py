"""Between a robot's world and its policy's: which way up the cameras are, and the units of states and moves."""

from typing import Any

import numpy as np
from PIL.Image import Transpose

from mmrl.config.robot import Embodiment, RobotConfig, Scale
from mmrl.errors import InputError, suggest
from mmrl.modalities.image import load_image, png_bytes
from mmrl.types import Camera, ImageSource, Observation, Orientation, RobotState, Values

_LONGEST_TAIL = 2  # times the range between the quantiles, so that no normalised value passes 5
ORIENTATIONS: dict[Orientation, tuple[bool, bool]] = {  # whether columns, and rows, are reversed
    "upright": (False, False),
    "mirrored": (True, False),
    "upside_down": (False, True),
    "half_turn": (True, True),
}


def reoriented(source: ImageSource, old: Orientation, new: Orientation) -> bytes:
    if old == new and isinstance(source, bytes):
        return source
    image, flips = load_image(source), (Transpose.FLIP_LEFT_RIGHT, Transpose.FLIP_TOP_BOTTOM)
    for flip, before, after in zip(flips, ORIENTATIONS[old], ORIENTATIONS[new], strict=True):
        image = image if before == after else image.transpose(flip)
    return png_bytes(image)


def cameras_of(observation: Observation) -> dict[str, Camera]:
    """A plain image counts as a camera with the default name."""
    cameras = [image if isinstance(image, Camera) else Camera(image.source) for image in observation.images]
    if len(named := {camera.name: camera for camera in cameras}) < len(cameras):
        raise InputError("two cameras have the same name. Give each its own, as in mmrl.Camera(pixels, 'wrist').")
    return named


def state_of(observation: Observation) -> Values:
    states = [part.values for part in observation.parts if isinstance(part, RobotState)]
    return np.concatenate([np.zeros(0, np.float32), *states])


def as_seen(observation: Observation, robot: RobotConfig, orientation: Orientation = "upright") -> Observation:
    """The policy's cameras in its order and orientation, then the instruction and the state."""
    embodiment, cameras = robot.settled, cameras_of(observation)
    for name in embodiment.cameras:
        if name not in cameras:
            others = suggest(name, cameras) if cameras else "It has none."
            raise InputError(f"the policy needs the camera {name}, which the observation lacks. {others}")
    if len(state := state_of(observation)) != embodiment.state_size:
        raise InputError(f"the RobotState has {len(state)} values, and the policy's robot has {embodiment.state_size}.")
    frames = (Camera(reoriented(cameras[n].source, orientation, robot.orientation), n) for n in embodiment.cameras)
    texts = (part for part in observation.parts if not isinstance(part, RobotState) and part not in observation.images)
    return Observation((*frames, *texts, RobotState(state)))


def proprioception(states: Values, robot: RobotConfig) -> Values:
    """The values of states [..., values] that the policy is given."""
    return states if robot.proprioception is None else states[..., robot.proprioception]


# Units


def normalised(values: Values, scale: Scale) -> Values:
    radius, centred = np.array(scale.radius), values - np.array(scale.centre)
    return np.asarray(np.divide(centred, radius, out=np.zeros_like(centred), where=radius > 0), np.float32)


def between(low: Any, high: Any) -> Scale:
    """Takes `low` to -1 and `high` to 1."""
    low, high = np.asarray(low, np.float64), np.asarray(high, np.float64)
    return Scale(centre=((low + high) / 2).tolist(), radius=((high - low) / 2).tolist())


def by_quantiles(values: Values) -> Scale:
    """OpenVLA's scale, which takes the 1% and 99% quantiles to -1 and 1.

    A value that rests and is seldom used goes by its extremes, since its quantiles span only the jitter of its rest.
    """
    least, low, high, most = np.quantile(values, [0, 0.01, 0.99, 1], axis=0)
    rests = np.maximum(most - high, low - least) > _LONGEST_TAIL * (high - low)
    return between(np.where(rests, least, low), np.where(rests, most, high))


def _gripper(embodiment: Embodiment) -> tuple[float, float]:
    """What opens it, and what closes it."""
    low, high = embodiment.low[-1], embodiment.high[-1]
    return (low, high) if np.isclose(embodiment.gripper_open or 0, low) else (high, low)


def in_convention(moves: Values, robot: RobotConfig, embodiment: Embodiment) -> Values:
    """Moves [..., values] with the gripper as the policy writes it."""
    if robot.gripper != "open_is_1":
        return moves
    opened, closed = _gripper(embodiment)
    return np.concatenate([moves[..., :-1], (moves[..., -1:] - closed) / (opened - closed)], axis=-1)


def to_chunk(moves: Values, robot: RobotConfig, converted: bool = False) -> Values:
    """The robot's moves in the policy's units. `converted` ones have its gripper convention already."""
    return normalised(moves if converted else in_convention(moves, robot, robot.settled), robot.settled.actions)


def to_controls(chunk: Values, robot: RobotConfig) -> Values:
    """A chunk [moves, values] in the robot's own units and bounds."""
    embodiment = robot.settled
    moves = (chunk * embodiment.actions.radius + embodiment.actions.centre).astype(np.float32)
    if robot.gripper != "continuous":
        opened, closed = _gripper(embodiment)
        middle = (opened + closed) / 2
        opening = moves[:, -1] - 0.5 if robot.gripper == "open_is_1" else (moves[:, -1] - middle) * (opened - middle)
        moves[:, -1] = middle + np.sign(opening) * (opened - middle)
    return moves.clip(*np.array([embodiment.low, embodiment.high], np.float32))
