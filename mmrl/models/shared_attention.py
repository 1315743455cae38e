"""Attention in which a group's answers share one prompt. The idea is PrefixGrouper's.

transformers calls `_attention` in every layer of the language model. It is given no mask. Instead a
`layout`, passed to the model's `forward`, knows where the tokens lie and does the work. Layers of linear attention
hand it their recurrence likewise.

Queries are [rows, heads, tokens, head size]. Keys and values are alike, and may have fewer heads.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import pad, scaled_dot_product_attention
from transformers import AttentionInterface

from mmrl.models.attention_patterns import AttentionPattern
from mmrl.models.lean_layers import recomputed
from mmrl.models.packing import PrefixTree, Segment
from mmrl.models.tiled_attention import Span, TiledAttention

SHARED_ATTENTION = "mmrl_shared_context"
_WIDEST_FLASH_HEAD = 256

State = tuple[Tensor, ...]  # what a recurrent layer remembers of each sequence, [rows, ...] each


class Recurrence(Protocol):
    """How a layer of linear attention mixes tokens."""

    def __call__(self, state: State | None, lengths: Tensor | None, *inputs: Tensor) -> tuple[Tensor, State]:
        """Outputs and the last state, from inputs [rows, tokens, width] that are padded after `lengths` [rows]."""


class AttentionLayout(Protocol):
    """Computes a layer's attention or recurrence, knowing which tokens of the pass follow which."""

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """The attention output, shaped like the query."""

    def recur(self, layer: int, recurrence: Recurrence, inputs: Sequence[Tensor]) -> Tensor:
        """The recurrence's output, with each sequence started from the state of the tokens that it follows."""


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


def _dot_product(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    """Scaled dot-product attention. Without a `mask` it is causal, and the queries are the keys' last tokens."""
    suits_flash = mask is None and query.dtype == torch.bfloat16 and query.shape[-1] <= _WIDEST_FLASH_HEAD
    if query.is_cuda and not suits_flash:
        # CUDA's other fused kernel needs a key head for each query head. The unfused one would hold every score.
        key, value = (states.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for states in (key, value))
    if mask is None and (queries := query.shape[2]) < (keys := key.shape[2]):
        # Only CUDA's kernels know this bias. It cannot be made under a dispatch mode, as memory trackers are.
        if query.is_cuda:
            mask = causal_lower_right(queries, keys)
        else:
            mask = query.new_ones(queries, keys, dtype=torch.bool).tril_(keys - queries)
    return scaled_dot_product_attention(query, key, value, mask, is_causal=mask is None, scale=scale, enable_gqa=True)


@dataclass(frozen=True)
class Branches:
    """Concatenated sequences that follow the same prefix, as a group's answers follow its prompt."""

    padded: Tensor  # [branches, longest]: where each one's tokens lie; padding repeats the first token
    unpadded: Tensor  # [tokens]: where each token lies in `padded`, flattened
    lengths: Tensor  # [branches]

    @classmethod
    def of(cls, lengths: Sequence[int], device: torch.device) -> "Branches":
        sizes = torch.tensor(lengths, dtype=torch.long, device="cpu")[:, None]
        places = torch.arange(max(lengths), device="cpu")
        real = places < sizes
        padded = sizes.cumsum(0) - sizes + places * real
        return cls(padded.to(device), real.flatten().nonzero()[:, 0].to(device), sizes[:, 0].to(device))

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, prefix: Sequence[Tensor], mask: Tensor | None, scale: float
    ) -> Tensor:
        """Attends each branch to the `prefix` keys and values, and to itself. Causality hides the right padding."""
        branches, longest = self.padded.shape

        def by_branch(states: Tensor) -> Tensor:
            rows = states[0].index_select(1, self.padded.flatten())
            return rows.view(states.shape[1], branches, longest, -1).transpose(0, 1)

        keys, values = (
            torch.cat([shared.expand(branches, -1, -1, -1), by_branch(own)], dim=2)
            for shared, own in zip(prefix, (key, value), strict=True)
        )
        output = _dot_product(by_branch(query), keys, values, mask, scale)
        return output.transpose(0, 1).flatten(1, 2).index_select(1, self.unpadded)[None]

    def recur(self, recurrence: Recurrence, prefix: State, *inputs: Tensor) -> tuple[Tensor, State]:
        """Runs the recurrence on each branch from the `prefix` state, which has one row."""
        by_branch = (own[0].index_select(0, self.padded.flatten()).unflatten(0, self.padded.shape) for own in inputs)
        starts = tuple(own.expand(len(self.padded), *own.shape[1:]) for own in prefix)
        output, ends = recurrence(starts, self.lengths, *by_branch)
        return output.flatten(0, 1).index_select(0, self.unpadded)[None], ends


