"""Intervals and estimators for evaluation. Tasks are taken as independent."""

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean, stdev, variance
from typing import Any

from scipy.special import stdtrit

from mmrl.runs.changes import Change

_UPPER = 0.975


def interval(scores: Sequence[float]) -> tuple[float, float]:
    """A 95% interval for the mean: Wilson's for scores of 0 and 1, Student's for any others."""
    if not set(scores) <= {0.0, 1.0}:
        low, high = student_interval(scores)
        return (max(low, 0.0), min(high, 1.0)) if min(scores) >= 0 and max(scores) <= 1 else (low, high)
    count, mean, z = len(scores), fmean(scores), NormalDist().inv_cdf(_UPPER)
    centre = (mean + z**2 / (2 * count)) / (1 + z**2 / count)
    spread = z * math.sqrt(mean * (1 - mean) / count + z**2 / (4 * count**2)) / (1 + z**2 / count)
    return max(0.0, min(mean, centre - spread)), min(1.0, max(mean, centre + spread))


def student_interval(values: Sequence[float]) -> tuple[float, float]:
    """A single value has no spread to go by, and gives an interval of no width."""
    count, mean = len(values), fmean(values)
    spread = float(stdtrit(count - 1, _UPPER)) * stdev(values) / math.sqrt(count) if count > 1 else 0.0
    return mean - spread, mean + spread


def mean_gain(changes: Sequence[Change]) -> dict[str, Any] | None:
    """With its paired 95% interval. Scores from 0 to 1 cannot change by more than 1."""
    if len(changes) < 2:
        return None
    gains = [change.gain for change in changes]
    low, high = student_interval(gains)
    if all(0 <= row["score"] <= 1 for change in changes for row in (change.before, change.after)):
        low, high = max(low, -1.0), min(high, 1.0)
    return {"score": fmean(gains), "interval": [low, high], "count": len(gains)}


def welch_interval(first: Sequence[float], second: Sequence[float]) -> tuple[float, float]:
    """A 95% interval for the first mean less the second. Each needs two values or more."""
    gap, errors = fmean(first) - fmean(second), [(variance(own) / len(own), len(own) - 1) for own in (first, second)]
    if not (total := sum(error for error, _ in errors)):
        return gap, gap
    freedom = total**2 / sum(error**2 / degrees for error, degrees in errors)
    spread = float(stdtrit(freedom, _UPPER)) * math.sqrt(total)
    return gap - spread, gap + spread


def pass_at_k(samples: int, successes: int, k: int) -> float:
    """The chance that k of the samples, drawn without replacement, hold a success."""
    return 1 - math.comb(samples - successes, k) / math.comb(samples, k)
