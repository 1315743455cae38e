"""Chooses verifiers for rows that name none, where the label, the prompt and the media leave one meaning."""

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

from mmrl.rewards.verifiers.item_lists import are_alike, are_recombined, are_values
from mmrl.rewards.verifiers.label_kinds import LabelKind, kind_of, measurements_in
from mmrl.rewards.verifiers.labels import decoded, numbers_in
from mmrl.rewards.verifiers.prompt_cues import Cue, Question
from mmrl.syntax.coordinates import find_shapes
from mmrl.types import Observation

_MEANINGS = {
    "any": ("match", "any one of its items is right"),
    "text": ("match", "these very characters are right"),
    "set": ("set", "all of its items are wanted, in any order"),
    "order": ("order", "all of its items are wanted, in this order"),
    "span": ("temporal_iou", "it is a span of time in seconds"),
    "box": ("iou", "the answer is this box"),
    "boxes": ("detection", "the answer is a list of boxes"),
    "click": ("point", "the answer is a point, and the label is the box around its target"),
    "number": ("number", "any equal number is right"),
    "math": ("math", "any equal expression is right"),
    "option": ("choice", "its first letter names an option"),
    "fields": ("json", "each value must be exact"),
}
_WORDS = (LabelKind.WORDS, LabelKind.EXPRESSION, LabelKind.NOTATION, LabelKind.RANGE)
_PLACES = (Cue.CORNERS, Cue.BOX, Cue.POINT, Cue.CLICK)
_QUANTITIES = (LabelKind.DIGITS, LabelKind.NUMBER, LabelKind.LATEX)


class Ambiguous(str):
    """The inferred verifier of a label that can mean several things. No response is scored by it.

    As text it is the first candidate, which serves to write the label for a reward that reads labels itself.
    """

    candidates: tuple[tuple[str, str], ...]  # each verifier, and what the label means to it

    @classmethod
    def between(cls, *meanings: str) -> Self:
        candidates = tuple(_MEANINGS[meaning] for meaning in meanings)
        name = cls(candidates[0][0])
        name.candidates = candidates
        return name

    def refusal(self, answer: Any) -> str:
        choices = "; ".join(f"{name} if {meaning}" for name, meaning in self.candidates)
        return (
            f"neither the label {answer!r:.60} nor its prompt says how to score it. "
            f"Set data.verifier, or the row's `verifier`, to {choices}."
        )


def infer_verifier(answers: Sequence[Any], turns: Sequence[Sequence[Observation]] | None = None) -> list[str]:
    """A verifier's name, or an `Ambiguous`, for each answer of one source. `turns` are those that each answers.

    What one row leaves open, the source's other rows may decide.
    """
    questions = map(Question, [()] * len(answers) if turns is None else turns)
    labels = [_Label(answer, kind_of(answer), question) for answer, question in zip(answers, questions, strict=True)]
    return list(map(_Source(labels).verifier, labels))


@dataclass(frozen=True)
class _Label:
    answer: Any
    kind: LabelKind
    question: Question

    @property
    def is_text(self) -> bool:
        """Whether the label is a string. `match` takes one as a single answer, and a list as alternatives."""
        return isinstance(self.answer, str)

    @property
    def text(self) -> str:
        return str(self.answer).strip()

    @property
    def items(self) -> list[str]:
        return [str(item).strip() for item in decoded(self.answer)]

    @property
    def numbers(self) -> tuple[float, ...]:
        return numbers_in(decoded(self.answer))


