"""A cache of tensors with a bound on its bytes."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence

from torch import Tensor


class TensorCache:
    """Keeps its tensors in host memory, and drops the least recently used first."""

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes, self.bytes = max_bytes, 0
        self._entries: OrderedDict[Hashable, list[Tensor]] = OrderedDict()
        self._lock = threading.Lock()  # a replica may sample while the policy trains

    def get(self, key: Hashable, compute: Callable[[], Sequence[Tensor]]) -> list[Tensor]:
        with self._lock:
            if key in self._entries:
                self._entries.move_to_end(key)
                return self._entries[key]
        # A copy, because a view would keep the whole of its source alive uncounted.
        tensors = [tensor.detach().to("cpu", copy=True) for tensor in compute()]
        with self._lock:
            if self._entries.setdefault(key, tensors) is tensors:
                self.bytes += _size(tensors)
            while self.bytes > self.max_bytes:
                self.bytes -= _size(self._entries.popitem(last=False)[1])
        return tensors

    def clear(self) -> None:
        self._entries.clear()
        self.bytes = 0


def _size(tensors: Sequence[Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)
