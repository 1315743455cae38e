"""Boxes and points in text: finding them, moving them between frames, and spelling them as a model family does.

The verifiers and the rewriting share one finder. Whether numbers form a shape depends only on the characters
around them, so a part of a text holds the same shapes as it does within the whole. Every pattern takes linear time.
"""

import json
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from typing import NamedTuple

from mmrl.errors import InputError, suggest
from mmrl.types import Box

LARGEST = 1e9  # a larger number is no coordinate
BOX_KEYS = ("box", "bbox", "bbox_2d", "box_2d", "bounding_box")
LABEL_KEYS = ("label", "name", "category", "class", "object", "class_name", "category_name")
PAGE_KEYS = ("page", "page_number")


class Shape(NamedTuple):
    """A box or a point that was found in a text."""

    values: tuple[float, ...]  # (x, y) or (x1, y1, x2, y2)
    start: int  # text[start:end] ends with its last number, and starts with its first or with that number's name
    end: int
    axes: str  # the axis of each number in the order written, such as "xyxy"
    label: str | None = None
    page: int | None = None  # that it lies on, if the text says

    @property
    def is_box(self) -> bool:
        return len(self.values) == 4


# Finding

_DIGITS = r"-?(?:\d++(?:\.\d++)?|\.\d++)(?:[eE][-+]?\d++)?"
_NUMBER = re.compile(rf"(?:(?<![\w.])|(?<=<[xy]_)){_DIGITS}", re.ASCII)
_VALUE = rf"{_DIGITS}(?:px)?(?![\w%]|[-:/.]\d)"  # not part of a word, a date or a time
_MARKS = r"[\"'*`]{0,2}+"
_COMMA = r"[ \t]*+[,;\uff0c][ \t]*+(?:\\[ ,;][ ]?)?(?:\r?\n[ \t]*+)?"
_PAIR = rf"{_VALUE},[ ]?{_VALUE}"
_NAME = r"(?i:[xy](?:_?(?:[12]|min|max))?|left|top|right|bottom|width|height|w|h)"
_FIELD = rf"({_NAME})(?i:[- ]coord(?:inate)?)?{_MARKS}(?:[ ]?[:=]|[ ]is){_MARKS}[ ]?{_MARKS}({_VALUE})"
_FIELDS = re.compile(_FIELD, re.ASCII)
_RANGE = rf"[ ]?(?:[:=]|from)[ ]?{_DIGITS}(?:[ ]to[ ]|[ ][-\u2013][ ]|\u2013){_DIGITS}"
_FROM_EDGE = r"[ ]?(?:px|pixels)?[ ]from[ ]the[ ]"
_PAGE = r"""\b(?i:page(?:_number)?)["'*]{0,2}+[ ]?[:=]?[ ]?["']?"""  # and then its number
_PAGE_AFTER = re.compile(  # in `[...] on page 2`, but not in `[...], page 2: [...]`
    rf"[\])]*+(?:</\w++>)?[ ,(]*+(?:(?:[oi]n|of) {_PAGE}(\d{{1,6}}+)|{_PAGE}(\d{{1,6}}+)(?=[.)<]|$))", re.M
)
_TOKEN = re.compile(
    rf"""
    (?=[-.\d"'<{{}}xyltrbwhpXYLTRBWHP])  # only for speed
    (?: (?P<open>\{{) | (?P<close>\}})
      | (?<=\[)(?P<plain>\d{{1,9}}+(?:,[ ]\d{{1,9}}+){{3}})(?=\])  # the usual box, read quickly
      | ["'](?i:{"|".join(LABEL_KEYS)})["']\s*+:\s*+
        (?P<label>"(?:[^"\\\n<]++|\\.|<(?!/))*+"|'[^'\n<]*+'|\d++(?=\s*+(?:\}}|,\s*+["'])))
      | {_PAGE}(?=(?P<page>\d{{1,6}}+)\b)
      | <(?:ref|\|object_ref_start\|)>(?P<ref>(?:[^<\n]++|<(?![/|r]))*+)<(?:/ref|\|object_ref_end\|)>
      | (?<=\()(?P<corners>{_PAIR}\),\({_PAIR})(?=\))
      | (?P<tokens>(?:<(?:[xy]_)?{_DIGITS}>){{2,}}+)
      | \b(?P<ranges>[xX]{_RANGE}(?:,|,?[ ]and)[ ][yY]{_RANGE})
      | (?<![\w.])(?P<offsets>{_DIGITS}{_FROM_EDGE}left(?:[ ]edge)?(?:,|,?[ ]and)[ ]{_DIGITS})(?={_FROM_EDGE}top)
      | \b(?P<headed>(?P<names>{_NAME}(?:,[ ]?{_NAME}){{1,3}}+)[\])][ ]?(?:[:=]|is|are)?[ ]?[\[(]
        (?P<row>{_VALUE}(?:{_COMMA}{_VALUE})++))
      | (?<![\w.])(?<!\d[-/])(?P<run>{_VALUE}(?:,[ ]{_VALUE}|{_MARKS}(?:{_COMMA}|[ \t]++){_MARKS}{_VALUE})++)
      | \b(?P<named>{_FIELD}
        (?:{_MARKS}(?:{_COMMA}|[ ]and[ ]|[ \t]*+(?:\r?\n[ \t]*+(?:[-*][ ])?)?){_MARKS}\b{_FIELD})++)
    )
    """,
    re.ASCII | re.VERBOSE,
)
_ROLES = {
    **dict.fromkeys(("x", "x1", "xmin", "left"), "x1"),
    **dict.fromkeys(("y", "y1", "ymin", "top"), "y1"),
    **dict.fromkeys(("x2", "xmax", "right"), "x2"),
    **dict.fromkeys(("y2", "ymax", "bottom"), "y2"),
    **dict.fromkeys(("w", "width"), "x size"),
    **dict.fromkeys(("h", "height"), "y size"),
}
_CLAUSE_END = re.compile(r"<[^<>]*+>|[\n,;{}\[\]]")
_BEFORE_NAME = re.compile(
    r"[\s)\"'*`:.#|-]*+(?:\d++[.)] |and )?[\s\"'*`]*+(?:.*\b(?:an?|the|one|another|label:) )?", re.I
)
_AFTER_NAME = re.compile(
    r" ?\((?:[a-z]++:? )?[\d.]++%?\)|(?: is| can be)?(?: located| found| seen)? (?:at|in)(?: coordinates)?$"
    r"|(?:^|'s | )(?:with )?(?:bounding box|bbox|coordinates|location|position)(?: is| are)?$| #?\d$",
    re.I,
)
_PAGE_MENTION = re.compile(rf"(?:\b[OoIi]n )?{_PAGE}\d++")
_NAME_MARKS = " \t\r(\"'*`:=|-"
_NAME_AFTER = re.compile(r"[\])][ :(-]++([^\W\d][\w ]{0,40}+)\)?(?=\r?\n|\Z)")
_NOT_NAMES = {*BOX_KEYS, "point", "point_2d", "boxes", "points", "json", "and", "or", "to"}


