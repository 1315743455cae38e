"""Recovery from out-of-memory errors: batches shrink and grow back, or else the error says what would help."""

import gc
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Literal, TypeVar

import torch

from mmrl.errors import RunError
from mmrl.log import log

Result = TypeVar("Result")
Phase = Literal["rollout", "evaluation"]  # of sampling


class TokenBudget:
    """A limit on the tokens in one phase's batches, which halves when memory runs out and later grows back.

    How work is divided into batches changes no result. A round is a step's update, or one call of a sampler. Each
    round that fails doubles the wait before a larger batch is tried, so a lasting lack costs about log2(n) failures in
    n rounds, and a passing one is forgotten after a few.
    """

    def __init__(self, key: str, size: int) -> None:
        """`key` names the limit in messages, and `size` is the most that it grows to."""
        self.size, self._most, self._key = size, size, key
        self._smaller: int | None = None  # the limit, should the running batch fail
        self._has_failed = self._has_divided = False  # in this round
        self._wait, self._waited = 1, 0  # rounds
        self._running = self._largest = 0  # tokens: of the running batch, and of the largest in this round
        self._failed_at: int | None = None

    def spend(self, tokens: int, divisible: bool, least: int = 0) -> None:
        """Records the size of the batch about to run. Any part of it would still take the `least` tokens."""
        self._running, self._largest = tokens, max(self._largest, tokens)
        self._smaller = max(1, (least + min(self.size, tokens)) // 2) if divisible else None

    def note_division(self) -> None:
        """Records that the limit split this round's work. Otherwise a higher one would gain nothing."""
        self._has_divided = True

    def fit(self, work: Callable[[], Result]) -> Result:
        """Runs `work`, again with half the limit if memory runs out. `work` must discard any earlier attempt."""
        while True:
            self._smaller = None
            try:
                return work()
            except torch.OutOfMemoryError:
                if self._smaller is None:
                    raise
                self.size, self._failed_at, self._has_failed = self._smaller, self._running, True
            gc.collect()  # outside the handler, whose traceback holds the failed pass's tensors
            log.warning(
                f"The device ran out of memory. Lowering {self._key} to {self.size} for now, which changes no result."
            )

    def end_round(self) -> None:
        if self._has_failed:
            self._wait, self._waited = 2 * self._wait, 0
        else:
            if self._failed_at is not None and self._largest >= self._failed_at:  # so the lack has passed
                self._wait, self._failed_at = max(self._wait // 2, 1), None
            self._waited += self._has_divided
            if self._has_divided and self._waited >= self._wait and self.size < self._most:
                self.size = min(2 * self.size, self._most)
                log.info(f"Raising {self._key} to {self.size} again.")
        self._has_failed, self._has_divided, self._largest = False, False, 0


@dataclass(frozen=True)
class BatchLimits:
    """What the memory plan chose for a run's batches. The recipe stays as written, so any card gives the same run."""

    pass_tokens: int | None = None  # of a pass in training, or None for `train.pass_tokens`
    cached_tokens: Mapping[Phase, int] = field(default_factory=dict)  # of a batch in sampling, where it is limited
    trainer_bytes: int = 0  # of the tensors that are held during sampling, for which vLLM leaves room
    episode_bytes: int | None = None  # of the KV caches that episodes keep between turns


NO_LIMITS = BatchLimits()  # without a GPU, or without a plan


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
