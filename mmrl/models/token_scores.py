"""The output of a policy's scoring pass."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

Divergence = Callable[[Tensor, slice], Tensor]
"""Takes the log-probs [chunk, vocabulary] of a slice of a pass's tokens, and gives a number for each, [chunk]."""


class TokenScores(NamedTuple):
    """Per-token log-probs and what else was asked for, of several actions end to end. Most are [tokens]."""

    log_probs: Tensor
    entropies: Tensor | None = None
    values: Tensor | None = None  # of the action's context, so the same for all its tokens
    divergences: Tensor | None = None  # from another distribution over the vocabulary
    q_values: Tensor | None = None  # [tokens, critics]: of the action, and so the same for all its tokens
    actor_values: Tensor | None = None  # likewise, of the policy's own greedy action. They train no critic

    @classmethod
    def join(cls, pieces: Sequence["TokenScores"]) -> "TokenScores":
        return cls._make(None if field[0] is None else torch.cat(field) for field in zip(*pieces, strict=True))

    def split(self, lengths: list[int]) -> list["TokenScores"]:
        fields = ([None] * len(lengths) if field is None else field.split(lengths) for field in self)
        return [TokenScores._make(piece) for piece in zip(*fields, strict=True)]

    def to(self, device: torch.device | str) -> "TokenScores":
        return TokenScores._make(None if field is None else field.to(device) for field in self)

    def take(self, places: Sequence[int]) -> "TokenScores":
        if len(places) == len(self.log_probs):
            return self
        index = torch.tensor(places, device=self.log_probs.device)
        return TokenScores._make(None if field is None else field.index_select(0, index) for field in self)
