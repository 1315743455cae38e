"""Works out a run's `Embodiment` from its simulator and demonstrations, unless it has one from before."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from mmrl.config.robot import Embodiment, RobotConfig, Scale
from mmrl.config.schema import Config
from mmrl.config.stages import plan_stages
from mmrl.data.loading import Splits, with_demonstrations
from mmrl.envs.pools import EnvPools
from mmrl.envs.wrapper import Robot
from mmrl.errors import InputError, suggest
from mmrl.log import log
from mmrl.robots.conventions import cameras_of, state_of
from mmrl.robots.embodiment.checks import (
    Shown,
    check_export,
    check_fit,
    check_pairing,
    check_scale,
    check_sizes,
    warn_of_doubts,
)
from mmrl.robots.embodiment.scales import with_scales
from mmrl.robots.envs.recording import load_recorded, record_expert, save_recorded
from mmrl.robots.envs.reference import Probe, probe, probe_again
from mmrl.robots.policy.exports import read_robot, robot_folder
from mmrl.seeds import sample
from mmrl.types import Observation, Task, Text

_UNSCALED = Scale(centre=[], radius=[])


def settle(config: Config, splits: Splits, envs: EnvPools, keep: Path | None = None) -> tuple[Config, Splits]:
    """The recipe with `robot.embodiment` filled in, and the tasks with their demonstrations. Others pass through.

    An expert's demonstrations are kept in the file `keep`, and read from it if it is there.
    """
    robot, offered = config.robot, envs.spec.robot
    check_pairing(config, splits, offered)
    if robot.head is None or not (splits.train or splits.eval):
        return config, splits
    known = robot.embodiment or _from_export(config)
    seen = _first_sight(envs, splits, known)
    if splits.train:
        splits = _with_expert(with_demonstrations(splits, config), config, envs, keep)
    cameras = known.cameras if known else _cameras(robot, seen, [*splits.train, *splits.imitated])
    train, imitated = ([_fitted(t, robot, cameras, seen) for t in own] for own in (splits.train, splits.imitated))
    shown = {task: task.trajectory for task in [*train, *imitated] if task.trajectory}
    state_size, move_size = _sizes(known, offered, seen, shown)
    check_sizes(state_size, move_size, shown)
    embodiment = known or _embodiment(config, cameras, state_size, offered, seen, shown)
    check_fit(embodiment, offered, shown)
    robot = robot.model_copy(update={"embodiment": embodiment})
    if config.robot.embodiment is None:  # a run that has begun keeps its scale
        check_scale(robot, shown)
    warn_of_doubts(robot, offered, seen, shown, splits.train)
    renamed = dict(zip(splits.train, train, strict=True))
    weights = [(weight, [renamed[task] for task in tasks]) for weight, tasks in splits.weights]
    return config.model_copy(update={"robot": robot}), replace(splits, train=train, weights=weights, imitated=imitated)


def _from_export(config: Config) -> Embodiment | None:
    if (exported := read_robot(robot_folder(config.model))) is None:
        return None
    check_export(exported, config)
    return exported.embodiment


def _first_sight(envs: EnvPools, splits: Splits, known: Embodiment | None) -> Probe | None:
    if (task := next((task for task in [*splits.train, *splits.eval] if task.env == "live"), None)) is None:
        return None
    if known and known.reference:
        # Only demonstrations are compared with the task itself, and an evaluation has none.
        return probe_again(envs, task, known.reference, any_task=not splits.train)
    return probe(envs, task)


def _with_expert(splits: Splits, config: Config, envs: EnvPools, keep: Path | None) -> Splits:
    needed = any(plan.config.algorithm.needs_demonstrations for plan in plan_stages(config))
    if splits.imitated and not needed:
        log.warning("No stage imitates data.demonstrations. Add one of sft, or set algorithm.sft=constant.")
    if not needed or any(task.trajectory for task in [*splits.train, *splits.imitated]):
        return splits
    tasks = sample(splits.train, config.robot.expert_episodes, "expert", config.run.seed)
    if keep and keep.exists():
        return replace(splits, imitated=load_recorded(keep, tasks))
    shown = record_expert(envs, tasks, config.robot.chunk)
    if keep:
        save_recorded(keep, shown)
    return replace(splits, imitated=shown)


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


def _sizes(known: Embodiment | None, offered: Robot | None, seen: Probe | None, shown: Shown) -> tuple[int, int]:
    """The number of values in a state, and in a move."""
    if known:
        return known.state_size, len(known.low)
    if offered and seen:
        return len(state_of(seen.before)), len(offered.low)
    first = next(iter(shown.values()))  # a task that is not played is a demonstration
    return first.states.shape[1], len(offered.low) if offered else first.moves.shape[1]


def _embodiment(
    config: Config, cameras: list[str], state_size: int, offered: Robot | None, seen: Probe | None, shown: Shown
) -> Embodiment:
    robot, opened = config.robot, offered.gripper_open if offered else None
    if robot.gripper != "continuous" and opened is None:
        raise InputError(f"robot.gripper is {robot.gripper}, which needs an environment that sets gripper_open.")
    if max(robot.proprioception or [-1]) >= state_size:
        raise InputError(f"robot.proprioception counts from 0, and the robot's state has {state_size} values.")
    if offered:
        low, high = list(offered.low), list(offered.high)
    else:
        low, high = np.quantile(np.concatenate([own.moves for own in shown.values()]), [0, 1], axis=0).tolist()
    unscaled = Embodiment(
        cameras=cameras,
        state_size=state_size,
        state=_UNSCALED,
        actions=_UNSCALED,
        low=low,
        high=high,
        gripper_open=opened,
        max_pixels=config.data.max_pixels,
        reference=seen.reference if seen else None,
    )
    return with_scales(unscaled, config, list(shown.values()))