class _Source:
    """The labels of one source, which are evidence about each other."""

    def __init__(self, labels: Sequence[_Label]) -> None:
        self._labels = labels
        self._counts = Counter(label.kind for label in labels)

    def verifier(self, label: _Label) -> str:
        question = label.question
        match label.kind:
            case LabelKind.DIGITS:
                return "match" if self._counts[LabelKind.CODE] else "number"
            case LabelKind.NUMBER:
                return "match" if re.fullmatch(r"\d++\.\d++", label.text) and _names_something(question) else "number"
            case LabelKind.SLASHED:
                return self._slashed(label)
            case LabelKind.LETTER:
                is_usual = self._count(LabelKind.LETTER, LabelKind.OPTION) > 9 * self._count(*_WORDS)
                return "choice" if is_usual or question.says(Cue.OPTIONS) else "match"
            case LabelKind.OPTION:
                return self._option(label)
            case LabelKind.LATEX:
                return "math"
            case LabelKind.RANGE:
                return "temporal_iou" if _asks_for_seconds(question) else "match"
            case LabelKind.WORDS | LabelKind.EXPRESSION:
                return self._words(label)
            case LabelKind.PAIR:
                return self._pair(label)
            case LabelKind.FOUR:
                return self._four(label)
            case LabelKind.NUMBERS:
                return _asked_list(question) or self._numbers(label)
            case LabelKind.TEXTS:
                return self._texts(label)
            case LabelKind.VOTES:
                return "order" if self._are_votes_orderings and question.says(Cue.ORDER) else self._accepted
            case LabelKind.BOX:
                return self._box(label) or "iou"
            case LabelKind.BOXES:
                return "detection"
            case LabelKind.EMPTY:
                return "json" if self._count(LabelKind.DOCUMENT) > self._count(LabelKind.BOXES) else "detection"
            case LabelKind.DOCUMENT:
                return _document(label)
            case LabelKind.CODE | LabelKind.NOTATION:
                return "match"

    def _count(self, *kinds: LabelKind) -> int:
        return sum(self._counts[kind] for kind in kinds)

    def _is_rare(self, kind: LabelKind) -> bool:
        """Whether plain answers outnumber those of this kind."""
        return self._counts[kind] < self._count(*_WORDS, *_QUANTITIES, LabelKind.LETTER)

    # Text

    @property
    def _formula(self) -> str:
        return "math" if self._counts[LabelKind.LATEX] else "match"

    def _words(self, label: _Label) -> str:
        question, text = label.question, label.text
        if re.search(r"[,;>\u2192]", text):
            if re.search(r"[\[(<]", text) and (boxes := sum(shape.is_box for shape in find_shapes(text))):
                return (self._box(label) if boxes == 1 else None) or Ambiguous.between("boxes", "text")
            if listed := _asked_list(question):
                return listed
            if are_values(re.split(r"\s*+[,;]\s*+", text)) and text[0].isalpha() and question.says(Cue.OPTIONS):
                return Ambiguous.between("set", "order")
        if re.fullmatch(r"[a-j]", text) and question.says(Cue.OPTIONS):
            return "choice"
        return self._formula if label.kind is LabelKind.EXPRESSION and not _names_something(question) else "match"

    def _option(self, label: _Label) -> str:
        """Tells an option, such as "C. blue", from a name, such as "C. difficile"."""
        if label.question.says(Cue.OPTIONS, Cue.LETTER) or ")" in label.text[:3]:
            return "choice"
        if self._is_rare(LabelKind.OPTION) and self._count(*_WORDS):
            return "match"
        return Ambiguous.between("text", "option") if label.question.text else "choice"

    def _slashed(self, label: _Label) -> str:
        """Tells a fraction, which is written in its lowest terms, from a name such as 120/80."""
        if label.question.says(Cue.QUANTITY):
            return "number"
        if label.question.says(Cue.SLASHED_NAME, Cue.WHEN):
            return "match"
        top, bottom = _terms(label)
        among_quantities = self._counts[LabelKind.SLASHED] <= self._count(*_QUANTITIES)
        if math.gcd(top, bottom) == 1 and (among_quantities or self._has_only_proper_fractions):
            return "number"
        return Ambiguous.between("number", "text")

    @cached_property
    def _has_only_proper_fractions(self) -> bool:
        terms = (_terms(label) for label in self._labels if label.kind is LabelKind.SLASHED)
        return all(top < bottom and math.gcd(top, bottom) == 1 for top, bottom in terms)

    # Lists of numbers

    def _pair(self, label: _Label) -> str:
        question, (first, second) = label.question, label.numbers
        if 0 <= first < second and _asks_for_seconds(question):
            return "temporal_iou"
        if question.says(Cue.CLICK, Cue.POINT) and min(first, second) >= 0 and not self._is_rare(LabelKind.PAIR):
            return Ambiguous.between("click", "math" if label.is_text else "order")
        if listed := _asked_list(question):
            return listed
        if label.is_text and not question.has_times and (self._is_rare(LabelKind.PAIR) or min(first, second) < 0):
            return "math" if label.text.startswith("(") else self._formula
        matched = "text" if label.is_text else "any"
        meanings = ["math", "set"] if label.text.startswith("(") else [matched, "order", "set"]
        if first == second and not (label.is_text or self._pairs_may_be_points):
            return self._accepted
        return Ambiguous.between(*["click"] * self._pairs_may_be_points, *meanings, *["span"] * (0 <= first < second))

    @cached_property
    def _pairs_may_be_points(self) -> bool:
        """Whether enough pairs fall for them to be points. Spans and ranges nearly all rise."""
        pairs = [label.numbers for label in self._labels if label.kind is LabelKind.PAIR]
        return 10 * sum(first > second for first, second in pairs) > len(pairs)

    def _four(self, label: _Label) -> str:
        question = label.question
        if not question.says(*_PLACES):
            if listed := _asked_list(question):
                return Ambiguous.between("box", "click", listed) if self._are_all_boxes else listed
            if label.is_text and self._is_rare(LabelKind.FOUR):
                return self._formula
        if boxed := self._box(label):
            return boxed
        if not _has_area(label):
            return self._numbers(label)
        points_out = question.has_stills and question.says(Cue.ONE) and self._are_all_boxes  # "Which cup is full?"
        return "iou" if points_out or not question.text else Ambiguous.between("box", "click", "order", "set")

    @cached_property
    def _are_all_boxes(self) -> bool:
        """Whether the labels could all be boxes, as orderings and sets of numbers soon could not."""
        return all(label.kind is LabelKind.FOUR and _has_area(label) for label in self._labels)

    def _numbers(self, label: _Label) -> str:
        if not label.is_text and len(set(label.items)) == 1:
            return self._accepted
        if label.is_text and self._is_rare(label.kind):
            return self._formula
        return Ambiguous.between("text" if label.is_text else "any", "order", "set")

    def _box(self, label: _Label) -> str | None:
        """Tells a box that is the answer from the target of a click. None if nothing asks for a place at all."""
        question = label.question
        as_box, as_point = question.says(Cue.CORNERS, Cue.BOX), question.says(Cue.POINT)
        if as_box == as_point:
            as_point = as_point or question.says(Cue.CLICK)
            if as_box or (not as_point and question.says(Cue.CONTROL)):
                return Ambiguous.between("box", "click")
        if as_point:
            return "point"
        if self._counts[LabelKind.BOXES] or (label.kind is LabelKind.BOX and self._counts[LabelKind.EMPTY]):
            return "detection"
        return "iou" if as_box or question.says(Cue.LOCATE) else None

    # Lists of texts

    @property
    def _accepted(self) -> str:
        return "vqa" if self._counts[LabelKind.VOTES] > self._counts[LabelKind.TEXTS] else "match"

    @cached_property
    def _are_votes_orderings(self) -> bool:
        """Whether most lists of ten answer a question about order. Annotators are seldom asked one."""
        asked = [label.question.says(Cue.ORDER) for label in self._labels if label.kind is LabelKind.VOTES]
        return 2 * sum(asked) > len(asked)

    def _texts(self, label: _Label) -> str:
        question, items = label.question, label.items
        if len(items) == 2 and are_values(items) and items[0][0].isdigit() and _asks_for_seconds(question):
            return "temporal_iou"
        if self._accepted == "vqa" and not self._are_votes_orderings:
            return "vqa"
        if listed := _asked_list(question):
            unsure = len(items) == len(set(items)) > 1 and self._lists_spellings and are_alike(items)
            return Ambiguous.between("any", listed) if unsure else listed
        if len(items) == 1 or are_alike(items):
            return self._accepted
        is_several = _looks_like_several(label) and (are_values(items) or not self._lists_spellings)
        return Ambiguous.between("any", "set", "order") if is_several or self._lists_several else self._accepted

    @cached_property
    def _lists(self) -> list[_Label]:
        return [label for label in self._labels if label.kind is LabelKind.TEXTS and len(label.items) > 1]

    @cached_property
    def _lists_spellings(self) -> bool:
        """Whether most of the source's lists are plainly spellings, so that the few others will be too."""
        plain = sum(are_alike(label.items) or not _looks_like_several(label) for label in self._lists)
        return 2 * plain > len(self._lists) and not self._lists_several

    @cached_property
    def _lists_several(self) -> bool:
        unlike = [label.items for label in self._lists if not are_alike(label.items)]
        return 2 * len(unlike) > len(self._lists) and are_recombined(unlike)


