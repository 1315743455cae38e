import json
import os
import pickle
import random
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import av
import h5py
import numpy as np
import psutil
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mmrl.caches import BoundedCache
from mmrl.errors import InputError, Problem
from mmrl.modalities.image import load_image, png_bytes
from mmrl.robots.datasets import open_trajectories, parquet, video
from mmrl.types import Task
from tests.support.shared import shared_data
from tests.support.trajectories import (
    CODECS,
    make_demos,
    number_in,
    write_lerobot,
    write_libero,
    write_maniskill,
    write_robomimic,
    write_video,
)

WRITERS = {
    "robomimic": lambda folder, demos: write_robomimic(folder / "lift.hdf5", demos, compression="gzip"),
    "libero": lambda folder, demos: write_libero(folder / "lift.hdf5", demos),
    "maniskill": lambda folder, demos: write_maniskill(folder / "lift.h5", demos),
    "openpi": partial(write_lerobot, version="v2.0", openpi=True),
    "v2 videos": partial(write_lerobot, codec="h264"),
    "v3 images": partial(write_lerobot, version="v3.0"),
    "v3 videos": partial(write_lerobot, version="v3.0", codec="h264"),
}
FIRST_TABLE = "data/chunk-000/episode_000000.parquet"
FIRST_VIDEO = "videos/chunk-000/observation.images.agentview/episode_000000.mp4"
POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n"


def read(path):
    items = list(open_trajectories(str(path)))
    return [item for item in items if isinstance(item, Task)], [item for item in items if isinstance(item, Problem)]


def the_problem(path, level="error"):
    _, (problem,) = read(path)
    assert problem.level == level
    return problem


def numbers(task, camera="agentview"):
    return [number_in(frame) for frame in task.trajectory.cameras[camera]]


def edit_table(path, change):
    rows = pyarrow.parquet.read_table(path).to_pylist()
    change(rows)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)


def edit_info(folder, **changes):
    path = folder / "meta/info.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("layout", WRITERS)
@settings(derandomize=True, database=None, deadline=None, max_examples=5)
@given(lengths=st.lists(st.integers(1, 9), min_size=1, max_size=3), seed=st.integers(0, 99), words=st.text("aé 机"))
def test_what_is_written_is_read(tmp_path_factory, layout, lengths, seed, words):
    demos = make_demos(lengths, seed=seed)
    for demo in demos:
        demo.instruction = f"lift {words}."
    path = WRITERS[layout](tmp_path_factory.mktemp("set"), demos)
    tasks, problems = read(path)
    assert open_trajectories(str(path))
    assert not problems
    for row, (task, demo) in enumerate(zip(tasks, demos, strict=True), start=1):
        shown = task.trajectory
        assert (task.has_env, task.row, shown.every) == (False, row, 1)
        assert task.prompt.text == ("" if layout in ("robomimic", "maniskill") else demo.instruction)
        assert shown.orientation == {"libero": "upside_down", "robomimic": "upright", "maniskill": "upright"}.get(
            layout
        )
        assert shown.moves.dtype == shown.states.dtype == np.float32
        np.testing.assert_array_equal(shown.moves, demo.moves)
        np.testing.assert_allclose(shown.states, demo.states, atol=1e-6)
        assert list(shown.cameras) == list(demo.cameras)
        for name, frames in demo.cameras.items():
            pixels = np.stack([load_image(frame) for frame in shown.cameras[name]])
            pixels = pixels[:, ::-1] if layout == "libero" else pixels
            np.testing.assert_array_equal(pixels > 127 if "videos" in layout else pixels / 255, frames / 255)


@pytest.mark.parametrize("layout", WRITERS)
def test_a_bad_episode_is_a_problem_and_the_others_are_read(tmp_path, layout):
    demos = make_demos((3, 3, 3, 3))
    demos[0].moves[1, 2] = np.nan
    demos[2].states[2, 0] = np.inf
    tasks, problems = read(WRITERS[layout](tmp_path, demos))
    assert [task.row for task in tasks] == [2, 4]
    assert [(problem.row, problem.level) for problem in problems] == [(1, "error"), (3, "error")]
    assert "_0: step 1 of the actions has a number that is not finite" in problems[0].message


