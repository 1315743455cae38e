"""Reads what `predict` is given: rows that need no label, or bare files of media."""

import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import PIL.Image

from mmrl.columns import fold
from mmrl.data.readers import read_records
from mmrl.data.readers.folders import holds_rows, media_files
from mmrl.data.readers.records import Record, Records, checked
from mmrl.errors import Problem
from mmrl.modalities import row_modalities
from mmrl.modalities.files import BY_NAME, any_medium, kind_of_file

Inputs = str | os.PathLike[str] | Iterable[Mapping[str, Any] | str | os.PathLike[str] | PIL.Image.Image]


def read_inputs(inputs: Inputs, encoding: str | None) -> Records:
    """A record or an error for each row or file, in order. A file in a folder has its path there as its id."""
    if not isinstance(inputs, str | os.PathLike):
        inputs = [inputs] if isinstance(inputs, PIL.Image.Image) else inputs
        is_listed = isinstance(inputs, list | tuple | Iterator)
        rows: Any = map(as_row, inputs) if is_listed else inputs  # a data set has a reader of its own
        return read_records(rows, purpose="eval")
    path = Path(inputs).expanduser().absolute()
    if path.is_file() and kind_of_file(path) in row_modalities():
        return checked(iter([_of_file(path, path.parent)]), str(inputs))
    if path.is_dir() and not holds_rows(path):
        return checked((_of_file(file, path) for file in media_files(path)), str(inputs))
    return read_records(os.path.expanduser(inputs), purpose="eval", encoding=encoding)  # noqa: PTH111 - keeps ./


def is_bare(record: Record) -> bool:
    """Whether it holds media and nothing to ask about them."""
    media = (column for own in row_modalities().values() for column in own.columns)
    return set(map(fold, record.fields)) <= {"id", *media}


def as_row(item: Any) -> Any:
    """The row of a file of media or of a picture. Anything else stays as it is."""
    if isinstance(item, str | os.PathLike):
        kind = kind_of_file(Path(item))
        return {"id": os.fspath(item), f"{kind if kind in row_modalities() else 'image'}s": [os.fspath(item)]}
    return {"images": [item]} if isinstance(item, PIL.Image.Image) else item


def _of_file(file: Path, folder: Path) -> Record | Problem:
    name, kind = file.relative_to(folder).as_posix(), kind_of_file(file)
    if kind in row_modalities():
        return Record({"id": name, f"{kind}s": [name]}, name, folder)
    unknown = f"it is not {any_medium()} in a known format."
    return Problem(f"{name}: {BY_NAME[kind].refusal('it') if kind in BY_NAME else unknown}")
