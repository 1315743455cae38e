"""Sorts labels by what they look like, before their prompts say what they mean."""

import re
from collections.abc import Iterator, Mapping, Sequence
from enum import Enum, auto
from numbers import Number
from typing import Any

from mmrl.rewards.parsing.numerals import parse_numeral
from mmrl.rewards.verifiers.labels import decoded, numbers_in
from mmrl.syntax.coordinates import BOX_KEYS, LABEL_KEYS, PAGE_KEYS


class LabelKind(Enum):
    """What a label looks like on its own, such as a number, a letter or a list of boxes."""

    WORDS = auto()
    CODE = auto()  # "007", or so long that it is a name rather than a quantity
    NOTATION = auto()  # a date, a time or a version, which maths would take for a sum or a ratio
    RANGE = auto()  # "2.5-6", "0:02 to 0:06"
    DIGITS = auto()
    NUMBER = auto()
    SLASHED = auto()  # "3/4" or "120/80"
    LETTER = auto()
    OPTION = auto()  # "C. blue", and also "E. coli"
    LATEX = auto()
    EXPRESSION = auto()
    PAIR = auto()  # of numbers
    FOUR = auto()
    NUMBERS = auto()  # a list of any other length
    TEXTS = auto()
    VOTES = auto()  # VQA's ten answers
    BOX = auto()  # one that is marked as such, by a key or by being listed
    BOXES = auto()
    EMPTY = auto()
    DOCUMENT = auto()


_CORNER_KEYS = {"x1", "y1", "x2", "y2", "xmin", "ymin", "xmax", "ymax"}
_BESIDE_A_BOX = {*LABEL_KEYS, *PAGE_KEYS, "salience", "confidence", "score"}
_PLACE_KEY = re.compile(r"box|position|location|coord|rect|region|bounds|point|polygon|^(?:pos|loc|roi)$")
_TIME = r"\d++(?::\d\d){0,2}(?:\.\d++)? ?(?:s|secs?|seconds)?"
_WRITTEN = {
    LabelKind.CODE: re.compile(r"[-+]?0\d++|\+?\d{10,}|\d{2,}E\d++"),
    LabelKind.NOTATION: re.compile(
        r"\d++([-/.])\d++(?:\1\d++)++|\d\d?:(?:0\d|\d\d:\d\d)|0\d[:/]\d++|\d++/0\d|(?:19|20)\d\d/(?:19|20)?\d\d"
    ),
    LabelKind.RANGE: re.compile(rf"(?:[Ff]rom )?{_TIME} ?(?:[-\u2013~]|to) ?{_TIME}\.?"),
    LabelKind.SLASHED: re.compile(r"\d{1,9}+ ?/ ?[1-9]\d{0,8}+"),
    LabelKind.LETTER: re.compile(r"[A-J]|\([A-J]\)"),
    LabelKind.OPTION: re.compile(r"(?:\([A-J]\) ?|[A-J][.):] )\S.*"),
}
_LATEX = re.compile(
    r"\\(?:[dt]?frac|sqrt|pi|infty|cdot|times|pm|left|begin|circ|sin|cos|tan|log|ln|sum|int|cup|[lgn]eq?|boxed|text"
    r"|overline|alpha|beta|theta|math[a-z]{2,3})(?![A-Za-z])|[\w)}]\^[-\w({\\]|^\$[^$]++\$$"
)
_BY_COUNT = {2: LabelKind.PAIR, 4: LabelKind.FOUR}


def kind_of(answer: Any) -> LabelKind:
    value = decoded(answer)
    if isinstance(value, Mapping):
        return LabelKind.BOX if _is_item(value) else LabelKind.DOCUMENT
    if isinstance(value, list | tuple):
        return _kind_of_list(value)
    return _kind_of_text(str(value).strip()) if isinstance(value, str | Number) else LabelKind.WORDS


def _kind_of_text(text: str) -> LabelKind:
    for kind, pattern in _WRITTEN.items():
        if pattern.fullmatch(text):
            return kind
    if parse_numeral(text) is not None:
        return LabelKind.DIGITS if text.isdigit() else LabelKind.NUMBER
    if (count := len(numbers_in(text))) in _BY_COUNT and not re.fullmatch(r"\d++,\d++", text):
        return _BY_COUNT[count]
    if _LATEX.search(text):
        return LabelKind.LATEX
    return LabelKind.EXPRESSION if re.search(r"[\d=+]", text) else LabelKind.WORDS


def _kind_of_list(items: Sequence[Any]) -> LabelKind:
    if not items:
        return LabelKind.EMPTY
    if all(isinstance(item, Mapping) and _is_item(item) for item in items):
        return LabelKind.BOXES
    if all(isinstance(item, list | tuple) and len(numbers_in(item)) == 4 for item in items):
        return LabelKind.BOXES if len(items) > 1 else LabelKind.BOX
    if len(items) == 10 and all(isinstance(item, Mapping) and "answer" in item for item in items):
        return LabelKind.VOTES
    if any(isinstance(item, Mapping | list | tuple) for item in items):
        return LabelKind.DOCUMENT
    if len(items) > 1 and all(isinstance(item, Number) for item in items):
        return _BY_COUNT.get(len(numbers_in(items)), LabelKind.NUMBERS)
    return LabelKind.VOTES if len(items) == 10 and len(set(map(str, items))) < 10 else LabelKind.TEXTS


def _is_item(fields: Mapping[Any, Any]) -> bool:
    """Whether the fields are a box, alone or with a class. A form that merely has a field `box` is not."""
    named = {str(key).lower(): value for key, value in fields.items()}
    places = {key for key, value in named.items() if _PLACE_KEY.search(key) and len(numbers_in(decoded(value))) == 4}
    places |= {key for key in BOX_KEYS if isinstance(named.get(key), Mapping)}
    if len(named.keys() & _CORNER_KEYS) == 4 or not places.isdisjoint(BOX_KEYS):
        return not named.keys().isdisjoint(LABEL_KEYS) or named.keys() <= {*BOX_KEYS, *_CORNER_KEYS, *_BESIDE_A_BOX}
    return len(places) == 1 and named.keys() - places <= _BESIDE_A_BOX


def measurements_in(document: Any, key: str = "", depth: int = 8) -> Iterator[tuple[tuple[float, ...], bool]]:
    """Each pair or four of numbers within a document, and whether its keys say that it is a place or a span."""
    if isinstance(document, Mapping) and depth:
        named = {str(name).lower(): value for name, value in document.items()}
        edges = [value for name, value in named.items() if re.fullmatch(r"(?:start|end)(?:_\w++)?", name)]
        corners = [value for name, value in named.items() if name in {*_CORNER_KEYS, "x", "y"}]
        for values in (edges, corners):
            if len(numbers := numbers_in(values)) in _BY_COUNT:
                yield numbers, values is edges or len(numbers) == 4
        for name, value in named.items():
            yield from measurements_in(value, name, depth - 1)
    elif isinstance(document, list | tuple) and depth:
        if len(numbers := numbers_in(document)) in _BY_COUNT:
            yield numbers, bool(_PLACE_KEY.search(key))
        for item in () if numbers else document:
            yield from measurements_in(item, key, depth - 1)
