"""Verifiers for answers that are one number."""

import math
from numbers import Number, Real
from typing import Any

from mmrl.rewards.parsing.commitment import answer_span
from mmrl.rewards.parsing.numerals import parse_numeral, read_number
from mmrl.rewards.verifiers.labels import unusable
from mmrl.rewards.verifiers.text import label_spans


def number(response: str, answer: Any, *, tolerance: float | None = None) -> float | None:
    """Whether the one number that the response states is within `tolerance`, a share of the label.

    By default only rounding error is tolerated, so whole numbers must be equal.
    """
    label, share = _label(answer), _share(tolerance, default=1e-9)
    # Of a long label, even a billionth would reach the next whole number.
    margin = min(share * abs(label), 0.1 if tolerance is None else math.inf)
    value = read_number(response)
    return None if value is None else float(abs(value - label) <= margin)


def write_number(answer: Any) -> str:
    _label(answer)
    return str(answer).strip().removesuffix(".0") if isinstance(answer, float) else str(answer).strip()


def relaxed_accuracy(response: str, answer: Any, *, tolerance: float | None = None) -> float | None:
    """ChartQA's metric: numbers within 5%, and anything else (the label 0 too) as lower-case text.

    As in the benchmark, a trailing % divides by 100, and commas and units make an answer text.
    """
    labels, share = label_spans("relaxed", answer).values(), _share(tolerance, default=0.05)
    if (span := answer_span(response)) is None:
        return None
    if answer == 0 and not isinstance(answer, bool) and span == "0":  # a table turns 0 into 0.0
        return 1.0
    return float(any(_is_near(span, label, share) for label in labels))


def _is_near(said: str, label: str, share: float) -> bool:
    value, target = _chart_value(said), _chart_value(label)
    if value is None or not target:
        return said.lower() == label.lower()
    return abs(value - target) / abs(target) <= share


def _chart_value(text: str) -> float | None:
    try:
        value = float(text.rstrip("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        return None
    return value if math.isfinite(value) else None


def _label(answer: Any) -> float:
    if not isinstance(answer, str | Number) or (value := parse_numeral(str(answer))) is None:
        raise unusable("number", answer, "one finite number, such as 7 or '3/4'")
    return value


def _share(tolerance: Any, default: float) -> float:
    if tolerance is None:
        return default
    if isinstance(tolerance, bool) or not isinstance(tolerance, Real) or not 0 <= float(tolerance) < math.inf:
        raise ValueError(f"tolerance is {tolerance!r}. Give a share of the label, such as 0.05 for 5%.")
    return float(tolerance)
