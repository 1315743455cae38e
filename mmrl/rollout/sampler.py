"""Samples actions from the policy, in the trainer's own process."""

import math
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


class LocalSampler:
    def __init__(self, policy: Policy, max_new_tokens: int | None = None) -> None:
        self._policy, self._limit = policy, max_new_tokens

    def sample(self, requests: Sequence[Request]) -> list[Action]:
        actions: list[Action] = []
        for _, alike in groupby(requests, key=lambda request: request.seed is None):
            left = list(alike)
            while left:
                sampled = self._policy.batch.fit(partial(self._sample_first, left))
                actions, left = actions + sampled, left[len(sampled) :]
        if not all(math.isfinite(sum(action.log_probs)) for action in actions):
            raise RunError("The model's output is not finite. Lower train.learning_rate, and start a new run.")
        return actions

    def _sample_first(self, requests: Sequence[Request]) -> list[Action]:
        batch = requests[: self._policy.batch.size]
        self._policy.batch.spend(len(batch), divisible=len(batch) > 1)
        seeds = [request.seed for request in batch if request.seed is not None]
        return self._policy.act([request.context for request in batch], seeds or None, self._limit)
