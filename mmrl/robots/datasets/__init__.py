"""Reads robot demonstrations, as LeRobot, robomimic, LIBERO and ManiSkill store them, into `Task`s."""

from collections.abc import Iterator
from pathlib import Path

from mmrl.data.readers.splits import name_and_split
from mmrl.errors import Problem, explaining
from mmrl.robots.datasets import hub
from mmrl.robots.datasets.files import hdf5_files, is_lerobot, path_and_split
from mmrl.types import Task


def open_trajectories(path: str) -> Iterator[Task | Problem] | None:
    """The episodes of a LeRobot folder or Hub id, an HDF5 file or a folder of those. None for any other path.

    They come in order, each as a task or as its error, with warnings between them. Frames stay in their files.
    `@name` after the path selects a robomimic mask key or a LeRobot split. No file is opened until the iteration,
    which raises `InputError` if the source cannot be read at all.
    """
    try:
        place, split = path_and_split(path)
        if hub.is_on_hub(name := name_and_split(path)[0]):
            return _read_from_hub(name, split)
        return _read(place, split) if path and (is_lerobot(place) or hdf5_files(place)) else None
    except (OSError, ValueError):
        return None


def trajectory_files(path: str) -> dict[str, Path]:
    """The files that hold the episodes at `path`, by their names within the data set."""
    name = name_and_split(path)[0]
    place = hub.download(name) if hub.is_on_hub(name) else path_and_split(path)[0]
    inside = [own for kind in ("data", "videos", "images") for own in sorted(place.glob(f"{kind}/**/*.*"))]
    files = hdf5_files(place) or [own for own in inside if own.is_file() and own.name[0] != "."]
    return {own.relative_to(place).as_posix() if place.is_dir() else "the file": own for own in files}


def _read_from_hub(name: str, split: str | None) -> Iterator[Task | Problem]:
    yield from _read(hub.download(name), split, title=name.partition("/")[2])  # the folder is named after a commit


def _read(place: Path, split: str | None, title: str | None = None) -> Iterator[Task | Problem]:
    with explaining(f"Cannot read {place}", OSError):
        if is_lerobot(place):
            from mmrl.robots.datasets.lerobot import read_lerobot

            yield from read_lerobot(place, split, title or place.name)
        else:
            from mmrl.robots.datasets.simulators import read_hdf5_files

            yield from read_hdf5_files(hdf5_files(place), split, place.name if place.is_dir() else place.stem)
