"""Losses for each token.

Tensors hold the action tokens of several samples end to end, shape [T]. There is no padding to mask.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

MAX_LOG_RATIO = 20.0
MAX_KL = 10.0
Result = TypeVar("Result")


@dataclass(frozen=True)
class TokenBatch:
    """Fields that may be None are filled in for the built-in terms that ask for them. The rest is public."""

    log_probs: Tensor
    old_log_probs: Tensor  # from before this step's first update; the sampler's, for a replayed sample
    advantages: Tensor
    lengths: Tensor  # [samples]
    reference_log_probs: Tensor | None = None
    entropies: Tensor | None = None
    values: Tensor | None = None  # of each token's context
    old_values: Tensor | None = None
    returns: Tensor | None = None
    moves: Tensor | None = None  # [samples]: how many each has, all equally long. Text is one
    sampler_log_probs: Tensor | None = None

    @property
    def log_ratios(self) -> Tensor:
        return (self.log_probs - self.old_log_probs).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)

    @property
    def reference_log_ratios(self) -> Tensor:
        assert self.reference_log_probs is not None
        return self.log_probs - self.reference_log_probs

    def sum_by_sample(self, by_token: Tensor) -> Tensor:
        """[T] to [samples]."""
        samples = torch.arange(len(self.lengths), device=by_token.device)
        return by_token.new_zeros(len(samples)).index_add(0, self.to_tokens(samples), by_token)

    def to_tokens(self, by_sample: Tensor) -> Tensor:
        """[samples] to [T]."""
        return by_sample.repeat_interleave(self.lengths, output_size=len(self.log_probs))


TokenLoss = Callable[[TokenBatch], Tensor]


# Policy losses


def with_ratio(function: Callable[..., Result], level: Literal["token", "action", "chunk"]) -> Callable[..., Result]:
    """RLinf-VLA's granularities: each token takes the ratio of its whole move, or of its whole sample."""

    def coarser(inputs: TokenBatch, **arguments: Any) -> Result:
        units = inputs
        if level == "action" and inputs.moves is not None:
            units = replace(inputs, lengths=(inputs.lengths // inputs.moves).repeat_interleave(inputs.moves))
        names = [
            name for name in ("log_probs", "old_log_probs", "sampler_log_probs") if getattr(inputs, name) is not None
        ]
        sums: dict[str, Any] = {name: units.to_tokens(units.sum_by_sample(getattr(inputs, name))) for name in names}
        return function(replace(inputs, **sums), **arguments)

    return function if level == "token" else coarser


def corrected(loss: Callable[..., Tensor], how: str, cap: float) -> Callable[..., Tensor]:
    """Weighs each token by how much likelier the trainer, before this step, finds it than its sampler did.

    Truncated importance sampling caps the weight. AReaL's decoupled loss drops the tokens that are past the cap.
    """

    def weighted(inputs: TokenBatch, **arguments: Any) -> Tensor:
        assert inputs.sampler_log_probs is not None
        weights = (inputs.old_log_probs - inputs.sampler_log_probs).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO).exp()
        weights = weights.clamp(max=cap) if how == "truncated" else weights.masked_fill(weights > cap, 0)
        return weights * loss(inputs, **arguments)

    return loss if how == "none" else weighted


def clipped(inputs: TokenBatch, low: float, high: float, dual: float | None = None) -> Tensor:
    """PPO's pessimistic surrogate, with the ratio clipped to [low, high]."""
    losses = _pessimistic(inputs.log_ratios.exp(), inputs.advantages, low, high)
    return losses if dual is None else losses.minimum(dual * inputs.advantages.abs())


def gspo(inputs: TokenBatch, low: float, high: float) -> Tensor:
    """One ratio a response: the geometric mean of its tokens'."""
    mean = inputs.to_tokens(inputs.sum_by_sample(inputs.log_ratios) / inputs.lengths).detach()
    ratios = (mean + inputs.log_probs - inputs.log_probs.detach()).clamp(max=10).exp()
    return _pessimistic(ratios, inputs.advantages, low, high)


def cispo(inputs: TokenBatch, cap: float) -> Tensor:
    """Caps the ratio's value and not its gradient, so no token is silenced."""
    return -inputs.log_ratios.exp().clamp(max=cap).detach() * inputs.advantages * inputs.log_probs


def bapo_bounds(inputs: TokenBatch) -> dict[str, float]:
    """Clip bounds for a whole update, raised until its positive tokens weigh as much as its negative ones."""
    ratios, advantages = inputs.log_ratios.exp(), inputs.advantages
    bounds = [(low / 20, 1.2) for low in range(12, 17)] + [(0.8, high / 20) for high in range(25, 41)]
    for low, high in bounds:
        if advantages.clamp(min=0) @ ratios.clamp(max=high) >= -advantages.clamp(max=0) @ ratios.clamp(min=low):
            break
    return {"low": low, "high": high}


def clip_cov(inputs: TokenBatch, low: float, high: float, advantage: float, log_prob: float, least: float) -> Tensor:
    """SPEAR's entropy control: no loss for the few tokens that would make the policy surest fastest."""
    return clipped(inputs, low, high).masked_fill(_covariances(inputs, low, high, advantage, log_prob) > least, 0)


def covariance_bounds(inputs: TokenBatch, low: float, high: float) -> dict[str, float]:
    """A whole update's means, and the covariance that at most 2% of its tokens are above."""
    means = {"advantage": inputs.advantages.mean().item(), "log_prob": inputs.log_probs.mean().item()}
    ranked = _covariances(inputs, low, high, **means).sort(descending=True).values
    first_kept = ranked[int(0.02 * len(ranked))].item()
    return {**means, "least": max(1.0, first_kept + 1e-3)}  # the margin is for the rounding of another pass


def _covariances(inputs: TokenBatch, low: float, high: float, advantage: float, log_prob: float) -> Tensor:
    """Zero where the token is clipped already, or is an outlier."""
    ratios = inputs.log_ratios.detach().exp()
    values = (inputs.advantages - advantage) * (inputs.log_probs.detach() - log_prob)
    is_clipped = inputs.advantages * (ratios - ratios.clamp(low, high)) > 0
    return values.masked_fill(is_clipped | (values > 40), 0)


def _pessimistic(ratios: Tensor, advantages: Tensor, low: float, high: float) -> Tensor:
    return torch.maximum(-advantages * ratios, -advantages * ratios.clamp(low, high))


# Regularisers


def kl_k2(inputs: TokenBatch) -> Tensor:
    return inputs.reference_log_ratios**2 / 2


def kl_k3(inputs: TokenBatch) -> Tensor:
    log_ratios = inputs.reference_log_ratios.clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
    return (torch.expm1(-log_ratios) + log_ratios).clamp(max=MAX_KL)


def negative_entropy(inputs: TokenBatch) -> Tensor:
    assert inputs.entropies is not None
    return -inputs.entropies


def value_error(inputs: TokenBatch, clip: float) -> Tensor:
    values, old, returns = inputs.values, inputs.old_values, inputs.returns
    assert values is not None
    assert old is not None
    assert returns is not None
    return torch.maximum((values - returns) ** 2, (old + (values - old).clamp(-clip, clip) - returns) ** 2)


# Demonstrations and preferences. A pair is two samples in a row, the chosen one first.


def nll(inputs: TokenBatch) -> Tensor:
    return -inputs.log_probs


def dpo(inputs: TokenBatch, beta: float) -> Tensor:
    chosen, rejected = beta * inputs.sum_by_sample(inputs.reference_log_ratios).view(-1, 2).T
    return inputs.to_tokens(-logsigmoid(chosen - rejected).repeat_interleave(2))


def bco(inputs: TokenBatch, beta: float) -> Tensor:
    chosen, rejected = beta * inputs.sum_by_sample(inputs.reference_log_ratios).view(-1, 2).T
    return inputs.to_tokens((-logsigmoid(chosen) - logsigmoid(-rejected)).repeat_interleave(2))