@dataclass(slots=True)
class _Braces:
    outer: "_Braces | None" = None
    label: str | None = None
    page: int | None = None


def find_shapes(text: str) -> list[Shape]:
    """Every box and point, in order.

    A shape is two or four numbers in a row, Qwen2-VL's `(x1,y1),(x2,y2)`, or numbers named `x`, `y1`, `xmax`,
    `width` and the like. Its label is that of its JSON object, or else the last <ref>, or else the words before it.
    Its page is that of its JSON object, or else the one named right after it, or else the last one named before it.
    """
    found: list[tuple[Shape, _Braces, int | None]] = []
    braces = outside = _Braces()
    ref = None
    for token in _TOKEN.finditer(text):
        kind = token.lastgroup
        if kind == "open":
            braces = _Braces(braces)
        elif kind == "close":
            braces = braces.outer or braces
        elif kind == "plain":
            shape = Shape(tuple(map(float, token[0].split(","))), *token.span(), "xyxy", braces.label or ref)
            found.append((shape, braces, outside.page))
        elif kind == "page":
            braces.page = int(token[kind])
        elif kind == "label":
            braces.label = _unquoted(token[kind]) if braces.outer else None
        elif kind == "ref":
            ref = token[kind].strip()
        else:
            read = _named_shapes if kind == "named" else _headed_shapes if kind == "headed" else _listed_shapes
            for shape in read(token, ref):
                if max(map(abs, shape.values)) <= LARGEST:
                    found.append((shape, braces, outside.page))
    shapes: list[Shape] = []
    for shape, braces, page in found:  # a second pass, since an object's label may follow its box
        label = braces.label or (braces.outer and braces.outer.label) or shape.label
        label = label or _words_after(text, shape) or _words_before(text, shape, shapes[-1] if shapes else None)
        shapes.append(Shape(*shape[:4], label, _page(text, shape, braces, page)))
    return shapes