@pytest.mark.parametrize("layout", ["robomimic", "v3 images", "v3 videos"])
def test_frames_are_values_that_threads_and_processes_can_share(tmp_path, layout):
    (task,), _ = read(WRITERS[layout](tmp_path, make_demos((30,), ["agentview"])))
    frames = task.trajectory.cameras["agentview"]
    assert {frames[-1], frames[1::2][14], pickle.loads(pickle.dumps(frames))[29]} == {frames[29]}
    assert str(frames[7]).startswith(str(tmp_path))
    assert str(frames[7]).endswith("frame 7")
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(number_in, frames)) == list(range(30))


@pytest.mark.parametrize("layout", ["robomimic", "openpi", "v2 videos"])
def test_a_file_that_is_written_again_gives_its_new_frames(tmp_path, layout):
    demos = make_demos((2, 3))
    assert numbers(read(WRITERS[layout](tmp_path, demos[:1]))[0][0]) == [0, 1]
    assert numbers(read(WRITERS[layout](tmp_path, demos[1:]))[0][0]) == [4, 5, 6]


@pytest.mark.parametrize("layout", ["v2 videos", "maniskill"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_side_files_may_be_saved_on_windows(tmp_path, layout, encoding):
    path = WRITERS[layout](tmp_path, make_demos())
    clean = [(task.id, task.prompt, task.columns) for task in read(path)[0]]
    for side in tmp_path.rglob("*.json*"):
        side.write_text(side.read_text() + "\n", encoding, newline="\r\n")
    tasks, problems = read(path)
    assert ([(task.id, task.prompt, task.columns) for task in tasks], problems) == (clean, [])


def test_what_holds_trajectories(tmp_path):
    (tmp_path / "rows.jsonl").touch()
    (tmp_path / "._lift.hdf5").touch()
    for other in (tmp_path, tmp_path / "rows.jsonl", tmp_path / "absent.h5", "", "a\0b", "x" * 5000, "org/rows.jsonl"):
        assert not open_trajectories(str(other))
    (tmp_path / "a@b.H5").touch()
    assert all(open_trajectories(f"{tmp_path}{rest}") for rest in ("", "@train", "/a@b.H5", "/a@b.H5@train"))


def test_libraries_are_imported_only_for_their_data(tmp_path):
    code = (
        "import sys; from mmrl.robots.datasets import *; list(open_trajectories(sys.argv[1]));"
        "assert not {'av', 'h5py'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, write_lerobot(tmp_path, make_demos())], check=True)


def test_only_the_latest_values_are_kept():
    recent, made = BoundedCache(4, len), []
    for key in "abacab":
        recent.get(key, lambda key=key: made.append(key) or key * 2)
    assert made == list("abcb")


def test_episodes_and_files_come_in_natural_order(tmp_path):
    write_robomimic(tmp_path / "task_10.hdf5", make_demos((1,)))
    write_robomimic(tmp_path / "task_9.hdf5", make_demos((1,) * 11))
    tasks, _ = read(tmp_path)
    assert [task.origin for task in tasks] == [*(f"task_9.hdf5 demo_{n}" for n in range(11)), "task_10.hdf5 demo_0"]
    assert (tasks[3].id, tasks[3].source) == ("task_9/demo_3", tmp_path.name)


def test_masks_and_splits(tmp_path):
    demos = make_demos((1, 1, 1))
    masked = write_robomimic(tmp_path / "lift.hdf5", demos, {"train": [1, 0], "valid": [2]})
    split = write_lerobot(tmp_path / "set", demos, "v3.0", splits={"train": "0:2", "valid": "2:3"})
    for path in (masked, split):
        assert [[task.row for task in read(f"{path}{at}")[0]] for at in ("", "@train", "@val")] == [
            [1, 2, 3],
            [1, 2],
            [3],
        ]
        assert "To choose a split (train, valid)" in the_problem(path, "warning").message
        with pytest.raises(InputError, match="Did you mean train"):
            read(f"{path}@trian")
    with pytest.raises(InputError, match="not divided into splits"):
        read(f"{write_maniskill(tmp_path / 'cube.h5', demos)}@valid")


def test_two_arms_and_angles_past_a_half_turn(tmp_path):
    (demo,) = make_demos((3,))
    demo.states = np.hstack([demo.states, -demo.states])
    path = write_robomimic(tmp_path / "lift.hdf5", [demo])
    with h5py.File(path, "a") as file:
        file["data/demo_0/obs/robot0_eef_quat"][:] = [[0, 0, 0, 1.0000001], [1, 0, 0, 0], [0, 0.5**0.5, 0, -(0.5**0.5)]]
        file["data/demo_0"].attrs["ep_meta"] = json.dumps({"lang": "hand it over"})
    demo.states[:, 3:6] = [[0, 0, 0], [np.pi, 0, 0], [0, 1.5 * np.pi, 0]]
    (task,), problems = read(path)
    np.testing.assert_allclose(task.trajectory.states, demo.states, atol=1e-6)
    assert (task.prompt.text, problems) == ("hand it over", [])


def test_libero_orientation_follows_its_attribute(tmp_path):
    path = write_libero(tmp_path / "task.hdf5", make_demos(), "opencv")
    assert read(path)[0][0].trajectory.orientation == "upright"
    with h5py.File(path, "a") as file:
        file["data"].attrs.clear()
    assert read(path)[0][0].trajectory.orientation == "upside_down"
    assert "no instruction" in the_problem(path, "warning").message


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("actions", None, "no actions"),
        ("actions", np.zeros((0, 7)), "no actions"),
        ("actions", np.zeros((4, 7)), "4 actions, but 5 observations"),
        ("actions", np.full((5, 7), 1e300), "not finite"),
        ("actions", "up", "not a row of numbers"),
        ("actions", h5py.SoftLink("/data/demo_0/actions"), "no actions"),
        ("obs", None, "no observations"),
        ("obs/agentview_image", np.zeros((4, 8, 8, 3), np.uint8), "4 observations of `agentview`"),
        ("obs/agentview_image", np.zeros((5, 3, 8, 8)), "does not hold RGB frames"),
    ],
)
def test_faults_in_an_hdf5_episode(tmp_path, key, value, message):
    path = write_robomimic(tmp_path / "lift.hdf5", make_demos())
    with h5py.File(path, "a") as file:
        del file["data/demo_0"][key]
        if value is not None:
            file["data/demo_0"][key] = value
    problem = the_problem(path)
    assert (problem.row, problem.message.startswith("lift.hdf5 demo_0: "), message in problem.message) == (
        1,
        True,
        True,
    )


@pytest.mark.parametrize("way", ["link", "soft link", "virtual", "raw"])
def test_hdf5_never_leads_to_another_file(tmp_path, way):
    other, path = (write_robomimic(tmp_path / name, make_demos()) for name in ("other.hdf5", "lift.hdf5"))
    with h5py.File(path, "a") as file:
        demo = file["data/demo_0"]
        del demo["actions"]
        file["other"] = h5py.ExternalLink(str(other), "/")
        if way == "link":
            demo["actions"] = h5py.ExternalLink(str(other), "data/demo_0/actions")
        elif way == "soft link":
            demo["actions"] = h5py.SoftLink("/other/data/demo_0/actions")
        elif way == "virtual":
            layout = h5py.VirtualLayout((5, 7), "f8")
            layout[:] = h5py.VirtualSource(str(other), "data/demo_0/actions", (5, 7))
            demo.create_virtual_dataset("actions", layout)
        else:
            demo.create_dataset("actions", (5, 7), "u1", external=[(str(other), 0, 35)])
    assert "link to another file" in the_problem(path).message


def test_a_damaged_hdf5_frame_is_named(tmp_path):
    path = WRITERS["robomimic"](tmp_path, make_demos())
    with h5py.File(path, "a") as file:
        file["data/demo_0/obs/agentview_image"].id.write_direct_chunk((0, 0, 0, 0), b"not gzip")
    tasks, problems = read(path)
    assert not problems
    with pytest.raises(InputError, match=r"lift\.hdf5 data/demo_0/obs/agentview_image frame 0 is damaged"):
        tasks[0].trajectory.cameras["agentview"][0].read_bytes()


def test_files_that_cannot_be_read(tmp_path):
    path = write_robomimic(tmp_path / "lift.hdf5", make_demos())
    os.truncate(path, path.stat().st_size // 2)
    with pytest.raises(InputError, match=r"lift\.hdf5 is damaged or incomplete: .*truncated"):
        read(path)
    h5py.File(path, "w").close()
    with pytest.raises(InputError, match="no episodes called"):
        read(path)
    path.write_text(POINTER)
    with pytest.raises(InputError, match="git lfs pull"):
        read(path)
    write_robomimic(tmp_path / "sound.hdf5", make_demos())
    assert "git lfs pull" in the_problem(tmp_path).message


@pytest.mark.parametrize("name", ["", "/lift.hdf5", "/wipe_panda.hdf5"])
def test_real_robosuite_files_are_refused_with_the_commands(name):
    with pytest.raises(InputError, match=r"(?s)convert_robosuite --dataset .*dataset_states_to_obs --dataset"):
        read(f"{shared_data('robosuite_demos')}{name}")


def test_states_without_images_are_read_with_a_warning(tmp_path):
    path = write_robomimic(tmp_path / "low_dim.hdf5", make_demos(cameras=()))
    assert [task.trajectory.cameras for task in read(path)[0]] == [{}, {}]
    assert "--camera_names agentview" in the_problem(path, "warning").message


@pytest.mark.parametrize("obs_mode", ["none", "state"])
def test_maniskill_downloads_are_refused_or_passed_over(tmp_path, obs_mode):
    path = write_maniskill(tmp_path / "trajectory.h5", make_demos(), obs_mode)
    with pytest.raises(InputError, match=r"replay_trajectory --traj-path \S+trajectory\.h5 .*-o rgb --save-traj"):
        read(path)
    write_maniskill(tmp_path / "trajectory.rgb.pd_ee_delta_pose.physx_cpu.h5", make_demos())
    assert len(read(tmp_path)[0]) == 2
    assert "left out" in the_problem(tmp_path, "warning").message


def test_maniskill_goals_and_failures(tmp_path):
    demos = make_demos((2, 2, 2))
    for demo in demos:
        demo.states = np.arange(38, dtype=np.float32).reshape(2, 19)
    demos[1].success = False
    path = write_maniskill(tmp_path / "cube.h5", demos, goal=True)
    tasks, _ = read(path)
    np.testing.assert_array_equal(tasks[0].trajectory.states, demos[0].states)
    assert tasks[0].columns == {"env_id": "PickCube-v1", "control_mode": "pd_ee_delta_pose"}
    assert "1 of 3 episodes failed, such as traj_1" in the_problem(path, "warning").message
    path.with_suffix(".json").unlink()
    assert [task.row for task in tasks] == [task.row for task in read(path)[0]] == [1, 3]


@pytest.mark.parametrize("codec", CODECS)
def test_video_frames_are_the_right_ones_in_any_order(tmp_path, codec):
    if CODECS[codec][0] not in av.codecs_available:
        pytest.skip(f"needs {CODECS[codec][0]}")
    tasks, _ = read(write_lerobot(tmp_path, make_demos((17, 23, 20), ["top"]), "v3.0", codec, per_file=3))
    frames = [frame for task in tasks for frame in task.trajectory.cameras["top"]]
    for order in (range(59, -1, -1), range(0, 60, 3), random.Random(0).choices(range(60), k=60)):
        assert [number_in(frames[n].source.read(frames[n].position)) for n in order] == list(order)


def test_an_episode_opens_each_video_once_and_few_stay_open(tmp_path, monkeypatch):
    monkeypatch.setattr(video, "_DECODERS", BoundedCache(2, lambda _: 1))
    opened, original = [], video._open
    tasks, _ = read(write_lerobot(tmp_path, make_demos((8, 8, 8)), codec="h264"))
    monkeypatch.setattr(video, "_open", lambda file: opened.append(file) or original(file))
    for task in tasks:
        for step in range(0, 8, 2):
            for frames in task.trajectory.cameras.values():
                frames[step].read_bytes()
    assert len(opened) == 6
    assert sum(file.path.startswith(str(tmp_path.resolve())) for file in psutil.Process().open_files()) == 2


def test_frames_follow_the_timestamps_of_a_trimmed_episode(tmp_path):
    write_lerobot(tmp_path, make_demos((9,)), codec="h264")
    edit_table(tmp_path / FIRST_TABLE, lambda rows: [rows.pop(index) for index in (5, 1, 0)])
    assert "has 6 of its steps, not 9" in the_problem(tmp_path).message
    (tmp_path / "meta/episodes.jsonl").write_text('{"episode_index": 0, "length": 6}')
    assert numbers(read(tmp_path)[0][0]) == [2, 3, 4, 6, 7, 8]


def test_images_in_a_large_row_group_are_read_in_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "_BLOCK_ROWS", 3)
    tasks, _ = read(write_lerobot(tmp_path, make_demos((7, 6), ["agentview"]), "v3.0"))
    assert numbers(tasks[1]) + numbers(tasks[0]) == [*range(7, 13), *range(7)]


def test_v3_episodes_are_found_though_listed_in_the_wrong_file(tmp_path):
    write_lerobot(tmp_path, make_demos((1, 1, 1), ["agentview"]), "v3.0")
    edit_table(tmp_path / "meta/episodes/chunk-000/file-000.parquet", lambda r: r[2].update({"data/file_index": 0}))
    assert [numbers(task) for task in read(tmp_path)[0]] == [[0], [1], [2]]


def test_a_short_v3_video_does_not_borrow_the_next_episodes_frames(tmp_path):
    demos = make_demos()
    demos[0].cameras["agentview"] = demos[0].cameras["agentview"][:-1]
    assert "after its last frame" in the_problem(write_lerobot(tmp_path, demos, "v3.0", "h264")).message


def cut_short(path):
    write_video(path, make_demos((40,))[0].cameras["agentview"], movflags="faststart")
    os.truncate(path, path.stat().st_size - 400)


@pytest.mark.parametrize(
    ("name", "harm", "message"),
    [
        (FIRST_VIDEO, os.remove, "is missing"),
        (FIRST_VIDEO, lambda path: path.write_text(POINTER), "git lfs pull"),
        (FIRST_VIDEO, lambda path: os.truncate(path, 900), "damaged or incomplete"),
        (FIRST_VIDEO, cut_short, "ends early"),
        (FIRST_VIDEO, lambda path: path.write_text("ffconcat version 1.0\nfile episode_000001.mp4\n"), "damaged"),
        (FIRST_VIDEO, lambda path: shutil.copy(path.with_stem("episode_000001"), path), "after its last frame"),
        (FIRST_TABLE, os.remove, "is missing"),
        (FIRST_TABLE, lambda path: path.write_text(POINTER), "git lfs pull"),
        (FIRST_TABLE, lambda path: os.truncate(path, 900), "damaged or incomplete"),
        (FIRST_TABLE, partial(edit_table, change=lambda rows: rows[1]["action"].pop()), "same number of values"),
        (FIRST_TABLE, partial(edit_table, change=lambda rows: rows[0].pop("action")), "no actions"),
        (FIRST_TABLE, partial(edit_table, change=lambda rows: rows.reverse()), "out of order"),
    ],
)
def test_faults_in_a_lerobot_episode(tmp_path, name, harm, message):
    harm(write_lerobot(tmp_path, make_demos(cameras=["agentview"]), codec="h264") / name)
    problem = the_problem(tmp_path)
    assert problem.row == 1
    assert message in problem.message


def test_missing_and_damaged_embedded_images(tmp_path):
    table = write_lerobot(tmp_path, make_demos(), openpi=True) / FIRST_TABLE
    edit_table(table, lambda rows: rows[2]["agentview"].update(bytes=b"junk"))
    with pytest.raises(InputError, match=r"episode_000000\.parquet agentview frame 2 is not an image"):
        numbers(read(tmp_path)[0][0])
    edit_table(table, lambda rows: rows[2]["agentview"].update(bytes=None))
    assert "agentview frame 2 has no image" in the_problem(tmp_path).message


def test_a_damaged_video_frame_is_named(tmp_path):
    path = write_lerobot(tmp_path, make_demos((30,), ["agentview"]), codec="h264") / FIRST_VIDEO
    with av.open(path) as container:
        start, size = [(packet.pos, packet.size) for packet in container.demux() if packet.is_keyframe][1]
    with path.open("r+b") as file:
        file.seek(start + size // 2)
        file.write(bytes(size - size // 2))
    frames = read(tmp_path)[0][0].trajectory.cameras["agentview"]
    with pytest.raises(InputError, match=r"episode_000000\.mp4 frame 13 is damaged"):
        frames[13].read_bytes()
    assert [number_in(frames[n]) for n in (2, 26)] == [2, 26]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data_path": "../other/episode_{episode_index:06d}.parquet"}, "not a file inside the data set"),
        ({"data_path": "{episode_index.real}"}, "not a file inside the data set"),
        ({"video_path": "/videos/{video_key}.mp4"}, "not a file inside the data set"),
        ({"features": {"../../top": {"dtype": "video"}}}, "not a file inside the data set"),
        ({"video_path": "films/{video_key}.mp4"}, "has no videos"),
        ({"codebase_version": "v1.6"}, "Convert it to v2.0"),
        ({"fps": 0}, "fps must be above 0"),
        ({"features": None}, r"info\.json is damaged"),
    ],
)
def test_faults_in_info_json(tmp_path, changes, message):
    edit_info(write_lerobot(tmp_path, make_demos((1,), ["top"]), codec="h264"), **changes)
    with pytest.raises(InputError, match=message):
        read(tmp_path)


def test_files_may_be_links_as_in_the_hubs_cache(tmp_path):
    blobs = write_lerobot(tmp_path / "blobs", make_demos(), codec="h264")
    tasks, problems = read(shutil.copytree(blobs, tmp_path / "snapshot", copy_function=os.symlink))
    assert (numbers(tasks[0]), problems) == ([0, 1, 2, 3, 4], [])


def test_the_real_lerobot_sample():
    folder = shared_data("lerobot_gr1_picknplace")
    tasks, problems = read(f"{folder}@train")
    assert [task.trajectory.moves.shape for task in tasks] == [(n, 44) for n in (416, 470, 470, 412, 328)]
    assert tasks[1].prompt.text == "pick the sweet potato from the counter and place it in the plate"
    assert [problem.level for problem in problems] == ["warning", "warning"]
    assert "observation.images.egoview, which has no videos" in problems[0].message
    assert "timestamps start late" in problems[1].message
    ((name, frames),) = tasks[4].trajectory.cameras.items()
    assert (name, len(frames)) == ("ego_view", 328)
    with av.open(folder / "videos/chunk-000/observation.images.ego_view/episode_000004.mp4") as container:
        decoded = {n: frame.to_image() for n, frame in enumerate(container.decode(video=0)) if n in (0, 9, 250, 327)}
    assert all(frames[n].read_bytes() == png_bytes(decoded[n]) for n in (327, 0, 250, 9))
