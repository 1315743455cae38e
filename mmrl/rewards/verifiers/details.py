"""RewardMap's part credit for the details of a structured answer (Feng et al. 2025), which is for training only."""

from collections.abc import Mapping
from typing import Any

from mmrl.rewards.verifiers.labels import check_amounts

USUAL_DETAIL = 0.5  # the paper's alpha


def read_weights(detail: float | None, weights: Any) -> dict[str, float] | None:
    """The details' weights by their names in lower case, or None if neither option asks for part credit."""
    if detail is None and weights is None:
        return None
    if not isinstance(weights, Mapping | None):
        raise ValueError(f"The option weights is {weights!r}. Give each detail's name and weight, as in {{total: 3}}.")
    named = {str(name).strip().casefold(): weight for name, weight in (weights or {}).items()}
    check_amounts(detail=detail or 0, **{f"weights.{name}": weight for name, weight in named.items()})
    return named


def with_details(is_right: bool, share: float, detail: float | None) -> float:
    """Correctness plus `detail` times the share of right details, scaled so that only a right answer scores 1."""
    detail = USUAL_DETAIL if detail is None else detail
    return 1.0 if is_right else detail * share / (1 + detail)
