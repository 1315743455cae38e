"""A function in a process of its own, where it can be stopped whatever it is doing."""

import math
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from mmrl.errors import RunError
from mmrl.workers import guard
from mmrl.workers.child import receive

# Forking is unsafe beside threads and CUDA, and multiprocessing's spawn would run the user's script again.
_BOOT = """import sys
descriptor, *sys.path[:] = sys.argv[1:]
del sys.argv[1:]
from mmrl.workers.child import serve
serve(int(descriptor))"""
_STANDARD_ERROR = 2


class WorkerLost(RunError):
    """A worker's process hung or died. Its state is gone, and the next call starts a fresh one."""


class WorkerError(RunError):
    """An exception that a worker's function raised. `kind` is the name of its type."""

    def __init__(self, worker: str, kind: str, message: str, traceback: str) -> None:
        super().__init__(worker, kind, message, traceback)
        self.worker, self.kind, self.message, self.traceback = self.args  # which are redacted
        self.add_note(self.traceback)

    def __str__(self) -> str:
        return f"The worker {self.worker} raised {self.kind}: {self.message}"


class Worker:
    """Calls the function that `build(*args)` returns, in a process that starts at the first call.

    `build` is sent by name, so it must be importable, and not from `__main__`. `memory` caps the process's
    address space, in bytes, on Linux only. Calls from several threads take turns.
    """

    def __init__(
        self,
        name: str,
        build: Callable[..., Callable[..., Any]],
        *args: Any,
        start_deadline: float = 120.0,
        memory: int | None = None,
    ) -> None:
        self.name = name
        self.calls = 0  # that the present process has taken
        self._recipe = (build, args, memory)
        self._start_deadline = _seconds(start_deadline)
        self._lock = threading.Lock()
        self._child: _Child | None = None
        _workers.add(self)

    @property
    def pid(self) -> int | None:
        return child.process.pid if (child := self._child) else None

    def call(self, /, *args: Any, deadline: float, **kwargs: Any) -> Any:
        """Calls the function. Neither start-up nor waiting for a turn counts against `deadline`, in seconds."""
        request, deadline = pickle.dumps((args, kwargs)), _seconds(deadline)
        with self._lock:
            try:
                reply = self._exchange(self._child or self._start(), request, deadline, "during a call")
                self.calls += 1
            except BaseException:  # an interrupt too, or its reply would be taken for the next call's
                self._stop()
                raise
        return self._unpack(reply)

    def interrupt(self) -> None:
        """Kill the process now, from any thread. A call that is under way raises `WorkerLost`."""
        if child := self._child:
            guard.kill_tree(child.process.pid)

    def close(self) -> None:
        """Kill the process, once any call has ended. A later call starts a fresh one."""
        with self._lock:
            self._stop()

    def _start(self) -> "_Child":
        request = pickle.dumps((self._recipe, {}))
        self._child = child = _Child()
        self._unpack(self._exchange(child, request, self._start_deadline, "while starting"))
        return child

    def _stop(self) -> None:
        child, self._child, self.calls = self._child, None, 0
        if child:
            child.kill()

    def _exchange(self, child: "_Child", request: bytes, seconds: float, when: str) -> bytes:
        child.channel.settimeout(seconds)
        try:
            child.channel.sendall(pickle.dumps(request))
            return receive(child.channel)
        except TimeoutError:
            cause = f"passed its deadline of {seconds:g} s"
        except ConnectionError:
            cause = child.cause_of_death()
        raise WorkerLost(f"The worker {self.name} {cause} {when}.")

    def _unpack(self, reply: bytes) -> Any:
        result, failure = pickle.loads(reply)
        if failure:
            raise WorkerError(self.name, *failure)
        return result


class _Child:
    """A worker's process and its guard. Each has its own session, which the terminal's Ctrl-C does not reach."""

    def __init__(self) -> None:
        self.channel, theirs = socket.socketpair()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-u", "-c", _BOOT, str(theirs.fileno()), *map(str, sys.path)],
                stdin=subprocess.DEVNULL,
                stdout=_STANDARD_ERROR,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self._guard = subprocess.Popen(
            [sys.executable, "-I", "-S", guard.__file__, str(self.process.pid)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            start_new_session=True,
        )
        self.kill = weakref.finalize(self, _kill, self.process, self._guard, self.channel)  # also at exit

    def cause_of_death(self) -> str:
        try:
            status = self.process.wait(timeout=2)
        except subprocess.TimeoutExpired:
            return "closed its channel"
        return f"exited with status {status}" if status >= 0 else f"died of signal {-status} ({_describe(-status)})"

    def disown(self) -> None:
        self.kill.detach()
        os.close(self.channel.detach())  # `close` would wait for a reader whose thread the fork did not keep
        if self._guard.stdin:
            self._guard.stdin.close()


def _kill(process: subprocess.Popen[bytes], its_guard: subprocess.Popen[bytes], channel: socket.socket) -> None:
    guard.kill_tree(process.pid)
    with suppress(subprocess.TimeoutExpired):
        its_guard.communicate(timeout=2)  # closes its input, so that it kills what only it knows of
    its_guard.kill()
    its_guard.wait()
    channel.close()
    with suppress(subprocess.TimeoutExpired):  # a process that is stuck in a driver outlasts even SIGKILL
        process.wait(timeout=5)


def _describe(number: int) -> str:
    return "killed, perhaps for lack of memory" if number == signal.SIGKILL else str(signal.strsignal(number))


def _seconds(deadline: float) -> float:
    if not 0 < deadline < math.inf:
        raise ValueError(f"The deadline is {deadline}. Give a positive number of seconds.")
    return deadline


def _disown_all() -> None:
    """Detaches a forked child from its parent's workers, whose channels and guards it must not hold open."""
    for worker in _workers:
        if worker._child:
            worker._child.disown()
        worker._child, worker._lock = None, threading.Lock()


_workers: weakref.WeakSet[Worker] = weakref.WeakSet()
os.register_at_fork(after_in_child=_disown_all)
