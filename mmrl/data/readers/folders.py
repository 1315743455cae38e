"""Folders: saved data sets, shards, and media that have metadata or are sorted into classes."""

import re
from collections.abc import Iterator
from pathlib import Path
from statistics import mode

from mmrl.data.readers.files import ROW_SUFFIXES, SPREADSHEET_SUFFIXES, read_file
from mmrl.data.readers.records import Record, Records
from mmrl.data.readers.splits import Split, is_split_name, split_kind
from mmrl.errors import InputError, Problem
from mmrl.grouping import grouped
from mmrl.modalities import row_modalities
from mmrl.modalities.files import BY_NAME, any_medium, kind_of, kind_of_file, listing

_PACKED_SUFFIXES = (".gz", ".bz2", ".xz", ".zst", ".zip")
_SHARD_SUFFIXES = (*ROW_SUFFIXES, *SPREADSHEET_SUFFIXES, *_PACKED_SUFFIXES)  # the first that a folder has is read
_NOTE_SUFFIXES = (*ROW_SUFFIXES, ".txt", ".md", ".xml", ".yaml", ".yml", ".xmp", ".aae", ".srt", ".vtt", ".log")
_SHARD_NUMBER = re.compile(r"[-_.]?\d+(-of-\d+.*)?$")


def read_folder(folder: Path, split: Split, encoding: str | None) -> Records:
    if (folder / "dataset_dict.json").is_file() or ((folder / "state.json").is_file() and any(folder.glob("*.arrow"))):
        from mmrl.data.readers.data_sets import read_saved

        yield from read_saved(folder, split)
        return
    files, subfolders = listing(folder)
    row_files = [file for file in files if file.suffix.lower() in ROW_SUFFIXES]
    metadata = [file for file in row_files if file.stem.lower() == "metadata"]
    splits = {subfolder.name: subfolder for subfolder in subfolders if is_split_name(subfolder.name)}
    # Beside `car` and `ship`, a folder `train` with only images in it is a class.
    only_splits = bool(splits) and len(splits) == len(subfolders)
    if metadata and not any(split_kind(file.stem) for file in row_files):
        if unread := [file.name for file in row_files if file not in metadata]:
            yield Problem(f"{folder.name}: only {metadata[0].name} is read, not {_some(unread)}.", "warning")
        yield from _metadata(folder, metadata, list(splits) if only_splits else [], split, encoding)
    elif row_files:
        shards = [file for file in files if _holds_rows(file) and file not in metadata]
        yield from _shards(folder, shards, split, encoding)
    elif only_splits or any(map(_has_structure, splits.values())):
        chosen = yield from split.choose([subfolder.name for subfolder in subfolders], folder.name)
        yield from read_folder(folder / chosen, split.within(chosen), encoding)
    elif folder / "data" in subfolders and _has_structure(folder / "data"):
        yield from read_folder(folder / "data", split, encoding)
    else:
        split.check_unsplit(folder.name, folder.name)
        yield from _classes(folder, files, subfolders)


def holds_rows(folder: Path) -> bool:
    """Whether it is a data set with files of rows, and not bare media with perhaps some notes beside them."""
    files, subfolders = listing(folder)
    if any(kind_of(file.name) in row_modalities() for file in files):
        return any(file.stem.lower() == "metadata" and _holds_rows(file) for file in files)
    within = (own for own in subfolders if is_split_name(own.name) or own.name == "data")
    return any(file.suffix.lower() in ROW_SUFFIXES for file in files) or any(map(holds_rows, within))


def media_files(folder: Path) -> Iterator[Path]:
    """The files in it and below it, but for notes that lie beside them."""
    return (file for file in _walk(folder) if file.suffix.lower() not in _NOTE_SUFFIXES)


def _metadata(folder: Path, files: list[Path], splits: list[str], split: Split, encoding: str | None) -> Records:
    if len(files) > 1:
        raise InputError(f"{folder} has both {files[0].name} and {files[1].name}. Name the one to read.")
    if not splits:
        split.check_unsplit(folder.name, folder.name)
        yield from read_file(files[0], Split(), encoding)
        return
    others = set(splits) - {(yield from split.choose(splits, folder.name))}
    for record in read_file(files[0], Split(), encoding):
        if not isinstance(record, Record) or _first_folder(record) not in others:
            yield record


def _first_folder(record: Record) -> str:
    fields = record.fields if isinstance(record.fields, dict) else {}
    files = next(filter(None, (fields.get(f"{kind}s") for kind in row_modalities())), None)
    file = files[0] if isinstance(files, list) and files else files
    return str(file).replace("\\", "/").removeprefix("./").partition("/")[0]


