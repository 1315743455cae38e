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


def is_solved(record: Prediction) -> bool:
    """A right answer is solved also if it was cut off."""
    return bool(record.get("solved") or record["ending"] == Ending.SUCCESS)


def by_kind(changes: Sequence[PredictionPair]) -> dict[str, list[PredictionPair]]:
    """The tasks that were fixed or broken, whose score alone rose or fell, and that are as unsolved as before.

    Each kind has its largest changes first.
    """
    kinds: dict[str, list[PredictionPair]] = {kind: [] for kind in ("fixed", "broken", "better", "worse", "unsolved")}
    for change in sorted(changes, key=lambda change: -abs(change.gain)):
        if (solved := is_solved(change.after)) != is_solved(change.before):
            kinds["fixed" if solved else "broken"].append(change)
        elif change.gain or not solved:
            kinds["better" if change.gain > 0 else "worse" if change.gain else "unsolved"].append(change)
    return {kind: own for kind, own in kinds.items() if own or kind not in ("better", "worse")}
