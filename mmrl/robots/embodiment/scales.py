"""Chooses the statistics that put a robot's states and moves into its policy's units."""

from collections.abc import Sequence

import numpy as np

from mmrl.config.robot import Embodiment, RobotConfig, Scale
from mmrl.config.schema import Config
from mmrl.errors import InputError
from mmrl.robots.conventions import between, by_quantiles, in_convention, proprioception
from mmrl.robots.policy.checkpoints import policy_kind
from mmrl.robots.policy.statistics import read_statistics
from mmrl.types import Trajectory

_LEAST_SPREAD = 0.1  # of the widest value of the state. One that the demonstrations hold still must not explode in RL


def with_scales(unscaled: Embodiment, config: Config, shown: Sequence[Trajectory]) -> Embodiment:
    """As `robot.statistics` says: a file's or the checkpoint's, or else from the demonstrations or the bounds."""
    robot = config.robot
    size = unscaled.state_size if robot.proprioception is None else len(robot.proprioception)
    if robot.statistics == "demonstrations" and not shown:
        raise InputError("robot.statistics is demonstrations, and the run has none. Set it to bounds.")
    stored = _stored(config.model.name, robot.statistics, size, len(unscaled.low))
    state, actions = stored or (_of_state(robot, size, shown), _of_moves(robot, unscaled, shown))
    return unscaled.model_copy(update={"state": state, "actions": actions})


def _stored(model: str, setting: str, state_size: int, move_size: int) -> tuple[Scale, Scale] | None:
    if setting in ("demonstrations", "bounds"):
        return None
    found = read_statistics(model, None if setting == "auto" else setting, state_size, move_size)
    if found is None and policy_kind(model):
        raise InputError(
            f"{model} comes with no statistics, and would move wrongly with any but those that it was trained with. "
            "Name their file in robot.statistics. To fit it to a new robot, set that to demonstrations."
        )
    return found


def _of_state(robot: RobotConfig, size: int, shown: Sequence[Trajectory]) -> Scale:
    if not shown:
        return Scale(centre=[0.0] * size, radius=[1.0] * size)
    scale = by_quantiles(proprioception(np.concatenate([own.states for own in shown]), robot))
    least = _LEAST_SPREAD * max(scale.radius, default=0) or 1.0
    return Scale(centre=scale.centre, radius=[max(radius, least) for radius in scale.radius])


def _of_moves(robot: RobotConfig, unscaled: Embodiment, shown: Sequence[Trajectory]) -> Scale:
    if shown and robot.statistics != "bounds":
        moves = [own.moves if own.orientation is None else in_convention(own.moves, robot, unscaled) for own in shown]
        scale = by_quantiles(np.concatenate(moves))
    else:
        bounds = in_convention(np.array([unscaled.low, unscaled.high], np.float32), robot, unscaled)
        scale = between(*np.sort(bounds, axis=0))
    if robot.gripper == "continuous":
        return scale
    return Scale(centre=[*scale.centre[:-1], 0], radius=[*scale.radius[:-1], 1])  # any other is not normalised
