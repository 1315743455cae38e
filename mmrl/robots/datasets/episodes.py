"""Checks the episodes that any format's reader finds, and turns each into a `Task` or a `Problem`."""

from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mmrl.data.readers.splits import Split
from mmrl.errors import InputError, Problem
from mmrl.robots.datasets.files import explained
from mmrl.robots.datasets.frames import Frames
from mmrl.types import Observation, Orientation, Task, Text, Trajectory, Values

REMEDY = "Record it again or remove the episode."


class NoObservations(InputError):
    """The error for an intact file that has no observations. Its message has the command that adds them."""


@dataclass(frozen=True)
class RawEpisode:
    """An episode's arrays as its file holds them, before they are checked."""

    moves: NDArray[Any] | None
    state: Mapping[str, NDArray[Any]]  # its pieces in order, by their names in the file
    cameras: Mapping[str, Frames]
    orientation: Orientation | None
    instruction: str = ""
    warnings: Collection[str] = ()
    columns: Mapping[str, Any] = field(default_factory=dict)
    ends_observed: bool = False  # another observation follows the last move


def to_tasks(
    episodes: Iterable[tuple[int, str, Callable[[], RawEpisode]]], title: str, stem: str, source: str
) -> Iterator[Task | Problem]:
    """Checks episodes, each a row, a name and a reader. A warning that applies to several is given once, at the end."""
    warned: dict[str, list[Task]] = {}
    for row, name, read in episodes:
        origin = f"{title} {name}"
        try:
            with explained("it"):
                raw = read()
                trajectory = _checked(raw)
        except InputError as error:
            yield Problem(f"{origin}: {error}", row=row)
            continue
        prompt = Observation((Text(text),) if (text := raw.instruction.strip()) else ())
        task = Task(
            f"{stem}/{name}",
            prompt,
            source=source,
            trajectory=trajectory,
            columns=raw.columns,
            origin=origin,
            row=row,
        )
        for warning in raw.warnings:
            warned.setdefault(warning, []).append(task)
        yield task
    for warning, (first, *others) in warned.items():
        more = f" (and {len(others):,} more)" if others else ""
        yield Problem(f"{first.origin}{more}: {warning}", "warning", first.row)


def choose_split(wanted: str | None, names: Collection[str], title: str) -> Generator[Problem, None, str | None]:
    """The name of the split to read, or None for every episode."""
    if wanted and names:
        return (yield from Split(wanted).choose(names, title))
    Split(wanted).check_unsplit(title, "train")
    if len(names) > 1:
        listed = ", ".join(sorted(names))
        yield Problem(f"{title}: all episodes are read. To choose a split ({listed}), add @SPLIT.", "warning")
    return None


def _checked(raw: RawEpisode) -> Trajectory:
    if raw.moves is None or not raw.moves.size:
        raise InputError(f"it has no actions. {REMEDY}")
    moves = _values(raw.moves, "the actions")
    count = len(moves)
    for name, series in (*raw.state.items(), *raw.cameras.items()):
        if len(series) not in (count, count + raw.ends_observed):
            raise InputError(f"it has {count:,} actions, but {len(series):,} observations of `{name}`. {REMEDY}")
    pieces = [_values(piece[:count], f"`{name}`") for name, piece in raw.state.items()]
    states = np.hstack([np.empty((count, 0), np.float32), *pieces])
    cameras = {name: frames[:count] for name, frames in raw.cameras.items()}
    return Trajectory(moves, states, cameras, orientation=raw.orientation)


def _values(numbers: NDArray[Any], name: str) -> Values:
    with np.errstate(over="ignore"):
        values = numbers.astype(np.float32).reshape(len(numbers), numbers[0].size)
    if not (finite := np.isfinite(values).all(axis=1)).all():
        raise InputError(f"step {finite.argmin()} of {name} has a number that is not finite. {REMEDY}")
    return values
