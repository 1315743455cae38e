"""The interface of the plain and the shared-context path: score actions, decode new ones, and read a context."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from mmrl.config.schema import RolloutConfig
from mmrl.models.decoding.batch import Decoder
from mmrl.models.decoding.prefill import EpisodeCache
from mmrl.types import Context, Step


class ForwardPath(Protocol):
    """A way of running the model on contexts and actions, up to its last hidden states."""

    def hidden_states(self, steps: Sequence[Step]) -> Tensor:
        """[T, hidden]: the state that predicts each token of each action, in order."""

    def context_states(self, contexts: Sequence[Context]) -> Sequence[Tensor]:
        """The hidden states [tokens, hidden] of each context."""

    def decoder(self, cache: EpisodeCache, settings: RolloutConfig) -> Decoder:
        """An empty batch to decode in. It may use the `cache` for episodes' contexts."""

    def cost(self, steps: Sequence[Step]) -> int:
        """The tokens that `hidden_states` runs through the model for these steps, at most."""
