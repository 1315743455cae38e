"""The verifier for spans of time, in seconds."""

from collections.abc import Mapping, Sequence
from typing import Any

from mmrl.rewards.parsing.times import read_interval
from mmrl.rewards.verifiers.labels import decoded, numbers_in, unusable
from mmrl.syntax.coordinates import write_values


def temporal_iou(response: str, answer: Any) -> float | None:
    """The intersection over union of the response's one span with the label. A reversed span scores 0."""
    label = interval_label(answer)
    said = read_interval(response)
    return None if said is None else span_iou(said, label)


def span_iou(a: Sequence[float], b: Sequence[float]) -> float:
    shared = min(a[1], b[1]) - max(a[0], b[0])
    return shared / (max(a[1], b[1]) - min(a[0], b[0])) if shared > 0 else 0.0


def write_interval(answer: Any) -> str:
    return write_values(interval_label(answer))


def interval_label(answer: Any) -> tuple[float, ...]:
    value = decoded(answer)
    if isinstance(value, Mapping):
        value = [value.get("start"), value.get("end")]
    times = numbers_in(value)
    if not times and isinstance(value, str | list | tuple):
        times = numbers_in(read_interval(str(value)))
    if len(times) != 2 or not 0 <= times[0] < times[1]:
        raise unusable("temporal_iou", answer, "[start, end] in seconds, with 0 <= start < end")
    return times
