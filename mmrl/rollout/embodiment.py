"""Before a robot's policy is built: gathers its demonstrations, and settles its cameras, units and conventions."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from mmrl.config.robot import Embodiment, RobotConfig, Scale
from mmrl.config.schema import Config
from mmrl.config.stages import plan_stages
from mmrl.data.loading import Splits, with_demonstrations
from mmrl.envs.host import Robot
from mmrl.envs.robots.recording import load_recorded, record_expert, save_recorded
from mmrl.envs.robots.reference import Probe, compare_orientation, probe, warn_of_change
from mmrl.envs.worlds import Worlds
from mmrl.errors import InputError, suggest
from mmrl.log import log
from mmrl.modalities.robot import between, by_quantiles, cameras_of, in_convention, proprioception, state_of
from mmrl.models.robot.exports import read_robot
from mmrl.models.robot.pretrained import policy_kind
from mmrl.models.robot.statistics import read_statistics
from mmrl.seeds import sample
from mmrl.types import Observation, Task, Text, Trajectory

_LEAST_SPREAD = 0.1  # of the widest value of the state. One that the demonstrations hold still must not explode in RL
_ANEW = ("recorded_cameras", "expert_episodes", "embodiment")  # keys that may differ from an export's


def settle(config: Config, splits: Splits, worlds: Worlds, keep: Path | None = None) -> tuple[Config, Splits]:
    """The recipe with `robot.embodiment` filled in, and the tasks with their demonstrations. Others pass through.

    An expert's demonstrations are kept in the file `keep`, and read from it if it is there.
    """
    robot, offered = config.robot, worlds.offer.robot
    _check_pairing(config, splits, offered)
    if robot.head is None or not (splits.train or splits.eval):
        return config, splits
    live = [task for task in [*splits.train, *splits.eval] if task.env == "live"]
    seen = probe(worlds, live[0]) if live else None
    if splits.train:
        splits = _with_expert(with_demonstrations(splits, config), config, worlds, keep)
    embodiment = robot.embodiment or _from_export(config)
    cameras = embodiment.cameras if embodiment else _cameras(robot, seen, [*splits.train, *splits.imitated])
    train, imitated = ([_fitted(t, robot, cameras, seen) for t in own] for own in (splits.train, splits.imitated))
    shown = {task: task.trajectory for task in [*train, *imitated] if task.trajectory}
    if embodiment is None:
        embodiment = _embodiment(config, cameras, offered, seen, shown)
    elif seen and embodiment.reference:
        warn_of_change(embodiment.reference, worlds)
    _check_fit(embodiment, offered, shown)
    robot = robot.model_copy(update={"embodiment": embodiment})
    _warn(robot, offered, seen, shown, splits.train)
    renamed = dict(zip(splits.train, train, strict=True))
    weights = [(weight, [renamed[task] for task in tasks]) for weight, tasks in splits.weights]
    return config.model_copy(update={"robot": robot}), Splits(train, splits.eval, weights, imitated)


def _check_pairing(config: Config, splits: Splits, offered: Robot | None) -> None:
    tasks = [*splits.train, *splits.eval, *splits.imitated]
    if config.robot.head is None and (offered or any(task.trajectory for task in tasks)):
        raise InputError("A robot's moves are not text. Set robot.head, to gaussian for example.")
    if config.robot.head and config.env.name and not offered:
        raise InputError(f"robot.head needs a robot, and {config.env.name} is no subclass of mmrl.RobotEnv.")
    for task in tasks if config.robot.head else []:
        if task.env not in ("live", "shown"):
            raise InputError(f"{task.name}: robot.head needs a robot. Set env, or give a robot's demonstrations.")


def _with_expert(splits: Splits, config: Config, worlds: Worlds, keep: Path | None) -> Splits:
    needed = any(plan.config.algorithm.needs_demonstrations for plan in plan_stages(config))
    if splits.imitated and not needed:
        log.warning("No stage imitates data.demonstrations. Add one of sft, or set algorithm.sft=constant.")
    if not needed or any(task.trajectory for task in [*splits.train, *splits.imitated]):
        return splits
    tasks = sample(splits.train, config.robot.expert_episodes, "expert", config.run.seed)
    if keep and keep.exists():
        return replace(splits, imitated=load_recorded(keep, tasks))
    shown = record_expert(worlds, tasks, config.robot.chunk)
    if keep:
        save_recorded(keep, shown)
    return replace(splits, imitated=shown)


def _from_export(config: Config) -> Embodiment | None:
    if (exported := read_robot(Path(config.model.name))) is None:
        return None
    robot, embodiment = config.robot, exported.settled
    inherited = {"cameras": embodiment.cameras, "statistics": "auto", "residual": exported.residual or robot.residual}
    pairs = {
        f"robot.{key}": (getattr(exported, key), getattr(robot, key))
        for key in type(robot).model_fields
        if key not in _ANEW
        and getattr(robot, key) != inherited.get(key, ...)
        and (key, robot.cameras) != ("cameras", None)
    }
    for key, (was, now) in (pairs | {"data.max_pixels": (embodiment.max_pixels, config.data.max_pixels)}).items():
        if was != now:
            raise InputError(f"model.name was trained with {key}={was}, and this recipe has {now}. Set it back.")
    return exported.embodiment


def _cameras(robot: RobotConfig, seen: Probe | None, tasks: Sequence[Task]) -> list[str]:
    if robot.cameras is not None:
        return robot.cameras
    if seen:
        return list(cameras_of(seen.before))
    return robot.recorded_cameras or next(list(task.trajectory.cameras) for task in tasks if task.trajectory)


def _fitted(task: Task, robot: RobotConfig, cameras: list[str], seen: Probe | None) -> Task:
    """A demonstration with the policy's names for its cameras, and the simulator's instruction if it has none."""
    if (trajectory := task.trajectory) is None:
        return task
    if len(recorded := robot.recorded_cameras or cameras) != len(cameras):
        raise InputError(f"robot.recorded_cameras must give a name for each of the cameras {cameras}.")
    for name in recorded:
        if name not in trajectory.cameras:
            others = suggest(name, trajectory.cameras) if trajectory.cameras else "It has none."
            raise InputError(f"{task.name} has no camera {name}. {others} Set robot.recorded_cameras or robot.cameras.")
    frames = {own: trajectory.cameras[name] for own, name in zip(cameras, recorded, strict=True)}
    prompt = task.prompt if task.prompt.text or not seen else Observation((Text(seen.instruction),))
    return replace(task, prompt=prompt, trajectory=replace(trajectory, cameras=frames))


def _embodiment(
    config: Config, cameras: list[str], offered: Robot | None, seen: Probe | None, shown: dict[Task, Trajectory]
) -> Embodiment:
    robot, first = config.robot, next(iter(shown.values()), None)
    opened = offered and offered.gripper_open
    if robot.gripper != "continuous" and opened is None:
        raise InputError(f"robot.gripper is {robot.gripper}, which needs an environment that sets gripper_open.")
    size = len(state_of(seen.before)) if seen else first.states.shape[1] if first else 0
    if max(robot.proprioception or [-1]) >= size:
        raise InputError(f"robot.proprioception counts from 0, and the robot's state has {size} values.")
    _check_sizes(size, len(offered.low) if offered else first.moves.shape[1] if first else 0, shown)
    if offered:
        low, high = list(offered.low), list(offered.high)
    else:
        low, high = np.quantile(np.concatenate([own.moves for own in shown.values()]), [0, 1], axis=0).tolist()
    unscaled = Scale(centre=[], radius=[])
    draft = Embodiment(cameras=cameras, state_size=size, state=unscaled, actions=unscaled, low=low, high=high)
    draft = draft.model_copy(
        update={"gripper_open": opened, "max_pixels": config.data.max_pixels, "reference": seen and seen.reference}
    )
    state, actions = _scales(config, draft, list(shown.values()))
    return draft.model_copy(update={"state": state, "actions": actions})


def _scales(config: Config, draft: Embodiment, shown: Sequence[Trajectory]) -> tuple[Scale, Scale]:
    robot, name, setting = config.robot, config.model.name, config.robot.statistics
    size = draft.state_size if robot.proprioception is None else len(robot.proprioception)
    if setting not in ("demonstrations", "bounds"):
        if found := read_statistics(name, None if setting == "auto" else setting, size, len(draft.low)):
            return found
        if policy_kind(name):
            raise InputError(
                f"{name} comes with no statistics, and would move wrongly with any but those that it was trained with. "
                "Name their file in robot.statistics. To fit it to a new robot, set that to demonstrations."
            )
    if setting == "demonstrations" and not shown:
        raise InputError("robot.statistics is demonstrations, and the run has none. Set it to bounds.")
    state = Scale(centre=[0.0] * size, radius=[1.0] * size)
    actions = between(*np.sort(in_convention(np.array([draft.low, draft.high], np.float32), robot, draft), axis=0))
    if shown:
        state = by_quantiles(proprioception(np.concatenate([own.states for own in shown]), robot))
        least = _LEAST_SPREAD * max(state.radius, default=0) or 1.0
        state = Scale(centre=state.centre, radius=[max(radius, least) for radius in state.radius])
    if shown and setting != "bounds":
        moves = [own.moves if own.orientation is None else in_convention(own.moves, robot, draft) for own in shown]
        actions = by_quantiles(np.concatenate(moves))
    if robot.gripper != "continuous":  # which is not normalised
        actions = Scale(centre=[*actions.centre[:-1], 0], radius=[*actions.radius[:-1], 1])
    return state, actions


def _check_sizes(state: int, move: int, shown: dict[Task, Trajectory]) -> None:
    for task, own in shown.items():
        if (own.states.shape[1], own.moves.shape[1]) != (state, move):
            raise InputError(
                f"{task.name} has {own.states.shape[1]} values in a state and {own.moves.shape[1]} in a move, where "
                f"the robot has {state} and {move}. Give demonstrations of the same robot and control mode."
            )


def _check_fit(embodiment: Embodiment, offered: Robot | None, shown: dict[Task, Trajectory]) -> None:
    _check_sizes(embodiment.state_size, len(embodiment.low), shown)
    if offered and len(offered.low) != len(embodiment.low):
        raise InputError(f"The policy's moves have {len(embodiment.low)} values, and this robot's {len(offered.low)}.")
    for task, own in shown.items():
        if len(frozen := np.flatnonzero((np.ptp(own.moves, axis=0) > 0) & (np.array(embodiment.actions.radius) == 0))):
            raise InputError(
                f"{task.name} changes value {frozen[0]} of a move, which this policy's statistics hold fixed."
            )
    if offered and embodiment.gripper_open not in (None, offered.gripper_open):
        raise InputError(f"The policy opens a gripper with {embodiment.gripper_open:g}, and this robot does not.")


def _warn(
    robot: RobotConfig, offered: Robot | None, seen: Probe | None, shown: dict[Task, Trajectory], tasks: Sequence[Task]
) -> None:
    for doubt in offered.doubts if offered else ():
        log.warning(doubt)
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
