"""Replays a step of decoding as a CUDA graph: one launch in place of thousands."""

import threading
import warnings
from collections.abc import Callable
from functools import cached_property

import torch

from mmrl.log import log

_EAGER_STEPS = 2  # of each shape. They start the libraries' handles, and the shortest answers need no more


class CudaGraphs:
    """Captures steps for one GPU, until one turns out not to allow it."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._is_refused = device, False

    def __deepcopy__(self, _: object) -> "CudaGraphs":
        return CudaGraphs(self._device)  # a stream cannot be copied

    @cached_property
    def _stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(self._device)

    def captured(self, step: Callable[[], None]) -> Callable[[], None]:
        """A function that does what `step` does. That must always run the same kernels on the same memory."""
        # Beside a training thread, whose waits for the whole device would break a capture, steps stay eager.
        if self._is_refused or threading.current_thread() is not threading.main_thread():
            return step
        calls = 0
        replay: Callable[[], None] | None = None

        def run() -> None:
            nonlocal calls, replay
            calls += 1
            if calls <= _EAGER_STEPS:
                return self._warm_up(step)
            replay = replay or self._capture(step)
            return replay()

        return run

    def _warm_up(self, step: Callable[[], None]) -> None:
        """Runs the step on the stream that will capture it, and notes whether it waits for the device."""
        usual, mode = torch.cuda.current_stream(self._device), torch.cuda.get_sync_debug_mode()
        self._stream.wait_stream(usual)
        with warnings.catch_warnings(record=True) as caught, torch.cuda.stream(self._stream):
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                step()
            finally:
                torch.cuda.set_sync_debug_mode(mode)
                usual.wait_stream(self._stream)
        if any("called a synchronizing" in str(warning.message) for warning in caught):
            self._refuse("its step reads a value back from the device")

    def _capture(self, step: Callable[[], None]) -> Callable[[], None]:
        if self._is_refused:
            return step
        graph = torch.cuda.CUDAGraph()
        try:
            with (
                torch.cuda.stream(torch.cuda.current_stream(self._device)),  # restored even if the capture fails
                torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"),
            ):
                step()
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:  # a capture runs nothing, so the buffers are as they were
            self._refuse(f"capturing its step failed: {str(error).splitlines()[0]}")
            return step
        return graph.replay

    def _refuse(self, reason: str) -> None:
        if not self._is_refused:
            log.info(f"This model decodes without CUDA graphs, because {reason}.")
        self._is_refused = True
