"""Keeps episodes going on a thread of their own."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future

from mmrl.rollout.round import Actor, Play, Round


class Background:
    def __init__(self, playing: Round, reclaim: Callable[[], None]) -> None:
        """`reclaim` takes back the environments whenever nothing is being played."""
        self._round, self._reclaim = playing, reclaim
        self._changed = threading.Condition()
        self._added: list[tuple[Sequence[Sequence[Play]], Actor, bool]] = []
        self._alarm: Future[None] = Future()
        self._closing = False
        self._error: Exception | None = None
        self._thread = threading.Thread(target=self._run, name="mmrl-rollouts", daemon=True)
        self._thread.start()

    def add(self, groups: Sequence[Sequence[Play]], actor: Actor, quiet: bool = False) -> None:
        with self._changed:
            self._added.append((groups, actor, quiet))
            self._wake()

    def wait_until(self, condition: Callable[[], bool]) -> None:
        """An error that stopped the episodes is raised here."""
        with self._changed:
            self._changed.wait_for(lambda: self._error or condition())
        if self._error:
            raise self._error

    def close(self) -> None:
        """Unfinished episodes are dropped."""
        with self._changed:
            self._closing = True
            self._wake()
        self._thread.join()

    def _wake(self) -> None:
        if not self._alarm.done():
            self._alarm.set_result(None)

    def _run(self) -> None:
        try:
            while self._take_added():
                self._round.advance(self._alarm)
                with self._changed:
                    self._changed.notify_all()
                if not self._round.is_busy:
                    self._reclaim()
        except Exception as error:
            with self._changed:
                self._error = error
                self._changed.notify_all()
        finally:
            self._reclaim()

    def _take_added(self) -> bool:
        with self._changed:
            while self._added:
                self._round.add(*self._added.pop(0))
            self._alarm = Future()
            return not self._closing
