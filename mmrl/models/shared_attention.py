"""Attention in which a group's answers share one prompt. The idea is PrefixGrouper's.

transformers calls `_attention` in every layer of the language model. It is given no mask. Instead a
`layout`, passed to the model's `forward`, knows where the tokens lie and does the work.

Queries are [rows, heads, tokens, head size]. Keys and values are alike, and may have fewer heads.
"""

import math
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


# Training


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


# Sampling


class PromptCache:
    """The keys and values of each prompt, held once: by layer, [2, prompts, key heads, longest, head size]."""

    def __init__(self, lengths: Sequence[int]) -> None:
        self.lengths = lengths
        self.layers: dict[int, Tensor] = {}


@dataclass(frozen=True)
class Prefill:
    """A row that holds the cache's prompts from the `first` on, and fills the cache in as it is run."""

    row: PackedRow
    cache: PromptCache
    first: int
    places: Tensor  # [prompts, longest]: where their tokens lie in the row. Padding may point anywhere

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        cache, (prompts, longest) = self.cache, self.places.shape
        if layer not in cache.layers:
            cache.layers[layer] = key.new_zeros(2, len(cache.lengths), key.shape[1], max(cache.lengths), key.shape[3])
        states = torch.cat([key, value])[:, :, self.places].transpose(1, 2)
        cache.layers[layer][:, self.first : self.first + prompts, :, :longest] = states
        return self.row.attend(layer, query, key, value, scale)


class Decoding:
    """One new token a row, which sees its group's prompt and its own answer so far.

    To meet their prompt in one product, the rows take seats in a grid [prompts, largest group].
    """

    def __init__(self, prompts: PromptCache, owners: Tensor) -> None:
        self._prompts = prompts.layers
        self._answers: dict[int, Tensor] = {}  # by layer, [2, rows, key heads, tokens, head size]
        self._grid = (len(prompts.lengths), int(owners.bincount().max()))
        members = torch.arange(len(owners), device=owners.device) - torch.searchsorted(owners, owners)
        self._seats = owners * self._grid[1] + members
        lengths = torch.tensor(prompts.lengths, device=owners.device)[owners]
        self._is_padding = torch.arange(max(prompts.lengths), device=owners.device) >= lengths[:, None, None, None]

    def keep(self, rows: Tensor) -> None:
        self._seats, self._is_padding = self._seats[rows], self._is_padding[rows]
        for layer, states in self._answers.items():
            self._answers[layer] = states.index_select(1, rows)

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        states = torch.stack([key, value])
        if layer in self._answers:
            states = torch.cat([self._answers[layer], states], dim=3)
        self._answers[layer] = states
        # Scores need float32, as they have inside a fused kernel: some models' reach the thousands.
        with torch.autocast(query.device.type, enabled=False):
            prompt_keys, prompt_values = self._prompts[layer].float()
            keys, values = states.float()
            queries = query.float().reshape(*key.shape[:2], -1, key.shape[3]) * scale
            to_prompt = self._times_prompt(queries, prompt_keys.mT).masked_fill(self._is_padding, -math.inf)
            weights = torch.cat([to_prompt, queries @ keys.mT], dim=-1).softmax(-1)
            on_prompt, on_answer = weights.split([to_prompt.shape[-1], keys.shape[2]], dim=-1)
            output: Tensor = self._times_prompt(on_prompt, prompt_values) + on_answer @ values
        return output.reshape(query.shape).to(query.dtype)

    def _times_prompt(self, rows: Tensor, prompts: Tensor) -> Tensor:
        """Each row [key heads, queries, a] times its own prompt's matrix [key heads, a, b]."""
        seated = rows.new_zeros(math.prod(self._grid), *rows.shape[1:]).index_copy_(0, self._seats, rows)
        products = torch.einsum("pghqa,phab->pghqb", seated.unflatten(0, self._grid), prompts)
        return products.flatten(0, 1).index_select(0, self._seats)
