"""The interface of the plain and the shared-context path: score actions, decode new ones, and read a context."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from mmrl.types import Context, Step


class Decoder(Protocol):
    """The state of a batch of responses that are being decoded, one a row."""

    hidden: Tensor  # [rows, hidden]: the states that predict each row's next token

    def advance(self, tokens: Tensor) -> None:
        """Append one token [rows] to every row."""

    def keep(self, rows: Tensor) -> None:
        """Drop all but these rows."""


class ForwardPath(Protocol):
    """A way of running the model on contexts and actions, up to its last hidden states."""

    def hidden_states(self, steps: Sequence[Step]) -> Tensor:
        """[T, hidden]: the state that predicts each token of each action, in order."""

    def context_states(self, contexts: Sequence[Context]) -> Sequence[Tensor]:
        """The hidden states [tokens, hidden] of each context."""

    def prefill(self, contexts: Sequence[Context], owners: Tensor) -> Decoder:
        """Start a row for each entry of `owners` [rows], which is a sorted index into `contexts`."""

    def cost(self, steps: Sequence[Step]) -> int:
        """The tokens that `hidden_states` runs through the model for these steps, at most."""
