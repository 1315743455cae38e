"""Deadlines for users' code that runs in this process, where it keeps its state, its models and its thread.

An overdue call is interrupted with an exception, as by Ctrl-C. On the main thread a signal raises it, which also
ends sleeps and waits. Other threads see it once they next run Python. A call that goes on is logged every minute.
Only a process can be stopped whatever it does; see `mmrl.workers`.
"""

import ctypes
import faulthandler
import math
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

from mmrl.errors import MendableError
from mmrl.log import duration, log

Result = TypeVar("Result")

REMINDER_SECONDS = 60.0
_RETRY_SECONDS = 2.0  # in which an interrupted call can clean up, before it is interrupted again
_POLL_SECONDS = 0.2
_DEBUGGERS = ("bdb", "pydevd", "_pydevd")
_STANDARD_ERROR = 2


class DeadlinePassed(MendableError):
    """A call took too long, and was interrupted."""


class _Interruption(BaseException):
    """Raised inside an overdue call. It is no `Exception`, so that most handlers let it through."""


@dataclass(frozen=True)
class Deadline:
    """A time limit on each call of the code named `what`. `remedy` ends the message when it is exceeded."""

    what: str
    seconds: float
    remedy: str
    key: str = ""  # the recipe key that names the code, so that the run resumes once that is mended

    def call(self, function: Callable[..., Result], *arguments: Any) -> Result:
        """Calls the function. Raises `DeadlinePassed` if it was interrupted, even if it caught that and returned."""
        if self.seconds == math.inf:
            return function(*arguments)
        call = _Call(self)
        try:
            try:
                call.open()
                result = function(*arguments)
            finally:
                call.close()
        except (_Interruption, Exception, SystemExit):
            call.close()  # again, in case it was the closing that was interrupted
            if not call.interrupted:
                raise
        if call.interrupted:
            passed = f"{self.what[0].upper()}{self.what[1:]} passed its deadline of {self.seconds:g} s."
            raise DeadlinePassed(f"{passed} {self.remedy}", *filter(None, [self.key]))
        return result


@contextmanager
def paused() -> Iterator[None]:
    """Stops the clocks of this thread's calls, while mmrl does work that they asked for."""
    calls = [call for call in list(_open) if call.thread is threading.current_thread() and not call.is_paused]
    started = time.monotonic()
    for call in calls:
        call.is_paused = True
    try:
        yield
    finally:
        for call in calls:
            call.postpone(time.monotonic() - started)
            call.is_paused = False


def in_background(call: Callable[[], Result]) -> Future[Result]:
    """Runs `call` on a thread, so that its caller can stop waiting for what no timeout covers, such as a name look-up.

    An executor would queue calls behind a few threads, and make Ctrl-C wait for them all.
    """
    future: Future[Result] = Future()

    def run() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(call())
            except Exception as error:
                future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


class _Call:
    """One call under a deadline, from `open` to `close`."""

    def __init__(self, deadline: Deadline) -> None:
        self._deadline, self.thread = deadline, threading.current_thread()
        self._on_main = self.thread is threading.main_thread()
        self._started = time.monotonic()
        self._due = self._started + deadline.seconds
        self._reminder = self._started + min(deadline.seconds, REMINDER_SECONDS) + 2 * _RETRY_SECONDS
        self._outer_timer = (0.0, 0.0)
        self.interrupted = self.is_paused = False

    def open(self) -> None:
        global _watchdog
        if self._on_main:
            # The kernel's timer reaches code that holds the GIL, such as a regular expression, as no thread can.
            # It is not SIGALRM, which reward files use themselves.
            signal.signal(signal.SIGVTALRM, _interrupt_main_thread)
            self._outer_timer = signal.setitimer(
                signal.ITIMER_VIRTUAL, min(self._deadline.seconds, REMINDER_SECONDS), _POLL_SECONDS
            )
        with _lock:
            _open.add(self)
            if _watchdog is None or not _watchdog.is_alive():  # a fork keeps no threads
                _rearm_traceback()
                _watchdog = threading.Thread(target=_watch, name="mmrl-deadlines", daemon=True)
                _watchdog.start()

    def close(self) -> None:
        with _lock:
            _open.discard(self)
            if self._on_main:
                signal.setitimer(signal.ITIMER_VIRTUAL, *self._outer_timer)
            elif self.interrupted:
                _raise_in(self.thread, None)  # withdraws one that has yet to arrive

    def postpone(self, seconds: float) -> None:
        self._started, self._due, self._reminder = (at + seconds for at in (self._started, self._due, self._reminder))

    def should_interrupt(self) -> bool:
        """Whether to interrupt the call now. If so, it is recorded as interrupted."""
        if self.is_paused or time.monotonic() < self._due or self._is_in_debugger():
            return False
        self.interrupted, self._due = True, time.monotonic() + _RETRY_SECONDS
        return True

    def poll(self) -> None:
        """Called by the watchdog thread: interrupts the call if it is overdue, and logs one that runs long."""
        now = time.monotonic()
        if self.is_paused:
            return
        if self._is_in_debugger():
            self.postpone(now - self._started)
        if self._on_main and now >= self._due:
            signal.pthread_kill(self.thread.ident or 0, signal.SIGVTALRM)
        elif not self._on_main and self.should_interrupt():
            _raise_in(self.thread, _Interruption)
        if now >= self._reminder:
            self._reminder, deadline = now + REMINDER_SECONDS, self._deadline
            state = (
                f"It has passed its deadline of {deadline.seconds:g} s, and cannot be interrupted. {deadline.remedy}"
                if self.interrupted
                else f"Its deadline is {deadline.seconds:g} s."
            )
            log.warning(f"The run has waited {duration(now - self._started)} for {deadline.what}. {state}")

    def _is_in_debugger(self) -> bool:
        top = sys._current_frames().get(self.thread.ident or 0)
        frames = traceback.walk_stack(top) if top else ()
        # Only above the call itself, since a debugger that runs the whole program lies beneath it.
        for frame, _ in frames:
            if frame.f_code is Deadline.call.__code__:
                break
            if str(frame.f_globals.get("__name__")).startswith(_DEBUGGERS):
                return True
        return False


def _interrupt_main_thread(*_: object) -> None:
    if any(call.thread is threading.main_thread() and call.should_interrupt() for call in list(_open)):
        raise _Interruption


def _raise_in(thread: threading.Thread, kind: type[BaseException] | None) -> None:
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident or 0), kind and ctypes.py_object(kind))


def _watch() -> None:
    global _watchdog
    while True:
        time.sleep(_POLL_SECONDS)
        with _lock:
            if not _open:
                faulthandler.cancel_dump_traceback_later()
                _watchdog = None
                return
            _rearm_traceback()
            for call in _open:
                call.poll()


def _rearm_traceback() -> None:
    """Schedules a dump of all stacks, for native code that holds the GIL and so stops the watchdog too."""
    faulthandler.dump_traceback_later(REMINDER_SECONDS, repeat=True, file=_STANDARD_ERROR)


_lock = threading.Lock()
_open: set[_Call] = set()
_watchdog: threading.Thread | None = None
