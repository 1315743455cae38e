"""Pairs the predictions of two evaluations, to show which tasks training fixed and which it broke."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from mmrl.types import Ending

Prediction = Mapping[str, Any]
EXAMPLES = 8  # of each kind are pictured and shown


class PredictionPair(NamedTuple):
    """One task's predictions before and after training, with their lines in their files."""

    before_line: int
    after_line: int
    before: Prediction
    after: Prediction

    @property
    def gain(self) -> float:
        return float(self.after["score"] - self.before["score"])


def paired(before: Sequence[Prediction], after: Sequence[Prediction]) -> list[PredictionPair]:
    """Pairs the predictions of the tasks that both evaluations scored."""
    lines = {row["id"]: line for line, row in enumerate(before) if row["score"] is not None}
    return [
        PredictionPair(lines[row["id"]], line, before[lines[row["id"]]], row)
        for line, row in enumerate(after)
        if row["id"] in lines and row["score"] is not None
    ]


def by_kind(changes: Sequence[PredictionPair]) -> dict[str, list[PredictionPair]]:
    """The fixed, broken and unsolved tasks, each with the largest changes first."""
    ranked = sorted(changes, key=lambda change: -abs(change.gain))
    return {
        "fixed": [change for change in ranked if change.gain > 0],
        "broken": [change for change in ranked if change.gain < 0],
        "unsolved": [change for change in ranked if not change.gain and change.after["ending"] != Ending.SUCCESS],
    }
