"""A Llama-like decoder layer with frozen weights and LoRA, whose backward pass is written out.

It rounds where transformers' layer does. But autograd records two operations and attention in place of about a
hundred, and saves no float32 tensor. Projections of one input share a LoRA product, and their gradients are added up
inside the matrix products.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from mmrl.config.schema import ModelConfig
from mmrl.models.families import Family
from mmrl.models.lean_layers import with_mixin


class _Projections:
    """Frozen linear layers that share an input [tokens, width], with the LoRA layers that any of them have.

    Weights are read from the layers at each use, since a backend may gather them anew for the backward pass.
    """

    def __init__(self, *layers: Any) -> None:
        self._bases = [getattr(layer, "base_layer", layer) for layer in layers]
        self._adapted = [(number, layer) for number, layer in enumerate(layers) if hasattr(layer, "lora_A")]
        self._downs = [layer.lora_A["default"].weight for _, layer in self._adapted]
        self._ups = [layer.lora_B["default"].weight for _, layer in self._adapted]
        self.trained: list[Tensor] = [*self._downs, *self._ups]

    def forward(self, rows: Tensor) -> tuple[list[Tensor], Tensor | None]:
        """Each layer's output, and all LoRA layers' narrow states [tokens, layers x rank]."""
        outputs = [functional.linear(rows, base.weight, base.bias) for base in self._bases]
        if not self._adapted:
            return outputs, None
        narrow = rows @ torch.cat(self._downs).to(rows.dtype).T
        for (number, layer), up, own in zip(self._adapted, self._ups, narrow.chunk(len(self._ups), 1), strict=True):
            outputs[number].addmm_(own.contiguous(), up.to(rows.dtype).T, alpha=layer.scaling["default"])
        return outputs, narrow

    def backward(self, rows: Tensor, narrow: Tensor, *grads: Tensor) -> tuple[Tensor, list[Tensor]]:
        """The gradients of the input and of the `trained` weights, from those of the outputs."""
        total = grads[0] @ self._bases[0].weight
        for grad, base in zip(grads[1:], self._bases[1:], strict=True):
            total.addmm_(grad, base.weight)
        if not self._adapted:
            return total, []
        count, scale = len(self._adapted), self._adapted[0][1].scaling["default"]
        adapted = [grads[number] for number, _ in self._adapted]
        narrow_grad = torch.cat([grad @ up.to(rows.dtype) for grad, up in zip(adapted, self._ups, strict=True)], 1)
        total.addmm_(narrow_grad.mul_(scale), torch.cat(self._downs).to(rows.dtype))
        scaled = (narrow * scale).T.contiguous().chunk(count)  # a CPU multiplies faster with these on the left
        up_grads = [(own @ grad).T.contiguous() for own, grad in zip(scaled, adapted, strict=True)]
        return total, [*(narrow_grad.T @ rows).chunk(count), *up_grads]


def _normed(norm: Any, states: Tensor) -> Tensor:
    return functional.rms_norm(states, norm.weight.shape, eps=norm.variance_epsilon).mul_(norm.weight)


class _NormBackward:
    """The backward pass of a frozen RMSNorm, from its input."""

    def __init__(self, norm: Any, states: Tensor) -> None:
        lengths = torch.linalg.vector_norm(states, dim=-1, keepdim=True, dtype=torch.float32)
        self._factors = lengths.square_().div_(states.shape[-1]).add_(norm.variance_epsilon).rsqrt_().to(states.dtype)
        self._weight: Tensor = norm.weight
        self._unit: Tensor = states * self._factors

    def output(self) -> Tensor:
        return self._unit * self._weight

    def input_grad(self, grad: Tensor) -> Tensor:
        """Overwrites `grad`, the output's gradient."""
        along = (grad.mul_(self._weight) * self._unit).mean(-1, keepdim=True)
        return grad.addcmul_(self._unit, along, value=-1).mul_(self._factors)


