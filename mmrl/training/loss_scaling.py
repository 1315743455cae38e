"""Keeps small gradients from vanishing in float16 (Micikevicius et al. 2018, Mixed Precision Training)."""

from dataclasses import dataclass

_FIRST_SCALE, _LARGEST_SCALE = 2.0**16, 2.0**24
_BACKOFF = 4  # each overflow costs an update's passes
_GROWTH_INTERVAL = 100  # updates. A run of RL has far fewer than one of pretraining


@dataclass(frozen=True)
class LossScale:
    """The power of two that multiplies the loss, and divides the gradient again before it is applied.

    torch's `GradScaler` drops an update that overflows, and cannot reach the gradients that DeepSpeed holds. Rollouts
    are too expensive to drop, so the learner repeats such an update at a lower scale.
    """

    value: float = _FIRST_SCALE
    clean_updates: int = 0  # since it last changed

    def after_update(self) -> "LossScale":
        if self.clean_updates + 1 < _GROWTH_INTERVAL:
            return LossScale(self.value, self.clean_updates + 1)
        return LossScale(min(2 * self.value, _LARGEST_SCALE))

    def after_overflow(self) -> "LossScale | None":
        """The lower scale to try, or None if the gradient overflowed with no scaling at all."""
        return LossScale(max(self.value / _BACKOFF, 1.0)) if self.value > 1 else None
