"""Reads the box, the point or the list of boxes that a response commits to."""

import re
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from mmrl.rewards.parsing.commitment import Reader, Weight, committed
from mmrl.rewards.parsing.layout import restored
from mmrl.syntax.coordinates import Shape, find_shapes

Values = tuple[float, ...]
Value = TypeVar("Value")

_TOKEN = re.compile(r"\u27e6(\d++)\u27e7")
_SIZE = re.compile(
    r"(?i)(?:\b(?:size|resolution|dimensions)(?: of the \w++)?|\b(?:image|screen|screenshot|picture) (?=is|measures))"
    r"(?: ?(?:is|are|of|measures))?[\s:=*(\[]*+$"
)
_GUESS = re.compile(r"(?i)\b(?:or|not|maybe|perhaps)\b")
_STRAY = re.compile(r"\[\s*+\d[\d.]*+(?:,\s*+\d[\d.]*+){2,}+\s*+\]")  # as a box with a score in it
_EMPTY = re.compile(
    r"(?i)\[\s*+\]|\A\W*+(?:there (?:is|are) |i (?:see|found|detected?) )?(?:none|nothing|no)\b(?! (?:idea|clue|way))"
    r"|(?:\bnot|n't) (?:contain|show|see|find|detect|include) any\b|\bthere (?:is|are) no\b|\bcontains no\b|没有"
    r"|未检测到"
)
_REACH = 60


class Found(NamedTuple):
    """A box or a point, with the class and the page that the response gives it."""

    values: Values
    label: str | None = None
    page: int | None = None


def read_box(response: str) -> Found | None:
    """The one box that a response commits to."""

    def mentions(found: list[Found]) -> list[tuple[Found, Weight]]:
        return [(Found(at, page=page), Weight.PLAIN) for at, _, page in found if len(at) != 2]

    return box if (box := _read(response, mentions, True)) and box.values else None


def read_point(response: str) -> Found | None:
    """The one point that a response commits to. A box stands for its centre, and beside a point only explains it."""

    def mentions(found: list[Found]) -> list[tuple[Found, Weight]]:
        weights = {2: Weight.PLAIN, 4: Weight.PASSING}
        return [(Found(centre(at), page=page), weights[len(at)]) for at, _, page in found if at]

    return _read(response, mentions, False)


def read_boxes(response: str) -> list[Found] | None:
    """Every box that a response commits to. Empty if it says that there is none."""
    found: list[Found] = []

    def mentions(clause: str) -> list[tuple[list[Found], Weight]]:
        boxes = [box for index in _TOKEN.findall(clause) if len((box := found[int(index)]).values) == 4]
        return [(boxes, Weight.PLAIN)] if boxes or "\u2205" in clause else []

    def prepare(prose: str) -> str:
        count, text = len(found), _tokenised(prose, found, True)
        return text if len(found) > count else _EMPTY.sub(_as_empty, text)

    def join(lists: list[list[Found]]) -> list[Found]:
        return [box for boxes in lists for box in boxes]

    return committed(response, Reader(mentions, prepare, join=join, exclusive=True, verbatim=True))


def centre(shape: Values) -> tuple[float, float]:
    return (shape[0] + shape[-2]) / 2, (shape[1] + shape[-1]) / 2


def _as_empty(denial: re.Match[str]) -> str:
    """Denying that anything is there is the answer. Denying that there is an image is a refusal."""
    is_refusal = re.match(r"(?i) (?:image|picture|photo)s?\b", denial.string[denial.end() : denial.end() + _REACH])
    return denial[0] if is_refusal else " \u2205 "


def _read(response: str, weigh: Callable[[list[Found]], list[tuple[Value, Weight]]], pairs: bool) -> Value | None:
    found: list[Found] = []
    reader = Reader(
        lambda clause: weigh([found[int(index)] for index in _TOKEN.findall(clause)]),
        lambda prose: _tokenised(prose, found, pairs),
        exclusive=True,
        verbatim=True,
    )
    return committed(response, reader)


def _tokenised(prose: str, found: list[Found], pairs_corners: bool) -> str:
    """The prose with a token for each shape, which may span several lines. The shapes are added to `found`."""

    def token(values: Values, label: str | None = None, page: int | None = None) -> str:
        found.append(Found(values, label, page))
        return f"\u27e6{len(found) - 1}\u27e7"

    prose = restored(prose, verbatim=True).replace("\u27e6", "?")
    shapes = [
        one
        for one in find_shapes(prose)
        if one.is_box or not _SIZE.search(prose[max(0, one.start - _REACH) : one.start])
    ]
    pieces, done = [], 0
    for shape in _as_boxes(shapes, prose) if pairs_corners else shapes:
        pieces += [prose[done : shape.start], token(shape.values, shape.label, shape.page)]
        done = shape.end
    return _STRAY.sub(lambda _: token(()), "".join(pieces) + prose[done:])


def _as_boxes(shapes: list[Shape], prose: str) -> list[Shape]:
    """Where there is no box, points are corners: two, as in "from (10, 20) to (30, 40)", or a rectangle's four."""
    if any(shape.is_box for shape in shapes) or len(shapes) % 2:
        return shapes
    xs, ys = (sorted({shape.values[axis] for shape in shapes}) for axis in (0, 1))
    if len({shape.values for shape in shapes}) == len(shapes) == 4 and len(xs) == len(ys) == 2:
        return [shapes[0]._replace(values=(xs[0], ys[0], xs[1], ys[1]), end=shapes[-1].end)]
    pairs = zip(shapes[::2], shapes[1::2], strict=True)
    return [
        a._replace(values=a.values + b.values, end=b.end) for a, b in pairs if not _GUESS.search(prose, a.end, b.start)
    ]
