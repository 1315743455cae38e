"""The limits with which a vLLM server of an export fits the GPUs that trained it."""

import math
from dataclasses import dataclass
from typing import Any

import torch

from mmrl.models.sizes import BATCHED_TOKENS, GIB, CacheSize, working_bytes

_USABLE_SHARE = 0.9  # of a card
_REQUESTS = (256, 128, 64, 32, 16, 8)  # at once. vLLM's own default is 256 to 1,024
_GPUS = (1, 2, 4, 8)  # of one machine
# vLLM tries the tower on the largest video that the processor takes: for Qwen3-VL, 12,288 tokens of four patches.
_TRIED_PATCHES = 49_152


@dataclass(frozen=True)
class ServerSize:
    """A server's limits, and the bytes that it then needs on each GPU."""

    requests: int
    gpus: int
    needed: int
    offloaded_gib: int = 0  # of each GPU's weights, which stay on the host

    @property
    def flags(self) -> list[str]:
        flags = ["--max-num-seqs", str(self.requests)]
        flags += ["--tensor-parallel-size", str(self.gpus)] if self.gpus > 1 else []
        return flags + (["--cpu-offload-gb", str(self.offloaded_gib)] if self.offloaded_gib else [])


def server_bytes(
    model_config: Any, weights: int, dtype: torch.dtype, max_tokens: int, requests: int, gpus: int = 1
) -> int:
    """The least memory in which vLLM starts: the `weights`, one sequence of `max_tokens`, and requests' state."""
    cache = CacheSize.of(model_config, dtype)
    held = weights * dtype.itemsize + cache.sequence_bytes(max_tokens, BATCHED_TOKENS) + requests * cache.state_bytes
    return held // gpus + working_bytes(model_config, dtype, requests) + _tower_bytes(model_config, dtype)


def fit_server(
    model_config: Any, weights: int, dtype: torch.dtype, max_tokens: int, card: int, most_gpus: int
) -> ServerSize:
    """Fits a server on the fewest cards of `card` bytes, with the most requests. Failing that, it offloads."""
    heads, room = model_config.get_text_config().num_attention_heads, int(_USABLE_SHARE * card)
    for gpus in (count for count in _GPUS if count <= most_gpus and heads % count == 0):
        for requests in _REQUESTS:
            if (needed := server_bytes(model_config, weights, dtype, max_tokens, requests, gpus)) <= room:
                return ServerSize(requests, gpus, needed)
    offloaded = math.ceil((needed - room) / GIB)
    return ServerSize(requests, gpus, needed - offloaded * GIB, offloaded)


def _tower_bytes(model_config: Any, dtype: torch.dtype) -> int:
    """The vision encoder's peak activations: an MLP's two wide tensors, beside a few of its own width."""
    vision = getattr(model_config, "vision_config", None)
    width = getattr(vision, "embed_dim", None) or getattr(vision, "hidden_size", 0)
    wide = getattr(vision, "intermediate_size", None) or 4 * width
    return int(_TRIED_PATCHES * (2 * wide + 8 * width) * dtype.itemsize)
