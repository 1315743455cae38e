"""Caches: a least-recently-used one in memory, and files in the user's cache folder."""

import hashlib
import os
import threading
import weakref
from collections.abc import Callable, Hashable
from contextlib import suppress
from pathlib import Path
from typing import Any, Generic, TypeVar

from cachetools import LRUCache, cached
from platformdirs import user_cache_path

Value = TypeVar("Value")


def cache_file(kind: str, key: str) -> Path:
    return user_cache_path("mmrl") / kind / hashlib.sha256(key.encode()).hexdigest()


def read_note(kind: str, key: str) -> str:
    with suppress(OSError):
        return cache_file(kind, key).read_text("utf-8")
    return ""


def write_note(kind: str, key: str, text: str = "") -> None:
    """Keeps a small text between runs. It must be one that mmrl can do without, since the home may be read-only."""
    with suppress(OSError):
        cache_file(kind, key).parent.mkdir(parents=True, exist_ok=True)
        cache_file(kind, key).write_text(text, "utf-8")


class BoundedCache(Generic[Value]):
    """Holds up to `max_bytes` of values. With `keep_oversized`, a larger value is held alone instead of dropped."""

    def __init__(self, max_bytes: int, size_of: Callable[[Value], int], keep_oversized: bool = True) -> None:
        self.max_bytes, self._size_of, self._keep_oversized = max_bytes, size_of, keep_oversized
        self.clear()
        _caches.add(self)

    @property
    def nbytes(self) -> int:
        return int(self._values.currsize)

    def get(self, key: Hashable, make: Callable[[], Value]) -> Value:
        """The cached value, or else `make()`. Threads that miss the same key wait for the first of them."""
        return self._get(key, make)

    def clear(self, max_bytes: int | None = None) -> None:
        """Drops every value, and takes a new limit if one is given."""
        self.max_bytes = self.max_bytes if max_bytes is None else max_bytes
        limit, size_of = max(self.max_bytes, 1), self._size_of
        counted = (lambda value: min(size_of(value), limit)) if self._keep_oversized else size_of
        self._values: LRUCache[Hashable, Value] = LRUCache(limit, counted)
        memoize = cached(self._values, key=lambda key, _: key, condition=threading.Condition())
        self._get: Callable[[Hashable, Callable[[], Value]], Value] = memoize(lambda _, make: make())


def _clear_all() -> None:
    """A forked child would otherwise wait for ever on a value that one of its parent's threads was making."""
    for cache in _caches:
        cache.clear()


_caches: weakref.WeakSet[BoundedCache[Any]] = weakref.WeakSet()
os.register_at_fork(after_in_child=_clear_all)
