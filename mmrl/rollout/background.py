"""Keeps rollouts going on a thread of their own, while the policy is updated."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future

from mmrl.envs.pools import EnvPools
from mmrl.rollout.rollout import Actor, Rollout
from mmrl.rollout.scheduler import Scheduler


class BackgroundScheduler(Scheduler):
    """A scheduler that advances by itself. Other threads add rollouts to it, and wait for them."""

    def __init__(self, envs: EnvPools, max_lockstep: int) -> None:
        super().__init__(envs, max_lockstep)
        self._changed = threading.Condition()
        self._added: list[tuple[Sequence[Sequence[Rollout]], Actor, bool]] = []
        self._alarm: Future[None] = Future()
        self._closing = False
        self._error: Exception | None = None
        self._thread = threading.Thread(target=self._keep_advancing, name="mmrl-rollouts", daemon=True)
        self._thread.start()

    def run(self, groups: Sequence[Sequence[Rollout]], actor: Actor, quiet: bool = False) -> None:
        self.add(groups, actor, quiet)
        self.wait_until(lambda: all(rollout.is_over for group in groups for rollout in group))

    def add(self, groups: Sequence[Sequence[Rollout]], actor: Actor, quiet: bool = False) -> None:
        with self._changed:
            self._added.append((groups, actor, quiet))
            self._wake()

    def wait_until(self, condition: Callable[[], bool]) -> None:
        """Blocks until the condition holds. An error that stopped the rollouts is raised here."""
        with self._changed:
            self._changed.wait_for(lambda: self._error or condition())
        if self._error:
            raise self._error

    def close(self) -> None:
        """Stops the thread, and drops unfinished rollouts."""
        with self._changed:
            self._closing = True
            self._wake()
        self._thread.join()

    def _wake(self) -> None:
        if not self._alarm.done():
            self._alarm.set_result(None)

    def _keep_advancing(self) -> None:
        try:
            while self._take_added():
                self.advance(self._alarm)
                with self._changed:
                    self._changed.notify_all()
                if not self.is_busy:
                    self.reclaim()
        except Exception as error:
            with self._changed:
                self._error = error
                self._changed.notify_all()
        finally:
            self.reclaim()

    def _take_added(self) -> bool:
        with self._changed:
            while self._added:
                super().add(*self._added.pop(0))
            self._alarm = Future()
            return not self._closing
