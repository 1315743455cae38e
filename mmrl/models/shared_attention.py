"""Attention in which a group's answers share one prompt. The idea is PrefixGrouper's.

transformers calls `_attention` in every layer of the language model. It is given no mask. Instead a
`layout`, passed to the model's `forward`, knows where the tokens lie and does the work.

Queries are [rows, heads, tokens, head size]. Keys and values are alike, and may have fewer heads.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface

from mmrl.models.packing import Row

SHARED_ATTENTION = "mmrl_shared_context"


class AttentionLayout(Protocol):
    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """The attention output, shaped like the query."""


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    scaling: float,
    layout: AttentionLayout,
    **_: Any,
) -> tuple[Tensor, None]:
    # Under autocast, rotary embeddings and norms can leave queries and keys in float32.
    output = layout.attend(module.layer_idx, query.to(value.dtype), key.to(value.dtype), value, scaling)
    return output.transpose(1, 2), None


AttentionInterface.register(SHARED_ATTENTION, _attention)


def _causal(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    return scaled_dot_product_attention(query, key, value, is_causal=True, scale=scale, enable_gqa=True)


@dataclass(frozen=True)
class Branches:
    """Sequences end to end that follow the same tokens, as a group's answers follow its prompt."""

    padded: Tensor  # [branches, longest]: where each one's tokens lie; padding repeats the first token
    unpadded: Tensor  # [tokens]: where each token lies in `padded`, flattened

    @classmethod
    def of(cls, lengths: Sequence[int], device: torch.device) -> "Branches":
        sizes = torch.tensor(lengths, dtype=torch.long, device="cpu")[:, None]
        places = torch.arange(max(lengths), device="cpu")
        real = places < sizes
        padded = sizes.cumsum(0) - sizes + places * real
        return cls(padded.to(device), real.flatten().nonzero()[:, 0].to(device))

    def attend(self, query: Tensor, key: Tensor, value: Tensor, stem: Sequence[Tensor], scale: float) -> Tensor:
        """Each sees the keys and values of the `stem`, and itself. Padding comes last, where causality hides it."""
        branches, longest = self.padded.shape

        def by_branch(states: Tensor) -> Tensor:
            rows = states[0].index_select(1, self.padded.flatten())
            return rows.view(states.shape[1], branches, longest, -1).transpose(0, 1)

        keys, values = (
            torch.cat([shared.expand(branches, -1, -1, -1), by_branch(own)], dim=2)
            for shared, own in zip(stem, (key, value), strict=True)
        )
        mask = causal_lower_right(longest, keys.shape[2])
        output = scaled_dot_product_attention(by_branch(query), keys, values, mask, scale=scale, enable_gqa=True)
        return output.transpose(0, 1).flatten(1, 2).index_select(1, self.unpadded)[None]


class PackedRow:
    """Attention within a `Row`, which has no padding."""

    def __init__(self, row: Row, device: torch.device) -> None:
        self._parents = [block.parent for block in row.blocks]
        self._lengths = [[piece.length for piece in block.pieces] for block in row.blocks]
        self._branches = [
            parent and Branches.of(own, device) for parent, own in zip(self._parents, self._lengths, strict=True)
        ]

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        sizes = list(map(sum, self._lengths))
        blocks = list(zip(query.split(sizes, 2), key.split(sizes, 2), value.split(sizes, 2), strict=True))
        outputs: list[Tensor] = []
        stems: list[Sequence[Tensor]] = []  # the keys and values before each block
        for block, parent, branches in zip(blocks, self._parents, self._branches, strict=True):
            if parent is None or branches is None:
                stems.append(())
                outputs.append(_causal(*block, scale))
                continue
            stems.append(self._stem(stems[parent[0]], blocks[parent[0]][1:], *parent))
            # The stem's keys and values are copied for each branch. Make them again; do not save them.
            arguments = (*block, stems[-1], scale)
            outputs.append(checkpoint(branches.attend, *arguments, use_reentrant=False, preserve_rng_state=False))
        return torch.cat(outputs, dim=2)

    def _stem(self, before: Sequence[Tensor], states: Sequence[Tensor], block: int, piece: int) -> Sequence[Tensor]:
        if not before:
            return states
        start, length = sum(self._lengths[block][:piece]), self._lengths[block][piece]
        return [torch.cat([old, new.narrow(2, start, length)], dim=2) for old, new in zip(before, states, strict=True)]
