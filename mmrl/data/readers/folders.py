"""Folders: saved data sets, shards, and images or clips that have metadata or are sorted into classes."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

from mmrl.data.kinds import kind_of
from mmrl.data.readers.entries import Entries, Entry
from mmrl.data.readers.files import ROW_SUFFIXES, read_file
from mmrl.data.readers.splits import Split, is_split_name, split_kind
from mmrl.errors import InputError, Problem

_CLUTTER = ("__macosx", "thumbs.db", "desktop.ini", "dataset_info.json", "dataset_infos.json")
_SHARD_NUMBER = re.compile(r"[-_.]?\d+(-of-\d+.*)?$")


def read_folder(folder: Path, split: Split) -> Entries:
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
        yield from _metadata(folder, metadata, list(splits) if only_splits else [], split)
    elif row_files:
        yield from _shards(folder, [file for file in row_files if file not in metadata], split)
    elif only_splits or any(map(_has_structure, splits.values())):
        chosen = yield from split.choose([subfolder.name for subfolder in subfolders], folder.name)
        yield from read_folder(folder / chosen, split.within(chosen))
    elif folder / "data" in subfolders and _has_structure(folder / "data"):
        yield from read_folder(folder / "data", split)
    else:
        split.check_unsplit(folder.name, folder.name)
        yield from _classes(folder, files, subfolders)


def _metadata(folder: Path, files: list[Path], splits: list[str], split: Split) -> Entries:
    if len(files) > 1:
        raise InputError(f"{folder} has both {files[0].name} and {files[1].name}. Name the one to read.")
    if not splits:
        split.check_unsplit(folder.name, folder.name)
        yield from read_file(files[0], Split())
        return
    others = set(splits) - {(yield from split.choose(splits, folder.name))}
    for entry in read_file(files[0], Split()):
        if not isinstance(entry, Entry) or _first_folder(entry) not in others:
            yield entry


def _first_folder(entry: Entry) -> str:
    files = entry.value.get("images") or entry.value.get("videos") if isinstance(entry.value, dict) else None
    file = files[0] if isinstance(files, list) and files else files
    return str(file).replace("\\", "/").removeprefix("./").partition("/")[0]


def _shards(folder: Path, files: list[Path], split: Split) -> Entries:
    groups = defaultdict(list)
    for file in files:
        groups[_SHARD_NUMBER.sub("", file.stem) or file.stem].append(file)
    if any(map(split_kind, groups)) or split.name in groups:
        chosen = yield from split.choose(groups, folder.name)
        files, split = groups[chosen], split.within(chosen)
    # The same rows in two formats must not count twice.
    suffix = min((file.suffix.lower() for file in files), key=ROW_SUFFIXES.index)
    if others := [file.name for file in files if file.suffix.lower() != suffix]:
        yield Problem(f"{folder.name}: only its {suffix} files are read, not {_some(others)}.", "warning")
    for file in files:
        if file.suffix.lower() == suffix:
            yield from read_file(file, split)


def _classes(folder: Path, loose: list[Path], subfolders: list[Path]) -> Entries:
    """Of images and videos, the commoner kind is read. The other is likely thumbnails, or strays."""
    contents = {subfolder.name: list(_walk(subfolder)) for subfolder in subfolders}
    below = [file for files in contents.values() for file in files]
    counts = Counter(kind_of(file.name) for file in below)
    kind = "video" if counts["video"] >= counts["image"] else "image"

    def is_read(file: Path) -> bool:
        return kind_of(file.name) == kind

    classes = {name: media for name, files in contents.items() if (media := list(filter(is_read, files)))}
    if len(classes) < 2:
        raise InputError(_no_rows(folder, below))
    unread = [file for file in below if not is_read(file)]
    if any(file.stem.lower() == "metadata" and file.suffix.lower() in ROW_SUFFIXES for file in unread):
        raise InputError(_no_rows(folder, unread))
    if names := [file.relative_to(folder).as_posix() for file in [*filter(is_read, loose), *unread]]:
        yield Problem(f"{folder.name}: only {kind}s in its class folders are read, not {_some(names)}.", "warning")
    for answer, media in classes.items():
        for file in media:
            name = file.relative_to(folder).as_posix()
            yield Entry({f"{kind}s": [name], "answer": answer}, f"{folder.name}/{name}", folder)


def _no_rows(folder: Path, below: list[Path]) -> str:
    if deeper := [file for file in below if file.suffix.lower() in ROW_SUFFIXES]:
        return f"{folder} has no rows of its own. Name a file or folder inside it, such as {deeper[0].parent}."
    return (
        f"{folder} has no rows. Add a metadata.jsonl or metadata.csv with a `file_name` column, "
        "or sort its images or videos into one folder a class."
    )


def listing(folder: Path) -> tuple[list[Path], list[Path]]:
    """Files and subfolders, without hidden ones. Numbers sort by value, so that shard 10 follows shard 9."""
    with os.scandir(folder) as items:
        found = [item for item in items if not item.name.startswith(".") and item.name.lower() not in _CLUTTER]
    found.sort(key=lambda item: (re.sub(r"\d+", lambda number: number[0].zfill(20), item.name), item.name))
    files = [folder / item.name for item in found if not item.is_dir()]
    return files, [folder / item.name for item in found if item.is_dir()]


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
