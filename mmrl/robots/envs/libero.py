"""LIBERO's suites, by Liu and others. As a program, it renders a test frame."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from mmrl.envs.base import Transition
from mmrl.errors import InputError, suggest
from mmrl.robots.envs import libero_reference as reference
from mmrl.robots.envs.base import RobotEnv
from mmrl.robots.envs.libero_expert import EXPERTS
from mmrl.robots.envs.libero_files import download_assets, find_assets, gl_error, load_libero, load_suite
from mmrl.robots.envs.libero_scene import CAMERAS, Scene
from mmrl.robots.envs.options import check_counts, chosen_cameras
from mmrl.seeds import derive_seed, generator
from mmrl.types import Camera, Ending, RobotState, Task, Values

TIME_LIMITS = {"libero_spatial": 220, "libero_object": 280, "libero_goal": 300, "libero_10": 520, "libero_90": 400}


class _Start(NamedTuple):
    task: int  # its index in the suite
    seed: int  # of the furniture, and without a stored state also of the objects
    stored: int | None


class Libero(RobotEnv):
    """A LIBERO suite. A row with the column `trial` starts from a stored state, and any other from a random one."""

    low, high, gripper_open = (-1.0,) * 7, (1.0,) * 7, -1.0
    packages = ("hf_libero", "robosuite", "mujoco")

    def __init__(
        self,
        suite: str = "libero_goal",
        tasks: Sequence[int] | int | None = None,
        size: int = 256,
        cameras: Sequence[str] | None = None,
        shadows: bool = True,
        assets: str | Path | None = None,
        time_limit: int | None = None,
        kept_scenes: int = 3,
    ) -> None:
        """`shadows` covers reflections too. The simulators of the last `kept_scenes` tasks stay in memory."""
        check_counts(size=size, time_limit=time_limit, kept_scenes=kept_scenes)
        if suite not in TIME_LIMITS:
            raise InputError(f"LIBERO has no suite {suite}. {suggest(str(suite), TIME_LIMITS)}")
        self.time_limit = time_limit or TIME_LIMITS[suite]
        self._cameras, self._size, self._shadows = chosen_cameras(cameras, list(CAMERAS)), size, bool(shadows)
        self._name, self._suite, self._assets = suite, load_suite(suite), find_assets(assets)
        wanted = range(self._suite.n_tasks) if tasks is None else tasks if isinstance(tasks, list | tuple) else [tasks]
        self._tasks = [self._known(index, "the option tasks") for index in wanted]
        if not self._tasks:
            raise InputError("the option tasks is empty. Leave it out to have them all.")
        self.kept_scenes, self._prompted = kept_scenes, False
        self._scenes: dict[int, Scene] = {}
        comparable = reference.SCENE in ((suite, index) for index in self._tasks)
        self._enter(reference.SCENE[1] if comparable else self._tasks[0])
        self.warnings = reference.scene_warnings(self._scene) if comparable else reference.version_warnings()

    def scene_key(self, task: Task) -> int:
        return self._start_of(task).task

    def start(self, task: Task) -> None:
        index, seed, stored = self._start_of(task)
        self._enter(index)
        self._scene.start(seed, stored)
        self._prompted = bool(task.prompt.text.strip())

    def observe(self) -> list[Any]:
        frames = [Camera(self._scene.frame(name, self._size, self._shadows), name) for name in self._cameras]
        return [*frames, RobotState(self._scene.state()), *([] if self._prompted else [self._scene.instruction])]

    def move(self, values: Values) -> Transition:
        self._scene.move(values)
        return Transition(ending=Ending.SUCCESS if self._scene.solved else None)

    def solved_at_reset(self) -> bool:
        return self._scene.solved

    def expert(self) -> Any:
        expert = EXPERTS.get((self._name, self._index))
        return expert(self._scene.readings) if expert else None

    def close(self) -> None:
        while self._scenes:
            self._scenes.popitem()[1].close()

    def _start_of(self, task: Task) -> _Start:
        trial, named = (None if (own := task.columns.get(name)) == "" else own for name in ("trial", "task"))
        if trial is None:
            random = generator("libero", task.seed)
            turn, stored = int(random.integers(len(self._tasks))), None
        else:
            stored, turn = divmod(_whole(trial, "the column trial"), len(self._tasks))
        index = self._tasks[turn] if named is None else self._known(named, "the column task")
        if stored is None:
            return _Start(index, int(random.integers(1, 2**32)), None)
        # A stored state holds no furniture. Its layout is the same whichever other tasks are evaluated.
        return _Start(index, derive_seed("libero trial", self._name, index, stored) % 2**32, stored)

    def _enter(self, index: int) -> None:
        if index not in self._scenes:
            if len(self._scenes) >= self.kept_scenes:
                self._scenes.pop(next(iter(self._scenes))).close()
            self._scenes[index] = Scene(self._suite, index, self._assets)
        self._index, self._scene = index, self._scenes.pop(index)
        self._scenes[index] = self._scene  # last, as the most recent

    def _known(self, given: object, where: str) -> int:
        if (index := _whole(given, where)) >= self._suite.n_tasks:
            raise InputError(f"{where} has {index}. Give a task of {self._name}, 0 to {self._suite.n_tasks - 1}.")
        return index


def _whole(given: object, where: str) -> int:
    """Parses an index, which a table's reader may give as text or as a float."""
    if not (digits := str(given).strip().removesuffix(".0")).isdecimal():
        raise InputError(f"{where} has {given!r:.60}. Give a whole number, counting from 0.")
    return int(digits)


def _draw_empty_scene() -> None:
    load_libero()
    from robosuite.utils.binding_utils import MjRenderContextOffscreen, MjSim

    try:
        MjRenderContextOffscreen(MjSim.from_xml_string("<mujoco/>"), device_id=-1).render(64, 64, camera_id=-1)
    except Exception as error:  # MuJoCo and PyOpenGL have their own kinds
        raise gl_error(error) from None


def _main() -> None:
    parser = argparse.ArgumentParser(description="Render a test frame with LIBERO.")
    parser.add_argument("--without-assets", action="store_true", help="draw an empty scene")
    parser.add_argument("--download", action="store_true", help="download the assets first, about 420 MB")
    arguments = parser.parse_args()
    if arguments.download:
        download_assets()
    if arguments.without_assets:
        _draw_empty_scene()
    else:
        env = Libero()
        env.close()
        print(*env.warnings, sep="\n", end="\n" * bool(env.warnings))
    print("LIBERO drew a frame.")


if __name__ == "__main__":
    try:
        _main()
    except InputError as error:
        sys.exit(str(error))
