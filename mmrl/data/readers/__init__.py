"""Reads files, folders, data sets and Python objects as `Record`s, without interpreting their columns."""

import os
import re
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from mmrl.data.readers.files import ROW_SUFFIXES, SPREADSHEET_SUFFIXES, TABLE_SUFFIXES, read_file
from mmrl.data.readers.folders import read_folder
from mmrl.data.readers.records import Record, Records, checked
from mmrl.data.readers.splits import Purpose, Split, name_and_split
from mmrl.errors import InputError

_HUB_NAME = re.compile(r"[\w-][\w.-]*/[\w.-]+(:[^/@]+)?")
_FILE_SUFFIXES = (*ROW_SUFFIXES, *TABLE_SUFFIXES, *SPREADSHEET_SUFFIXES, ".gz")
_DATA_SET_CLASSES = ("Dataset", "DatasetDict", "IterableDataset", "IterableDatasetDict")


def read_records(
    source: str | os.PathLike[str] | Iterable[Mapping[str, Any]],
    *,
    purpose: Purpose = "train",
    encoding: str | None = None,
) -> Records:
    """Yields each row in order, or its error, and warnings between them.

    `source` is a file, a folder or a Hub name, any of which `@split` may follow, or rows in memory. Where it has
    several splits and names none, `purpose` chooses. A source that cannot be read at all, or has no rows,
    raises `InputError` during the iteration.
    """
    if isinstance(source, str | os.PathLike):
        return checked(_named(os.fspath(source), purpose, encoding), os.fspath(source))
    return checked(_in_memory(source, Split(None, purpose)), "The data passed from Python")


def is_hub_name(name: str) -> bool:
    """Whether it is spelled as a data set on the Hub, `org/name` or `org/name:config`, and not as a file."""
    return bool(_HUB_NAME.fullmatch(name)) and not name.lower().endswith(_FILE_SUFFIXES)


def _named(source: str, purpose: Purpose, encoding: str | None) -> Records:
    name, wanted = name_and_split(source)
    path, split = Path(name).absolute(), Split(wanted, purpose)
    try:
        if is_hub_name(name):
            from mmrl.data.readers.data_sets import read_hub

            yield from read_hub(name, split)
        elif path.is_dir():
            yield from read_folder(path, split, encoding)
        elif path.is_file():
            yield from read_file(path, split, encoding)
        elif path.exists():
            raise InputError(f"{name} is a pipe or a device. Save the rows to a file, and name that.")
        else:
            raise InputError(f"{name} not found. Correct the path, or name a data set on the Hub as org/name.")
    except OSError as error:
        raise InputError(f"Cannot read {error.filename or name}: {error.strerror or error}.") from None


def _in_memory(source: Any, split: Split) -> Records:
    library = sys.modules.get("datasets")  # if it was never imported, this is not one of its objects
    if library and isinstance(source, tuple(getattr(library, name) for name in _DATA_SET_CLASSES)):
        from mmrl.data.readers.data_sets import read_data_set

        return read_data_set(source, split, "data set", Path.cwd())
    if isinstance(source, Mapping | bytes) or hasattr(source, "columns") or not isinstance(source, Iterable):
        remedy = 'Pass a list of dicts, one a row (from pandas: frame.to_dict("records")).'
        raise InputError(f"Rows cannot be read from a {type(source).__name__}. {remedy}")
    folder = Path.cwd()
    return (Record(row, f"row {number}", folder) for number, row in enumerate(source, start=1))
