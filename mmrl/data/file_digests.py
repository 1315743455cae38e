"""Digests of whole files. That of a large file is kept on disk, so that gigabytes are read once."""

import hashlib
import json
import time
from collections.abc import Callable
from pathlib import Path

from mmrl.caches import read_note, write_note

_WORTH_KEEPING = 1 << 20  # bytes
_CLOCK_TICK = 2.0  # seconds, on the coarsest file systems: a second edit within one tick leaves the times as they are


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def cached_digest(path: Path, digest: Callable[[Path], str] = sha256_of) -> str:
    """`digest(path)`, 64 hex digits, cached until the file's ctime moves, which no program can set back."""
    status = path.stat()
    if status.st_size < _WORTH_KEEPING or time.time() - status.st_ctime < _CLOCK_TICK:
        return digest(path)
    version = json.dumps([digest.__name__, str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns])
    if len(found := read_note("digests", version)) != 64:  # another rank may be writing it
        write_note("digests", version, found := digest(path))
    return found
