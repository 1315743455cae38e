"""Which of a model's weights need float32, and which may be held in the dtype that it computes in."""

import re
from typing import Any

import torch
from torch import Tensor, nn

from mmrl.models.families import Family


def kept_in_float32(model: Any, dtype: torch.dtype) -> set[Tensor]:
    """The weights and buffers that transformers would not cast to `dtype`, such as some routers of experts."""
    patterns = [*(model._keep_in_fp32_modules_strict or ())]
    if dtype == torch.float16:
        patterns += model._keep_in_fp32_modules or ()
    return {
        weight
        for name, weight in (*model.named_parameters(), *model.named_buffers())
        if any(re.search(pattern.replace("*", ".*"), name.replace(".base_layer", "")) for pattern in patterns)
    }


def cast_model(model: Any, dtype: torch.dtype) -> None:
    """Casts the model in place, as transformers would load it in `dtype`."""
    precise = kept_in_float32(model, dtype)
    for tensor in (*model.parameters(), *model.buffers()):
        if tensor.is_floating_point() and tensor not in precise:
            tensor.data = tensor.data.to(dtype)


def connector_norms(family: Family) -> set[nn.Parameter]:
    """The weights of the connectors' LayerNorms. On a CPU they must be float32 to take a trained tower's output."""
    modules = (module for connector in family.connectors for module in connector.modules())
    return {weight for module in modules if isinstance(module, nn.LayerNorm) for weight in module.parameters()}


def low_precision_weights(family: Family, dtype: torch.dtype) -> set[nn.Parameter]:
    """The weights that may be held in `dtype`: those of linear layers and experts, which multiply in it.

    Norms, embeddings, routers and a robot's action expert read their weights in float32. So does an embedding that
    is tied to the output layer.
    """
    narrow: set[nn.Parameter] = set()
    precise = kept_in_float32(family.model, dtype) | {weight for own in family.expert for weight in own.parameters()}
    for name, module in family.model.named_modules():
        is_narrow = isinstance(module, nn.Linear) or name.removesuffix(".base_layer").endswith(".experts")
        (narrow if is_narrow else precise).update(module.parameters(recurse=False))
    return narrow - precise