def _shards(folder: Path, files: list[Path], split: Split, encoding: str | None) -> Records:
    groups = grouped(files, _series)
    if any(map(split_kind, groups)) or split.name in groups:
        chosen = yield from split.choose(groups, folder.name)
        files, split = groups[chosen], split.within(chosen)
    # The same rows in two formats must not count twice.
    suffix = min((file.suffix.lower() for file in files), key=_SHARD_SUFFIXES.index)
    shards = [file for file in files if file.suffix.lower() == suffix]
    copies = {*(_unpacked(file).stem for file in shards), *map(_series, shards)}
    others = [file for file in files if file.suffix.lower() != suffix]
    if lost := [file.name for file in others if _unpacked(file).stem not in copies and file.suffix.lower() != ".json"]:
        raise InputError(
            f"{folder} has rows in {suffix} files, and {_some(lost)} would be left out. "
            "Save all in one format, or list the files to read, as in data.train=[a.jsonl,b.csv]."
        )
    if unread := [file.relative_to(folder).as_posix() for file in (*others, *sorted(folder.glob(f"[!.]*/*{suffix}")))]:
        yield Problem(f"{folder.name}: only its own {suffix} files are read, not {_some(unread)}.", "warning")
    for file in shards:
        yield from read_file(file, split, encoding)


def _unpacked(file: Path) -> Path:
    return file.with_suffix("") if file.suffix.lower() in _PACKED_SUFFIXES else file


def _series(file: Path) -> str:
    return _SHARD_NUMBER.sub("", _unpacked(file).stem) or _unpacked(file).stem


def _holds_rows(file: Path) -> bool:
    """Whether its name is that of a file of rows, even a compressed one. A plain archive likely holds the images."""
    return _unpacked(file).suffix.lower() in (*ROW_SUFFIXES, *SPREADSHEET_SUFFIXES)


def _classes(folder: Path, loose: list[Path], subfolders: list[Path]) -> Records:
    """A row for each file in class folders. Of stills and timed media, the rarer and unknown files are errors."""
    below = [file for subfolder in subfolders for file in _walk(subfolder)]
    kinds = {file: kind_of_file(file) for file in below if file.suffix.lower() not in _NOTE_SUFFIXES}
    is_timed = {file: row_modalities()[kind].is_timed for file, kind in kinds.items() if kind in row_modalities()}
    reads_timed = 0 < sum(is_timed.values()) >= len(is_timed) / 2
    read = {file for file in is_timed if is_timed[file] == reads_timed}
    kind = mode([kinds[file] or "" for file in is_timed if file in read] or ["image"])
    names = {file: file.relative_to(folder).as_posix() for file in (*loose, *below)}
    classes = {names[file].partition("/")[0] for file in kinds if kinds[file]}
    if len(classes) < 2 or any(file.stem.lower() == "metadata" and _holds_rows(file) for file in below):
        raise InputError(_no_rows(folder, below))
    notes = [file for file in below if file not in kinds]
    if unread := [names[file] for file in (*filter(kind_of_file, loose), *notes)]:
        yield Problem(f"{folder.name}: only {kind}s in its class folders are read, not {_some(unread)}.", "warning")
    # The errors come last, so that skipping them changes no row's number.
    for file in sorted(kinds, key=lambda file: file not in read):
        origin = f"{folder.name}/{names[file]}"
        if file in read:
            yield Record({f"{kinds[file]}s": [names[file]], "answer": names[file].partition("/")[0]}, origin, folder)
        else:
            yield Problem(f"{origin}: {_misfit(kinds[file], kind)}")


def _misfit(found: str | None, wanted: str) -> str:
    if found in BY_NAME:
        return BY_NAME[found].refusal("it")
    if found in row_modalities():
        return f"the other files are {wanted}s. Give the {found}s class folders of their own, as a second source."
    return f"it is not {any_medium()} in a known format. Convert it, or move it out of the class folders."


def _no_rows(folder: Path, below: list[Path]) -> str:
    if deeper := [file for file in below if file.suffix.lower() in ROW_SUFFIXES]:
        return f"{folder} has no rows of its own. Name a file or folder inside it, such as {deeper[0].parent}."
    return (
        f"{folder} has no rows. Add a metadata.jsonl or metadata.csv with a `file_name` column, "
        "or sort its files into one folder a class."
    )


def _walk(folder: Path) -> Iterator[Path]:
    files, subfolders = listing(folder)
    yield from files
    for subfolder in subfolders:
        if not (subfolder.is_symlink() and folder.resolve().is_relative_to(subfolder.resolve())):  # a loop
            yield from _walk(subfolder)


def _has_structure(folder: Path) -> bool:
    files, subfolders = listing(folder)
    return bool(subfolders) or any(file.suffix.lower() in ROW_SUFFIXES for file in files)


def _some(names: list[str]) -> str:
    return names[0] if len(names) == 1 else f"{names[0]} and {len(names) - 1:,} more"
