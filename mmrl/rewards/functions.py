"""Calls a reward function, plain, async or batched, under a deadline, and reads what it returns."""

import asyncio
import inspect
import math
import threading
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from functools import cache
from typing import Any, TypeVar, overload

from mmrl.deadlines import Deadline, DeadlinePassed
from mmrl.errors import InputError, MendableError
from mmrl.log import log
from mmrl.rewards.conventions import BATCHED, Convention, choose_convention
from mmrl.types import Episode, Task
from mmrl.user_code import IMPORT_SECONDS, LARGEST_REWARD, import_function, reward_value
from mmrl.workers import Worker, WorkerError, WorkerLost

Function = TypeVar("Function", bound=Callable[..., Any])
CONCURRENCY = 16  # calls of one async reward in flight at once
TIMEOUT = 60.0  # seconds for a call, unless its entry says otherwise
_TOTAL_KEYS = ("score", "overall")
_REMEDY = "Mend it, or raise the `timeout` in its entry of `rewards`."
_RANGE = f"between -{LARGEST_REWARD:g} and {LARGEST_REWARD:g}"


@dataclass(frozen=True)
class Score:
    """A reward's result for one episode."""

    value: float | None  # None: the reward does not apply here
    parts: Mapping[str, float] = field(default_factory=dict)
    unparsable: bool = False
    by_step: tuple[float, ...] = ()  # each step's share of the value, if it is not the last one's alone


@dataclass(frozen=True)
class Failure:
    """The result of a reward that raised or timed out, which says nothing about the response."""

    cause: str


Outcome = Score | Failure


@overload
def reward(function: Function, /) -> Function: ...
@overload
def reward(*, batched: bool = False) -> Callable[[Function], Function]: ...
def reward(function: Any = None, /, *, batched: bool = False) -> Any:
    """Mark a plain or async function as a reward, and check at once that mmrl can call it.

    It asks for what it needs by parameter name: `response`, `answer`, `task`, `episode`, `progress`, `image`,
    `images` or any column of the row. It returns a number, a dict of named parts, or None where it does not apply.
    With `batched=True`, or a parameter named `responses`, it is given lists and returns a list.
    """

    def mark(marked: Function) -> Function:
        if batched:
            setattr(marked, BATCHED, True)
        RewardFunction(marked, {})
        return marked

    return mark if function is None else mark(function)


class RewardFunction:
    """Calls one reward in this process, where it keeps its state and any model that it holds."""

    def __init__(
        self,
        function: Callable[..., Any],
        options: Mapping[str, Any],
        built_in: bool = False,
        timeout: float | None = None,
    ) -> None:
        """A `built_in` reward gets no columns, so that a row cannot set its options, and has its own deadlines."""
        self.name: str = getattr(function, "__name__", type(function).__name__)
        if not callable(function) or inspect.isclass(function):
            raise InputError(f"The reward {self.name} must be a function, or an object that can be called.")
        self._convention: Convention = choose_convention(self.name, function, options, built_in)
        self._timeout = math.inf if built_in else timeout
        self._overruns: list[float] = []  # the deadlines that it has passed since it last answered

    @property
    def reads_tokens(self) -> bool:
        return self._convention.reads_tokens

    def check(self, task: Task) -> None:
        self._convention.check(task)

    def score(self, episodes: Sequence[Episode], progress: float | None) -> list[Outcome]:
        outcomes = self._score(self._convention, episodes, progress)
        if _all_failed(outcomes) and (other := self._convention.alternative()):
            retried = self._score(other, episodes, progress)
            if not _all_failed(retried):
                self._convention, outcomes = other, retried
        return outcomes

    def _score(self, convention: Convention, episodes: Sequence[Episode], progress: float | None) -> list[Outcome]:
        batches = [episodes] if convention.batched else [[episode] for episode in episodes]
        results = [self._bounded(len(batch), convention.call, batch, progress) for batch in batches]
        futures = _started(results)
        try:
            for place, future in futures.items():
                results[place] = self._bounded(len(batches[place]), _waited_for, future)
        finally:
            for future in futures.values():
                future.cancel()
        if not convention.batched:
            return list(map(_read, results))
        if not isinstance(results[0], Failure):
            return _read_list(results[0], len(episodes))
        if len(episodes) == 1:
            return results
        # One bad response must not take the rest along.
        return [outcome for episode in episodes for outcome in self._score(convention, [episode], progress)]

    def _bounded(self, responses: int, function: Callable[..., Any], *arguments: Any) -> Any:
        """The call's result, or a `Failure`. By default a batch has as long as async calls would for its responses."""
        seconds = self._timeout or TIMEOUT * math.ceil(max(responses, 1) / CONCURRENCY)
        try:
            result = Deadline(f"the reward {self.name}", seconds, _REMEDY).call(function, *arguments)
        except DeadlinePassed as error:
            log.warning(str(error))
            if function is _waited_for:
                _leave_loop_if_blocked()
            if responses == 1:
                self._count_overrun(seconds)
            return Failure(f"it passed its deadline of {seconds:g} s")
        except (Exception, SystemExit) as error:
            result = _failure(error)
        if not inspect.isawaitable(result):
            self._overruns.clear()
        return result

    def _count_overrun(self, seconds: float) -> None:
        """Stops the run when the reward passes its deadline call after call, since each costs the whole wait."""
        self._overruns.append(seconds)
        if len(self._overruns) > 1 and sum(self._overruns) >= 2 * TIMEOUT:
            count, self._overruns = len(self._overruns), []
            passed = f"The reward {self.name} passed its deadline of {seconds:g} s on {count} responses in a row."
            raise MendableError(f"{passed} {_REMEDY}", "rewards")


