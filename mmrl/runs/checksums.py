"""Checksums of a checkpoint's files, since safetensors would load a weight with a flipped bit and say nothing."""

import zlib
from pathlib import Path

from mmrl.errors import InputError, explaining_access
from mmrl.runs.formats import CHECKPOINT_MANIFEST, read_manifest, write_manifest


def write_checksums(checkpoint: Path) -> None:
    paths = filter(Path.is_file, sorted(checkpoint.rglob("*")))
    sums = {path.relative_to(checkpoint).as_posix(): _checksum(path) for path in paths}
    write_manifest(checkpoint / CHECKPOINT_MANIFEST, {"crc32": sums})


def added_files(checkpoint: Path) -> list[Path]:
    """The files that were not saved with the checkpoint. If its manifest is unreadable, all of them."""
    try:
        saved = {CHECKPOINT_MANIFEST, *read_manifest(checkpoint / CHECKPOINT_MANIFEST).get("crc32", ())}
    except InputError:
        saved = set()
    return [path for path in files_in(checkpoint) if path.relative_to(checkpoint).as_posix() not in saved]


def files_in(folder: Path) -> list[Path]:
    return [path for path in sorted(folder.rglob("*")) if path.is_symlink() or not path.is_dir()]


def find_damage(checkpoint: Path) -> str | None:
    """Describes the damage to a checkpoint, if any. Added files do no harm."""
    with explaining_access(str(checkpoint)):  # what is forbidden is not damaged
        if not (checkpoint / CHECKPOINT_MANIFEST).exists():
            return f"{CHECKPOINT_MANIFEST} is missing"
        (checkpoint / CHECKPOINT_MANIFEST).open("rb").close()
    try:
        recorded = read_manifest(checkpoint / CHECKPOINT_MANIFEST).get("crc32")
    except InputError:  # the run's own version has been checked, and none of its checkpoints has a later one
        recorded = None
    if not isinstance(recorded, dict):
        return f"{CHECKPOINT_MANIFEST} cannot be read"
    for name, expected in recorded.items():
        try:
            with explaining_access(str(path := checkpoint / name)):
                if not path.is_file():
                    return f"{name} is missing"
                if _checksum(path) != expected:
                    return f"{name} is not as it was written"
        except OSError as error:
            return f"{name} cannot be read: {error.strerror}"
    return None


def _checksum(path: Path) -> str:
    """CRC-32, since a checkpoint may have 100 GB, and what it guards against is accident."""
    value = 0
    with path.open("rb") as file:
        while chunk := file.read(1 << 20):
            value = zlib.crc32(chunk, value)
    return f"{value:08x}"
