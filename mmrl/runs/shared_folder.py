"""Checks that all ranks have one run folder, and not each host its own of that name."""

import os
import socket
import time
import uuid
from contextlib import suppress
from pathlib import Path

from mmrl.errors import InputError
from mmrl.ranks import Ranks
from mmrl.runs.files import PARTIAL

_POLL = 0.2  # seconds


def require_shared(folder: Path, patience: float, ranks: Ranks) -> None:
    """Raises `InputError` unless all ranks see, within `patience` seconds, a file that the first writes."""
    if ranks.count == 1:
        return
    writer, name = ranks.first(lambda: (socket.gethostname(), _leave_mark(folder)))

    def look() -> None:
        if not _appears(folder / name, patience):
            raise InputError(
                f"run.dir: {socket.gethostname()} does not see what {writer} writes in {folder}. Every rank reads it "
                "to resume, so choose a folder on a file system that all hosts share."
            )

    try:
        ranks.each(look)
    finally:
        if ranks.is_first:
            (folder / name).unlink(missing_ok=True)


def _leave_mark(folder: Path) -> str:
    mark = folder / f".{uuid.uuid4().hex}{PARTIAL}"  # so that the next run removes it, if this one is killed
    try:
        folder.mkdir(parents=True, exist_ok=True)
        mark.touch()
    except OSError as error:
        raise InputError(f"run.dir: cannot write to {folder}: {error.strerror}.") from None
    return mark.name


def _appears(file: Path, patience: float) -> bool:
    until = time.monotonic() + patience
    while not os.access(file, os.F_OK):
        if time.monotonic() > until:
            return False
        for folder in reversed(file.parents):
            with suppress(OSError):
                os.scandir(folder).close()  # an NFS client then asks again for names that it found missing
        time.sleep(_POLL)
    return True
