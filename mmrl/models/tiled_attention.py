"""Causal attention on a CPU, as batched matrix products over tiles of queries.

torch's fused CPU kernel multiplies bfloat16 at a fraction of `bmm`'s speed, and cannot skip what a mask hides. Here a
tile meets only the keys up to its end, and only the sequences that reach it. As in FlashAttention (Dao et al. 2022),
the scores are not saved but made again in the backward pass.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mmrl.grouping import grouped

TILE = 96  # queries of one sequence, at most
KEYS_AT_ONCE = 8192  # of the sequences in a batch, each of which has a copy of its prefix's


class Span(NamedTuple):
    """The indices of a sequence's keys, and of its queries, which stand for its last tokens."""

    keys: Sequence[int]
    queries: Sequence[int]


class _Tile(NamedTuple):
    rows: int  # the batch's first sequences, which are its longest
    queries: int  # of each, with padding
    keys: int  # that the last of them sees


class _Batch(NamedTuple):
    keys: Tensor  # [sequences, longest]: indices, padded with 0, which causality hides from every real query
    tiles: list[_Tile]


class _Order(NamedTuple):
    """Maps between the rows of [tokens x heads, head size] and those of all tiles, one after another."""

    tiled: Tensor  # for each of the tiles' rows, the one that it copies
    untiled: Tensor  # the inverse
    padding: Tensor  # the tiles' rows that stand for no token