class PackedLayout:
    """The `AttentionLayout` of a packed row, which has no padding."""

    def __init__(self, tree: PrefixTree, patterns: Sequence[AttentionPattern], device: torch.device) -> None:
        """Takes one of `patterns` for each layer."""
        self.patterns, self.device, self._blocks = patterns, device, tree.blocks
        self._lengths = [[segment.length for segment in block.segments] for block in tree.blocks]
        self._sizes = list(map(sum, self._lengths))
        children = (number for number, block in enumerate(tree.blocks) if block.parent)
        self._branches = {number: Branches.of(self._lengths[number], device) for number in children}
        # Now, since a copy to a GPU between two layers would wait for those before it.
        has_image_attention = any(pattern.whole_images for pattern in patterns)
        self._images = [
            _image_numbers(block.segments, device) if has_image_attention else None for block in tree.blocks
        ]
        self._masks: dict[tuple[int, AttentionPattern], Tensor | None] = {}  # layers of one pattern share them
        self._tiled = TiledAttention([_span(tree, own) for own in tree.segments]) if device.type == "cpu" else None

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        pattern = self.patterns[layer]
        if self._tiled and _is_plain(pattern):
            return self._tiled(query, key, value, scale)
        blocks = list(zip(*(states.split(self._sizes, 2) for states in (query, key, value)), strict=True))
        outputs: list[Tensor] = []
        prefixes: list[Sequence[Tensor]] = []  # the keys and values before each block
        for number, (segments, parent) in enumerate(self._blocks):
            if (number, pattern) not in self._masks:
                self._masks[number, pattern] = _mask(segments, self._images[number], pattern, query)
            block, mask = blocks[number], self._masks[number, pattern]
            if parent is None:
                prefixes.append(())
                outputs.append(_dot_product(block[0], block[1], block[2], mask, scale))
                continue
            prefix = self._prefix(prefixes[parent[0]], blocks[parent[0]][1:], *parent)
            prefixes.append([states[:, :, -pattern.window :] for states in prefix] if pattern.window else prefix)
            # The prefix's keys and values are copied for each branch. Make them again; do not save them.
            outputs.append(recomputed(self._branches[number].attend, *block, prefixes[-1], mask, scale))
        return torch.cat(outputs, dim=2)

    def _prefix(self, before: Sequence[Tensor], states: Sequence[Tensor], block: int, segment: int) -> Sequence[Tensor]:
        if not before:
            return states
        start, length = sum(self._lengths[block][:segment]), self._lengths[block][segment]
        return [torch.cat([old, new.narrow(2, start, length)], dim=2) for old, new in zip(before, states, strict=True)]

    def recur(self, layer: int, recurrence: Recurrence, inputs: Sequence[Tensor]) -> Tensor:
        return self.recur_with_states(recurrence, inputs)[0]

    def recur_with_states(self, recurrence: Recurrence, inputs: Sequence[Tensor]) -> tuple[Tensor, list[State]]:
        """The recurrence's output, and for each block the states after its segments."""
        blocks = zip(*(own.split(self._sizes, 1) for own in inputs), strict=True)
        outputs: list[Tensor] = []
        states: list[State] = []
        for number, block in enumerate(blocks):
            # A recurrence's intermediate tensors are many times its inputs' size, and cheap to make again.
            if (parent := self._blocks[number].parent) is None:
                output, state = recomputed(recurrence, None, None, *block)
            else:
                start = state_after(states, *parent)
                output, state = recomputed(self._branches[number].recur, recurrence, start, *block)
            outputs.append(output)
            states.append(state)
        return torch.cat(outputs, dim=1), states


def attend_after(
    segment: Segment, patterns: Sequence[AttentionPattern], device: torch.device
) -> Callable[[int, Tensor, Tensor, Tensor, float], Tensor]:
    """`AttentionLayout.attend` for one segment, whose keys and values begin with those of its prefix."""
    images = _image_numbers([segment], device) if any(pattern.whole_images for pattern in patterns) else None
    masks: dict[AttentionPattern, Tensor | None] = {}

    def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        if (pattern := patterns[layer]) not in masks:
            masks[pattern] = _mask([segment], images, pattern, query)
            if masks[pattern] is None and not query.is_cuda:  # or it would be made again in every layer
                masks[pattern] = query.new_full((segment.length, key.shape[2]), -math.inf).triu_(
                    key.shape[2] - segment.length + 1
                )
        return _dot_product(query, key, value, masks[pattern], scale)

    return attend


def _is_plain(pattern: AttentionPattern) -> bool:
    return pattern.window is None and not pattern.whole_images


def _span(tree: PrefixTree, segment: Segment) -> Span:
    places = tree.places[segment.seq]
    return Span(places[: segment.end], places[segment.start : segment.end])


def state_after(states: Sequence[State], block: int, segment: int) -> State:
    return tuple(own[segment : segment + 1] for own in states[block])


def _image_numbers(segments: Sequence[Segment], device: torch.device) -> Tensor | None:
    """[segments, longest]: which image each token of a block belongs to, or 0. None if the block has no image."""
    if not any(segment.media for segment in segments):
        return None
    longest = max(segment.length for segment in segments)
    return torch.tensor(
        [segment.image_numbers() + [0] * (longest - segment.length) for segment in segments], device=device
    )


def _mask(segments: Sequence[Segment], images: Tensor | None, pattern: AttentionPattern, like: Tensor) -> Tensor | None:
    """A block's additive mask [segments or 1, 1, longest, prefix + longest], or None if it is plainly causal.

    A sliding layer has only the prefix's last window. No image spans two segments, so none reaches into the prefix.
    """
    start, longest = segments[0].start, max(segment.length for segment in segments)
    has_images = pattern.whole_images and images is not None
    if not has_images and (pattern.window is None or start + longest <= pattern.window):
        return None
    prefix = min(start, pattern.window or start)
    places = torch.arange(prefix + longest, device=like.device)
    same_image = None
    if pattern.whole_images and images is not None:
        images = pad(images, (prefix, 0))
        same_image = (images[:, prefix:, None] == images[:, None, :]) & (images[:, None, :] > 0)
    allowed = pattern.allows((places[prefix:, None] - places)[None], same_image)
    return like.new_full(allowed.shape, -math.inf).masked_fill_(allowed, 0)[:, None]
