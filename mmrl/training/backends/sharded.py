"""The base of FSDP2 and DeepSpeed, where every rank must make the same collective calls, in order, in every pass.

A language model's layers run once a pass, whatever its rows. All else, such as the tower, runs as often as the rows
need, or never. So its weights belong to one `RootModule`, which gathers them around the whole pass, and they are tied
into each pass by a zero, so that every rank has all their gradients, and has them last.
"""

from collections.abc import Callable, Container
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from mmrl.errors import RunError
from mmrl.models.policy import Policy
from mmrl.models.token_scores import TokenScores
from mmrl.training.backends.base import Backend, Result


class _Zero(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, *weights: Tensor) -> Tensor:
        context.likes = [(weight.shape, weight.dtype) for weight in weights]
        return weights[0].new_zeros((), dtype=torch.float32)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        return tuple(gradient.new_zeros((), dtype=dtype).expand(shape) for shape, dtype in context.likes)


class RootModule(nn.Module):
    """One module around a whole pass, which holds the trained weights that no layer gathers."""

    def __init__(self, policy: Policy, layered: Container[nn.Parameter]) -> None:
        super().__init__()
        self._loose = [name for name, weight in policy.trained.items() if weight not in layered]
        self._policy = policy
        self._zero: Tensor | None = None
        # The first layer's input must need a gradient. Otherwise rows without an image might give frozen layers no
        # backward pass, and ZeRO-3 would take that layer's pass to be over as it begins.
        if policy.layers:
            policy.model.get_input_embeddings().register_forward_hook(self._tie_in)

    @property
    def loose(self) -> list[nn.Parameter]:
        return list(map(self._policy.get_parameter, self._loose))

    def forward(self, score: Callable[[], TokenScores]) -> Tensor:
        """Runs `score` and stacks its fields, since the libraries count the outputs that a gradient reaches."""
        zero: Tensor = _Zero.apply(*self.loose or [nn.Parameter(torch.zeros((), device=self._policy.device))])
        self._zero = zero
        try:
            found = score()
        finally:
            self._zero = None
        self._has = [field is not None for field in found]
        return torch.stack([field for field in found if field is not None]) + zero

    def unpack(self, output: Tensor) -> TokenScores:
        fields = iter(output)
        return TokenScores._make(next(fields) if has else None for has in self._has)

    def _tie_in(self, module: nn.Module, inputs: Any, embeddings: Tensor) -> Tensor:
        return embeddings if self._zero is None else embeddings + self._zero


class ShardedBackend(Backend):
    """A backend whose ranks exchange weights or gradients in every pass."""

    is_sharded = True

    def run_passes(self, work: Callable[[], Result]) -> list[Result]:
        """Runs `work` on every rank with no retry: one that failed mid-pass has left the others waiting there."""
        try:
            return self.ranks.gather(work())
        except torch.OutOfMemoryError as error:
            raise RunError(
                "The device ran out of memory. Lower train.micro_batch_tokens or set "
                f"train.activation_checkpointing=true, and the run resumes.\n{error}"
            ) from error

    def zero_grad(self) -> None:
        """Does nothing, since every step has left the gradients clear."""

    def backward(self, loss: Tensor, found: TokenScores) -> None:
        """Backpropagates, undoing both libraries' average over ranks. The zero term serves a pass with no loss."""
        self._backward(self.ranks.count * loss + 0 * found.log_probs.sum())

    def _backward(self, loss: Tensor) -> None:
        loss.backward()

    def swap(self, weight: Tensor, part: Tensor) -> Callable[[], object]:
        """Swaps the shard by copying, as the libraries keep views of their own."""
        own = self.local(weight)
        undo = partial(own.copy_, own.clone())
        own.copy_(part)
        return undo