class TiledAttention:
    """Attends each span's queries to its keys. Every query of the row must be in exactly one span."""

    def __init__(self, spans: Sequence[Span]) -> None:
        self.batches: list[_Batch] = []
        self._queries: list[Tensor] = []  # [rows, queries] for each tile, with -1 for padding
        self._orders: dict[int, _Order] = {}  # by the number of heads
        for prefix, own in grouped(spans, lambda span: len(span.keys) - len(span.queries)).items():
            own.sort(key=lambda span: -len(span.keys))
            while own:
                count = max(1, KEYS_AT_ONCE // len(own[0].keys))
                self._add_batch(own[:count], prefix)
                del own[:count]

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """Takes and gives [1, heads, tokens, head size]. Keys and values may have fewer heads."""
        by_token = (states.squeeze(0).transpose(0, 1).contiguous() for states in (query, key, value))
        with torch.autocast("cpu", enabled=False):
            output: Tensor = _Attend.apply(self, scale, *by_token)
        return output.transpose(0, 1)[None]

    def _add_batch(self, spans: Sequence[Span], prefix: int) -> None:
        longest, tiles = len(spans[0].queries), []
        queries, end = _padded([span.queries for span in spans], -1), 0
        for piece in queries.tensor_split(math.ceil(longest / TILE), dim=1):
            rows, end = sum(len(span.queries) > end for span in spans), end + piece.shape[1]
            tiles.append(_Tile(rows, piece.shape[1], prefix + end))
            self._queries.append(piece[:rows])
        self.batches.append(_Batch(_padded([span.keys for span in spans], 0), tiles))

    def order(self, heads: int) -> _Order:
        if heads not in self._orders:
            tiled = torch.cat([_by_head(queries, heads) for queries in self._queries])
            padding = (tiled < 0).nonzero()[:, 0]
            self._orders[heads] = _Order(tiled.clamp(min=0), tiled.argsort()[len(padding) :], padding)
        return self._orders[heads]


class _Attend(torch.autograd.Function):
    """Its tensors are [tokens, heads, head size]. A tile's are [rows x key heads, queries of a key head, head size]."""

    @staticmethod
    def forward(ctx: Any, plan: TiledAttention, scale: float, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        order = plan.order(query.shape[1])
        queries = query.flatten(0, 1).index_select(0, order.tiled)
        outputs, offsets = queries.new_empty(len(queries), value.shape[2]), queries.new_zeros(len(queries), 1)
        pieces = _pieces(plan, query.shape[1], key.shape[1], queries, outputs, offsets)
        for batch in plan.batches:
            keys, values = _gathered(key, batch), _gathered(value, batch)
            for tile, (own, output, offset) in zip(batch.tiles, pieces, strict=False):
                seen = _seen(keys, tile).contiguous()
                if query.dtype != torch.float32:
                    # Scores can be in the hundreds, where 16 bits would round away their differences. A product
                    # adds its offset before it rounds, so a second one is exact for the scores near the highest.
                    torch.neg(_scores(tile, own, seen, offset, scale).amax(-1, keepdim=True), out=offset)
                torch.bmm(_scores(tile, own, seen, offset, scale).softmax(-1), _seen(values, tile), out=output)
        ctx.plan, ctx.scale = plan, scale
        ctx.save_for_backward(query, key, value, offsets)
        return outputs.index_select(0, order.untiled).view(*query.shape[:2], -1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (query, key, value, offsets), plan, scale = ctx.saved_tensors, ctx.plan, ctx.scale
        order = plan.order(query.shape[1])
        queries, grads = (own.flatten(0, 1).index_select(0, order.tiled) for own in (query, grad))
        grads.index_fill_(0, order.padding, 0)
        query_grads = torch.empty_like(queries)
        # A prefix's gradient is a sum of many, so it is added up in float32.
        key_grad, value_grad = (torch.zeros_like(own, dtype=torch.float32) for own in (key, value))
        pieces = _pieces(plan, query.shape[1], key.shape[1], queries, grads, offsets, query_grads)
        for batch in plan.batches:
            keys, values = _gathered(key, batch), _gathered(value, batch)
            key_grads, value_grads = (torch.zeros_like(own, dtype=torch.float32) for own in (keys, values))
            for tile, (own, own_grad, offset, query_grad) in zip(batch.tiles, pieces, strict=False):
                seen = _seen(keys, tile).contiguous()
                weights = _scores(tile, own, seen, offset, scale).softmax(-1)
                _seen(value_grads, tile).add_((weights.mT @ own_grad).float())
                weight_grads = own_grad @ _seen(values, tile).mT
                score_grads = torch.ops.aten._softmax_backward_data(weight_grads, weights, -1, weights.dtype)
                query_grad.baddbmm_(score_grads, seen, beta=0, alpha=scale)
                _seen(key_grads, tile).add_((score_grads.mT @ own).float(), alpha=scale)
            for total, own in ((key_grad, key_grads), (value_grad, value_grads)):
                total.flatten(0, 1).index_add_(0, _by_head(batch.keys, key.shape[1]), own.flatten(0, 2))
        return None, None, query_grads.index_select(0, order.untiled).view_as(query), key_grad, value_grad


def _scores(tile: _Tile, queries: Tensor, keys: Tensor, offset: Tensor, scale: float) -> Tensor:
    scores = torch.baddbmm(offset, queries, keys.mT, alpha=scale)
    future = scores.new_full((tile.queries, tile.queries), -math.inf).triu_(1)
    scores.view(-1, tile.queries, tile.keys)[..., -tile.queries :].add_(future)
    return scores


def _pieces(plan: TiledAttention, heads: int, key_heads: int, *tiled: Tensor) -> Iterator[list[Tensor]]:
    """Each tile's views of these tensors."""
    tiles = [tile for batch in plan.batches for tile in batch.tiles]
    sizes = [tile.rows * heads * tile.queries for tile in tiles]
    for tile, *pieces in zip(tiles, *(own.split_with_sizes(sizes) for own in tiled), strict=True):
        yield [piece.view(tile.rows * key_heads, -1, piece.shape[1]) for piece in pieces]


def _gathered(states: Tensor, batch: _Batch) -> Tensor:
    """Keys or values by sequence: [sequences, key heads, longest, head size]."""
    rows = states.flatten(0, 1).index_select(0, _by_head(batch.keys, states.shape[1]))
    return rows.view(len(batch.keys), states.shape[1], -1, states.shape[2])


def _seen(gathered: Tensor, tile: _Tile) -> Tensor:
    """A view of what the tile attends to."""
    return gathered.flatten(0, 1)[: tile.rows * gathered.shape[1], : tile.keys]


def _by_head(tokens: Tensor, heads: int) -> Tensor:
    """For tokens [rows, count], their rows in [tokens x heads, head size], ordered by row, head and token."""
    return (tokens[:, None] * heads + torch.arange(heads, device="cpu")[:, None]).flatten()


def _padded(rows: Sequence[Sequence[int]], padding: int) -> Tensor:
    """The rows as one tensor. The first is the longest."""
    return torch.tensor([[*row, *[padding] * (len(rows[0]) - len(row))] for row in rows], device="cpu")
