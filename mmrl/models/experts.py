"""Finds the routed modules of a mixture of experts. transformers stacks experts' weights, outside any `nn.Linear`."""

from collections.abc import Iterator

from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer

from mmrl.errors import InputError

_SHARED = ("shared_expert", "shared_experts")  # dense MLPs, which every token meets


def routed_modules(model: nn.Module) -> Iterator[nn.Module]:
    """Routers, gates and the experts that they choose among. Training a router changes which experts a token meets."""
    for block in (module for module in model.modules() if hasattr(module, "experts")):
        is_layer = isinstance(block, GradientCheckpointingLayer)  # then it also holds attention
        for name, child in block.named_children():
            if name in ("experts", "router") or not (is_layer or name in _SHARED):
                yield from child.modules()


def refuse_quantized_experts(language: nn.Module) -> None:
    """Refuses 4-bit weights for a mixture of experts, since most of it would stay as large as it was."""
    stacks = (
        weight for own in routed_modules(language) for weight in own.parameters(recurse=False) if weight.ndim == 3
    )
    if stacked := sum(weight.numel() for weight in stacks):
        share = stacked / sum(weight.numel() for weight in language.parameters())
        raise InputError(
            f"model.quantization: its experts hold {share:.0%} of the language model's weights, in stacks that mmrl "
            "cannot shrink to 4 bits. Unset it. To fit the model, shard it among several GPUs with train.backend=fsdp2."
        )
