"""Kills a worker when its parent dies. `python guard.py PID` waits for its standard input to close.

It is a process of its own because a thread cannot run while the worker holds the GIL, and because Linux's
parent-death signal comes when the starting thread ends and has no counterpart on macOS.
"""

import os
import select
import signal
import sys
import time
from collections.abc import Set
from contextlib import suppress
from pathlib import Path

_CPU_SHARE = 0.004


def kill_tree(leader: int, known: Set[int] = frozenset()) -> None:
    """Kill a process group and, on Linux, the descendants that left it, as browsers do."""
    for group in [*({*_groups(leader), *known} - {leader}), leader]:  # the leader last, since it may be the caller
        with suppress(ProcessLookupError, PermissionError):  # macOS refuses to signal a group of zombies
            os.killpg(group, signal.SIGKILL)


def _groups(pid: int) -> set[int]:
    groups = set()
    with suppress(OSError):  # it has ended, or there is no /proc
        groups.add(os.getpgid(pid))
        for thread in Path(f"/proc/{pid}/task").iterdir():
            with suppress(OSError):
                groups.update(*(_groups(int(child)) for child in (thread / "children").read_text().split()))
    return groups


def _has_ended(pid: int) -> bool:
    try:
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[0] == b"Z"
    except OSError:
        return sys.platform == "linux"


def _watch(leader: int) -> None:
    """Waits for the parent or the worker to end. It notes descendants meanwhile, since a crash orphans them."""
    known: set[int] = set()
    due = 0.0
    while not select.select([sys.stdin], [], [], 0.5)[0]:
        groups = known
        if time.monotonic() >= due:
            # A browser has hundreds of threads to look through, and the trainer needs the cores.
            started, groups = time.process_time(), _groups(leader)
            due = time.monotonic() + (time.process_time() - started) / _CPU_SHARE
        if _has_ended(leader):
            break
        known = groups
    kill_tree(leader, known)


if __name__ == "__main__":
    _watch(int(sys.argv[1]))
