"""What a policy is asked to sample, and how much of it may be in the batch at once."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from mmrl.models.memory import Phase
from mmrl.types import Action, Context

Pause = Callable[[Mapping[int, Action]], bool]
"""Is given the actions that have finished since its last call, by their request's index, and says whether to leave the
rest unfinished for now. A token is sampled before each call. If memory runs out, an action may come twice.
"""


class EpisodeKey:
    """Stands for an episode that may go on. The KV cache of its context is kept for as long as this object lives."""


@dataclass(frozen=True)
class Request:
    """Asks for one action in a context."""

    context: Context
    seed: int | None = None  # it alone decides the random choices; without one, decoding is greedy
    phase: Phase = "rollout"
    max_new_tokens: int | None = None  # by default, rollout.max_new_tokens
    resumed: Action | None = None  # a paused response to go on from
    episode: EpisodeKey | None = None


@dataclass(frozen=True)
class Capacity:
    """The most responses, and the most distinct prompts, that a batch may hold. Other requests wait for a place."""

    rows: int
    prompts: int
