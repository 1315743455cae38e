"""Reads data sets with the `datasets` library. Since version 4 it has no loading scripts, so it runs no code."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import datasets

from mmrl.data.readers.arrow import BATCH_ROWS, with_features
from mmrl.data.readers.records import Record, Records
from mmrl.data.readers.splits import Split
from mmrl.errors import explaining


def read_hub(name: str, split: Split) -> Records:
    """The rows of `org/name` or `org/name:config` on the Hugging Face Hub."""
    repository, _, config = name.partition(":")
    remedy = "Check its name, your connection and your access to it. For a local folder, write ./ before the path."
    # The library, the Hub's client and each file format have exceptions of their own.
    with explaining(f"{name} cannot be loaded from the Hugging Face Hub", Exception, remedy=remedy):
        data = datasets.load_dataset(repository, config or None)
    return read_data_set(data, split, name, Path.cwd())


def read_saved(folder: Path, split: Split) -> Records:
    with explaining(f"{folder} cannot be read as a saved data set", Exception, remedy="Repeat its save_to_disk."):
        data = datasets.load_from_disk(str(folder), keep_in_memory=False)
    return read_data_set(data, split, folder.name, folder)


def read_data_set(data: Any, split: Split, name: str, folder: Path) -> Records:
    if isinstance(data, Mapping):
        chosen = yield from split.choose([str(key) for key in data], name)
        data, name = data[chosen], f"{name}@{chosen}"
    else:
        split.check_unsplit(name, name)
    if isinstance(data, datasets.IterableDataset):
        rows = data.decode(False) if data.features else data
    elif data.format["type"] == "custom":  # the user's transform makes the rows
        yield from (Record(row, f"{name} row {number}", folder) for number, row in enumerate(data, start=1))
        return
    else:
        rows = (row for batch in data.with_format("arrow").iter(BATCH_ROWS) for row in batch.to_pylist())
    yield from with_features(rows, data.features.to_dict() if data.features else {}, name, folder)