def _page(text: str, shape: Shape, braces: _Braces, named_before: int | None) -> int | None:
    for own in (braces, braces.outer):
        if own and own.outer and own.page is not None:
            return own.page
    return int(after[1] or after[2]) if (after := _PAGE_AFTER.match(text, shape.end)) else named_before


def _listed_shapes(token: re.Match[str], label: str | None) -> list[Shape]:
    try:
        values = tuple(map(float, token[0].split(",")))  # the usual form, read quickly
    except ValueError:
        values = tuple(map(float, _NUMBER.findall(token[0])))
    if token.lastgroup == "ranges":
        return [Shape(values[::2] + values[1::2], *token.span(), "xxyy", label)]
    return [Shape(values, *token.span(), "xy" * (len(values) // 2), label)] if len(values) in (2, 4) else []


def _named_shapes(token: re.Match[str], label: str | None) -> Iterator[Shape]:
    """Names may come in any order. One that comes again starts the next shape."""
    groups: list[dict[str, re.Match[str]]] = [{}]
    for named in _FIELDS.finditer(token.string, *token.span()):
        role = _role(named[1])
        if role in groups[-1]:
            groups.append({})
        groups[-1][role] = named
    for fields in groups:
        if values := _corners({role: float(named[2].removesuffix("px")) for role, named in fields.items()}):
            first, *_, last = fields.values()
            yield Shape(values, first.start(), last.end(), "".join(role[0] for role in fields), label)


def _headed_shapes(token: re.Match[str], label: str | None) -> list[Shape]:
    """Names before a row of numbers give its order, as in `[ymin, xmin, ymax, xmax] = [...]`."""
    roles = [_role(name.strip()) for name in token["names"].split(",")]
    numbers = [float(number) for number in _NUMBER.findall(token["row"])]
    values = _corners(dict(zip(roles, numbers, strict=True))) if len(set(roles)) == len(roles) == len(numbers) else ()
    return [Shape(values, *token.span(), "".join(role[0] for role in roles), label)] if values else []


def _role(name: str) -> str:
    return _ROLES[name.lower().replace("_", "")]


def _corners(at: dict[str, float]) -> tuple[float, ...]:
    if at.keys() == {"x1", "y1", "x size", "y size"}:
        at |= {"x2": at["x1"] + at.pop("x size"), "y2": at["y1"] + at.pop("y size")}
    is_shape = at.keys() in ({"x1", "y1"}, {"x2", "y2"}, {"x1", "y1", "x2", "y2"})
    return tuple(at[role] for role in ("x1", "y1", "x2", "y2") if role in at) if is_shape else ()


def _unquoted(label: str) -> str:
    if "\\" in label:
        with suppress(ValueError):
            return str(json.loads(label))
    return label if label.isdigit() else label[1:-1]


def _words_after(text: str, shape: Shape) -> str | None:
    """The name in a line such as `[...] cat`."""
    starts_line = not text[max(0, shape.start - 8) : shape.start].rpartition("\n")[2].strip("[(-* ")
    name = _NAME_AFTER.match(text, shape.end) if starts_line else None
    return name[1].strip() if name else None


def _words_before(text: str, shape: Shape, previous: Shape | None) -> str | None:
    """The name in `cat: [...]`, `cat(...)` or `a cat at [...]`. With none, a shape continues the list before it."""
    gap = text[max(previous.end if previous else 0, shape.start - 200) : shape.start]
    for clause in reversed(_CLAUSE_END.split(_PAGE_MENTION.sub(",", gap))):
        name = _AFTER_NAME.sub("", _BEFORE_NAME.sub("", clause, count=1).rstrip(_NAME_MARKS)).rstrip(_NAME_MARKS)
        if name and name.lower() not in _NOT_NAMES:
            return name
    return previous.label if previous and "{" not in gap else None


# Rewriting

_TAGGED = re.compile(r"<(box|point)>[^<]*+</\1>", re.I)
_LENGTH_NAME = re.compile(r"\b(?:width|height|w|h)[\"']?[ ]?[:=][ ]?[\"']?", re.I)
_BOX_2D = re.compile(r"""\bbox_2d["']?\s*+[:=]\s*+\[[-\d\s.,\[\]]*+""")
_NEIGHBOURS = re.compile(rf"({_DIGITS})(\s*+,\s*+)({_DIGITS})|{_DIGITS}")


@dataclass(frozen=True)
class Frame:
    """A model's coordinates for one image: the user's pixels times a scale."""

    scale_x: float = 1
    scale_y: float = 1
    decimals: int = 0  # as many as the model writes
    y_first: bool = False  # the model's `box_2d` is [y1, x1, y2, x2]; its other shapes begin with x all the same
    pages: Mapping[int | None, "Frame"] = field(default_factory=dict, compare=False)  # for shapes that name a page

    def __post_init__(self) -> None:
        if not (0 < self.scale_x < math.inf and 0 < self.scale_y < math.inf and self.decimals >= 0):
            raise ValueError(f"{self} needs positive, finite scales and 0 or more decimals.")

    def to_pixels(self, text: str) -> str:
        """A response with its shapes in pixels, to two decimals, and all else as it was."""
        return _rescale(self._reordered(text), lambda shape: [1 / scale for scale in self._scales(shape)], 2)

    def to_model(self, text: str, tagged_only: bool = False) -> str:
        """The user's text with its shapes in this frame, or only those in <box> or <point> tags. No box is emptied."""
        if not tagged_only:
            return self._reordered(_rescale(text, self._scales, self.decimals, keep_area=True))
        shapes = find_shapes(text) if self.pages else []  # a page is named outside the tags

        def convert(tagged: re.Match[str]) -> str:
            page = next((shape.page for shape in shapes if shape.start >= tagged.start()), None)
            return self.pages.get(page, self).to_model(tagged[0])

        return _TAGGED.sub(convert, text)

    def _scales(self, shape: Shape) -> Sequence[float]:
        frame = self.pages.get(shape.page, self)
        return frame.scale_x, frame.scale_y

    def _reordered(self, text: str) -> str:
        def swapped(pair: re.Match[str]) -> str:
            return pair[3] + pair[2] + pair[1] if pair[1] else pair[0]

        return _BOX_2D.sub(lambda box: _NEIGHBOURS.sub(swapped, box[0]), text) if self.y_first else text

    def in_steps(self, box: Sequence[float]) -> Box:
        """A box in pixels, counted in the smallest steps that the model writes."""
        scale_x, scale_y = (scale * 10**self.decimals for scale in (self.scale_x, self.scale_y))
        x1, y1, x2, y2 = (round(value * scale, 6) for value, scale in zip(box, (scale_x, scale_y) * 2, strict=True))
        return x1, y1, x2, y2

    def box_to_pixels(self, box: Sequence[float]) -> list[float]:
        return [round(value / scale, 2) for value, scale in zip(box, (self.scale_x, self.scale_y) * 2, strict=True)]

    def box_to_model(self, box: Sequence[float]) -> list[float]:
        """A box in this frame, rounded outwards so that it still holds all that it held."""
        steps, roundings = 10**self.decimals, (math.floor, math.floor, math.ceil, math.ceil)
        scaled = (round(v * scale * steps, 6) for v, scale in zip(box, (self.scale_x, self.scale_y) * 2, strict=True))
        return [whole(v) / steps if self.decimals else whole(v) for v, whole in zip(scaled, roundings, strict=True)]


def rewrite_tagged(text: str, rewrite: Callable[[str], str]) -> str:
    """The text with `rewrite` applied to each <box> or <point> element."""
    return _TAGGED.sub(lambda tagged: rewrite(tagged[0]), text)


def _rescale(text: str, factors: Callable[[Shape], Sequence[float]], decimals: int, keep_area: bool = False) -> str:
    pieces, done, steps = [], 0, 10**decimals
    for shape in find_shapes(text):
        lengths = {found.end() for found in _LENGTH_NAME.finditer(text, shape.start, shape.end)} if keep_area else ()
        for number, axis in zip(_NUMBER.finditer(text, shape.start, shape.end), shape.axes, strict=True):
            given, factor = float(number[0]), factors(shape)["xy".index(axis)]
            value = round(given * factor, decimals)
            if number.start() in lengths and given > 0:
                value = max(value, 1 / steps)
            elif keep_area and shape.is_box and not lengths:
                low, high = shape.values["xy".index(axis) :: 2]
                if low < high and round(low * factor, decimals) == round(high * factor, decimals):
                    # Rounding would join its edges, so it gets the step of the frame that its middle is in.
                    value = (math.floor((low + high) / 2 * factor * steps) + (given == high)) / steps
            pieces += [text[done : number.start()], write_number(value)]
            done = number.end()
    return "".join(pieces) + text[done:]


# Spelling


def write_number(value: float) -> str:
    return str(int(value)) if value == int(value) else repr(float(value))


def write_values(values: Sequence[float]) -> str:
    return f"[{', '.join(map(write_number, values))}]"


def on_page(shapes: str, page: int | None) -> str:
    return shapes if page is None else f"Page {page}: {shapes}"


def _json_list(fields: Callable[[Shape], str], shapes: list[Shape]) -> str:
    objects = []
    for shape in shapes:
        label = f', "label": {json.dumps(shape.label, ensure_ascii=False)}' if shape.label else ""
        objects.append(f"{{{fields(shape)}{label}}}")
    return f"[{', '.join(objects)}]"


def _qwen_fields(shape: Shape) -> str:
    return f'"{"bbox_2d" if shape.is_box else "point_2d"}": {write_values(shape.values)}'


def _gemma4_fields(shape: Shape) -> str:
    """Its `Frame` puts a box's y first. No order is documented for a point, so the axes are named."""
    point = '"x": {}, "y": {}'.format(*map(write_number, shape.values))
    return f'"box_2d": {write_values(shape.values)}' if shape.is_box else point


def _glm(shapes: list[Shape]) -> str:
    if any(shape.label for shape in shapes):
        return _json_list(_qwen_fields, shapes)
    return f"[{','.join(write_values(shape.values) for shape in shapes)}]".replace(" ", "")


def _qwen2(shapes: list[Shape]) -> str:
    pieces = []
    for label, group in groupby(shapes, lambda shape: shape.label):
        pieces.append(f"<|object_ref_start|>{label}<|object_ref_end|>" if label else "")
        for shape in group:
            numbers = [write_number(value) for value in shape.values]
            corners = ",".join(f"({x},{y})" for x, y in zip(numbers[::2], numbers[1::2], strict=True))
            pieces.append(f"<|box_start|>{corners}<|box_end|>")
    return "".join(pieces)


def _internvl(shapes: list[Shape]) -> str:
    lines = []
    for (label, tag), group in groupby(shapes, lambda shape: (shape.label, "box" if shape.is_box else "point")):
        listed = ", ".join(write_values(shape.values) for shape in group)
        lines.append((f"<ref>{label}</ref>" if label else "") + f"<{tag}>[{listed}]</{tag}>")
    return "\n".join(lines)


_SPELLINGS: dict[str, Callable[[list[Shape]], str]] = {
    "qwen2": _qwen2,
    "qwen_json": partial(_json_list, _qwen_fields),
    "internvl": _internvl,
    "gemma4": partial(_json_list, _gemma4_fields),
    "glm": _glm,
}
SYNTAXES = ("plain", *_SPELLINGS)
_ANSWER_MARKS = {"glm": "<|begin_of_box|>{}<|end_of_box|>"}


def write_shapes(text: str, syntax: str, enclosed: bool = False) -> str:
    """A plainly written label as a model family would spell it. Text without shapes stays as it is.

    One that will be `enclosed` in the marks of an answer gets none of the family's own.
    """
    if syntax not in SYNTAXES:
        raise InputError(f"There is no coordinate syntax {syntax}. {suggest(syntax, SYNTAXES)}")
    if not (shapes := [] if syntax == "plain" else find_shapes(text)):
        return text
    pages = groupby(shapes, lambda shape: shape.page)
    spelled = "\n".join(on_page(_SPELLINGS[syntax](list(own)), page) for page, own in pages)
    return ("{}" if enclosed else _ANSWER_MARKS.get(syntax, "{}")).format(spelled)
