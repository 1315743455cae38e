"""What FSDP2 and DeepSpeed share: every rank must make the same exchanges, in the same order, in every pass.

A language model's layers run once a pass, whatever its rows. All else, such as the tower, runs as often as the rows
need, or never. So its weights belong to one `Root`, which gathers them around the whole pass, and they are tied
into each pass by a zero, so that every rank has all their gradients, and has them last.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from mmrl.errors import RunError
from mmrl.models.policy import Policy, Scores
from mmrl.ranks import ranks
from mmrl.training.backends.base import Backend, Result


class _Zero(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, *weights: Tensor) -> Tensor:
        context.shapes = [weight.shape for weight in weights]
        return weights[0].new_zeros(())

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        return tuple(gradient.new_zeros(()).expand(shape) for shape in context.shapes)


class Root(nn.Module):
    def __init__(self, policy: Policy) -> None:
        super().__init__()
        layered = {weight for layer in policy.layers for weight in layer.parameters()}
        self._loose = [name for name, weight in policy.trained.items() if weight not in layered]
        self._policy, self._zero = policy, None
        if policy.layers and self._loose:  # or rows without an image might give frozen layers no backward pass
            policy.family.language.register_forward_pre_hook(self._tie_in, with_kwargs=True)

    def find(self, name: str) -> nn.Parameter:
        """A trained weight, as its module now holds it."""
        prefix, _, rest = name.partition(".")
        modules = self._policy.modules
        module, path = (modules[prefix], rest) if prefix in modules else (modules[""], name)
        return module.get_parameter(path)

    @property
    def loose(self) -> list[nn.Parameter]:
        return list(map(self.find, self._loose))

    def forward(self, score: Callable[[], Scores]) -> Scores:
        zero = self._zero = _Zero.apply(*self.loose) if self._loose else None
        try:
            found = score()
        finally:
            self._zero = None
        return found if zero is None else found._replace(log_probs=found.log_probs + zero)

    def _tie_in(self, module: nn.Module, args: Any, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        return args, options if self._zero is None else options | {
            "inputs_embeds": options["inputs_embeds"] + self._zero
        }


class InStep(Backend):
    in_step = True

    def passes(self, work: Callable[[], Result]) -> list[Result]:
        """A rank that failed in the middle of a pass has left the others waiting there, so nothing is tried again."""
        try:
            return ranks.gather(work())
        except torch.OutOfMemoryError as error:
            raise RunError(
                "The device ran out of memory. Lower train.micro_batch_tokens or set "
                f"train.activation_checkpointing=true, and the run resumes.\n{error}"
            ) from error

    def clear(self) -> None:
        """Every step has left them clear."""

    def backward(self, loss: Tensor, found: Scores) -> None:
        """Both libraries average over the ranks, and a critic's loss alone would not pass through the layers."""
        self._backward(ranks.count * loss + 0 * found.log_probs.sum())

    def _backward(self, loss: Tensor) -> None:
        loss.backward()

    @contextmanager
    def swapped(self, weights: Mapping[str, Tensor], others: Mapping[str, Tensor]) -> Iterator[None]:
        """By copying, as the libraries keep views of their own."""
        parts = {name: self.local(weight) for name, weight in weights.items()}
        current = {name: part.clone() for name, part in parts.items()}
        try:
            for name, part in parts.items():
                part.copy_(others[name])
            yield
        finally:
            for name, part in parts.items():
                part.copy_(current[name])
