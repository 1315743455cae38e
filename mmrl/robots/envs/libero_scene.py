"""The simulator of one of LIBERO's tasks."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from mmrl.errors import InputError, RunError
from mmrl.robots.envs.libero_files import assets_error, gl_error, load_libero

CAMERAS = {"agentview": "agentview", "eye_in_hand": "robot0_eye_in_hand"}
_SETTLING, _IDLE = 10, (0, 0, 0, 0, 0, 0, -1)
_PLACEMENT_TRIES = 20


class Scene:
    """One LIBERO task's MuJoCo simulation."""

    def __init__(self, suite: Any, index: int, assets: Path) -> None:
        self._suite, self._index = suite, index
        self.instruction: str = suite.get_task(index).language
        self.readings: dict[str, Any] = {}
        core = load_libero()
        core._assets_path_cache = str(assets)  # the only way to name a folder
        file = suite.get_task_bddl_file_path(index)
        try:
            with _seeded(0):
                self._env = core.envs.OffScreenRenderEnv(
                    bddl_file_name=file, use_camera_obs=False, hard_reset=False, ignore_done=True
                )
        except (FileNotFoundError, ValueError) as error:
            raise assets_error(assets, f'"{self.instruction}" cannot be built ({error})') from None
        except (ImportError, RuntimeError) as error:
            raise gl_error(error) from None

    def start(self, seed: int, stored: int | None = None) -> None:
        """Places the objects at random, or as in a stored state. The seed places the furniture either way."""
        if stored is not None and stored >= len(self._stored):
            raise InputError(
                f'its trial needs initial state {stored} of "{self.instruction}", and LIBERO stores '
                f"0 to {len(self._stored) - 1}. Run at most {len(self._stored)} trials for each task."
            )
        with _seeded(seed):
            self._place()
        if stored is not None:
            self._env.set_init_state(self._stored[stored])
        for _ in range(_SETTLING):
            self.move(_IDLE)

    def move(self, values: Any) -> None:
        self.readings, _, done, _ = self._env.step(np.array(values, float))
        self.solved = bool(done)

    def state(self) -> Any:
        from robosuite.utils.transform_utils import quat2axisangle

        place, turn, fingers = (self.readings[f"robot0_{name}"] for name in ("eef_pos", "eef_quat", "gripper_qpos"))
        return np.concatenate([place, quat2axisangle(turn.copy()), fingers])

    def frame(self, camera: str, size: int, shadows: bool = True) -> Any:
        """Renders an upright frame [size, size, 3]. OpenGL gives the bottom row first."""
        from mujoco import mjtRndFlag

        flags = self._take_gl().scn.flags
        flags[mjtRndFlag.mjRND_SHADOW] = flags[mjtRndFlag.mjRND_REFLECTION] = shadows
        return self._env.sim.render(width=size, height=size, camera_name=CAMERAS[camera])[::-1].copy()

    def close(self) -> None:
        self._take_gl()
        self._env.close()

    @cached_property
    def _stored(self) -> Any:
        return self._suite.get_task_init_states(self._index)

    def _place(self) -> None:
        """Places the objects in a few tries. LIBERO's own `reset` swallows every error and tries for ever."""
        from robosuite.utils.errors import RandomizationError

        for _ in range(_PLACEMENT_TRIES):
            self._forget()
            with suppress(RandomizationError):
                self._env.env.reset()
                return
        raise RunError(f'LIBERO found no room for the objects of "{self.instruction}". Start a run without that task.')

    def _forget(self) -> None:
        """Clears what only a hard reset would, which takes seconds."""
        self._env.robots[0].gripper.current_action = np.zeros(1)
        # What goes on a piece of furniture is placed as if that were still where its file has it.
        model = self._env.sim.model
        for fixture in self._env.env.fixtures_dict.values():
            body, written = model.body_name2id(fixture.root_body), fixture.get_obj()
            model.body_pos[body] = np.array(written.get("pos", "0 0 0").split(), float)
            model.body_quat[body] = np.array(written.get("quat", "1 0 0 0").split(), float)

    def _take_gl(self) -> Any:
        """Makes this scene's GL context current, since robosuite draws with and frees the last one used."""
        context = self._env.sim._render_context_offscreen
        context.gl_ctx.make_current()
        return context


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Seeds NumPy's global generator, which LIBERO draws from, for the length of the block."""
    before = np.random.get_state()
    np.random.seed(seed)
    try:
        yield
    finally:
        np.random.set_state(before)
