"""The format version that run folders, checkpoints and exports state.

What a release wrote opens in every later one. `tests/fixtures` holds a sample of each version, and says what that
asks of a change.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mmrl.errors import InputError
from mmrl.runs import files

FORMAT_VERSION = 1
RUN_MANIFEST, CHECKPOINT_MANIFEST, EXPORT_MANIFEST = "run.json", "checkpoint.json", "mmrl.json"


def write_manifest(path: Path, manifest: Mapping[str, Any]) -> None:
    files.write_json(path, {"format_version": FORMAT_VERSION, **manifest})


def read_manifest(path: Path) -> dict[str, Any]:
    record = files.read_json(path)
    version = record.get("format_version") if isinstance(record, dict) else None
    if not isinstance(version, int) or version < 1:
        raise InputError(f"{path} has no format_version, so mmrl did not write it.")
    if version > FORMAT_VERSION:
        raise InputError(f"{path} has format {version}; this mmrl reads up to {FORMAT_VERSION}. Upgrade mmrl.")
    return dict(record)
