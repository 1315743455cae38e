"""Attention in tiles, against torch's own on each sequence alone."""

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from mmrl.models import tiled_attention
from mmrl.models.tiled_attention import Span, TiledAttention
from tests.support.policies import relative_error

PROMPT = list(range(19))
ANSWERS = [list(range(start, end)) for start, end in ((19, 20), (20, 45), (45, 53), (53, 62))]
SPANS = [Span(PROMPT, PROMPT), *(Span(PROMPT + own, own) for own in ANSWERS), Span([*PROMPT, 19, 62], [62])]


def one_by_one(query, key, value, scale):
    outputs = []
    for keys, queries in SPANS:
        mask = torch.ones(len(queries), len(keys), dtype=torch.bool, device="cpu").tril(len(keys) - len(queries))
        own = query[:, :, queries], key[:, :, keys], value[:, :, keys]
        outputs.append(scaled_dot_product_attention(*own, mask, scale=scale, enable_gqa=True))
    return torch.cat(outputs, dim=2)


@pytest.mark.parametrize(("dtype", "shift", "tolerance"), [(torch.float32, 0, 1e-5), (torch.bfloat16, 8, 0.02)])
def test_outputs_and_gradients_match(monkeypatch, dtype, shift, tolerance):
    """The `shift` puts scores in the hundreds, as the biases of Qwen2's keys do."""
    monkeypatch.setattr(tiled_attention, "TILE", 8)
    monkeypatch.setattr(tiled_attention, "KEYS_AT_ONCE", 100)
    random = torch.Generator().manual_seed(0)
    query, key, value, grad = (torch.randn(1, heads, 63, 64, generator=random, device="cpu") for heads in (6, 2, 2, 6))
    query[..., 0], key[..., 0] = 8 * shift, 8 * shift
    results = []
    for attend, held_as in ((TiledAttention(SPANS), dtype), (one_by_one, torch.float64)):
        inputs = [own.to(dtype).to(held_as).requires_grad_() for own in (query, key, value)]
        output = attend(*inputs, 0.11)
        grads = torch.autograd.grad(output, inputs, grad.to(held_as))
        results.append([output, *(own[..., 1:] for own in grads)])
    for found, expected in zip(*results, strict=True):
        assert relative_error(found, expected) < tolerance
