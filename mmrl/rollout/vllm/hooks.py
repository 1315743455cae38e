"""Runs in vLLM's workers, and has their model take features, positions and the distribution from the trainer."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mmrl.rollout.vllm.messages import Distribution

_BELOW = 50.0  # a token that is so much less likely is never drawn, and changes no sum


def adopt(model: Any, distribution: Distribution) -> None:
    """vLLM reports log-probs from before all of its sampling settings or after all, and mmrl's lie between.

    So bans and temperature become part of the model, and vLLM reports its raw log-probs, from before top-p.
    """
    device = next(model.parameters()).device
    banned, stops = (torch.tensor(ids, device=device) for ids in (distribution.banned, distribution.stops))
    model.compute_logits = partial(_logits, model, distribution, banned, stops)
    model.embed_multimodal = _features
    if hasattr(model, "get_mrope_input_positions"):
        model.get_mrope_input_positions = _positions


def gauge(distribution: Distribution) -> int:
    """A banned token that tells how likely it is not to stop.

    Raw log-probs are from before `min_tokens` bans the stop tokens, and must be divided by that. One minus the stop
    tokens' own probability would lose all precision when the model is sure to stop.
    """
    return distribution.banned[0]


def given_no_stop(log_prob: float, gauge_log_prob: float) -> float:
    return log_prob - (gauge_log_prob + _BELOW)


def _logits(model: Any, distribution: Distribution, banned: Tensor, stops: Tensor, *states: Any) -> Tensor | None:
    raw: Tensor | None = type(model).compute_logits(model, *states)
    if raw is None:  # on a worker that does not sample
        return None
    logits = (raw.float() / distribution.temperature).index_fill_(-1, banned, -math.inf)
    if distribution.min_tokens:
        logits[:, gauge(distribution)] = logits.index_fill(-1, stops, -math.inf).logsumexp(-1) - _BELOW
    return logits


def _features(features: Sequence[Tensor], **_: Any) -> list[Tensor]:
    return list(features)


def _positions(tokens: Sequence[int], media: Sequence[Any]) -> tuple[Tensor, int]:
    """[3, tokens], and how far later positions are ahead of their index. A resumed request has more than its prompt."""
    given = media[0].data["positions"].data if media else torch.arange(1, device="cpu").expand(3, 1)
    ahead = int(given.max()) + 1 - given.shape[1]
    following = torch.arange(given.shape[1], len(tokens), device="cpu") + ahead
    return torch.cat([given, following.expand(3, -1)], dim=1), ahead
