"""Robot demonstrations, as LeRobot, robomimic, LIBERO and ManiSkill store them, to `Task`s."""

from collections.abc import Iterator

from mmrl.errors import InputError, Problem
from mmrl.robots.datasets.files import hdf5_files, is_lerobot, path_and_split
from mmrl.types import Task

__all__ = ["holds_trajectories", "read_trajectories"]


def holds_trajectories(path: str) -> bool:
    """Whether it is a LeRobot folder, an HDF5 file or a folder of those. No file is opened."""
    try:
        place, _ = path_and_split(path)
        return bool(path) and (is_lerobot(place) or bool(hdf5_files(place)))
    except (OSError, ValueError):
        return False


def read_trajectories(path: str) -> Iterator[Task | Problem]:
    """Each episode in order, or the error that it has, and warnings between them. Frames stay in their files.

    `@name` after the path selects a robomimic mask key or a LeRobot split. A source that cannot be read at all
    raises `InputError` during the iteration.
    """
    try:
        place, split = path_and_split(path)
        if is_lerobot(place):
            from mmrl.robots.datasets.lerobot import read_lerobot

            yield from read_lerobot(place, split)
        elif files := hdf5_files(place):
            from mmrl.robots.datasets.simulators import read_hdf5_files

            yield from read_hdf5_files(files, split, place.name if place.is_dir() else place.stem)
        else:
            cause = "holds no robot demonstrations" if place.exists() else "not found"
            raise InputError(f"{path} {cause}. Name a LeRobot folder, an HDF5 file or a folder of HDF5 files.")
    except OSError as error:
        raise InputError(f"Cannot read {error.filename or path}: {error.strerror or error}.") from None