def _looks_like_several(label: _Label) -> bool:
    """Whether unlike items are several answers. Synonyms answer about one thing, or with no prompt come in twos."""
    question, items = label.question, label.items
    if are_values(items) or question.says(Cue.SEVERAL, Cue.ALL, Cue.ORDER) or all(map(question.mentions, items)):
        return True
    return (len(items) > 2 or bool(question.text)) and not question.says(Cue.ONE)


def _document(label: _Label) -> str:
    """The verifier for a JSON label. `json` needs a place or time to be exact, and takes a list in any order."""
    question, value = label.question, decoded(label.answer)
    found = list(measurements_in(value))
    if len(found) == 1 and _is_span(value) and (question.has_times or _asks_for_seconds(question)):
        return "temporal_iou"
    for numbers, is_named in found:
        if len(numbers) == 4 and (is_named or question.says(*_PLACES, Cue.LOCATE)):
            return Ambiguous.between("fields", "box", "boxes")
        if len(numbers) == 2 and (question.has_times or _asks_for_seconds(question)):
            return Ambiguous.between("fields", "span")
        if len(numbers) == 2 and question.says(Cue.CLICK, Cue.POINT):
            return Ambiguous.between("fields", "click")
    return Ambiguous.between("fields", "span") if isinstance(value, Mapping) and found and _is_span(value) else "json"


def _is_span(value: Any) -> bool:
    if isinstance(value, Mapping):
        return value.keys() == {"start", "end"}
    return len(value) == 1 and bool(numbers_in(value[0]))


def _asked_list(question: Question) -> str | None:
    if question.says(Cue.ORDER):
        return "order"
    return "set" if question.says(Cue.ALL) else None


def _asks_for_seconds(question: Question) -> bool:
    in_seconds = question.says(Cue.SECONDS)
    if question.has_times:
        return in_seconds or (question.says(Cue.WHEN) and not question.says(Cue.OTHER_CLOCK))
    return in_seconds and question.says(Cue.WHEN) and not question.has_stills


def _names_something(question: Question) -> bool:
    """Whether digits spell a version, a time or a date, in which 1.10 is not 1.1."""
    return question.says(Cue.DOTTED_NAME) and not question.says(Cue.QUANTITY)


def _has_area(label: _Label) -> bool:
    x1, y1, x2, y2 = label.numbers
    return x1 < x2 and y1 < y2


def _terms(label: _Label) -> tuple[int, int]:
    top, bottom = label.text.split("/")
    return int(top), int(bottom)
