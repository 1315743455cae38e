"""Ctrl-C and SIGTERM stop a run at once, except while its weights or files are half changed.

One of several ranks also waits until it works alone, since the others could be waiting for it in an exchange.
"""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from mmrl.errors import Interrupted
from mmrl.ranks import Ranks


class StopSignals:
    """Turns SIGINT and SIGTERM into `Interrupted`, at the first moment when it is safe to stop."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._received: int | None = None
        self._deferring = 0

    @contextmanager
    def installed(self) -> Iterator[None]:
        on_main_thread = threading.current_thread() is threading.main_thread()  # no other may handle signals
        numbers = (signal.SIGINT, signal.SIGTERM) if on_main_thread else ()
        previous = {number: signal.signal(number, self._handle) for number in numbers}
        self._ranks.on_parting = self._stop_if_allowed
        try:
            yield
        finally:
            self._ranks.on_parting = lambda: None
            for number, handler in previous.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    @contextmanager
    def deferred(self) -> Iterator[None]:
        """Holds back a signal until the end of the block."""
        self._deferring += 1
        try:
            yield
        finally:
            self._deferring -= 1
        self._stop_if_allowed()

    def _handle(self, number: int, frame: FrameType | None) -> None:
        # Launchers pass on a signal that the whole process group has had, so a repeat must not abort the save.
        if self._received is None:
            self._received = number
            self._stop_if_allowed()

    def _stop_if_allowed(self) -> None:
        if self._received is not None and not self._deferring and self._ranks.are_apart:
            raise Interrupted(self._received)
