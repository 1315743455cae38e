"""LeRobot data sets: v2 has files for each episode, and in v3 many episodes share them."""

from collections.abc import Generator, Iterator
from contextlib import suppress
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mmrl.errors import AGAIN, InputError, Problem
from mmrl.robots.datasets.episodes import REMEDY, RawEpisode, choose_split, to_tasks
from mmrl.robots.datasets.files import File, explained
from mmrl.robots.datasets.frames import Frames
from mmrl.robots.datasets.lerobot_meta import Entry, Meta
from mmrl.robots.datasets.parquet import Steps
from mmrl.types import Task

_ACTION, _STATE = ("action", "actions"), ("observation.state", "state")
_COLUMNS = (*_ACTION, *_STATE, "timestamp", "task_index")
_LATE = "its timestamps start late and run past its video, so they are counted from the first."


def read_lerobot(folder: Path, split: str | None, title: str) -> Iterator[Task | Problem]:
    meta = Meta(folder)
    entries = {row: (int(entry["episode_index"]), entry) for row, entry in enumerate(meta.episodes, start=1)}
    if (total := meta.info.get("total_episodes", len(entries))) != len(entries):
        yield Problem(f"{title}: meta/info.json counts {total} episodes, but {len(entries)} are listed.", "warning")
    if name := (yield from choose_split(split, meta.splits, title)):
        span = meta.in_split(name)
        if not (entries := {row: pair for row, pair in entries.items() if pair[0] in span}):
            raise InputError(f"{title}: the split {name} has no episodes. Choose another.")
    reader = _Reader(meta, (yield from _cameras(meta, title)))
    listed = ((row, f"episode_{n}", partial(reader.episode, entry)) for row, (n, entry) in entries.items())
    yield from to_tasks(listed, title, title, title)


def _cameras(meta: Meta, title: str) -> Generator[Problem, None, list[str]]:
    with explained(meta.folder / "meta"):
        absent = [key for key, kind in meta.cameras.items() if kind == "video" and not _has_videos(meta, key)]
    if absent and len(absent) == len(meta.cameras):
        raise InputError(f"{meta.folder} has no videos of {absent[0]}. Download the whole data set.")
    for key in absent:
        message = f"meta/info.json declares the camera {key}, which has no videos and is left out."
        yield Problem(f"{title}: {message}", "warning")
    for key in meta.depth_maps:
        yield Problem(f"{title}: {key} is a depth map, and is left out.", "warning")
    return [key for key in meta.cameras if key not in absent]


def _has_videos(meta: Meta, key: str) -> bool:
    placed = (entry for entry in meta.episodes if not meta.shares_files or f"videos/{key}/file_index" in entry)
    return any(meta.video_path(entry, key).exists() for entry in placed)


class _Reader:
    def __init__(self, meta: Meta, cameras: list[str]) -> None:
        self._meta, self._cameras = meta, cameras
        self._steps = lru_cache(1)(partial(Steps, columns=_COLUMNS))  # in v3, many episodes in a row share a file

    def episode(self, entry: Entry) -> RawEpisode:
        steps, rows = self._find(entry)
        if len(rows) != entry.get("length", len(rows)) or not len(rows):
            raise InputError(f"{steps.file.path} has {len(rows):,} of its steps, not {entry.get('length')}. {AGAIN}")
        warnings: list[str] = []
        cameras = {
            key.removeprefix("observation.").removeprefix("images."): (
                self._video(entry, key, self._times(steps, rows), warnings)
                if self._meta.cameras[key] == "video"
                else steps.frames(key, rows)
            )
            for key in self._cameras
        }
        if (state := steps.numbers(_STATE, rows)) is None:
            warnings.append("it has no `observation.state`, so its state is empty.")
        instruction = self._instruction(entry, steps.numbers(["task_index"], rows), warnings)
        pieces = {} if state is None else {"state": state}
        return RawEpisode(steps.numbers(_ACTION, rows), pieces, cameras, None, instruction, dict.fromkeys(warnings))

    def _find(self, entry: Entry) -> tuple[Steps, NDArray[np.int64]]:
        index, path = int(entry["episode_index"]), self._meta.data_path(entry)
        # LeRobot itself finds v3's rows without the list of episodes, so a wrong file there goes unnoticed.
        if self._meta.shares_files and not (path.exists() and len(self._steps(path).rows(index))):
            path = self._homes.get(index, path)
        steps = self._steps(path)
        return steps, steps.rows(index)

    @cached_property
    def _homes(self) -> dict[int, Path]:
        homes: dict[int, Path] = {}
        for path in sorted(self._meta.folder.glob("data/*/*.parquet")):
            with suppress(InputError):
                if (episodes := Steps(path, ()).episodes) is not None:
                    homes |= dict.fromkeys(np.unique(episodes).tolist(), path)
        return homes

    def _times(self, steps: Steps, rows: NDArray[np.int64]) -> NDArray[np.float64]:
        stamps = steps.numbers(["timestamp"], rows)
        times = np.arange(len(rows)) / self._meta.fps if stamps is None else stamps[:, 0].astype(np.float64)
        if not np.isfinite(times).all() or (np.diff(times) < 0).any() or times[0] < -0.5 / self._meta.fps:
            raise InputError(f"its timestamps are negative, out of order or not finite. {REMEDY}")
        return times

    def _video(self, entry: Entry, key: str, times: NDArray[np.float64], warnings: list[str]) -> Frames:
        from mmrl.robots.datasets.video import last_time, video_frames

        file, fps = File.at(self._meta.video_path(entry, key)), self._meta.fps
        start, end = entry.get(f"videos/{key}/from_timestamp", 0), entry.get(f"videos/{key}/to_timestamp", np.inf)
        room = min(last_time(file), end - 1 / fps) + 0.5 / fps - start
        if times[-1] > room:
            if times[-1] - times[0] > room:
                cause = f"its last step is at {times[-1]:.2f} s, after its last frame in {file.path}"
                raise InputError(f"{cause}. Download or write the video again.")
            times = times - times[0]
            warnings.append(_LATE)
        return video_frames(file, start + times, fps)

    def _instruction(self, entry: Entry, indices: NDArray[Any] | None, warnings: list[str]) -> str:
        if indices is not None and (indices != indices[0]).any():
            warnings.append("its task changes on the way. The first is used throughout.")
        text = None if indices is None else self._meta.tasks.get(indices[0, 0])
        listed = entry.get("tasks") or [""]
        if not (text := text or (listed if isinstance(listed, str) else listed[0])):
            warnings.append("it has no instruction. Add its task to the tasks in meta/.")
        return str(text)
