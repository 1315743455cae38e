"""The processes that a launcher started for one run.

All run the same loop on the same state. They part only to divide some work, and meet again with all of its results.
One process alone is a single rank, for which all of this does nothing.
"""

import atexit
import io
import logging
import os
import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

from mmrl.errors import InputError, Interrupted, RunError
from mmrl.log import log

Result = TypeVar("Result")
_PATIENCE = timedelta(hours=6)  # for the slowest rank's rollouts. One that dies is noticed at once


class Ranks:
    def __init__(self) -> None:
        self.number, self.count = 0, 1
        self.gpu: str | None = None  # as CUDA_VISIBLE_DEVICES names it, where several ranks have one each
        self.are_apart = True  # this one may stop now without leaving the others waiting
        self.on_parting: Callable[[], None] = lambda: None
        self._shared_error: BaseException | None = None
        self._meetings: Any = None

    @property
    def is_first(self) -> bool:
        """The first alone writes files and reports progress."""
        return self.number == 0

    @contextmanager
    def launched(self) -> Iterator[None]:
        """Be the rank that torchrun or accelerate says. Nothing is connected until `join`."""
        self.number, self.count = _from_launcher("RANK", 0), _from_launcher("WORLD_SIZE", 1)
        self.are_apart = self.count == 1
        log.addFilter(self._speaks)
        try:
            yield
            if self._meetings is not None:
                import torch.distributed as distributed

                self.gather(None)
                atexit.register(distributed.destroy_process_group)  # not now, as a script may train again
        finally:
            log.removeFilter(self._speaks)
            self.number, self.count, self.gpu, self.are_apart, self._meetings = 0, 1, None, True, None

    def join(self, device: str) -> None:
        """On GPUs, each rank takes that of its number on its node."""
        if self.count == 1:
            return
        import torch
        import torch.distributed as distributed

        if device not in ("auto", "cuda", "cpu"):
            raise InputError(f"model.device is {device}, and each of the {self.count} ranks needs its own. Unset it.")
        if on_gpus := device != "cpu" and torch.cuda.is_available():
            if (local := _from_launcher("LOCAL_RANK", 0)) >= (present := torch.cuda.device_count()):
                raise InputError(f"This node has more ranks than its {present} GPUs. Start one for each.")
            torch.cuda.set_device(local)
            self.gpu = named.split(",")[local] if (named := os.environ.get("CUDA_VISIBLE_DEVICES")) else str(local)
        atexit.unregister(distributed.destroy_process_group)  # after an error it could wait for the others
        try:
            if not distributed.is_initialized():
                distributed.init_process_group("nccl" if on_gpus else "gloo")
        except ValueError as error:
            raise InputError(f"WORLD_SIZE is set, but not by torchrun or accelerate launch: {error}") from None
        self._meetings = distributed.new_group(backend="gloo", timeout=_PATIENCE)

    def own(self, items: Sequence[Result]) -> list[Result]:
        return list(items[self.number :: self.count])

    def each(self, work: Callable[[], Result], known: Sequence[object] = ()) -> list[Result]:
        """What every rank's `work` returns. If one stops, all do, with its error.

        `known` lists objects that all ranks hold. Where a result refers to one, each rank finds its own there.
        """
        if self.count == 1:
            return [work()]
        outcome: tuple[Result | None, BaseException | None]
        try:
            try:
                self.are_apart = True
                self.on_parting()
                outcome = work(), None
            finally:
                self.are_apart = False
        except (InputError, RunError, Interrupted) as error:
            outcome = None, error
        outcomes = [_loads(data, known) for data in self.gather(_dumps(outcome, known))]
        for _, stop in outcomes:
            if stop is not None:
                self._shared_error = stop
                raise stop
        return [result for result, _ in outcomes]

    def first(self, work: Callable[[], Result], known: Sequence[object] = ()) -> Result:
        """The first rank does it for all."""
        result: Any = self.each(work if self.is_first else lambda: None, known)[0]
        return result  # type: ignore[no-any-return]

    def gather(self, value: Result) -> list[Result]:
        if self.count == 1:
            return [value]
        import torch.distributed as distributed

        values: list[Any] = [None] * self.count
        try:
            distributed.all_gather_object(values, value, group=self._meetings)
        except RuntimeError as error:
            raise RunError(f"Another rank has stopped, and its own message says why. ({error!s:.200})") from None
        return values

    def agree(self, value: object, complaint: str) -> None:
        if any(other != value for other in self.gather(value)):
            raise RunError(complaint)

    def all_raised(self, error: BaseException) -> bool:
        """If so, they can still work together."""
        return self.count == 1 or error is self._shared_error

    def _speaks(self, record: logging.LogRecord) -> bool:
        """The others' warnings are news only when they come from their own share of the work."""
        if not self.is_first:
            record.msg = f"(rank {self.number}) {record.msg}"
        on_own_thread = record.threadName != "MainThread"
        return self.is_first or ((self.are_apart or on_own_thread) and record.levelno >= logging.WARNING)


def is_first_process() -> bool:
    return _from_launcher("RANK", 0) == 0


def _from_launcher(variable: str, default: int) -> int:
    if not (value := os.environ.get(variable) or str(default)).isdecimal():
        raise InputError(f"The variable {variable} is {value!r}. Unset it, or leave it to torchrun.")
    return int(value)


def _dumps(value: object, known: Sequence[object]) -> bytes:
    places = {id(item): place for place, item in enumerate(known)}

    class Pickler(pickle.Pickler):
        def persistent_id(self, item: object) -> int | None:
            return places.get(id(item))

    Pickler(data := io.BytesIO()).dump(value)
    return data.getvalue()


def _loads(data: bytes, known: Sequence[object]) -> Any:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, place: int) -> object:
            return known[place]

    return Unpickler(io.BytesIO(data)).load()


ranks = Ranks()