class IsolatedFunction(RewardFunction):
    """Calls a reward in a process that can be killed, whatever it is doing. That process imports `code` itself."""

    def __init__(self, function: Callable[..., Any], options: Mapping[str, Any], code: str, deadline: float) -> None:
        super().__init__(function, options)
        self._deadline = deadline
        self._worker = Worker(f"the reward {self.name}", _imported_score, code, options, start_deadline=IMPORT_SECONDS)

    def score(self, episodes: Sequence[Episode], progress: float | None) -> list[Outcome]:
        if self._convention.batched or len(episodes) == 1:
            started = time.monotonic()
            try:
                outcomes = list(self._worker.call(episodes, progress, deadline=self._deadline))
            except (WorkerLost, WorkerError) as error:
                if len(episodes) == 1:
                    if time.monotonic() - started >= self._deadline:
                        self._count_overrun(self._deadline)
                    return [Failure(str(error))]
            else:
                self._overruns.clear()
                return outcomes
        return [outcome for episode in episodes for outcome in self.score([episode], progress)]


def _imported_score(code: str, options: Mapping[str, Any]) -> Callable[..., list[Outcome]]:
    return RewardFunction(import_function(code, "rewards")[0], options, timeout=math.inf).score


def _all_failed(outcomes: Sequence[Outcome]) -> bool:
    return all(isinstance(outcome, Failure) for outcome in outcomes)


def _failure(error: BaseException) -> Failure:
    return Failure(f"{type(error).__name__}: {error!s:.400}")


def gathered(calls: Sequence[Awaitable[Any]]) -> list[Any]:
    """The result or the `Failure` of each call, as many at a time as an async reward's. They bound their own time."""
    futures = _started(calls).values()
    try:
        return list(map(_waited_for, futures))
    finally:
        for future in futures:
            future.cancel()


def _started(results: Sequence[Any]) -> dict[int, Future[Any]]:
    """Starts the results that are awaitable, and gives their futures by their places."""
    slots = asyncio.Semaphore(CONCURRENCY)

    async def awaited(result: Awaitable[Any]) -> Any:
        async with slots:
            try:
                return await result
            except (Exception, SystemExit) as error:
                return _failure(error)

    return {
        place: asyncio.run_coroutine_threadsafe(awaited(result), _event_loop())
        for place, result in enumerate(results)
        if inspect.isawaitable(result)
    }


def _waited_for(future: Future[Any]) -> Any:
    """Waits in short spells, between which a deadline can interrupt any thread."""
    try:
        while not wait([future], timeout=0.2).done:
            pass
        return future.result()
    finally:
        future.cancel()  # which frees its slot


def _leave_loop_if_blocked() -> None:
    """Gives later calls a new loop if an async reward hangs without awaiting, and so holds its loop for good."""
    if not wait([asyncio.run_coroutine_threadsafe(asyncio.sleep(0), _event_loop())], timeout=1).done:
        _event_loop.cache_clear()


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """The one lasting loop, since clients bind to theirs. It has its own thread, as a notebook already runs one."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="mmrl-rewards", daemon=True).start()
    return loop


def _read_list(result: Any, count: int) -> list[Outcome]:
    values = result.tolist() if hasattr(result, "tolist") else result
    if isinstance(values, list | tuple) and len(values) == count:
        return [_read(value) for value in values]
    return [Failure(f"it returned {result!r:.60} for {count} responses, not a list of as many scores")] * count


def _read(result: Any) -> Outcome:
    """Reads a reward's return value. Named parts add up, unless one called `score` or `overall` is the total."""
    if isinstance(result, Failure):
        return result
    if result is None:
        return Score(None)
    if not isinstance(result, Mapping):
        value = reward_value(result)
        return Failure(f"it returned {result!r:.60}, not a number {_RANGE}") if value is None else Score(value)
    numbers = {str(name): value for name, part in result.items() if (value := reward_value(part)) is not None}
    for key in _TOTAL_KEYS:
        if key in result:
            total = _read(result[key])
            parts = {name: value for name, value in numbers.items() if name != key}
            return total if isinstance(total, Failure) else Score(total.value, parts)
    if not result or len(numbers) < len(result):
        return Failure(f"it returned {result!r:.100}, whose parts are not all numbers {_RANGE}")
    return Score(sum(numbers.values()), numbers)
