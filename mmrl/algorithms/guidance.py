"""The formulas that decide how much RL leans on demonstrations, or on a reference model."""

import math
from collections.abc import Sequence
from statistics import fmean

from mmrl.types import Group

HINT_SHARES = (0.25, 0.5, 0.75)


def ahpo(group: Group) -> float:
    """Imitate only where fewer than two rollouts succeeded."""
    return float(group.solved < 2)


def decay(step: int, steps: int) -> float:
    """From 1 at the first step to 0 after `steps`."""
    return max(0.0, 1 - (step - 1) / steps)


def ramp(step: int, steps: int) -> float:
    """SPEAR's, from 0 to 1 along half a cosine."""
    return (1 - math.cos(math.pi * min(step / steps, 1))) / 2


def exploration_bonus(actions: int, each: float, step: int, steps: int) -> float:
    return min(1, each * actions) * (1 - ramp(step, steps))


def sasr_probability(norm: float, norm_after_warm_up: float) -> float:
    """The chance of an SFT step: high while its gradient stays large."""
    return norm / (norm + norm_after_warm_up) if norm else 0.0


def hint(solution: str, share: float) -> str:
    return solution[: round(share * len(solution))]


def care_bonuses(scores: Sequence[float], confidences: Sequence[float], weight: float) -> list[float]:
    """GRPO-CARE pays the good rollouts whose reasoning makes their answer at least as likely as the others' does."""
    capped = [min(confidence, 0.95) for confidence in confidences]
    good = [score > 0.1 and score >= fmean(scores) for score in scores]
    usual = fmean([confidence for confidence, is_good in zip(capped, good, strict=True) if is_good] or [0])
    rows = zip(scores, capped, good, strict=True)
    return [weight * score * (is_good and confidence >= usual - 0.01) for score, confidence, is_good in rows]
