"""The `Sampler` protocol, and the samplers that run the policy's own model."""

import math
import sys
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby, takewhile
from typing import Protocol, get_args

import torch

from mmrl.errors import RunError
from mmrl.models.device import float16_overflow
from mmrl.models.memory import NO_LIMITS, BatchLimits, Phase, TokenBudget
from mmrl.models.policy import Policy
from mmrl.models.replica import Replica
from mmrl.types import Action, Context


@dataclass(frozen=True)
class Request:
    """Asks for one action in a context."""

    context: Context
    seed: int | None = None  # it alone decides the random choices; without one, decoding is greedy
    phase: Phase = "rollout"
    max_new_tokens: int | None = None  # by default, rollout.max_new_tokens


class Sampler(Protocol):
    """Generates the policy's actions: on the policy itself, on a copy of it, or in vLLM."""

    def sample(self, requests: Sequence[Request]) -> list[Action]:
        """One action for each request. Neighbours with the same context share its computation."""

    def refresh(self) -> None:
        """Take up the policy's present weights, version and settings.

        All ranks call it together, on their main thread, perhaps while another thread is in `sample`.
        """
        return

    def sleep(self) -> None:
        """Leave the device's memory to the trainer until the next `refresh`. All ranks call it together."""
        return

    def close(self) -> None:
        """Called on each rank alone, however the run ends."""
        return


def finite(actions: list[Action], dtype: torch.dtype | None = None) -> list[Action]:
    if all(math.isfinite(sum(action.log_probs)) for action in actions):
        return actions
    if dtype == torch.float16:
        raise float16_overflow()
    raise RunError("The model's output is not finite. Lower train.learning_rate, and start a new run.")


class LocalSampler(Sampler):
    """Samples from the policy itself, in batches that fit the device's memory."""

    def __init__(self, policy: Policy, limits: BatchLimits = NO_LIMITS) -> None:
        self._policy = policy
        # One for each phase, since an evaluation's prompts all differ and a training step's come in groups.
        self._budgets = {
            phase: TokenBudget(f"the {phase} batch's tokens", limits.cached_tokens.get(phase, sys.maxsize))
            for phase in get_args(Phase)
        }

    def sample(self, requests: Sequence[Request]) -> list[Action]:
        actions: list[Action] = []
        for (phase, *_), alike in groupby(requests, key=lambda own: (own.phase, own.seed is None, own.max_new_tokens)):
            budget, left = self._budgets[phase], list(alike)
            while left:
                sampled = budget.fit(partial(self._sample_first, left[: self._policy.rollout.rows], budget))
                actions, left = actions + sampled, left[len(sampled) :]
            budget.end_round()
        return finite(actions, self._policy.dtype)

    def _sample_first(self, requests: Sequence[Request], budget: TokenBudget) -> list[Action]:
        """Samples as many of the requests as the budget allows, and at least one."""
        alone, *larger = self._cached_tokens(requests)
        sizes = [alone, *takewhile(lambda tokens: tokens <= budget.size, larger)]
        if len(batch := requests[: len(sizes)]) < len(requests):
            budget.note_division()
        budget.spend(sizes[-1], divisible=len(batch) > 1, least=alone)
        seeds = [request.seed for request in batch if request.seed is not None]
        return self._policy.act([request.context for request in batch], seeds or None, batch[0].max_new_tokens)

    def _cached_tokens(self, requests: Sequence[Request]) -> Iterator[int]:
        """The room in the cache that the first takes, the first two, and so on. Prompts are padded to the longest."""
        response = requests[0].max_new_tokens or self._policy.rollout.max_new_tokens
        prompts, longest, previous = 0, 0, None
        for rows, request in enumerate(requests, 1):
            prompts += not (self._policy.shares_context and request.context is previous)
            longest, previous = max(longest, len(request.context.tokens)), request.context
            yield prompts * longest + rows * response


class ReplicaSampler(LocalSampler):
    """Samples from a copy of a policy that is sharded, or is being updated."""

    def __init__(self, policy: Policy, will_shard: bool, limits: BatchLimits) -> None:
        self._replica, self._lock = Replica(policy, will_shard), threading.Lock()
        self._samples_during_updates = bool(policy.rollout.staleness)
        super().__init__(self._replica.policy, limits=limits)
        if not will_shard:
            self._replica.fill()

    def sample(self, requests: Sequence[Request]) -> list[Action]:
        with self._lock:
            return super().sample(requests)

    def refresh(self) -> None:
        if not self._replica.is_current:
            with self._lock:
                self._replica.fill()

    def sleep(self) -> None:
        if not self._samples_during_updates:
            self._replica.empty()
