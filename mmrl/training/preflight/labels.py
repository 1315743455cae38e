"""Checks that a task's boxes lie on its pictures, and its spans within its clip."""

from collections.abc import Mapping, Sequence
from contextlib import suppress

from mmrl.errors import InputError
from mmrl.modalities import modality_of, timed
from mmrl.modalities.image import view_size
from mmrl.rewards.parsing.shapes import Item
from mmrl.rewards.scoring import Scorer
from mmrl.rewards.tool_use import all_evidence
from mmrl.rewards.verifiers import VERIFIERS
from mmrl.rewards.verifiers.temporal import interval_label
from mmrl.types import Medium, Task, View

_BOX_SLACK = 0.02  # of the image's side: labelling tools let a box run a little over the edge
_SPAN_SLACK = 1.0  # and labellers round to whole seconds


def check_labels(task: Task, scorer: Scorer | None, surfaces: Mapping[int | None, View]) -> None:
    """Raises `InputError` for a label that lies outside what is shown. `surfaces` are the task's views, by page."""
    verifier = scorer.verifier(task) if scorer else VERIFIERS.get(task.verifier or "")
    labels: list[Item] = []
    spans: list[Sequence[float]] = []
    with suppress(ValueError):  # a label that only the user's own reward reads
        labels += verifier.shapes(task.answer) if verifier and verifier.spatial else []
        spans += [interval_label(task.answer)] if verifier is VERIFIERS["temporal_iou"] else []
    for evidence in all_evidence(task) if task.tools else ():
        labels += [Item(tuple(evidence))] if len(evidence) == 4 else []
        spans += [] if len(evidence) == 4 else [evidence]
    for page in dict.fromkeys(item.page for item in labels) if surfaces else ():
        _check_page(page, surfaces)
        _check_boxes([item.box for item in labels if item.page == page], *view_size(surfaces[page]))
    for start, end in spans if len(clips := timed(task.media)) == 1 else ():
        _check_span(start, end, clips[0])


def _check_page(page: int | None, surfaces: Mapping[int | None, View]) -> None:
    shown = [str(number) for number in surfaces if number is not None]
    if page not in surfaces:
        pages = f"only these: {', '.join(shown)}. Pages count from 1" if shown else "no numbered pages. Remove `page`"
        raise InputError(f"its box is on page {page}, and the row shows {pages}.")
    if page is None and len(shown) > 1 and surfaces[None].page is not None:
        raise InputError(f'it shows {len(shown)} pages, and a box names none. Write {{"page": 1, "box": [...]}}.')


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


def _check_span(start: float, end: float, clip: Medium) -> None:
    modality = modality_of(clip)
    shown = modality.span(clip)
    if start < shown[0] - _SPAN_SLACK or end > shown[1] + _SPAN_SLACK or start >= shown[1] or end <= shown[0]:
        raise InputError(
            f"the span [{start:g}, {end:g}] lies outside its {modality.name}, which is shown from {shown[0]:g} to "
            f"{shown[1]:.2f} s. Give seconds from the file's first frame."
        )
