"""Early stopping, by the scores on the validation tasks."""

from collections.abc import Mapping


def has_stalled(scores: Mapping[int, float], since: int, patience: int) -> bool:
    """Whether the last `patience` scores, which are by step, did no better than an earlier one from step `since` on.

    A run that has scored nothing yet goes on, since a hard task can stay at 0 for long before it rises.
    """
    counted = [score for step, score in sorted(scores.items()) if step >= since]
    earlier, latest = counted[:-patience], counted[-patience:]
    return bool(earlier) and any(counted) and max(latest) <= max(earlier)
