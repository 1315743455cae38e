"""Calls a reward function, plain, async or batched, and reads what it returns."""

import asyncio
import inspect
import math
import threading
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from typing import Any, TypeVar, overload

from mmrl.deadlines import Deadline, DeadlinePassed
from mmrl.errors import InputError, MendableError
from mmrl.log import log
from mmrl.rewards.conventions import BATCHED, Convention, choose_convention
from mmrl.types import Episode, Task
from mmrl.user_code import LARGEST_REWARD, reward_value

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

    It asks for what it needs by parameter name: `response`, `answer`, `task`, `episode`, `progress`, or any
    column of the row. It returns a number, a dict of named parts, or None where it does not apply.
    With `batched=True`, or a parameter named `responses`, it is given lists and returns a list.
    """

    def mark(marked: Function) -> Function:
        if batched:
            setattr(marked, BATCHED, True)
        RewardFunction(marked, {})
        return marked

    return mark if function is None else mark(function)


class Overruns:
    """Stops the run when a reward passes its deadline call after call, since each costs the whole wait."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._waits: list[float] = []  # since it last answered

    def answered(self) -> None:
        self._waits.clear()

    def add(self, seconds: float) -> None:
        self._waits.append(seconds)
        if len(self._waits) > 1 and sum(self._waits) >= 2 * TIMEOUT:
            count, self._waits = len(self._waits), []
            passed = f"The reward {self._name} passed its deadline of {seconds:g} s on {count} responses in a row."
            raise MendableError(f"{passed} {_REMEDY}", "rewards")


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
        self.batched = self._convention.batched
        self._timeout = math.inf if built_in else timeout
        self._overruns = Overruns(self.name)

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
        with _running(results) as started:
            results = [
                self._bounded(len(batch), _waited_for, result) if isinstance(result, Future) else result
                for batch, result in zip(batches, started, strict=True)
            ]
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
                self._overruns.add(seconds)
            return Failure(f"it passed its deadline of {seconds:g} s")
        except (Exception, SystemExit) as error:
            result = _failure(error)
        if not inspect.isawaitable(result):
            self._overruns.answered()
        return result


def _all_failed(outcomes: Sequence[Outcome]) -> bool:
    return all(isinstance(outcome, Failure) for outcome in outcomes)


def _failure(error: BaseException) -> Failure:
    return Failure(f"{type(error).__name__}: {error!s:.400}")


@contextmanager
def _running(results: list[Any]) -> Iterator[list[Any]]:
    """Puts a future in the place of each awaitable, and in the end cancels those that are unfinished."""
    slots = asyncio.Semaphore(CONCURRENCY)

    async def awaited(result: Awaitable[Any]) -> Any:
        async with slots:
            try:
                return await result
            except (Exception, SystemExit) as error:
                return _failure(error)

    futures = {
        place: asyncio.run_coroutine_threadsafe(awaited(result), _event_loop())
        for place, result in enumerate(results)
        if inspect.isawaitable(result)
    }
    try:
        yield [futures.get(place, result) for place, result in enumerate(results)]
    finally:
        for future in futures.values():
            future.cancel()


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
