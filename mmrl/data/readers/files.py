"""Chooses the reader for a file of rows, by its first bytes and its suffix."""

import os
from collections.abc import Mapping
from dataclasses import replace
from itertools import islice
from pathlib import Path

import filetype

from mmrl.columns import fold
from mmrl.data.media import media_kind
from mmrl.data.readers.json_files import LINES_SUFFIXES, read_json
from mmrl.data.readers.records import Record, Records
from mmrl.data.readers.splits import Split
from mmrl.data.readers.tables import read_table
from mmrl.errors import InputError, Problem
from mmrl.modalities import row_modalities
from mmrl.text_files import read_lines

ROW_SUFFIXES = (".parquet", *LINES_SUFFIXES, ".json", ".csv", ".tsv")
TABLE_SUFFIXES = (".csv", ".tsv", ".tab", ".txt")
SPREADSHEET_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods", ".numbers")
_SPREADSHEETS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")  # .xlsx is a ZIP file, and .xls an OLE file


def read_file(path: Path, split: Split, encoding: str | None) -> Records:
    read = _by_column if split.name and _has_split_column(path, encoding) else _by_format
    records = read(path, split, encoding)
    if path.stem.lower() != "metadata":
        return records
    return (_with_media(record) if isinstance(record, Record) else record for record in records)


def _has_split_column(path: Path, encoding: str | None) -> bool:
    """Whether the first row has a `split`. A .json file is divided by its lists instead."""
    records = () if path.suffix.lower() == ".json" else _by_format(path, Split(), encoding)
    return bool(next((_split_of(record) for record in records if isinstance(record, Record)), None))


def _by_column(path: Path, split: Split, encoding: str | None) -> Records:
    records = list(_by_format(path, Split(), encoding))
    chosen = yield from split.choose({_split_of(e) for e in records if isinstance(e, Record)} - {""}, path.name)
    for record in records:
        if not isinstance(record, Record) or _split_of(record) == chosen:
            yield record
        elif not _split_of(record):
            yield Problem(f"{record.origin}: it has no `split`, so it is left out.", "warning")


def _split_of(record: Record) -> str:
    fields = record.fields.items() if isinstance(record.fields, Mapping) else ()
    return next((fold(value or "") for key, value in fields if fold(key) == "split"), "")


def first_bytes(path: Path) -> bytes:
    """The start of a data file. A Git LFS pointer in its place is an error."""
    with path.open("rb") as file:
        start = file.read(64)
    if start.startswith(b"version https://git-lfs"):
        raise InputError(f"{path} is a Git LFS pointer, not the data. Run `git lfs pull`.")
    return start


def _by_format(path: Path, split: Split, encoding: str | None) -> Records:
    suffix = path.suffix.lower()
    start = first_bytes(path)
    if suffix in SPREADSHEET_SUFFIXES or (suffix in TABLE_SUFFIXES and start.startswith(_SPREADSHEETS)):
        raise InputError(f"{path} is a spreadsheet. Save it as CSV (in Excel: File, Save As, CSV UTF-8).")
    if filetype.guess_extension(start) in ("zip", "gz", "xz", "zst", "bz2", "7z"):
        raise InputError(f"{path} is compressed. Unpack it first.")
    if suffix == ".parquet" or start.startswith(b"PAR1\x15"):
        from mmrl.data.readers.arrow import read_parquet

        split.check_unsplit(path.name, path.stem)
        return read_parquet(path)
    if suffix in (".json", *LINES_SUFFIXES):
        return read_json(path, split, encoding)
    if suffix not in (*TABLE_SUFFIXES, ""):
        raise InputError(f"{path} is not a kind of file that holds rows. Use one of: {', '.join(ROW_SUFFIXES)}.")
    if "".join("".join(islice(read_lines(path, encoding, 1000), 20)).split()).startswith(('{"', '[{"')):
        return read_json(path, split, encoding)
    split.check_unsplit(path.name, path.stem)
    return read_table(path, encoding)


def _with_media(record: Record) -> Record:
    """Renames `file_name` or `file_names`, in a Hugging Face media folder's metadata, to its modality's column."""
    if not isinstance(record.fields, Mapping):
        return record
    keys = {fold(key): key for key in record.fields}
    named = keys.get("file_name") or keys.get("file_names")
    if named is None:
        return record
    files = record.fields[named]
    # Unlike Path's, this `isdir` does not raise for an impossible name.
    of_frames = isinstance(files, str) and files.strip() and os.path.isdir(record.folder / files)  # noqa: PTH112
    kind = next(name for name, own in row_modalities().items() if own.takes_folders) if of_frames else media_kind(files)
    column = f"{kind}s" if kind in row_modalities() else "images"
    if column in keys:
        return record
    return replace(record, fields={column if key == named else key: value for key, value in record.fields.items()})
