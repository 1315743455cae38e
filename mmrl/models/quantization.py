"""4-bit weights for the frozen linear layers of the language model, as in QLoRA."""

from typing import Any

import peft
import torch
from torch import nn

from mmrl.errors import InputError
from mmrl.models.lora import routed_modules


def quantize(language: nn.Module, dtype: torch.dtype) -> None:
    """Swaps in 4-bit layers. They shrink as the model next moves to a device, which never holds them in full."""
    bnb = _bitsandbytes()
    for name, layer in list(language.named_modules()):
        if type(layer) is nn.Linear and not layer.weight.requires_grad:
            small = bnb.nn.Linear4bit(
                layer.in_features, layer.out_features, False, dtype, quant_type="nf4", device="meta"
            )
            small.weight = bnb.nn.Params4bit(layer.weight.data, requires_grad=False, quant_type="nf4", module=small)
            small.bias = layer.bias
            small.support_avx512bf16_for_cpu = False  # or it would repack itself in a form that has no gradient
            language.set_submodule(name, small)
        elif isinstance(layer, peft.tuners.lora.Linear):
            layer.__class__ = peft.tuners.lora.Linear  # the lean one adds in place, which bitsandbytes forbids


def dequantize(language: nn.Module) -> None:
    """Expands 4-bit layers to the values that training saw, which its LoRA layers were fitted to."""
    bnb = _bitsandbytes()
    for name, small in list(language.named_modules()):
        if isinstance(small, bnb.nn.Linear4bit):
            layer = nn.Linear(small.in_features, small.out_features, bias=False, device="meta")
            values = bnb.functional.dequantize_4bit(small.weight.data, small.weight.quant_state)
            layer.weight, layer.bias = nn.Parameter(values, requires_grad=False), small.bias
            language.set_submodule(name, layer)


def refuse_quantized_experts(language: nn.Module) -> None:
    """Refuses 4-bit weights for a mixture of experts, whose stacked weights lie outside any `nn.Linear`."""
    stacks = (
        weight for own in routed_modules(language) for weight in own.parameters(recurse=False) if weight.ndim == 3
    )
    if stacked := sum(weight.numel() for weight in stacks):
        share = stacked / sum(weight.numel() for weight in language.parameters())
        raise InputError(
            f"model.quantization: its experts hold {share:.0%} of the language model's weights, in stacks that mmrl "
            "cannot shrink to 4 bits. Unset it. To fit the model, shard it among several GPUs with train.backend=fsdp2."
        )


def _bitsandbytes() -> Any:
    try:
        import bitsandbytes
    except ModuleNotFoundError:
        raise InputError("model.quantization needs bitsandbytes. Run `pip install bitsandbytes`.") from None
    return bitsandbytes
