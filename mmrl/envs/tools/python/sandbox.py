"""Starts Python under bubblewrap, with no network, no other process, and of this machine's files only libraries."""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from itertools import chain
from pathlib import Path

import psutil

from mmrl.envs.tools.python.syscalls import seccomp_filter
from mmrl.errors import InputError

SCRATCH = "/tmp"  # inside the sandbox, where it is a new folder in memory
REMEDY = (
    "It needs Linux with user namespaces, and bubblewrap 0.7 or later (Debian and Ubuntu: apt install bubblewrap). "
    "Model-written code is never run without it."
)
_NOBODY = "65534"
# Not all of /usr or of Python's prefix, where people also keep projects.
_OF_A_PREFIX = ("bin", "lib", "lib64", "pyvenv.cfg", "share/fonts", "share/zoneinfo")
_OF_THE_SYSTEM = ("/etc/alternatives", "/etc/ld.so.cache")
_VARIABLES = {
    "HOME": SCRATCH,
    "PYTHONUTF8": "1",
    "PYTHONHASHSEED": "0",
    "MPLBACKEND": "Agg",
    # Each thread and arena reserves address space, which is what the memory limit counts.
    "OMP_NUM_THREADS": "1",
    "MALLOC_ARENA_MAX": "1",
}


class Sandbox:
    """One isolated Python process that runs `program`. `output` is all that it prints.

    It reads from `requests`, and writes to `replies`, whose descriptor is its first argument.
    """

    def __init__(self, program: str, arguments: Sequence[str], scratch_bytes: int) -> None:
        command = _command(scratch_bytes)
        with tempfile.TemporaryFile() as rules:
            rules.write(seccomp_filter())
            rules.seek(0)
            self.replies, theirs = os.pipe()
            python = [sys.executable, "-s", "-u", "-c", program, str(theirs), *arguments]
            self._process = subprocess.Popen(
                [*command, "--seccomp", str(rules.fileno()), "--", *python],
                env=_VARIABLES,  # --clearenv would leave the user's in /proc/1/environ
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                pass_fds=[theirs, rules.fileno()],
                bufsize=0,
                start_new_session=True,
            )
            os.close(theirs)
        assert self._process.stdin is not None
        assert self._process.stdout is not None
        self.requests, self.output = self._process.stdin.fileno(), self._process.stdout.fileno()
        for descriptor in (self.requests, self.replies, self.output):
            os.set_blocking(descriptor, False)

    @cached_property
    def _python(self) -> psutil.Process:
        """Known once it has replied: the last in a line of bubblewrap's own processes."""
        (last,) = (own for own in psutil.Process(self._process.pid).children(recursive=True) if not own.children())
        return last

    def pause(self) -> None:
        """Stops its threads, which would otherwise run on between calls."""
        self._python.suspend()

    def resume(self) -> None:
        self._python.resume()

    def count_files(self) -> int:
        """The files in its scratch folder. Empty ones take memory too, which the folder's size leaves out."""
        status = os.statvfs(f"/proc/{self._python.pid}/root{SCRATCH}")
        return status.f_files - status.f_ffree

    def close(self) -> None:
        """Kills its first process, and so all. bubblewrap then collects that, where an orphan could stay a zombie."""
        with suppress(psutil.Error):
            outermost = psutil.Process(self._process.pid)
            (outermost.children() or [outermost])[0].kill()
        with self._process:  # which closes its pipes, and waits for it
            os.close(self.replies)


def _command(scratch_bytes: int) -> list[str]:
    bwrap = _program("bwrap")
    isolated = [
        *(bwrap, "--unshare-all", "--unshare-user", "--die-with-parent", "--new-session", "--hostname", "sandbox"),
        *("--size", str(scratch_bytes), "--tmpfs", SCRATCH, "--chdir", SCRATCH, *_libraries()),
        *("--proc", "/proc", "--dev", "/dev", "--remount-ro", "/dev", "--remount-ro", "/"),
    ]
    if os.getuid():
        return isolated
    # Limits on threads do not bind root, so the sandbox is started as nobody. An outer one first lays out the same
    # files under folders that anyone may enter, since root's Python often lies in /root.
    setpriv = _program("setpriv")
    return [
        *(bwrap, "--unshare-pid", "--die-with-parent", "--dir", "/tmp", *_libraries(bwrap, setpriv), "--dev", "/dev"),
        *("--proc", "/proc", "--bind", "/proc", "/whole_proc"),  # Linux mounts a new one only where one is uncovered
        *("--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID", "--"),
        *(setpriv, "--reuid", _NOBODY, "--regid", _NOBODY, "--clear-groups", "--inh-caps=-all", *isolated),
    ]


def _program(name: str) -> str:
    if (found := shutil.which(name)) is None:
        raise InputError(f"The sandbox cannot start, since {name} is not installed. {REMEDY}")
    return os.path.realpath(found)


def _libraries(*programs: str) -> list[str]:
    """bubblewrap's arguments that show the system's and Python's programs and libraries, read-only."""
    interpreter = os.path.realpath(sys.executable)
    homes = {sys.prefix, sys.base_prefix, *(str(Path(own).parents[1]) for own in (interpreter, *programs))}
    parts = (Path(prefix, name) for prefix in ("/", "/usr", "/usr/local", *homes) for name in _OF_A_PREFIX)
    shown = sorted({path for path in (*parts, *map(Path, (*_OF_THE_SYSTEM, *programs))) if path.exists()})
    shown = [path for path in shown if not any(other in path.parents for other in shown)]
    folders = sorted({folder for path in shown for folder in path.parents[:-1]})
    return [
        *chain.from_iterable(("--dir", str(folder)) for folder in folders),  # or only their owner could enter them
        *chain.from_iterable(("--ro-bind", str(path), str(path)) for path in shown),
    ]
