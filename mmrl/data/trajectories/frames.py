"""A camera's frames as a sequence that holds no pixels, and the bounded memory that makes reading them cheap."""

import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar, overload

import numpy as np
from numpy.typing import NDArray

from mmrl.data.trajectories.files import explained

BLOCK_BYTES = 32_000_000  # of neighbouring frames that are read together

Kept = TypeVar("Kept")


class Recent:
    """The values that were used last, up to a total size."""

    def __init__(self, limit: int, size: Callable[[Any], int]) -> None:
        self._limit, self._size = limit, size
        self._reset()
        os.register_at_fork(after_in_child=self._reset)  # another thread may have held the lock

    def get(self, key: Hashable, make: Callable[[], Kept]) -> Kept:
        with self._lock:
            if key in self._values:
                self._values.move_to_end(key)
                known: Kept = self._values[key]
                return known
        value = make()
        with self._lock:
            if self._values.setdefault(key, value) is value:
                self._total += self._size(value)
            while self._total > self._limit and len(self._values) > 1:
                self._total -= self._size(self._values.popitem(last=False)[1])
        return value

    def _reset(self) -> None:
        self._lock, self._total = threading.Lock(), 0
        self._values: OrderedDict[Hashable, Any] = OrderedDict()


BLOCKS = Recent(8 * BLOCK_BYTES, lambda block: block.nbytes)
_ENCODED = Recent(BLOCK_BYTES, len)  # a frame is read for its size, its digest and its pixels


class Reel(Hashable, Protocol):
    """One camera's frames in one file."""

    def read(self, position: int) -> bytes: ...

    def name(self, position: int) -> str: ...


@dataclass(frozen=True, slots=True)
class Frame:
    reel: Reel
    position: int

    def read_bytes(self) -> bytes:
        with explained(self):
            return _ENCODED.get(self, lambda: self.reel.read(self.position))

    def __str__(self) -> str:
        return self.reel.name(self.position)


@dataclass(frozen=True, eq=False)
class Frames(Sequence[Frame]):
    reel: Reel
    positions: range | NDArray[np.int64]

    def __len__(self) -> int:
        return len(self.positions)

    @overload
    def __getitem__(self, index: int) -> Frame: ...

    @overload
    def __getitem__(self, index: slice) -> "Frames": ...

    def __getitem__(self, index: int | slice) -> "Frame | Frames":
        if isinstance(index, slice):
            return Frames(self.reel, self.positions[index])
        return Frame(self.reel, int(self.positions[index]))
