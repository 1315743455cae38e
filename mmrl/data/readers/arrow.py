"""Parquet files, and the feature descriptions that `datasets` keeps beside Arrow data."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet

from mmrl.data.readers.records import MAX_ROWS, TOO_MANY_ROWS, Record, Records, excess
from mmrl.errors import AGAIN, InputError, Problem, explaining

BATCH_ROWS = 64
MAX_EXPANSION = 1000  # of a file that decodes to more than `_SMALL_BYTES`
_SMALL_BYTES = 10**9
_BATCH_BYTES = 16_000_000
_CODED = ("ClassLabel", "Json")


def open_parquet(path: Path) -> pyarrow.parquet.ParquetFile:
    """Opens it with a buffer and no reading ahead, so that a row group is never held whole."""
    return pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False)


def read_parquet(path: Path) -> Records:
    damage = (pyarrow.ArrowException, OSError, ValueError, KeyError, OverflowError)
    with explaining(f"{path} cannot be read as Parquet", *damage, remedy=AGAIN), open_parquet(path) as file:
        schema = file.schema_arrow
        if repeated := [name for name, count in Counter(schema.names).items() if count > 1]:
            raise InputError(f"{path.name}: two columns are called `{repeated[0]:.60}`. Rename one.")
        described = json.loads((schema.metadata or {}).get(b"huggingface", b"{}"))
        features = described.get("info", {}).get("features") or {}
        yield from with_features(_rows(file, path), features, path.name, path.parent)


def with_features(rows: Iterable[Any], features: Mapping[str, Any], name: str, folder: Path) -> Records:
    """Rows as `datasets` stores them, with class numbers turned to names and JSON parsed. Media stay encoded."""
    coded = [key for key, feature in features.items() if any(f"'{kind}'" in str(feature) for kind in _CODED)]
    for number, row in enumerate(rows, start=1):
        origin = f"{name} row {number}"
        try:
            row.update({key: _decoded(row[key], features[key]) for key in coded if key in row})
        except (ValueError, RecursionError) as error:
            yield Problem(f"{origin}: a cell does not fit its column's type ({error}). Correct or remove the row.")
        else:
            yield Record(row, origin, folder)


def _rows(file: pyarrow.parquet.ParquetFile, path: Path) -> Iterator[dict[str, Any]]:
    """The file's rows. A few bytes can stand for gigabytes, so sizes are checked as stated, and again as decoded."""
    groups = [file.metadata.row_group(index) for index in range(file.num_row_groups)]
    most = max(_SMALL_BYTES, MAX_EXPANSION * path.stat().st_size)
    swollen = f"{path.name} expands to more than {MAX_EXPANSION:,} times its size. Keep repeated values in files."
    if sum(group.num_rows for group in groups) > MAX_ROWS:
        raise InputError(f"{path.name} {TOO_MANY_ROWS}")
    if sum(map(_stated_size, groups)) > most:
        raise InputError(swollen)
    first, decoded = 1, 0
    for index, group in enumerate(groups):
        row_size = _stated_size(group) // max(group.num_rows, 1) + 1
        if message := excess(row_size):
            raise InputError(f"{path.name}, near row {first}: {message}")
        # Every row may repeat one value of a dictionary, which may be as large as the whole group.
        batch_size = min(BATCH_ROWS, _BATCH_BYTES // row_size + 1, _SMALL_BYTES // (group.total_byte_size + 1) + 1)
        for batch in file.iter_batches(batch_size, row_groups=[index], use_threads=False):
            if (decoded := decoded + batch.nbytes) > most:
                raise InputError(swollen)
            for number in range(len(batch)) if _excess(batch) else ():
                if message := _excess(batch.slice(number, 1)):
                    raise InputError(f"{path.name} row {first + number}: {message}")
            yield from batch.to_pylist(maps_as_pydicts="strict")
            first += len(batch)


def _excess(batch: pyarrow.RecordBatch) -> str | None:
    return excess(batch.nbytes, sum(map(_count_values, batch.columns)))


def _count_values(array: pyarrow.Array) -> int:
    if isinstance(array, pyarrow.StructArray):
        return sum(map(_count_values, array.flatten()))
    if isinstance(array, pyarrow.MapArray):  # which cannot be flattened
        return int(array.offsets[-1].as_py() - array.offsets[0].as_py())
    return len(array) + (_count_values(array.flatten()) if hasattr(array, "flatten") else 0)


def _stated_size(group: pyarrow.parquet.RowGroupMetaData) -> int:
    """A row group's bytes in memory. Equal values take next to no room in the file, but a pointer each here."""
    values = sum(group.column(index).num_values for index in range(group.num_columns))
    return int(max(group.total_byte_size, 8 * values))


def _decoded(value: Any, feature: Any) -> Any:
    if isinstance(feature, list):
        return _decoded(value, feature[0])
    if value is None or not isinstance(feature, dict):
        return value
    kind = feature.get("_type")
    if kind in ("List", "LargeList", "Sequence"):
        return _decoded(value, feature["feature"])
    if isinstance(value, list):
        return [_decoded(item, feature) for item in value]
    if isinstance(value, dict):
        return value if isinstance(kind, str) else {k: _decoded(item, feature.get(k)) for k, item in value.items()}
    if kind == "ClassLabel" and isinstance(value, int):
        if value >= len(feature["names"]):
            raise ValueError(f"class {value} has no name")
        return feature["names"][value] if value >= 0 else None  # -1 marks a row without a label
    return json.loads(value) if kind == "Json" and isinstance(value, str) else value
