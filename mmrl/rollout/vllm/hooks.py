"""Patches that run in vLLM's workers, so that they use the trainer's weights, features, positions and sampling."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mmrl.rollout.vllm.messages import Distribution

_BELOW = 50.0  # a token that is so much less likely is never drawn, and changes no sum


def load(worker: Any, weights: Mapping[str, Tensor]) -> None:
    """Loads `weights`, laid out as in transformers' memory, where some checkpoints have their experts transposed."""
    if any(getattr(layer, "is_fused_checkpoint_transposed", False) for layer in worker.get_model().modules()):
        weights = {name: own.mT if ".experts." in name and own.ndim == 3 else own for name, own in weights.items()}
    worker.synchronize_device()  # the trainer writes them, and reuses their memory, on another CUDA stream
    worker.reload_weights(list(weights.items()))
    worker.synchronize_device()


def patch_model(worker: Any, distribution: Distribution) -> None:
    """Makes banned tokens and temperature part of the model, whose raw log-probs are then mmrl's, from before top-p.

    vLLM itself reports log-probs from before all of its sampling settings or after all, and mmrl's lie between.
    """
    model, lists = worker.get_model(), (distribution.banned, distribution.stops)
    banned, stops = (torch.tensor(ids, dtype=torch.long, device=worker.device) for ids in lists)
    model.compute_logits = partial(_logits, model, distribution, banned, stops)
    model.embed_multimodal = _features
    model._suppress_token_ids = None  # Gemma 4 takes them from the checkpoint, which has no say in sampling
    if hasattr(model, "get_mrope_input_positions"):
        model.get_mrope_input_positions = _positions


def carrier_token(distribution: Distribution) -> int:
    """A banned token whose logit is made to carry the probability of not stopping.

    Raw log-probs are from before `min_tokens` bans the stop tokens, and must be divided by that. One minus the stop
    tokens' own probability would lose all precision when the model is sure to stop.
    """
    return distribution.banned[0]


def given_no_stop(log_prob: float, carrier_log_prob: float) -> float:
    return log_prob - (carrier_log_prob + _BELOW)


def _logits(model: Any, distribution: Distribution, banned: Tensor, stops: Tensor, *states: Any) -> Tensor | None:
    raw: Tensor | None = type(model).compute_logits(model, *states)
    if raw is None:  # on a worker that does not sample
        return None
    logits = (raw.float() / distribution.temperature).index_fill_(-1, banned, -math.inf)
    if distribution.min_tokens:
        logits[:, carrier_token(distribution)] = logits.index_fill(-1, stops, -math.inf).logsumexp(-1) - _BELOW
    return logits


def _features(features: Sequence[Tensor], **_: Any) -> list[Tensor]:
    return list(features)


def _positions(tokens: Sequence[int], media: Sequence[Any]) -> tuple[Tensor, int]:
    """M-RoPE ids [3, tokens], and the offset of later ones. A resumed request has more tokens than its prompt."""
    given = media[0].data["positions"].data if media else torch.arange(1, device="cpu").expand(3, 1)
    ahead = int(given.max()) + 1 - given.shape[1]
    following = torch.arange(given.shape[1], len(tokens), device="cpu") + ahead
    return torch.cat([given, following.expand(3, -1)], dim=1), ahead
