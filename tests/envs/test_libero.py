import os
import subprocess
import sys
from ctypes.util import find_library
from importlib.util import find_spec

import numpy as np
import pytest

from mmrl.errors import InputError, RunError
from mmrl.robots.envs import libero_files, libero_reference
from mmrl.robots.envs.libero import TIME_LIMITS, Libero
from mmrl.robots.envs.wrapper import RobotEnvWrapper
from mmrl.robots.observations import cameras_of, state_of
from mmrl.types import Action, Observation, Task
from tests.support.shared import SHARED

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not find_spec("libero"), reason="needs LIBERO")]

BOWL, STOVE = "put the bowl on the plate", "turn on the stove"
SETUP = r".*scripts/setup\.sh libero"


def task(seed=0, **columns):
    return Task("task", Observation(()), seed=seed, columns=columns)


def chunk(*move):
    return Action("", controls=np.tile(np.float32(move), (8, 1)))


@pytest.fixture(scope="module")
def assets():
    try:
        return libero_files.find_assets(folder if (folder := SHARED / "libero-assets").exists() else None)
    except InputError as error:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(str(error))


@pytest.fixture(scope="module")
def env(assets):
    env = Libero(tasks=[8, 7], size=64, assets=assets)
    yield env
    env.close()


@pytest.fixture
def host(env):
    return RobotEnvWrapper(env)


def test_experts_succeed(host):
    assert host.record(task(seed=1, task=6), 300)[0] == "put the cream cheese in the bowl"
    assert host.record(task(trial=0), 300)[0] == BOWL


def test_each_trial_has_a_layout_of_its_own_whichever_tasks_are_evaluated(env):
    def layout(**columns):
        env.start(own := task(**columns))
        assert env.scene_key(own) == env._index
        return tuple(env._scene._env.sim.data.get_body_xpos("flat_stove_1_main"))

    first = layout(trial=0)
    assert len({first, layout(trial=1), layout(trial=2)}) == 3
    assert layout(trial=1, task=8, seed=5) == first


def test_protocol(env, host):
    assert [TIME_LIMITS[f"libero_{name}"] for name in ("spatial", "object", "10", "90")] == [220, 280, 520, 400]
    assert (env.time_limit, env.gripper_open, len(env.low)) == (300, -1, 7)
    seen = host.reset(task(trial=5), False).observation
    assert (seen.text, list(cameras_of(seen)), env.expert()) == (STOVE, ["agentview", "eye_in_hand"], None)
    # The benchmark's own steps: a seed, reset, a stored state, and ten moves with the gripper open.
    plain = env._scene._env
    plain.seed(env._start_of(task(trial=5)).seed)
    plain.reset()
    plain.robots[0].gripper.current_action = np.zeros(1)
    plain.set_init_state(env._suite.get_task_init_states(7)[2])
    readings = [plain.step([0] * 6 + [-1])[0] for _ in range(10)][-1]
    *axis, cosine = readings["robot0_eef_quat"]
    turn = 2 * np.arccos(cosine) * np.array(axis) / np.linalg.norm(axis)
    assert state_of(seen) == pytest.approx([*readings["robot0_eef_pos"], *turn, *readings["robot0_gripper_qpos"]])
    assert np.array_equal(plain.sim.render(64, 64, camera_name="agentview")[::-1], env.observe()[0].source)


def test_an_episode_repeats_exactly_after_others(host):
    def roll_out(own):
        return host.reset(own, False).state, host.step(chunk(0.5, 0, -1, 0, 0, 0, 1), False).state

    first = [roll_out(task(seed=1, trial=0)), roll_out(task(seed=2**62, task=8))]
    roll_out(task(task=7))
    assert [roll_out(task(seed=2, trial="0")), roll_out(task(seed=2**62, task=8))] == first
    assert len({first[0][0], first[1][0], host.reset(task(seed=0, task=8), False).state}) == 3


def test_frame_is_upright_and_not_mirrored(env):
    env.start(task(trial=0))
    frame = env.observe()[0].source.astype(int)
    wood, dark = frame[..., 0] - frame[..., 2] > 15, frame.max(-1) < 50
    assert wood[:8].mean() < 0.2 < 0.9 < wood[-8:].mean()
    assert dark[24:48, :16].mean() > 0.7 > 0.1 > dark[24:48, -16:].mean()  # the cabinet is on the robot's right