def _swapped(heads: Tensor) -> Tensor:
    return heads.roll(heads.shape[-1] // 2, -1)


def _before(layer: Any) -> _Projections:
    attention = layer.self_attn
    return _Projections(attention.q_proj, attention.k_proj, attention.v_proj)


def _after(layer: Any) -> tuple[_Projections, ...]:
    mlp = layer.mlp
    return _Projections(layer.self_attn.o_proj), _Projections(mlp.gate_proj, mlp.up_proj), _Projections(mlp.down_proj)


def _head_norms(layer: Any) -> list[nn.Module | None]:
    return [getattr(layer.self_attn, name, None) for name in ("q_norm", "k_norm")]


class _BeforeAttention(torch.autograd.Function):
    """From states [tokens, hidden] to queries, keys and values [tokens, heads, head size]."""

    @staticmethod
    def forward(ctx: Any, layer: Any, states: Tensor, cos: Tensor, sin: Tensor, *_trained: Tensor) -> Any:
        """`cos` and `sin` are [tokens, 1, head size], and the first half of `sin` is negated."""
        outputs, narrow = _before(layer).forward(_normed(layer.input_layernorm, states))
        *turning, value = (own.view(len(states), -1, cos.shape[-1]) for own in outputs)
        turned, before_norm = [], []
        for norm, heads in zip(_head_norms(layer), turning, strict=True):
            before_norm.append(None if norm is None else heads)
            own = heads if norm is None else _normed(norm, heads)
            swapped = _swapped(own).mul_(sin)
            turned.append(own.mul_(cos).add_(swapped))
        ctx.layer = layer
        ctx.save_for_backward(states, cos, sin, narrow, *before_norm)
        return *turned, value

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        layer, (states, cos, sin, narrow, *before_norm) = ctx.layer, ctx.saved_tensors
        unturned = []
        for head_norm, heads, grad in zip(_head_norms(layer), before_norm, grads[:2], strict=True):
            own = _swapped(grad * sin).addcmul_(grad, cos)
            unturned.append(own if head_norm is None else _NormBackward(head_norm, heads).input_grad(own))
        norm = _NormBackward(layer.input_layernorm, states)
        by_token = (own.flatten(1) for own in (*unturned, grads[2]))
        normed_grad, weight_grads = _before(layer).backward(norm.output(), narrow, *by_token)
        return None, norm.input_grad(normed_grad), None, None, *weight_grads


class _AfterAttention(torch.autograd.Function):
    """From the layer's input [rows, length, hidden] and attention's output [tokens, width] to the layer's output."""

    @staticmethod
    def forward(ctx: Any, layer: Any, states: Tensor, attended: Tensor, *_trained: Tensor) -> Tensor:
        out, gate_and_up, down = _after(layer)
        (middle,), out_narrow = out.forward(attended)
        (gate, up), wide_narrow = gate_and_up.forward(
            _normed(layer.post_attention_layernorm, middle.add_(states.flatten(0, 1)))
        )
        (output,), down_narrow = down.forward(functional.silu(gate).mul_(up))
        ctx.layer = layer
        ctx.save_for_backward(attended, middle, gate, up, out_narrow, wide_narrow, down_narrow)
        return output.view_as(states) + middle.view_as(states)  # no view, of which FSDP2 would lose track

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        attended, middle, gate, up, out_narrow, wide_narrow, down_narrow = ctx.saved_tensors
        out, gate_and_up, down = _after(ctx.layer)
        shape, grad = grad.shape, grad.flatten(0, 1)
        active = functional.silu(gate)
        wide_grad, down_grads = down.backward(active * up, down_narrow, grad)
        up_grad = active.mul_(wide_grad)
        gate_grad = torch.ops.aten.silu_backward(wide_grad.mul_(up), gate)
        norm = _NormBackward(ctx.layer.post_attention_layernorm, middle)
        normed_grad, wide_grads = gate_and_up.backward(norm.output(), wide_narrow, gate_grad, up_grad)
        middle_grad = norm.input_grad(normed_grad).add_(grad)
        attended_grad, out_grads = out.backward(attended, out_narrow, middle_grad)
        return None, middle_grad.view(shape), attended_grad, *out_grads, *wide_grads, *down_grads


class _FusedLayer(nn.Module):
    def forward(self: Any, states: Tensor, *arguments: Any, **options: Any) -> Any:
        """Fused on the shared-context path, which passes a `layout`. States are [rows, tokens, hidden]."""
        if "layout" not in options or states.dtype != self.input_layernorm.weight.dtype:
            return super().forward(states, *arguments, **options)
        attention, shape, rows = self.self_attn, states.shape[:2], states.flatten(0, 1)
        cos, sin = (own.expand(*shape, -1).flatten(0, 1)[:, None] for own in options["position_embeddings"])
        first, second = sin.chunk(2, dim=-1)
        with torch.autocast(states.device.type, enabled=False):
            heads = _BeforeAttention.apply(self, rows, cos, torch.cat([-first, second], -1), *_before(self).trained)
            by_row = (own.unflatten(0, shape).transpose(1, 2) for own in heads)
            attended = options["layout"].attend(attention.layer_idx, *by_row, attention.scaling)
            trained = (weight for projections in _after(self) for weight in projections.trained)
            return _AfterAttention.apply(self, states, attended.transpose(1, 2).reshape(len(rows), -1), *trained)


def fuse_layers(language: nn.Module) -> None:
    """Fuses the layers of a Llama-like decoder for which `fuses_layers` holds."""
    layers: Any = language.get_submodule("layers")
    for layer in layers:
        layer.__class__ = with_mixin(_FusedLayer, layer.__class__)


def fuses_layers(family: Family, config: ModelConfig) -> bool:
    """Whether the language model is Llama-like, with SiLU, and with unquantised weights that at most LoRA changes."""
    is_plain = config.language == "frozen" or (config.language == "lora" and config.lora_variant != "dora")
    is_usual = family.has_llama_decoder and family.config.get_text_config().hidden_act == "silu"
    return is_usual and is_plain and not config.quantization
