"""What a sampler is, and those that run the policy's own model."""

import math
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Protocol

from mmrl.errors import RunError
from mmrl.models.policy import Policy
from mmrl.types import Action, Context


@dataclass(frozen=True)
class Request:
    context: Context
    seed: int | None = None  # it alone decides the random choices; without one, decoding is greedy


class Sampler(Protocol):
    def sample(self, requests: Sequence[Request]) -> list[Action]:
        """One action for each request. Neighbours with the same context share its computation."""

    def refresh(self) -> None:
        """Take up the policy's present weights, version and settings.

        All ranks call it together, on their main thread, perhaps while another thread is in `sample`.
        """
        return

    def close(self) -> None:
        """Called on each rank alone, however the run ends."""
        return


def finite(actions: list[Action]) -> list[Action]:
    if not all(math.isfinite(sum(action.log_probs)) for action in actions):
        raise RunError("The model's output is not finite. Lower train.learning_rate, and start a new run.")
    return actions


class LocalSampler(Sampler):
    def __init__(self, policy: Policy, max_new_tokens: int | None = None) -> None:
        self._policy, self._limit = policy, max_new_tokens

    def sample(self, requests: Sequence[Request]) -> list[Action]:
        actions: list[Action] = []
        for _, alike in groupby(requests, key=lambda request: request.seed is None):
            left = list(alike)
            while left:
                sampled = self._policy.batch.fit(partial(self._sample_first, left))
                actions, left = actions + sampled, left[len(sampled) :]
        return finite(actions)

    def _sample_first(self, requests: Sequence[Request]) -> list[Action]:
        batch = requests[: self._policy.batch.size]
        self._policy.batch.spend(len(batch), divisible=len(batch) > 1)
        seeds = [request.seed for request in batch if request.seed is not None]
        return self._policy.act([request.context for request in batch], seeds or None, self._limit)


class ReplicaSampler(LocalSampler):
    """Samples from a copy of a policy that is sharded, or is being updated."""

    def __init__(self, policy: Policy, standalone: bool) -> None:
        super().__init__(policy.replica(standalone))
        self._source, self._lock = policy, threading.Lock()

    def sample(self, requests: Sequence[Request]) -> list[Action]:
        with self._lock:
            return super().sample(requests)

    def refresh(self) -> None:
        copy, source = self._policy, self._source
        if (copy.revision, copy.version, copy.rollout) == (source.revision, source.version, source.rollout):
            return
        with self._lock:
            if copy.revision != source.revision:
                for name, weight in source.weights():
                    copy.trained[name].data.copy_(weight)
            copy.revision, copy.version = source.revision, source.version
            copy.sample_with(source.rollout)
