"""Keeps rollouts going on a thread of their own, while the policy is updated.

Rollouts that are begun ahead of training are streamed: each response goes to its environment as soon as it ends, and
the unfinished ones can pause and go on later (APRIL, Zhou et al. 2025). Going on costs a prefill, so they pause only

- for new weights, and new tasks join the batch at that moment;
- for a caller that waits for rollouts of its own, such as an evaluation;
- when at least as many rollouts wait for an action as are unfinished, so no more rows are read again than join.
"""

import threading
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Literal, Protocol

from mmrl.envs.pools import EnvPools
from mmrl.models.request import Pause
from mmrl.rollout.rollout import Actor, Rollout
from mmrl.rollout.scheduler import Job, Scheduler
from mmrl.types import Action

_Held = Literal["all", "questions"]


class StreamingActor(Protocol):
    """An actor that reports actions to `pause` as they finish, and returns the others paused once it gives True."""

    def __call__(self, rollouts: Sequence[Rollout], *, pause: Pause | None = None) -> Sequence[Action]: ...


class BackgroundScheduler(Scheduler):
    """A scheduler that advances by itself. Other threads add rollouts to it, and wait for them."""

    def __init__(self, envs: EnvPools, streaming_actor: StreamingActor) -> None:
        super().__init__(envs)
        self._streaming_actor = streaming_actor
        self._changed = threading.Condition()
        self._added: list[tuple[Sequence[Sequence[Rollout]], Actor, bool]] = []
        self._holds: Counter[_Held] = Counter()  # the open blocks that keep streamed rollouts from the sampler
        self._is_streaming = False  # streamed rollouts are in the sampler
        self._alarm: Future[None] = Future()
        self._closing = False
        self._error: Exception | None = None
        self._thread = threading.Thread(target=self._keep_advancing, name="mmrl-rollouts", daemon=True)
        self._thread.start()

    def run(self, groups: Sequence[Sequence[Rollout]], actor: Actor, quiet: bool = False) -> None:
        with self.foreground():
            self.add(groups, actor, quiet)
            self.wait_until(lambda: all(rollout.is_over for group in groups for rollout in group))

    def add(self, groups: Sequence[Sequence[Rollout]], actor: Actor, quiet: bool = False) -> None:
        with self._changed:
            self._added.append((groups, actor, quiet))
            self._wake()

    def stream(self, groups: Sequence[Sequence[Rollout]]) -> None:
        """Adds rollouts whose responses may pause."""
        self.add(groups, self._streaming_actor)

    @contextmanager
    def paused(self) -> Iterator[None]:
        with self._holding("all"):
            with self._changed:
                self._changed.wait_for(lambda: not self._is_streaming)
            yield

    def foreground(self) -> AbstractContextManager[None]:
        # Episodes in live environments go on, since the caller's may need the workers that they occupy.
        return self._holding("questions")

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

    @contextmanager
    def _holding(self, held: _Held) -> Iterator[None]:
        with self._changed:
            self._holds[held] += 1
        try:
            yield
        finally:
            with self._changed:
                self._holds[held] -= 1
                self._wake()

    def _wake(self) -> None:
        if not self._alarm.done():
            self._alarm.set_result(None)

    # On the scheduler's own thread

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

    @property
    def _can_act(self) -> bool:
        """Rollouts that were added during a pause are taken in first, or they would miss the batch."""
        with self._changed:
            return super()._can_act and not (self._added or all(map(self._is_held, self._ready)))

    def _is_held(self, job: Job) -> bool:
        if job.actor is not self._streaming_actor:
            return False
        return bool(self._closing or self._holds["all"] or (self._holds["questions"] and job.pool.lockstep))

    def _act(self, actor: Actor, ready: Sequence[Job]) -> None:
        if actor is not self._streaming_actor:
            return super()._act(actor, ready)
        with self._changed:
            self._ready += [job for job in ready if self._is_held(job)]
            going = [job for job in ready if not self._is_held(job)]
            self._is_streaming = bool(going)
        return self._stream(self._with_followers(going)) if going else None

    def _stream(self, jobs: Sequence[Job]) -> None:
        unfinished = dict(enumerate(jobs))
        try:
            actions = self._streaming_actor([job.rollout for job in jobs], pause=partial(self._pass_on, unfinished))
            for index, job in unfinished.items():
                self._choose(job, actions[index])
        finally:
            with self._changed:
                self._is_streaming = False
                self._changed.notify_all()

    def _pass_on(self, unfinished: dict[int, Job], finished: Mapping[int, Action]) -> bool:
        """Sends the newly finished actions on their way, in mid-batch. Returns whether the others should pause."""
        for index in sorted(finished.keys() & unfinished.keys()):
            self._choose(unfinished.pop(index), finished[index])
        self._take_added()
        self._catch_up()
        with self._changed:
            self._changed.notify_all()
            return self._should_pause(unfinished.values())

    def _should_pause(self, unfinished: Collection[Job]) -> bool:
        joining = [job for job in self._ready if job.actor is self._streaming_actor and not self._is_held(job)]
        return any(map(self._is_held, unfinished)) or len(unfinished) <= sum(1 + len(job.followers) for job in joining)
