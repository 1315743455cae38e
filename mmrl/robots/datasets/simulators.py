"""Tells which simulator's layout an HDF5 file has, and reads a folder of them."""

from collections.abc import Iterator
from pathlib import Path

from mmrl.errors import InputError, Problem
from mmrl.robots.datasets.episodes import NoObservations
from mmrl.robots.datasets.files import File, explained
from mmrl.robots.datasets.hdf5 import opened
from mmrl.robots.datasets.maniskill import read_maniskill
from mmrl.robots.datasets.robomimic import read_robomimic
from mmrl.types import Task


def read_hdf5_files(paths: list[Path], split: str | None, source: str) -> Iterator[Task | Problem]:
    """Reads each file. One without observations is only a warning beside others, as the tools leave it there."""
    errors = []
    for path in paths:
        try:
            yield from _read(path, split, source)
        except InputError as error:
            errors.append(error)
    if len(errors) == len(paths):
        raise errors[0]
    for cause in errors:
        left_out = isinstance(cause, NoObservations)
        yield Problem(f"{cause}\nUntil then it is left out.", "warning") if left_out else Problem(str(cause))


def _read(path: Path, split: str | None, source: str) -> Iterator[Task | Problem]:
    with explained(path), opened(File.at(path)) as root:
        if any(name.startswith("traj_") for name in root.names()):
            yield from read_maniskill(root, split, source)
        elif root.names("data"):
            yield from read_robomimic(root, split, source)
        else:
            layouts = "data/demo_N (robomimic, LIBERO) or traj_N (ManiSkill)"
            raise InputError(f"{path} has no episodes called {layouts}. Convert it to one of those, or to LeRobot.")
