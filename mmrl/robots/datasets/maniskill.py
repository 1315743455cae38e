"""ManiSkill's layout: traj_N/{actions,obs} in an HDF5 file, described by the JSON file beside it."""

import shlex
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from mmrl.errors import InputError, Problem
from mmrl.robots.datasets.episodes import NoObservations, RawEpisode, choose_split, to_tasks
from mmrl.robots.datasets.files import explained, read_object
from mmrl.robots.datasets.hdf5 import Node
from mmrl.types import Task

_NEEDED = ("obs/extra/tcp_pose", "obs/agent/qpos")
_STATE = (*_NEEDED, "obs/extra/goal_pos")


def read_maniskill(root: Node, split: str | None, source: str) -> Iterator[Task | Problem]:
    path = root.file.path
    names = [name for name in root.names() if name.startswith("traj_")]
    if not any(root.may_hold(f"{name}/obs") for name in names):
        cause = "has no observations, or only the simulator's flat state, which a robot cannot see"
        raise NoObservations(f"{path} {cause}. {_adding_images(path)}")
    yield from choose_split(split, (), path.name)
    if (side := path.with_suffix(".json")).exists():
        described = _described(side)
    else:
        described = {}
        yield Problem(f"{path.name}: {side.name} is not beside it, so its control mode is not known.", "warning")
    if absent := described.keys() - names:
        message = f"{side.name} lists {len(absent):,} episodes that are not there, such as {min(absent)}."
        yield Problem(f"{path.name}: {message}", "warning")
    failed = {name: None for name in names if _failed(root, name, described.get(name, {}))}
    if len(failed) == len(names):
        raise InputError(f"{path}: every episode failed at its task. Record or download successful ones.")
    if failed:
        message = f"{len(failed):,} of {len(names):,} episodes failed, such as {next(iter(failed))}, and are left out."
        yield Problem(f"{path.name}: {message}", "warning")
    listed = (
        (row, name, partial(_episode, root, name, described.get(name, {})))
        for row, name in enumerate(names, start=1)
        if name not in failed
    )
    yield from to_tasks(listed, path.name, path.stem, source)


def _described(path: Path) -> dict[str, dict[str, Any]]:
    with explained(path):
        side = read_object(path)
        env_id = side.get("env_info", {}).get("env_id")
        return {
            f"traj_{episode['episode_id']}": {**episode.get("info", {}), **episode, "env_id": env_id}
            for episode in side["episodes"]
        }


def _failed(root: Node, name: str, described: Mapping[str, Any]) -> bool:
    if "success" in described:
        return not described["success"]
    try:
        success = root.numbers(f"{name}/success")
    except InputError:
        return False
    return success is not None and not success[-1:].all()


def _episode(root: Node, name: str, described: Mapping[str, Any]) -> RawEpisode:
    episode = root.find(name) or root
    state = {key: values for key in _STATE if (values := episode.numbers(key)) is not None}
    if missing := [key for key in _NEEDED if key not in state]:
        raise InputError(f"it has no `{missing[0]}`. Use a task with one arm, or convert the file to LeRobot.")
    cameras = {
        camera: frames
        for camera in episode.names("obs/sensor_data")
        if (frames := episode.frames(f"obs/sensor_data/{camera}/rgb")) is not None
    }
    warnings = [] if cameras else [f"it has no camera images. {_adding_images(root.file.path)}"]
    columns = {key: described[key] for key in ("env_id", "control_mode") if described.get(key)}
    return RawEpisode(episode.numbers("actions"), state, cameras, "upright", "", warnings, columns, ends_observed=True)


def _adding_images(path: Path) -> str:
    options = f"--traj-path {shlex.quote(str(path))} --use-first-env-state -o rgb --save-traj"
    return (
        "Add images with ManiSkill (and to change the controller, add for instance -c pd_ee_delta_pos):\n"
        f"  python -m mani_skill.trajectory.replay_trajectory {options}"
    )
