"""Forward passes that compute what PEFT's and transformers' own do, in less time or memory.

A layer's class is swapped in place. Its weights keep their names, so the libraries still save and merge them.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import peft
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

_FEW_ROWS = range(5, 49)
# Calls a function, and calls it again in the backward pass in place of saving its intermediate tensors.
recomputed = partial(checkpoint, use_reentrant=False, preserve_rng_state=False)


def empty_product(rows: Tensor, width: int) -> Tensor:
    """Room for `rows` times a matrix. A CPU multiplies a few rows over twice as fast into a result held by columns."""
    count = rows.shape[0]
    by_columns = count in _FEW_ROWS and rows.is_cpu and rows.dtype == torch.float32
    return rows.new_empty_strided((count, width), (1, count) if by_columns else (width, 1))


class _OutputLayer(nn.Linear):
    def forward(self, states: Tensor) -> Tensor:
        is_plain = not (torch.is_grad_enabled() or torch.is_autocast_enabled(states.device.type))
        if is_plain and states.dim() == 2 and self.bias is None:
            return torch.mm(states, self.weight.t(), out=empty_product(states, self.out_features)).contiguous()
        return super().forward(states)


class _LoraLinear(peft.tuners.lora.Linear):  # type: ignore[misc]
    def forward(self: Any, states: Tensor) -> Tensor:
        """Adds the update in place. PEFT's own makes three more tensors of the output's size, which fragment memory."""
        return self.joined(*self.products(states)).view(*states.shape[:-1], -1)  # type: ignore[no-any-return]

    def products(self: Any, states: Tensor) -> tuple[Tensor, Tensor]:
        """LoRA's and then the base layer's output. Recomputing stops at the last saved tensor, so skips the second."""
        rows = states.flatten(0, -2)
        return self.lora_A["default"](rows), self.base_layer(rows)

    def joined(self: Any, narrow: Tensor, output: Tensor) -> Tensor:
        return output.addmm_(narrow, self.lora_B["default"].weight.T.to(narrow.dtype), alpha=self.scaling["default"])


class _DoraLinear(peft.tuners.lora.Linear):  # type: ignore[misc]
    def forward(self: Any, states: Tensor) -> Tensor:
        """DoRA (Liu et al. 2024). PEFT's own builds the whole adapted weight at each call, to measure its rows."""
        base, scale = self.base_layer, self.scaling["default"]
        down, up = self.lora_A["default"], self.lora_B["default"]
        with torch.no_grad():  # the paper's section 4.3 takes the lengths as constants
            # |W + sBA|² = |W|² + s B · (2 W Aᵀ + s B A Aᵀ), row by row
            across = 2 * down(base.weight).float() + scale * up.weight @ down(down.weight).float()
            frozen = torch.linalg.vector_norm(base.weight, dim=1, dtype=torch.float32)
            lengths = (frozen.square() + scale * (up.weight * across).sum(1)).sqrt()
        output = torch.add(functional.linear(states, base.weight), up(down(states)), alpha=scale)
        scaled: Tensor = output * (self.lora_magnitude_vector["default"].weight / lengths)
        return (scaled if base.bias is None else scaled + base.bias).to(output.dtype)


class _GatedMlp(nn.Module):
    def forward(self: Any, states: Tensor) -> Any:
        """Saves two of its four wide tensors for the backward pass. The others are cheap to make again."""
        gate, up, down = self.gate_proj(states), self.up_proj(states), self.down_proj
        if not gate.requires_grad:
            return down(self.act_fn(gate) * up)
        if isinstance(down, _LoraLinear):
            return down.joined(*recomputed(self._project, down.products, gate, up)).view(states.shape)
        return recomputed(self._project, down, gate, up)

    def _project(self: Any, project: Callable[[Tensor], Any], gate: Tensor, up: Tensor) -> Any:
        return project(self.act_fn(gate) * up)


@cache
def with_mixin(mixin: type, original: type) -> type[nn.Module]:
    """A subclass of `original` with the methods of `mixin`. It keeps the name, by which the libraries find layers."""
    return type(original.__name__, (mixin, original), {})


def lean_linear_layers(model: Any) -> None:
    for module in model.modules():
        if type(module) is peft.tuners.lora.Linear:
            module.__class__ = _DoraLinear if module.lora_magnitude_vector else _LoraLinear
    if type(output_layer := model.get_output_embeddings()) is nn.Linear:
        output_layer.__class__ = _OutputLayer


def lean_mlps(language: nn.Module) -> None:
    """Gives a Llama-like decoder MLPs that save less for the backward pass."""
    for layer in language.get_submodule("layers").children():
        mlp: Any = layer.get_submodule("mlp")
        mlp.__class__ = with_mixin(_GatedMlp, mlp.__class__)
