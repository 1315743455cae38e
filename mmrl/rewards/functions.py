"""Calls a reward function, plain, async or batched, and reads what it returns."""

import asyncio
import inspect
import threading
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, TypeVar, overload

from mmrl.errors import InputError
from mmrl.rewards.conventions import BATCHED, Convention, choose_convention
from mmrl.types import Episode, Task
from mmrl.user_code import finite

Function = TypeVar("Function", bound=Callable[..., Any])
CONCURRENCY = 16  # calls of one async reward in flight at once
_TOTAL_KEYS = ("score", "overall")


@dataclass(frozen=True)
class Score:
    value: float | None  # None: the reward does not apply here
    parts: Mapping[str, float] = field(default_factory=dict)
    unparsable: bool = False


@dataclass(frozen=True)
class Failure:
    """The reward broke, which says nothing about the response."""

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


class RewardFunction:
    def __init__(self, function: Callable[..., Any], options: Mapping[str, Any], built_in: bool = False) -> None:
        """A built-in one is given no columns, so that a row cannot set its options."""
        self.name: str = getattr(function, "__name__", type(function).__name__)
        if not callable(function) or inspect.isclass(function):
            raise InputError(f"The reward {self.name} must be a function, or an object that can be called.")
        self._convention: Convention = choose_convention(self.name, function, options, built_in)
        self.batched = self._convention.batched

    def check(self, task: Task) -> None:
        self._convention.check(task)

    def score(self, episodes: Sequence[Episode], progress: float | None) -> list[Outcome]:
        outcomes = _score(self._convention, episodes, progress)
        if _all_failed(outcomes) and (other := self._convention.alternative()):
            retried = _score(other, episodes, progress)
            if not _all_failed(retried):
                self._convention, outcomes = other, retried
        return outcomes


def _score(convention: Convention, episodes: Sequence[Episode], progress: float | None) -> list[Outcome]:
    def start(batch: Sequence[Episode]) -> Any:
        try:
            return convention.call(batch, progress)
        except (Exception, SystemExit) as error:
            return _failure(error)

    if not convention.batched:
        return [_read(result) for result in _await_all([start([episode]) for episode in episodes])]
    (result,) = _await_all([start(episodes)])
    if not isinstance(result, Failure):
        return _read_list(result, len(episodes))
    if len(episodes) == 1:
        return [result]
    # One bad response must not take the rest along.
    return [outcome for episode in episodes for outcome in _score(convention, [episode], progress)]


def _all_failed(outcomes: Sequence[Outcome]) -> bool:
    return all(isinstance(outcome, Failure) for outcome in outcomes)


def _failure(error: BaseException) -> Failure:
    return Failure(f"{type(error).__name__}: {error!s:.400}")


def _await_all(results: list[Any]) -> list[Any]:
    if not any(inspect.isawaitable(result) for result in results):
        return results

    async def settle(result: Awaitable[Any] | Any, slots: asyncio.Semaphore) -> Any:
        async with slots:
            try:
                return await result if inspect.isawaitable(result) else result
            except (Exception, SystemExit) as error:
                return _failure(error)

    async def settle_all() -> list[Any]:
        slots = asyncio.Semaphore(CONCURRENCY)
        return await asyncio.gather(*(settle(result, slots) for result in results))

    future = asyncio.run_coroutine_threadsafe(settle_all(), _event_loop())
    try:
        return future.result()
    finally:
        future.cancel()


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One loop for good, since clients bind to theirs; on its own thread, since a notebook has one running."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="mmrl-rewards", daemon=True).start()
    return loop


def _read_list(result: Any, count: int) -> list[Outcome]:
    values = result.tolist() if hasattr(result, "tolist") else result
    if isinstance(values, list | tuple) and len(values) == count:
        return [_read(value) for value in values]
    return [Failure(f"it returned {result!r:.60} for {count} responses, not a list of as many scores")] * count


def _read(result: Any) -> Outcome:
    """Named parts add up, unless one of them is called `score` or `overall`: that is then the total."""
    if isinstance(result, Failure):
        return result
    if result is None:
        return Score(None)
    if not isinstance(result, Mapping):
        value = finite(result)
        return Failure(f"it returned {result!r:.60}, not a finite number") if value is None else Score(value)
    numbers = {str(name): value for name, part in result.items() if (value := finite(part)) is not None}
    for key in _TOTAL_KEYS:
        if key in result:
            total = _read(result[key])
            parts = {name: value for name, value in numbers.items() if name != key}
            return total if isinstance(total, Failure) else Score(total.value, parts)
    if not result or len(numbers) < len(result):
        return Failure(f"it returned {result!r:.100}, whose parts are not all finite numbers")
    return Score(sum(numbers.values()), numbers)
