"""Runs a function's kernels again without its Python. Launching them is most of a decoding step's time on a GPU."""

import threading
from collections.abc import Callable
from contextlib import suppress

import torch
from torch import Tensor

_EAGER_CALLS = 2  # the first loads kernels, and an answer of a few tokens would not repay a recording


class _Recorder(threading.local):
    """A thread's graphs are used one after another, so they share one pool of memory. The last keeps it alive."""

    def __init__(self) -> None:
        self._last: dict[torch.device, tuple[torch.cuda.Stream, torch.cuda.CUDAGraph]] = {}

    def record(self, function: Callable[[], Tensor], device: torch.device) -> tuple[torch.cuda.CUDAGraph, Tensor]:
        """`torch.cuda.graph` would also collect garbage and empty the allocator's cache, which takes far longer."""
        stream, last = self._last.get(device) or (torch.cuda.Stream(device), None)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(stream):
            graph.capture_begin(last.pool() if last else None, capture_error_mode="thread_local")
            try:
                output = function()
            finally:
                graph.capture_end()
                self._last[device] = stream, graph
        return graph, output


_recorder = _Recorder()


class Replay:
    """For a function that always uses the same tensors, never waits for the GPU, and reads no copy of autocast's."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._calls = device, 0
        self._recorded: tuple[torch.cuda.CUDAGraph, Tensor] | None = None

    def __call__(self, function: Callable[[], Tensor]) -> Tensor:
        """Its result, which the next call overwrites."""
        self._calls += 1
        if self._calls <= _EAGER_CALLS:
            return function()
        if self._recorded is None:
            with suppress(torch.OutOfMemoryError):
                self._recorded = _recorder.record(function, self._device)
        if self._recorded is None:
            torch.cuda.empty_cache()  # while it records, the allocator cannot free what training left in its cache
            self._recorded = _recorder.record(function, self._device)
        graph, output = self._recorded
        graph.replay()
        return output

    def forget(self) -> None:
        """The function's tensors have moved."""
        self._recorded = None
