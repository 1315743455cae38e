"""Random flips and crops of a task's first image, which move its boxes and points too. Other media stay as they are."""

import json
import math
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from PIL.Image import Transpose

from mmrl.data.invariance import is_box, safe_changes
from mmrl.data.labels import demonstrated_turns
from mmrl.errors import InputError, InvalidAction, Problem
from mmrl.modalities import stills
from mmrl.modalities.image import load_image
from mmrl.seeds import generator
from mmrl.syntax.calls import read_call, with_boxes, write_tagged
from mmrl.syntax.coordinates import find_shapes, rewrite_tagged, write_number
from mmrl.types import Image, Observation, Part, Task, Text

SMALLEST_CROP = 0.6  # of each side
_TURNS = {
    "flip": Transpose.FLIP_LEFT_RIGHT,
    "flip_vertical": Transpose.FLIP_TOP_BOTTOM,
    "transpose": Transpose.TRANSPOSE,
}
_LISTED_NUMBER = re.compile(r"-?\d*\.?\d+")

Values = Sequence[float]


def augmented(task: Task, changes: Sequence[str], seed: int) -> Task:
    """The task after a random choice of the changes that it allows. With a damaged image, it stays as it is."""
    if not (changes := allowed_changes(task, changes)):
        return task
    try:
        image = load_image(task.images[0].source)
    except InputError:
        return task
    random = generator("augment", seed)
    window = _window(image.size, _shapes(task), random) if "crop" in changes else (0, 0, *image.size)
    turns = [name for name in _TURNS if name in changes and random.random() < 0.5]
    image = image.crop(window)
    for name in turns:
        image = image.transpose(_TURNS[name])
    return replace(_rewritten(task, Image(image), partial(_changed_shape, window, turns)), seed=seed)


def allowed_changes(task: Task, changes: Sequence[str]) -> list[str]:
    """The changes that keep the label true. None do where a shape's numbers are named, and cannot swap."""
    if not (changes and task.images) or stills(task.media)[0] is not task.images[0]:  # on which the boxes lie
        return []
    try:
        _shapes(task)
    except _NamedError:
        return []
    return safe_changes(task, changes)


def spared_rows(tasks: Sequence[Task], changes: Sequence[str]) -> list[Problem]:
    """A warning that counts the tasks that are spared some of the changes, if any is."""
    pictured = [task for task in tasks if task.images]
    allowed = {task: allowed_changes(task, changes) for task in pictured}
    if not (spared := [task for task in pictured if len(allowed[task]) < len(changes)]):
        return []
    uncropped = sum(bool(allowed[task]) for task in spared)
    message = (
        f"data.augment spares {len(spared)} of {len(pictured)} rows, this one first, since a flip or a crop could make "
        "their labels false. " + f"{uncropped} of them are flipped but not cropped. " * bool(uncropped)
    )
    return [spared[0].problem(message + "Where a label does hold, give its row the column `augment: true`.", "warning")]


def _shapes(task: Task) -> list[Values]:
    shapes: list[Values] = []

    def note(values: Values) -> Values:
        shapes.append(values)
        return values

    _rewritten(task, task.images[0], note)
    return shapes


def _changed_shape(window: tuple[int, int, int, int], turns: Sequence[str], values: Values) -> Values:
    """Where a box or a point lies once the image is cropped to `window` and turned."""
    left, top, right, bottom = window
    xs = sorted(right - x if "flip" in turns else x - left for x in values[::2])
    ys = sorted(bottom - y if "flip_vertical" in turns else y - top for y in values[1::2])
    corners = zip(ys, xs, strict=True) if "transpose" in turns else zip(xs, ys, strict=True)
    return [round(value, 2) for corner in corners for value in corner]


def _window(size: tuple[int, int], shapes: Sequence[Values], random: np.random.Generator) -> tuple[int, int, int, int]:
    """A part of the image that holds every shape whole."""
    share, spans = random.uniform(SMALLEST_CROP, 1), []
    for axis, side in enumerate(size):
        marks = [min(max(value, 0), side) for shape in shapes for value in shape[axis::2]]
        first, last = math.floor(min(marks, default=side)), math.ceil(max(marks, default=0))
        length = max(round(share * side), last - first, 1)
        start = int(random.integers(max(0, last - length), min(first, side - length) + 1))
        spans.append((start, start + length))
    (left, right), (top, bottom) = spans
    return left, top, right, bottom


def _rewritten(task: Task, image: Image, move: Callable[[Values], Values]) -> Task:
    def tagged(text: str) -> str:
        return rewrite_tagged(text, lambda element: _moved(element, move))

    def response(text: str) -> str:
        return _moved(text, move) if task.spatial else tagged(text)

    def part(old: Part, role: str) -> Part:
        if isinstance(old, Text):
            return Text(response(old.text) if role == "assistant" else tagged(old.text))
        return image if old is task.images[0] else old

    def label(value: Any) -> Any:
        if isinstance(value, str):
            return response(value)
        return json.loads(response(json.dumps(value))) if task.spatial and value is not None else value

    def column(name: str, value: Any) -> Any:
        if name == "evidence" and is_box(value):
            return move(value)
        is_label = name in ("chosen", "rejected") or (isinstance(value, type(task.answer)) and value == task.answer)
        return label(value) if is_label else value

    def call(text: str) -> str:
        with suppress(InvalidAction):  # which the demonstration's own check reports
            if found := read_call(text, task.tools):
                return f"{tagged(found.thought)}\n{write_tagged(with_boxes(found, task.tools, move))}".lstrip()
        return tagged(text)

    columns = {name: column(name, value) for name, value in task.columns.items()}
    *history, prompt = (Observation(tuple(part(p, turn.role) for p in turn.parts), turn.role) for turn in task.turns)
    *calls, answer = demonstrated_turns(task)
    if calls:
        turns = [*map(call if task.tools else tagged, calls), response(answer)]
        demonstration: str | None = json.dumps(turns, ensure_ascii=False)
    else:
        demonstration = task.demonstration and response(task.demonstration)
    return replace(
        task,
        prompt=prompt,
        history=tuple(history),
        answer=label(task.answer),
        demonstration=demonstration,
        columns=columns,
    )


class _NamedError(Exception):
    """A shape's numbers have names, such as `xmin`."""


def _moved(text: str, move: Callable[[Values], Values]) -> str:
    pieces, done = [], 0
    for shape in find_shapes(text):
        written = text[shape.start : shape.end]
        if re.search("[a-oq-wyzA-Z=:]", written):
            raise _NamedError
        moved = map(write_number, move(shape.values))
        *gaps, _ = _LISTED_NUMBER.split(written)
        pieces += [text[done : shape.start], *(gap + number for gap, number in zip(gaps, moved, strict=True))]
        done = shape.end
    return "".join(pieces) + text[done:]
