"""A cache that is bounded in bytes."""

import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from contextlib import nullcontext
from typing import Generic, TypeVar

Value = TypeVar("Value")


class Cache(Generic[Value]):
    """Forgets what was used longest ago. The newest value stays even if it is too large, since it is in use."""

    def __init__(self, limit: int, weigh: Callable[[Value], int], in_turn: bool = True) -> None:
        """With `in_turn`, one value is made at a time, so threads that miss the same key make it once."""
        self._limit, self._weigh, self._in_turn = limit, weigh, in_turn
        self._reset()
        os.register_at_fork(after_in_child=self._reset)  # another thread may hold a lock

    def get(self, key: Hashable, make: Callable[[], Value]) -> Value:
        if (value := self._find(key)) is not None:
            return value
        with self._making if self._in_turn else nullcontext():
            if (value := self._find(key)) is None:
                value = make()
                with self._lock:
                    if key not in self._values:
                        self._values[key] = value
                        self.nbytes += self._weigh(value)
                    self._trim(keep=1)
            return value

    def resize(self, limit: int) -> None:
        with self._lock:
            self._limit = limit
            self._trim(keep=0)

    def _find(self, key: Hashable) -> Value | None:
        with self._lock:
            if key in self._values:
                self._values.move_to_end(key)
            return self._values.get(key)

    def _trim(self, keep: int) -> None:
        while self.nbytes > self._limit and len(self._values) > keep:
            self.nbytes -= self._weigh(self._values.popitem(last=False)[1])

    def _reset(self) -> None:
        self._values: OrderedDict[Hashable, Value] = OrderedDict()
        self._lock, self._making = threading.Lock(), threading.Lock()
        self.nbytes = 0
