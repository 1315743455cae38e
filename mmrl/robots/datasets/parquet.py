"""Numbers and embedded images from LeRobot's Parquet files."""

from bisect import bisect_right
from collections.abc import Collection
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow.compute
from numpy.typing import NDArray

from mmrl.data.readers.arrow import open_parquet
from mmrl.errors import InputError
from mmrl.robots.datasets.episodes import REMEDY
from mmrl.robots.datasets.files import File, check_present, explained
from mmrl.robots.datasets.frames import BLOCK_BYTES, BLOCKS, Frames

_BLOCK_ROWS = 1024  # repeated images are stored once, so a column's size may understate them


def read_rows(path: Path) -> list[dict[str, Any]]:
    """Reads a small table, without the statistics that make up most of LeRobot's list of episodes."""
    check_present(path)
    with explained(path), open_parquet(path) as file:
        columns = [name for name in file.schema_arrow.names if not name.startswith("stats/")]
        return list(file.read(columns, use_threads=False).to_pylist())


class Steps:
    """Some columns of a file that has a row for each step of one or more episodes."""

    def __init__(self, path: Path, columns: Collection[str]) -> None:
        self.file = File.at(path)
        with explained(path), open_parquet(path) as file:
            self.names = set(file.schema_arrow.names)
            wanted = [name for name in ("episode_index", *columns) if name in self.names]
            self._table = file.read(wanted, use_threads=False)
            self.episodes = self._table["episode_index"].to_numpy() if "episode_index" in self.names else None

    def rows(self, episode: int) -> NDArray[np.int64]:
        return np.arange(len(self._table)) if self.episodes is None else np.flatnonzero(self.episodes == episode)

    def numbers(self, names: Collection[str], rows: NDArray[np.int64]) -> NDArray[Any] | None:
        """The first of the columns `names` that exists, as [rows, values]. An empty cell in a list is NaN."""
        if (name := next((name for name in names if name in self.names), None)) is None:
            return None
        cells = self._table[name].slice(rows[0], rows[-1] - rows[0] + 1).take(rows - rows[0]).combine_chunks()
        cells = getattr(cells, "storage", cells)  # `datasets` wraps arrays of several dimensions
        while hasattr(cells.type, "value_type"):
            if cells.null_count or len(pyarrow.compute.list_value_length(cells).unique()) > 1:
                raise InputError(f"`{name}` does not have the same number of values at every step. {REMEDY}")
            cells = cells.flatten()
        values = np.asarray(cells.to_numpy(zero_copy_only=False))
        if values.dtype.kind not in "biuf":
            raise InputError(f"`{name}` holds something other than numbers. {REMEDY}")
        return values.reshape(len(rows), len(values) // len(rows))

    def frames(self, column: str, rows: NDArray[np.int64]) -> Frames:
        if column not in self.names:
            raise InputError(f"{self.file.path} has no images of `{column}`. {REMEDY}")
        source = _FrameSource(self.file, column)
        if any(group.has_gaps for group in _groups(source)):
            for row in rows:
                source.read(int(row))
        return Frames(source, rows)


class _Group(NamedTuple):
    first: int
    block: int  # how many rows are read together
    has_gaps: bool


@dataclass(frozen=True, slots=True)
class _FrameSource:
    file: File
    column: str

    def read(self, position: int) -> bytes:
        groups = _groups(self)
        index = bisect_right(groups, position, key=lambda group: group.first) - 1
        number, row = divmod(position - groups[index].first, groups[index].block)
        cell = BLOCKS.get((self, index, number), lambda: self._block(index, number))[row].as_py()
        data = cell.get("bytes") if isinstance(cell, dict) else cell
        if not (data and isinstance(data, bytes)):
            raise InputError(f"{self.name(position)} has no image in it. Save the data set with its images embedded.")
        return data

    def name(self, position: int) -> str:
        return f"{self.file.path} {self.column} frame {position}"

    def _block(self, group: int, number: int) -> Any:
        with open_parquet(self.file.path) as file:
            batches = file.iter_batches(_groups(self)[group].block, [group], [self.column], use_threads=False)
            return next(islice(batches, number, None)).column(0)


@lru_cache(maxsize=256)
def _groups(source: _FrameSource) -> list[_Group]:
    with open_parquet(source.file.path) as file:
        metadata = file.metadata
    paths = [metadata.schema.column(index).path for index in range(metadata.num_columns)]
    leaf = next((index for index, path in enumerate(paths) if path in (source.column, f"{source.column}.bytes")), None)
    if leaf is None:
        raise InputError(f"`{source.column}` holds no image files. Save the data set with its images embedded.")
    groups, first = [], 0
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        column = group.column(leaf)
        block = BLOCK_BYTES * group.num_rows // max(column.total_uncompressed_size, 1)
        has_gaps = bool(column.statistics and column.statistics.null_count)
        groups.append(_Group(first, min(max(block, 1), _BLOCK_ROWS), has_gaps))
        first += group.num_rows
    return groups
