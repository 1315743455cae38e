"""Reads the box, the point or the list of boxes that a response commits to."""

import re
from typing import Any, NamedTuple

from mmrl.rewards.parsing.commitment import Reader, Weight, committed
from mmrl.rewards.parsing.layout import restored
from mmrl.syntax.coordinates import Shape, find_shapes

Box = tuple[float, ...]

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


class Item(NamedTuple):
    """A box or a point in a label or a response, with the class and the page that it is given."""

    box: Box  # x1, y1, x2, y2, or a point's x and y
    label: str | None = None
    page: int | None = None
    salience: Any = None

    def is_on(self, page: int | None) -> bool:
        """Whether a response that names this page can match the label's box."""
        return self.page in (None, page)


def read_box(response: str) -> Item | None:
    """The one box that a response commits to."""
    tokens = _Tokens(pairs_corners=True)

    def mentions(clause: str) -> list[tuple[Item, Weight]]:
        return [(item._replace(label=None), Weight.PLAIN) for item in tokens.items_in(clause) if len(item.box) != 2]

    said = committed(response, Reader(mentions, tokens.insert, exclusive=True, verbatim=True))
    return said if said and said.box else None


def read_point(response: str) -> Item | None:
    """The one point that a response commits to. A box stands for its centre, and beside a point only explains it."""
    tokens, weights = _Tokens(pairs_corners=False), {2: Weight.PLAIN, 4: Weight.PASSING}

    def mentions(clause: str) -> list[tuple[Item, Weight]]:
        return [(Item(centre(box), page=page), weights[len(box)]) for box, _, page, _ in tokens.items_in(clause) if box]

    return committed(response, Reader(mentions, tokens.insert, exclusive=True, verbatim=True))


def read_boxes(response: str) -> list[Item] | None:
    """Every box that a response commits to. Empty if it says that there is none."""
    tokens = _Tokens(pairs_corners=True)

    def mentions(clause: str) -> list[tuple[list[Item], Weight]]:
        boxes = [item for item in tokens.items_in(clause) if len(item.box) == 4]
        return [(boxes, Weight.PLAIN)] if boxes or "\u2205" in clause else []

    def prepare(prose: str) -> str:
        text = tokens.insert(prose)
        return text if _TOKEN.search(text) else _EMPTY.sub(_as_empty, text)

    def join(lists: list[list[Item]]) -> list[Item]:
        return [box for boxes in lists for box in boxes]

    return committed(response, Reader(mentions, prepare, join=join, exclusive=True, verbatim=True))


def centre(shape: Box) -> tuple[float, float]:
    return (shape[0] + shape[-2]) / 2, (shape[1] + shape[-1]) / 2


def _as_empty(denial: re.Match[str]) -> str:
    """Denying that anything is there is the answer. Denying that there is an image is a refusal."""
    is_refusal = re.match(r"(?i) (?:image|picture|photo)s?\b", denial.string[denial.end() : denial.end() + _REACH])
    return denial[0] if is_refusal else " \u2205 "


class _Tokens:
    """Stands a token in for each shape of one response, since a shape may span several lines."""

    def __init__(self, pairs_corners: bool) -> None:
        self._pairs_corners = pairs_corners
        self._items: list[Item] = []

    def insert(self, prose: str) -> str:
        prose = restored(prose, verbatim=True).replace("\u27e6", "?")
        shapes = [shape for shape in find_shapes(prose) if not _is_size(shape, prose)]
        pieces, done = [], 0
        for shape in _as_boxes(shapes, prose) if self._pairs_corners else shapes:
            pieces += [prose[done : shape.start], self._token(Item(shape.values, shape.label, shape.page))]
            done = shape.end
        return _STRAY.sub(lambda _: self._token(Item(())), "".join(pieces) + prose[done:])

    def items_in(self, clause: str) -> list[Item]:
        return [self._items[int(index)] for index in _TOKEN.findall(clause)]

    def _token(self, item: Item) -> str:
        self._items.append(item)
        return f"\u27e6{len(self._items) - 1}\u27e7"


def _is_size(shape: Shape, prose: str) -> bool:
    return not shape.is_box and bool(_SIZE.search(prose[max(0, shape.start - _REACH) : shape.start]))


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
