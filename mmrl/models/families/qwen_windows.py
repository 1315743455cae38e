"""Batched window attention for Qwen2.5-VL's tower. Without flash-attn, transformers makes a call for each window."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers.models.qwen2_5_vl import modeling_qwen2_5_vl as qwen


class _WindowAttention(qwen.Qwen2_5_VLVisionAttention):  # type: ignore[misc]
    def forward(
        self: Any, states: Tensor, cu_seqlens: Tensor, position_embeddings: tuple[Tensor, Tensor], **_: Any
    ) -> Tensor:
        """One call for all windows. Those at an edge are smaller, and are padded."""
        query, key, value = self.qkv(states).view(len(states), 3, self.num_heads, -1).unbind(1)
        query, key = qwen.apply_rotary_pos_emb_vision(query, key, *position_embeddings)
        size, bounds = (self.config.window_size // self.config.patch_size) ** 2, cu_seqlens.to(states.device).long()
        places = bounds[:-1, None] + torch.arange(size, device=states.device)
        is_real, padded = places < bounds[1:, None], places.clamp(max=len(states) - 1)
        query, key, value = (own[padded].transpose(1, 2) for own in (query, key, value))
        output = scaled_dot_product_attention(query, key, value, is_real[:, None, None], scale=self.scaling)
        patches = torch.arange(len(states), device=states.device)
        window = torch.searchsorted(bounds, patches, right=True) - 1
        return self.proj(output[window, :, patches - bounds[window]].flatten(1))  # type: ignore[no-any-return]


def batch_windows(tower: Any) -> None:
    for number, block in enumerate(tower.blocks):
        if number not in tower.config.fullatt_block_indexes:
            block.attn.__class__ = _WindowAttention
