"""Moves rollouts between their environments and whatever chooses their actions, batching those that are ready.

One member of a group is reset first. All members' first actions are then chosen at once from what it saw, so a
group shares its prompt however few workers there are. Each of the others is checked to start in that same state.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, MutableMapping, Sequence
from concurrent.futures import ALL_COMPLETED, FIRST_COMPLETED, Future, wait
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from itertools import groupby
from operator import attrgetter
from typing import Any
from weakref import WeakValueDictionary

from mmrl.envs.affinity import Affinity, SceneOrder
from mmrl.envs.pool import Displaced, EnvFault, Lease, Pool
from mmrl.envs.pools import EnvPools
from mmrl.envs.tools.pool import ToolSession
from mmrl.envs.wrapper import StepResult
from mmrl.errors import InputError, InvalidAction, MendableError
from mmrl.log import log
from mmrl.rollout.rollout import Actor, Rollout, Unusable
from mmrl.types import Action, Context

RESETS = 3  # tries, since nothing is lost while no action has been taken
UNEQUAL_STARTS = "Make reset depend on the task and its seed alone, and keep clocks off the screen."
_place = attrgetter("rollout.place")


@dataclass(eq=False)
class Job:
    """A rollout, with its place in an environment pool."""

    rollout: Rollout
    pool: Pool
    actor: Actor
    quiet: bool  # the caller reports it, if it is lost
    affinity: Affinity | None = None
    followers: list["Job"] = field(default_factory=list)  # the rest of its group, until it has been reset
    lease: Lease | None = None
    tools: ToolSession | None = None  # from its first call
    resets: int = 0

    @property
    def is_awaited(self) -> bool:
        """Whether all actions wait for its running call, so that a group takes each turn in one batch."""
        env = self.rollout.task.settings.env
        return self.pool.lockstep or (env.deterministic and not env.batch and self.rollout.started)

    def report(self, message: str) -> None:
        if not self.quiet:
            log.warning(message)


class Scheduler:
    """Runs rollouts to their end, by turns stepping their environments and asking an actor for their actions.

    A rollout is `_waiting` for an environment, `_running` in its environment or a tool, or `_ready` for an action.
    """

    def __init__(self, envs: EnvPools) -> None:
        self._envs = envs
        self._waiting: list[Job] = []
        self._running: dict[Future[StepResult], Job] = {}
        self._ready: list[Job] = []
        self._orders: defaultdict[Pool, SceneOrder] = defaultdict(SceneOrder)
        self._sessions: set[ToolSession] = set()
        self._contexts: MutableMapping[Hashable, Context] = WeakValueDictionary()
        # The task of each episode that has met a fault since one was finished in the same pool.
        self.faults: defaultdict[Pool, list[str]] = defaultdict(list)

    @property
    def is_busy(self) -> bool:
        return bool(self._waiting or self._running or self._ready)

    def run(self, groups: Sequence[Sequence[Rollout]], actor: Actor, quiet: bool = False) -> None:
        """Runs every rollout to its end. `quiet` leaves it to the caller to report those that are lost."""
        try:
            self.add(groups, actor, quiet)
            while self.is_busy:
                self.advance()
        finally:
            self._contexts.clear()
            self.reclaim()

    def add(self, groups: Sequence[Sequence[Rollout]], actor: Actor, quiet: bool = False) -> None:
        affinities = self._envs.affinities([group[0].task for group in groups if group])
        for group in filter(None, groups):
            pool, affinity = self._envs.pool(group[0].task), affinities.get(group[0].task)
            first, *others = (Job(rollout, pool, actor, quiet, affinity) for rollout in group)
            first.followers = others
            self._waiting.append(first)

    def advance(self, *alarms: Future[Any]) -> None:
        """Waits for an environment, or for one of the `alarms`, and chooses the actions that are due."""
        self._start_waiting()
        self._envs.flush()
        envs = (job.rollout.task.settings.env for job in self._running.values())
        wait_for_all = any(env.deterministic and not env.batch for env in envs)  # a batch keeps step by itself
        patience = 0 if self._can_act and not wait_for_all else None
        done = wait([*self._running, *alarms], patience, ALL_COMPLETED if wait_for_all else FIRST_COMPLETED).done
        self._receive_all([future for future in self._running if future in done])
        self._start_waiting()  # so that they reset while the actor works
        if self._can_act:
            ready, self._ready = sorted(self._ready, key=_place), []
            for actor, jobs in groupby(ready, key=lambda job: job.actor):
                self._act(actor, list(jobs))

    def paused(self) -> AbstractContextManager[None]:
        """A block in which no response is under way in the background, so that the sampler can take new weights."""
        return nullcontext()

    def foreground(self) -> AbstractContextManager[None]:
        """A block in which questions in the background leave the sampler to the caller's rollouts."""
        return nullcontext()

    def reclaim(self) -> None:
        """Drops any unfinished rollouts, and takes back their environments."""
        self._waiting, self._running, self._ready = [], {}, []
        self._orders.clear()
        while self._sessions:
            self._sessions.pop().close()
        self._envs.reclaim()

    @property
    def _can_act(self) -> bool:
        return bool(self._ready) and not any(job.is_awaited for job in self._running.values())

    def _catch_up(self) -> None:
        """Moves rollouts on for as long as their environments have answered, without waiting for any."""
        while True:
            self._start_waiting()
            self._envs.flush()
            if not (done := [future for future in self._running if future.done()]):
                return
            self._receive_all(done)

    def _start_waiting(self) -> None:
        full: set[Pool] = set()
        waiting, self._waiting = self._in_starting_order(self._waiting), []
        for job in waiting:
            if job.pool not in full and (lease := job.pool.lease(job.affinity)):
                self._orders[job.pool].started(job.affinity)
                job.lease, job.resets = lease, job.resets + 1
                asked = job.rollout.task.without_settings(), job.rollout.expert, job.rollout.with_final
                self._running[lease.call("reset", *asked)] = job
            else:
                full.add(job.pool)
                self._waiting.append(job)

    def _in_starting_order(self, waiting: Sequence[Job]) -> list[Job]:
        """The jobs by their places, but where a pool has scenes, with its jobs in the order that builds few."""
        jobs = sorted(waiting, key=_place)
        queues = {}
        for pool in {job.pool for job in jobs}:
            own = [job for job in jobs if job.pool is pool]
            queues[pool] = map(own.__getitem__, self._orders[pool].take_order([job.affinity for job in own]))
        return [next(queues[job.pool]) for job in jobs]

    def _receive_all(self, done: Iterable[Future[StepResult]]) -> None:
        for future in done:
            self._receive(self._running.pop(future), future)

    def _receive(self, job: Job, future: Future[StepResult]) -> None:
        rollout = job.rollout
        try:
            result = future.result()
        except EnvFault as fault:
            return self._fail(job, fault)
        was_reset, rollout.started = not rollout.started, True
        if was_reset and rollout.action and result.observation is not None:
            if result.state == rollout.seen.state:
                return self._send(job)
            # The action was chosen for another picture, so it is chosen again.
            cause = "the members of its group start in different states, so their rewards compare badly."
            rollout.warn(f"{cause} {UNEQUAL_STARTS}", rollout.task)
        try:
            (rollout.start if was_reset else rollout.record)(result)
        except Unusable as cause:
            return self._lose(job, str(cause))
        except (InputError, InvalidAction) as error:
            raise InputError(f"{rollout.task.name}: {error}") from error
        if rollout.is_over:
            self.faults[job.pool].clear()
            return self._release(job)
        context = rollout.transcript.context  # rollouts that share this object share its computation
        shared = self._contexts.setdefault((rollout.task, context.key), context)
        rollout.transcript = replace(rollout.transcript, context=shared)
        return self._ready.append(job)

    def _act(self, actor: Actor, ready: Sequence[Job]) -> None:
        jobs = self._with_followers(ready)
        for job, action in zip(jobs, actor([job.rollout for job in jobs]), strict=True):
            self._choose(job, action)

    def _with_followers(self, ready: Sequence[Job]) -> list[Job]:
        """The jobs, each followed by the rest of its group if that has yet to act, which is shown what it saw."""
        jobs = []
        for job in ready:
            for follower in job.followers:
                follower.rollout.seen, follower.rollout.transcript = job.rollout.seen, job.rollout.transcript
            jobs += [job, *job.followers]
            job.followers = []
        return jobs

    def _choose(self, job: Job, action: Action | str) -> None:
        if isinstance(action, str):
            self._lose(job, action)
        elif action.paused:
            job.rollout.pause(action)
            self._ready.append(job)
        else:
            job.rollout.choose(action)
            (self._send if job.rollout.started else self._waiting.append)(job)

    def _send(self, job: Job) -> None:
        """Hands the chosen action to a tool, or else to the environment."""
        rollout, action = job.rollout, job.rollout.action
        assert job.lease is not None
        assert action is not None
        if action.is_call:
            job.tools = job.tools or self._envs.tools(rollout.task)
            self._sessions.add(job.tools)
            future = job.tools.submit(action, rollout.transcript.image, rollout.seen.state, rollout.ends_with_action)
        else:
            future = job.lease.call("step", rollout.transcript.for_env(action), rollout.ends_with_action)
        self._running[future] = job

    def _fail(self, job: Job, fault: EnvFault) -> None:
        task, started, faults = job.rollout.task, job.rollout.started, self.faults[job.pool]
        if not isinstance(fault, Displaced):
            faults += [task.id] * (started or job.resets == 1)
        elif not started:
            job.resets -= 1  # or the idle workers of one lost node could use up all its tries
        # One or two bad tasks do not show that the environment is broken, unless they are all that is run.
        if len(faults) >= (8 + 2 * task.settings.env.processes) * (1 if len(set(faults)) > 2 else 4):
            raise MendableError(
                f"The environment keeps failing, and no episode gets finished. The latest fault: {fault}\n"
                "Mend it or its options, or raise env.timeout if it is slow. The same command then goes on.",
                "env.name",
                "env.options",
            )
        if not started and job.resets < RESETS:
            job.report(f"{fault} The episode of {task.name} is started again.")
            self._release(job, fault)
            self._waiting.append(job)
        else:
            self._lose(job, str(fault), fault)

    def _lose(self, job: Job, cause: str, fault: EnvFault | None = None) -> None:
        lost = [job, *job.followers]
        left_out = "The episode is" if len(lost) == 1 else f"Its {len(lost)} episodes are"
        job.report(f"{job.rollout.task.name}: {cause} {left_out} left out.")
        self._release(job, fault)
        for member in lost:
            member.rollout.lose(cause)

    def _release(self, job: Job, fault: EnvFault | None = None) -> None:
        lease, job.lease = job.lease, None
        if job.tools:
            self._sessions.discard(job.tools)
            job.tools.close()
        if lease:
            job.pool.release(lease, fault)
            self._orders[job.pool].ended(job.affinity)
