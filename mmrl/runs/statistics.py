"""Intervals and estimators for evaluation. Tasks of one unit are not independent, so intervals count units."""

import math
import warnings
from collections import Counter
from collections.abc import Collection, Hashable, Sequence
from statistics import NormalDist, fmean
from typing import Any

from mmrl.runs.changes import Prediction, PredictionPair

Units = Sequence[Hashable] | None  # one for each value. Without them, each value is a unit of its own

_UPPER = 0.975
_TURNING_WRONG = 0.1
_LEAST_CHANGED = 6  # units. Fewer all go one way by chance more than 2.5% of the time


def estimate(rows: Sequence[Prediction]) -> dict[str, Any] | None:
    """The mean score with its interval, the numbers of tasks and units in it, and the number lost to faults."""
    if not (scored := [row for row in rows if row["score"] is not None]):
        return None
    scores, units = [row["score"] for row in scored], list(map(_unit, scored))
    counts = {"count": len(scores), "units": len(set(units)), "lost": sum(bool(row.get("fault")) for row in rows)}
    return {"score": fmean(scores), "interval": list(interval(scores, units)), **counts}


def interval(scores: Sequence[float], units: Units = None) -> tuple[float, float]:
    """A 95% interval for the mean: Wilson's for scores of 0 and 1, Student's for any others.

    Wilson's is over Kish's effective number of units, as if each unit were right or wrong as a whole.
    That number is seldom whole, as `scipy.stats.binomtest` would need.
    """
    sizes = Counter(units or range(len(scores))).values()
    if not set(scores) <= {0.0, 1.0}:
        low, high = student_interval(scores, units)
        if min(scores) < 0 or max(scores) > 1:
            return low, high
        return (max(low, 0.0), min(high, 1.0)) if len(sizes) > 1 else (0.0, 1.0)
    count, mean, z = _effective_units(sizes), fmean(scores), NormalDist().inv_cdf(_UPPER)
    centre = (mean + z**2 / (2 * count)) / (1 + z**2 / count)
    spread = z * math.sqrt(mean * (1 - mean) / count + z**2 / (4 * count**2)) / (1 + z**2 / count)
    return max(0.0, min(mean, centre - spread)), min(1.0, max(mean, centre + spread))


def student_interval(values: Sequence[float], units: Units = None) -> tuple[float, float]:
    """Student's 95% interval, with the jackknife's standard error over units. One unit gives it no width."""
    from scipy import stats  # slow to import, and most commands need no interval

    mean, total, groups = fmean(values), math.fsum(values), _by_unit(values, units)
    if (count := len(groups)) < 2:
        return mean, mean
    without_each = [(total - math.fsum(own)) / (len(values) - len(own)) for own in groups]
    error = math.sqrt((count - 1) / count * math.fsum((other - mean) ** 2 for other in without_each))
    spread = float(stats.t.ppf(_UPPER, count - 1)) * error
    return mean - spread, mean + spread


def mean_gain(changes: Sequence[PredictionPair]) -> dict[str, Any] | None:
    """The mean gain with its paired 95% interval, which holds 0 unless enough units changed for a sign test to tell."""
    if len(changes) < 2:
        return None
    gains, units = [change.gain for change in changes], [_unit(change.after) for change in changes]
    low, high = student_interval(gains, units)
    groups = _by_unit(gains, units)
    if sum(abs(math.fsum(own)) > 1e-9 for own in groups) < _LEAST_CHANGED:
        low, high = min(low, 0.0), max(high, 0.0)
    if all(0 <= row["score"] <= 1 for change in changes for row in (change.before, change.after)):
        low, high = max(low, -1.0), min(high, 1.0)  # such scores cannot change by more
    return {"score": fmean(gains), "interval": [low, high], "count": len(gains), "units": len(groups)}


def smallest_clear_gain(units: Sequence[Hashable]) -> dict[str, float] | None:
    """The least gain in a score of 0 or 1 that these tasks, given by their units, can show. None if none can be clear.

    `at_best` is where no answer turns wrong, and `typical` where a tenth of them do. Units count by Kish's number.
    """
    from scipy import stats

    sizes = Counter(units).values()
    if len(sizes) < _LEAST_CHANGED:
        return None
    k = float(stats.t.ppf(_UPPER, len(sizes) - 1)) ** 2 / max(_effective_units(sizes) - 1, 1)
    # A gain g is clear once g² > k (g + 2w - g²), where the share w turns wrong.
    typical = (k + math.sqrt(k**2 + 8 * k * (1 + k) * _TURNING_WRONG)) / (2 * (1 + k))
    at_best = _LEAST_CHANGED / len(sizes)
    return {"at_best": at_best, "typical": max(typical, at_best)}


def is_collapse(gain: Prediction, before: float) -> bool:
    """Whether a score is clearly below the `before` that it started at, or has lost 3/4 of it and at least 0.5.

    The second holds on however few tasks, where no interval could be clear.
    """
    return bool(gain["interval"][1] < 0 or (before > 0 and -gain["score"] >= max(0.5, 0.75 * before)))


def _effective_units(sizes: Collection[int]) -> float:
    """Kish's effective number of units of these sizes."""
    return sum(sizes) ** 2 / sum(size**2 for size in sizes)


def _unit(row: Prediction) -> str:
    return str(row.get("unit") or row["id"])


def _by_unit(values: Sequence[float], units: Units) -> list[list[float]]:
    groups: dict[Hashable, list[float]] = {}
    for unit, value in zip(units or range(len(values)), values, strict=True):
        groups.setdefault(unit, []).append(value)
    return list(groups.values())


def welch_interval(first: Sequence[float], second: Sequence[float]) -> tuple[float, float]:
    """Welch's 95% interval for the first mean less the second. Each needs two values or more."""
    from scipy import stats

    if len(set(first)) == len(set(second)) == 1:  # without any spread, the degrees of freedom are 0 / 0
        return first[0] - second[0], first[0] - second[0]
    with warnings.catch_warnings(action="ignore"):  # scipy warns of a sample whose values are all equal
        low, high = stats.ttest_ind(first, second, equal_var=False).confidence_interval()
    return float(low), float(high)


def pass_at_k(samples: int, successes: int, k: int) -> float:
    """The chance that k of the samples, drawn without replacement, hold a success."""
    return 1 - math.comb(samples - successes, k) / math.comb(samples, k)
