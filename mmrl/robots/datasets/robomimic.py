"""robomimic's layout, data/demo_N/{actions,obs}, which LIBERO uses with other names for the observations."""

import re
import shlex
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mmrl.errors import InputError, Problem, parse_object
from mmrl.robots.datasets.episodes import REMEDY, NoObservations, RawEpisode, choose_split, to_tasks
from mmrl.robots.datasets.hdf5 import Node
from mmrl.types import Orientation, Task

_CAMERA = re.compile(r"(?:robot0_)?(.+)_(?:image|rgb)")
_ARM = re.compile(r"(robot\d+(?:_left|_right)?)_eef_pos")
_LIBERO_STATE = ("ee_pos", "ee_ori", "gripper_states")


def read_robomimic(root: Node, split: str | None, source: str) -> Iterator[Task | Problem]:
    path, names = root.file.path, root.names("data")
    data = root.find("data") or root
    if not any(data.may_hold(f"{name}/obs", _is_observation) for name in names):
        raise NoObservations(f"{path} has no images or robot states, which a policy needs. {_adding_images(data)}")
    wanted = set(names)
    if mask := (yield from choose_split(split, root.names("mask"), path.name)):
        wanted = set(root.texts(f"mask/{mask}"))
        if wanted.isdisjoint(names):
            raise InputError(f"{path.name}: the mask {mask} names none of its episodes. Choose another.")
        if absent := wanted.difference(names):
            message = f"the mask {mask} names {len(absent):,} episodes that are not there, such as {min(absent)}."
            yield Problem(f"{path.name}: {message}", "warning")
    listed = ((row, name, partial(_episode, data, name)) for row, name in enumerate(names, 1) if name in wanted)
    yield from to_tasks(listed, path.name, path.stem, source)


def _is_observation(key: str) -> bool:
    return bool(_CAMERA.fullmatch(key) or _ARM.fullmatch(key) or key in _LIBERO_STATE)


def _episode(data: Node, name: str) -> RawEpisode:
    demo = data.find(name)
    if demo is None or (seen := demo.find("obs")) is None:
        raise InputError(f"it has no observations. {REMEDY}")
    keys = seen.names()
    named = {match[1]: key for key in keys if (match := _CAMERA.fullmatch(key))}
    cameras = {camera: frames for camera, key in named.items() if (frames := seen.frames(key)) is not None}
    state, instruction = _state(seen, keys), _instruction(data, demo)
    libero = any(key.endswith("_rgb") for key in named.values())
    warnings = []
    if not cameras:
        warnings.append(f"it has no camera images. {_adding_images(data)}")
    if (width := sum(piece[:1].size for piece in state.values())) not in (8, 16):
        warnings.append(f"its state has {width} values, not 8 an arm (position, orientation and two fingers).")
    if libero and not instruction:
        warnings.append("it has no instruction. Copy the attribute problem_info of `data` from LIBERO's own file.")
    return RawEpisode(demo.numbers("actions"), state, cameras, _orientation(data, libero), instruction, warnings)


def _state(seen: Node, keys: list[str]) -> dict[str, NDArray[Any]]:
    arms = [match[1] for key in keys if (match := _ARM.fullmatch(key))]
    wanted = [f"{arm}_{piece}" for arm in arms for piece in ("eef_pos", "eef_quat", "gripper_qpos")] or _LIBERO_STATE
    found = {key: values for key in wanted if (values := seen.numbers(key)) is not None}
    return {key: _axis_angles(values) if key.endswith("_quat") else values for key, values in found.items()}


def _axis_angles(quaternions: NDArray[Any]) -> NDArray[Any]:
    """Converts (x, y, z, w) to axis-angle. As in LIBERO it runs to 2 pi, so it is smooth where a hand points down."""
    if quaternions.shape[1:] != (4,):
        raise InputError(f"its quaternions do not have 4 values. {REMEDY}")
    cosine = quaternions[:, 3:].astype(np.float64).clip(-1, 1)
    sine = np.sqrt(1 - cosine**2)
    angles = quaternions[:, :3] * 2 * np.arccos(cosine) / np.where(sine == 0, np.inf, sine)
    return np.where(np.isfinite(quaternions[:, 3:]), angles, np.nan)


def _orientation(data: Node, libero: bool) -> Orientation:
    """Which way up the frames are. robomimic turns them upright, and LIBERO by default keeps OpenGL's row order."""
    convention = data.attribute("macros_image_convention") or ("opengl" if libero else "opencv")
    return "upside_down" if convention == "opengl" else "upright"


def _instruction(data: Node, demo: Node) -> str:
    for node, attribute, key in ((data, "problem_info", "language_instruction"), (demo, "ep_meta", "lang")):
        if (text := node.attribute(attribute)) and (words := parse_object(text, f"`{attribute}`").get(key)):
            return "".join(words).strip().strip('"')  # LIBERO's may be a list, and in quotes
    return ""


def _adding_images(data: Node) -> str:
    path = shlex.quote(str(data.file.path))
    if data.attribute("problem_info"):
        return f"In LIBERO's folder, run:\n  python scripts/create_dataset.py --demo-file {path} --use-camera-obs"
    commands = [] if data.attribute("env_args") else [f"conversion.convert_robosuite --dataset {path}"]
    commands.append(
        f"dataset_states_to_obs --dataset {path} --output_name image.hdf5 --done_mode 2 "
        "--camera_names agentview robot0_eye_in_hand --camera_height 84 --camera_width 84"
    )
    return "Add them with robomimic:" + "".join(f"\n  python -m robomimic.scripts.{line}" for line in commands)
