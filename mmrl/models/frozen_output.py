"""Log-probs of chosen tokens under a frozen output layer, with their gradient, from one pass over the vocabulary.

The softmax is accumulated a slice at a time (Milakov and Gimelshein 2018), and no logit is saved or made twice.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

_NEVER = -1e30  # a logit in place of minus infinity, so that a slice of banned tokens still has a softmax


def chosen_log_probs(
    layer: Any, hidden: Tensor, tokens: Tensor, temperatures: Tensor, bans: Tensor, kinds: Tensor, width: int
) -> Tensor:
    """Log-probs [T] of `tokens` [T] from states [T, hidden], in slices of `width` tokens of the vocabulary.

    Logits are divided by `temperatures` [T, 1]. Then the row of `bans` [kinds, vocabulary] that `kinds` [T] names is
    added, which holds 0 or minus infinity.
    """
    with torch.no_grad():
        tokens, bans = tokens[:, None], bans.clamp(min=_NEVER)
        # The chosen token is kept apart from its rivals, or the gradient of a near-certain one would be all rounding.
        chosen, rivals = torch.zeros_like(temperatures), torch.full_like(temperatures, _NEVER)  # logit; log-sum-exp
        mean = torch.zeros_like(hidden, dtype=torch.float32)  # of the rivals' weights, by their probabilities
        for start in range(0, len(layer.weight), width):
            columns = slice(start, start + width)
            weight, bias = layer.weight[columns], None if layer.bias is None else layer.bias[columns]
            logits = bans[:, columns].index_select(0, kinds)
            logits.addcdiv_(functional.linear(hidden, weight, bias).float(), temperatures)
            place = (tokens - start).clamp_(0, len(weight) - 1)
            is_here, found = place == tokens - start, logits.gather(1, place)
            chosen = torch.where(is_here, found, chosen)
            probabilities = logits.scatter_(1, place, found.masked_fill(is_here, _NEVER)).softmax(-1)
            total = logits.amax(-1, keepdim=True) - probabilities.amax(-1, keepdim=True).log()
            del logits
            if hidden.requires_grad:
                mean.lerp_((probabilities @ weight).float(), (total - rivals).sigmoid())
            rivals = torch.logaddexp(rivals, total)
        log_probs = functional.logsigmoid(chosen - rivals).masked_fill(chosen <= _NEVER, -math.inf)
        if not hidden.requires_grad:
            return log_probs[:, 0]
        slopes: Tensor = (layer.weight.index_select(0, tokens[:, 0]) - mean) * (-log_probs.expm1() / temperatures)
    return log_probs[:, 0] + ((hidden - hidden.detach()).float() * slopes).sum(-1)
