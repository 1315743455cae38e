"""Writes robot demonstrations in the layouts of LeRobot, robomimic, LIBERO and ManiSkill."""

import json
from dataclasses import dataclass

import av
import h5py
import numpy as np
import PIL.Image
import pyarrow
import pyarrow.parquet

from mmrl.modalities.image import load_image, png_bytes

FPS = 10
SIDE = 64
CODECS = {  # the encoder and its options
    "h264": ("libx264", {"x264-params": "bframes=3:b-adapt=0:keyint=12:scenecut=0:threads=1"}),
    "open_gop": ("libx264", {"x264-params": "bframes=3:b-adapt=0:keyint=8:scenecut=0:open-gop=1:threads=1"}),
    "av1": ("libsvtav1", {"g": "2", "preset": "12", "svtav1-params": "lp=1"}),
}


@dataclass
class Demo:
    moves: np.ndarray  # [steps, values]
    states: np.ndarray  # [steps, values]: 8 for robomimic and LIBERO, over 7 for ManiSkill
    cameras: dict[str, np.ndarray]  # upright, uint8 [steps, height, width, 3]
    instruction: str = "lift the cube"
    success: bool = True


def numbered(number):
    """A frame that shows a number below 4,096 as squares, which survive lossy video. Its last rows are black."""
    bits = (number >> np.arange(16) & 1).reshape(4, 4).astype(np.uint8) * 255
    return np.kron(bits, np.ones((SIDE // 4, SIDE // 4), np.uint8))[..., None].repeat(3, axis=2)


def number_in(source):
    squares = np.asarray(load_image(source))[SIDE // 8 :: SIDE // 4, SIDE // 8 :: SIDE // 4, 0]
    return int(((squares.ravel() > 127) << np.arange(16)).sum())


def make_demos(lengths=(5, 3), cameras=("agentview", "eye_in_hand"), seed=0):
    """Random numbers, and frames that are numbered on through all the cameras and episodes."""
    random, numbers = np.random.default_rng(seed), iter(range(4096))
    return [
        Demo(
            random.uniform(-1, 1, (length, 7)).astype(np.float32),
            random.uniform(-1, 1, (length, 8)).astype(np.float32),
            {name: np.stack([numbered(next(numbers)) for _ in range(length)]) for name in cameras},
        )
        for length in lengths
    ]


def write_robomimic(path, demos, masks=None, compression=None):
    with h5py.File(path, "w") as file:
        data = file.create_group("data")
        data.attrs["env_args"] = json.dumps({"env_name": "Lift", "type": 1, "env_kwargs": {}})
        for index, demo in enumerate(demos):
            group = data.create_group(f"demo_{index}")
            group["actions"] = demo.moves.astype(np.float64)
            group["obs/object"] = np.full((len(demo.states), 10), 9.0)
            for arm in range(demo.states.shape[1] // 8):
                state = demo.states[:, 8 * arm : 8 * arm + 8].astype(np.float64)
                half = np.linalg.norm(state[:, 3:6], axis=1, keepdims=True) / 2
                quaternions = np.hstack([state[:, 3:6] * np.sinc(half / np.pi) / 2, np.cos(half)])
                group[f"obs/robot{arm}_eef_pos"] = state[:, :3]
                group[f"obs/robot{arm}_eef_quat"] = quaternions
                group[f"obs/robot{arm}_gripper_qpos"] = state[:, 6:]
            for name, frames in demo.cameras.items():
                key = f"obs/robot0_{name}_image" if name == "eye_in_hand" else f"obs/{name}_image"
                group.create_dataset(key, data=frames, compression=compression)
        for name, indices in (masks or {}).items():
            file[f"mask/{name}"] = np.array([f"demo_{index}" for index in indices], dtype="S")
    return path


def write_libero(path, demos, convention="opengl"):
    """All episodes have the instruction of the first."""
    with h5py.File(path, "w") as file:
        data = file.create_group("data")
        data.attrs["problem_info"] = json.dumps({"language_instruction": f'"{demos[0].instruction}"'})
        data.attrs["macros_image_convention"] = convention
        for index, demo in enumerate(demos):
            group = data.create_group(f"demo_{index}")
            group["actions"] = demo.moves.astype(np.float64)
            for key, (start, end) in {"ee_pos": (0, 3), "ee_ori": (3, 6), "gripper_states": (6, 8)}.items():
                group[f"obs/{key}"] = demo.states[:, start:end].astype(np.float64)
            for name, frames in demo.cameras.items():
                group[f"obs/{name}_rgb"] = frames[:, ::-1] if convention == "opengl" else frames
    return path


def write_maniskill(path, demos, obs_mode="rgb", goal=False):
    """A state is 7 values of tcp_pose, then qpos, and with `goal` 3 of goal_pos. A last observation is added."""
    with h5py.File(path, "w") as file:
        for index, demo in enumerate(demos):
            group = file.create_group(f"traj_{index}")
            group["actions"] = demo.moves
            group["success"] = (np.arange(len(demo.moves)) == len(demo.moves) - 1) & demo.success
            states = _one_more(demo.states)
            if obs_mode == "state":
                group["obs"] = states
            elif obs_mode == "none":
                group.create_group("obs")
            else:
                group["obs/agent/qpos"] = states[:, 7 : -3 if goal else None]
                group["obs/agent/qvel"] = np.full_like(states, 9)
                group["obs/extra/tcp_pose"] = states[:, :7]
                if goal:
                    group["obs/extra/goal_pos"] = states[:, -3:]
                for name, frames in demo.cameras.items():
                    group.create_dataset(f"obs/sensor_data/{name}/rgb", data=_one_more(frames), compression="gzip")
    episodes = [
        {"episode_id": index, "control_mode": "pd_ee_delta_pose", "success": demo.success}
        for index, demo in enumerate(demos)
    ]
    env = {"env_id": "PickCube-v1", "env_kwargs": {"obs_mode": obs_mode}}
    path.with_suffix(".json").write_text(json.dumps({"env_info": env, "episodes": episodes}, indent=2))
    return path


def write_lerobot(folder, demos, version="v2.1", codec=None, splits=None, openpi=False, per_file=2):
    """Cameras are videos in one of `CODECS`, or else images in the tables. In v3, `per_file` episodes share a file."""
    v3 = version == "v3.0"
    action, state, prefix = (
        ("actions", "state", "") if openpi else ("action", "observation.state", "observation.images.")
    )
    place = "chunk-{chunk_index:03d}/file-{file_index:03d}"
    own = "chunk-{episode_chunk:03d}/%sepisode_{episode_index:06d}"
    info = {
        "codebase_version": version,
        "fps": FPS,
        "total_episodes": len(demos),
        "chunks_size": 1000,
        "splits": splits or {"train": f"0:{len(demos)}"},
        "data_path": f"data/{place if v3 else own % ''}.parquet",
        "video_path": f"videos/{'{video_key}/' + place if v3 else own % '{video_key}/'}.mp4" if codec else None,
        "features": {
            **{prefix + name: {"dtype": "video" if codec else "image"} for name in demos[0].cameras},
            **{key: {"dtype": "float32"} for key in (action, state)},
        },
    }
    tasks = list(dict.fromkeys(demo.instruction for demo in demos))
    tables, videos, entries = {}, {}, []
    for index, demo in enumerate(demos):
        length = len(demo.moves)
        at = {"chunk_index": 0, "file_index": index // per_file}
        fields = {**at, "episode_chunk": 0, "episode_index": index}
        entry = {"episode_index": index, "tasks": [demo.instruction], "length": length}
        entry |= {f"data/{key}": value for key, value in at.items() if v3}
        columns = {
            action: list(demo.moves),
            state: list(demo.states),
            "timestamp": (np.arange(length) / FPS).astype(np.float32),
            "episode_index": [index] * length,
            "task_index": [tasks.index(demo.instruction)] * length,
        }
        for name, frames in demo.cameras.items():
            key = prefix + name
            if not codec:
                columns[key] = [{"bytes": png_bytes(PIL.Image.fromarray(f)), "path": "frame.png"} for f in frames]
                continue
            video = videos.setdefault(info["video_path"].format(video_key=key, **fields), [])
            span = {"from_timestamp": len(video) / FPS, "to_timestamp": (len(video) + len(frames)) / FPS}
            entry |= {f"videos/{key}/{field}": value for field, value in (at | span).items() if v3}
            video.extend(frames)
        tables.setdefault(info["data_path"].format(**fields), []).append(pyarrow.table(columns))
        entries.append(entry)
    for name, parts in tables.items():
        pyarrow.parquet.write_table(pyarrow.concat_tables(parts), _made(folder / name), row_group_size=4)
    for name, frames in videos.items():
        write_video(_made(folder / name), frames, codec)
    _made(folder / "meta/info.json").write_text(json.dumps(info, indent=4))
    if v3:
        listed = _made(folder / "meta/episodes/chunk-000/file-000.parquet")
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(entries), listed)
        named = pyarrow.table({"task_index": range(len(tasks)), "__index_level_0__": tasks})
        pyarrow.parquet.write_table(named, folder / "meta/tasks.parquet")
    else:
        named = [{"task_index": index, "task": task} for index, task in enumerate(tasks)]
        for name, rows in (("episodes", entries), ("tasks", named)):
            (folder / f"meta/{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder


def write_video(path, frames, codec="h264", **container_options):
    encoder, options = CODECS[codec]
    with av.open(str(path), "w", container_options=container_options) as container:
        stream = container.add_stream(encoder, rate=FPS, options=options)
        stream.height, stream.width = frames[0].shape[:2]
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        container.mux(stream.encode())


def _one_more(series):
    return np.concatenate([series, np.zeros_like(series[:1])])


def _made(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    return path
