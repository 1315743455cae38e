"""Checks that a task's boxes lie in its image, and its spans in its video."""

from collections.abc import Sequence
from contextlib import suppress

from mmrl.errors import InputError
from mmrl.modalities.video import video_span
from mmrl.rewards.scoring import Scorer
from mmrl.rewards.tool_use import evidence_of
from mmrl.rewards.verifiers import VERIFIERS
from mmrl.rewards.verifiers.temporal import interval_label
from mmrl.types import Span, Task

_BOX_SLACK = 0.02  # of the image's side: labelling tools let a box run a little over the edge
_SPAN_SLACK = 1.0  # and labellers round to whole seconds


def check_labels(task: Task, scorer: Scorer | None, sizes: Sequence[tuple[int, int]]) -> None:
    verifier = scorer.verifier(task) if scorer else VERIFIERS.get(task.verifier or "")
    labels: list[Sequence[float]] = []
    spans: list[Sequence[float]] = []
    with suppress(ValueError):  # a label that only the user's own reward reads
        labels += [item.box for item in verifier.shapes(task.answer)] if verifier and verifier.spatial else []
        spans += [interval_label(task.answer)] if verifier is VERIFIERS["temporal_iou"] else []
    if task.tools and (evidence := evidence_of(task)):
        (labels if len(evidence) == 4 else spans).append(evidence)
    if sizes:
        _check_boxes(labels, *sizes[0])
    for start, end in spans if len(task.videos) == 1 else ():
        _check_span(start, end, video_span(task.videos[0]))


def _check_boxes(boxes: Sequence[Sequence[float]], width: int, height: int) -> None:
    for box in boxes:
        shares = [value / side for value, side in zip(box, (width, height) * 2, strict=False)]
        if min(shares) < -_BOX_SLACK or max(shares) > 1 + _BOX_SLACK:
            raise InputError(
                f"the box [{', '.join(f'{value:g}' for value in box)}] lies outside its {width} x {height} image. "
                "Give [x1, y1, x2, y2] in pixels of the upright image."
            )
    if boxes and min(width, height) > 4 and max(map(max, boxes)) <= 1:
        raise InputError(f"its boxes run from 0 to 1. Give them in pixels of the {width} x {height} image.")


def _check_span(start: float, end: float, shown: Span) -> None:
    if start < shown[0] - _SPAN_SLACK or end > shown[1] + _SPAN_SLACK or start >= shown[1] or end <= shown[0]:
        raise InputError(
            f"the span [{start:g}, {end:g}] lies outside its video, which is shown from {shown[0]:g} to "
            f"{shown[1]:.2f} s. Give seconds from the file's first frame."
        )
