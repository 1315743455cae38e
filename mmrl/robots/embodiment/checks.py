"""Finds where a recipe, its robot, its demonstrations and its starting policy do not fit one another."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from mmrl.config.robot import Embodiment, RobotConfig
from mmrl.config.schema import Config
from mmrl.data.loading import Splits
from mmrl.envs.wrapper import Robot
from mmrl.errors import InputError
from mmrl.log import log
from mmrl.robots.conventions import to_chunk
from mmrl.robots.envs.reference import Probe, compare_orientation
from mmrl.types import Task, Trajectory

Shown = Mapping[Task, Trajectory]

_ANEW = ("recorded_cameras", "expert_episodes", "embodiment")  # keys that may differ from an export's
_FARTHEST = 30  # a press at one step in 900 is this many deviations from the mean


def check_pairing(config: Config, splits: Splits, offered: Robot | None) -> None:
    tasks = [*splits.train, *splits.eval, *splits.imitated]
    if config.robot.head is None and (offered or any(task.trajectory for task in tasks)):
        raise InputError("A robot's moves are not text. Set robot.head, to gaussian for example.")
    if config.robot.head and config.env.name and not offered:
        raise InputError(f"robot.head needs a robot, and {config.env.name} is no subclass of mmrl.RobotEnv.")
    for task in tasks if config.robot.head else []:
        if task.env not in ("live", "shown"):
            raise InputError(f"{task.name}: robot.head needs a robot. Set env, or give a robot's demonstrations.")


def check_export(exported: RobotConfig, config: Config) -> None:
    """A recipe that goes on from an export must keep what its weights assume."""
    robot, embodiment, free = config.robot, exported.settled, set(_ANEW)
    if robot.cameras in (None, embodiment.cameras):
        free.add("cameras")
    if robot.statistics == "auto" or Path(robot.statistics).name == Path(exported.statistics).name:  # kept by name
        free.add("statistics")
    if not exported.residual:  # one may be added
        free.add("residual")
    was = dict(exported) | {"cameras": embodiment.cameras}
    pairs = {f"robot.{key}": (was[key], now) for key, now in robot if key not in free}
    pairs["data.max_pixels"] = embodiment.max_pixels, config.data.max_pixels
    for key, (then, now) in pairs.items():
        if then != now:
            raise InputError(f"model.name was trained with {key}={then}, and this recipe has {now}. Set it back.")


def check_sizes(state: int, move: int, shown: Shown) -> None:
    for task, own in shown.items():
        if (own.states.shape[1], own.moves.shape[1]) != (state, move):
            raise InputError(
                f"{task.name} has {own.states.shape[1]} values in a state and {own.moves.shape[1]} in a move, where "
                f"the robot has {state} and {move}. Give demonstrations of the same robot and control mode."
            )


def check_fit(embodiment: Embodiment, offered: Robot | None, shown: Shown) -> None:
    if offered and len(offered.low) != len(embodiment.low):
        raise InputError(f"The policy's moves have {len(embodiment.low)} values, and this robot's {len(offered.low)}.")
    for task, own in shown.items():
        if len(frozen := np.flatnonzero((np.ptp(own.moves, axis=0) > 0) & (np.array(embodiment.actions.radius) == 0))):
            raise InputError(
                f"{task.name} changes value {frozen[0]} of a move, which this policy's statistics hold fixed."
            )
    if offered and embodiment.gripper_open not in (None, offered.gripper_open):
        raise InputError(f"The policy opens a gripper with {embodiment.gripper_open:g}, and this robot does not.")


def check_scale(robot: RobotConfig, shown: Shown) -> None:
    """Refuses statistics from elsewhere that put a demonstrated move so far out that it would be all of the loss."""
    for task, own in shown.items():
        farthest = np.abs(to_chunk(own.moves, robot, converted=own.orientation is None)).max(axis=0)
        if farthest.max() > _FARTHEST:
            raise InputError(
                f"{task.name}: value {farthest.argmax()} of a move reaches {farthest.max():.0f} in the policy's units, "
                "which run from about -1 to 1, and would swamp the cloning loss. Check the demonstrations' units, or "
                "fit a new policy to them with robot.statistics=demonstrations."
            )


def warn_of_doubts(
    robot: RobotConfig, offered: Robot | None, seen: Probe | None, shown: Shown, tasks: Sequence[Task]
) -> None:
    for warning in offered.warnings if offered else ():
        log.warning(warning)
    embodiment = robot.settled
    if fixed := [str(index) for index, radius in enumerate(embodiment.actions.radius) if radius == 0]:
        log.info(f"The policy holds the value {', '.join(fixed)} of each move fixed, as its demonstrations did.")
    if (
        offered
        and embodiment.reference
        and not np.allclose([offered.low, offered.high], [embodiment.low, embodiment.high])
    ):
        log.warning("This robot's moves have other bounds than the policy was trained with. Check its control mode.")
    if "language" not in robot.reads and len({task.prompt.text for task in [*shown, *tasks]} - {""}) > 1:
        log.warning("The tasks have different instructions, and with robot.reads=[tower] the policy reads none.")
    if not (offered and seen and shown):
        return
    task, first = next(iter(shown.items()))
    if advice := compare_orientation(first, robot, seen.before):
        log.warning(f"{task.name}: {advice}")
    moves, reach = np.concatenate([own.moves for own in shown.values()]), np.subtract(offered.high, offered.low)
    if (outside := (abs(moves - moves.clip(offered.low, offered.high)) > 0.05 * reach).any(1).mean()) > 0.05:
        log.warning(f"{outside:.0%} of the demonstrations' moves are outside the robot's bounds. Check their units.")
    if offered.gripper_open is not None and robot.gripper != "open_is_1" and offered.low[-1] < 0 == moves[:, -1].min():
        log.warning("The demonstrations' gripper never goes below 0. If 1 opens it, set robot.gripper=open_is_1.")