def test_each_camera_is_rendered_once_a_chunk(env, host, monkeypatch):
    import mujoco

    frames = []
    monkeypatch.setattr(mujoco, "mjr_render", lambda draw=mujoco.mjr_render, **given: frames.append(draw(**given)))
    host.reset(task(trial=0), False)
    host.step(chunk(0, 0, 0, 0, 0, 0, -1), False)
    assert len(frames) == 4


def test_a_darker_picture_and_other_physics_are_doubted(env):
    assert env.warnings == []
    env.start(task(trial=0))
    model = env._scene._env.sim.model._model
    for values in (model.light_diffuse, model.actuator_gainprm):
        values *= 0.5
    try:
        picture, move = libero_reference.scene_warnings(env._scene)
    finally:
        for values in (model.light_diffuse, model.actuator_gainprm):
            values *= 2
    assert "mean colour" in picture
    assert "fixed move" in move


@pytest.mark.parametrize(("error", "reported"), [("RandomizationError", RunError), ("MemoryError", MemoryError)])
def test_a_reset_that_always_fails_ends(env, monkeypatch, error, reported):
    from robosuite.utils.errors import RandomizationError

    def fail():
        raise RandomizationError if error == "RandomizationError" else MemoryError

    monkeypatch.setattr(env._scenes[8]._env.env, "reset", fail)
    with pytest.raises(reported):
        env.start(task(trial=0))


@pytest.mark.parametrize(
    ("columns", "message"),
    [({"trial": 100}, "at most 50 trials"), ({"trial": -1}, "whole number"), ({"task": 10}, "0 to 9")],
)
def test_mistaken_rows_are_named(env, columns, message):
    with pytest.raises(InputError, match=message):
        env.start(task(**columns))


def test_another_suite_places_objects_on_furniture_and_keeps_few_simulators(assets, monkeypatch):
    monkeypatch.setitem(libero_reference.VERSIONS, "mujoco", "1.0")
    env = Libero("libero_spatial", tasks=[0], assets=assets, kept_scenes=1)
    assert "differently with mujoco" in env.warnings[0]
    bowls = []
    for own in (task(trial=0, task=7), task(seed=1, task=7)):
        env.start(own)
        bowls.append(env._scene.readings["akita_black_bowl_1_pos"])
    assert list(env._scenes) == [7]
    env.close()
    assert 0 < np.abs(bowls[0] - bowls[1]).max() < 0.05


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"suite": "libero_gaol"}, "Did you mean libero_goal"),
        ({"cameras": ["wrist"]}, "no camera wrist"),
        ({"tasks": [10]}, "0 to 9"),
        ({"tasks": []}, "is empty"),
    ],
)
def test_mistaken_options_are_named(assets, options, message):
    with pytest.raises(InputError, match=message):
        Libero(assets=assets, **options)


def test_missing_assets_are_named(tmp_path, monkeypatch):
    monkeypatch.setenv("MMRL_LIBERO_ASSETS", str(tmp_path))
    for _ in ("no folder", "no files"):
        with pytest.raises(InputError, match=f"assets are missing from {tmp_path}{SETUP}"):
            Libero()
        (tmp_path / "scenes").mkdir(exist_ok=True)


@pytest.mark.parametrize(
    ("finder", "named", "message"),
    [
        ("find_spec", "", "not installed"),
        ("find_library", "", "libOSMesa or libEGL"),
        ("find_library", "egl", "libEGL"),
    ],
)
def test_missing_software_is_named(monkeypatch, finder, named, message):
    monkeypatch.setenv("MUJOCO_GL", named)
    monkeypatch.setattr(libero_files, finder, lambda name: None)
    with pytest.raises(InputError, match=message + SETUP):
        libero_files.load_libero.__wrapped__()


@pytest.mark.skipif(not find_library("EGL"), reason="needs EGL")
def test_egl_draws_where_gpus_are_named_by_uuid():
    variables = {name: value for name, value in os.environ.items() if not name.startswith(("MUJOCO_", "PYOPENGL_"))}
    variables |= {"MUJOCO_GL": "egl", "CUDA_VISIBLE_DEVICES": "GPU-1234abcd"}
    command = [sys.executable, "-m", "mmrl.robots.envs.libero", "--without-assets"]
    assert "drew a frame" in subprocess.check_output(command, env=variables, text=True)
