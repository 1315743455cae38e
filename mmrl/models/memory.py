"""Running out of a device's memory: batches shrink while they can, and then the error says what else would help."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch

from mmrl.errors import RunError
from mmrl.log import log

Result = TypeVar("Result")


class Budget:
    """A recipe's limit on a batch that changes no result, and so may halve itself."""

    def __init__(self, key: str, size: int) -> None:
        self.size, self._key = size, key
        self._running: int | None = None

    def spend(self, size: int, divisible: bool) -> None:
        """Say what is about to run."""
        self._running = size if divisible else None

    def fit(self, work: Callable[[], Result]) -> Result:
        """`work` begins again after each halving, so it must first discard what it had done."""
        while True:
            self._running = None
            try:
                return work()
            except torch.OutOfMemoryError:
                if self._running is None:
                    raise
            # Outside the handler, whose traceback holds the failed pass's tensors.
            self.size = max(1, min(self.size, self._running) // 2)
            log.warning(
                f"The device ran out of memory. Going on with {self._key}={self.size}, which changes no result."
            )


@contextmanager
def explaining_out_of_memory() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise RunError(
            "The device ran out of memory, and smaller batches cannot help. Set train.activation_checkpointing=true, "
            "with which a run resumes. In a new run, you can also set model.quantization=4bit, or lower "
            f"data.max_pixels, video.max_tokens or rollout.max_new_tokens.\n{error}"
        ) from error
