"""Places a row's media among its messages."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Literal

from mmrl.columns import Row
from mmrl.data.finder import MediaFinder
from mmrl.errors import InputError
from mmrl.modalities import modality_of, row_modalities
from mmrl.types import Medium, Observation, Part, Text
from mmrl.values import whole_text

Role = Literal["system", "user", "assistant", "tool"]
# What a marker in a row's text does: it must place the media, does so if the counts match, is text, or is deleted.
Markers = Literal["counted", "if_matching", "text", "deleted"]


@dataclass
class Message:
    """One turn of a row's chat, whose text has a slot in the place of each medium."""

    role: Role
    text: str
    # One entry a slot. A `Row` is an empty content block, which awaits a medium from the row's column.
    media: dict[str, list[Medium | Row]] = field(default_factory=lambda: defaultdict(list))

    def slots_for(self, kind: str, media: list[Medium] | list[Row]) -> str:
        """Takes the media, and returns the text that must hold their places."""
        self.media[kind] += media
        return _slot(kind) * len(media)


def with_slots(template: str) -> str:
    """Turns a template's markers into slots, whatever the layout."""
    for kind in row_modalities():
        template = _marker(kind).sub(_slot(kind), template)
    return template


def mark_slots(
    turns: list[Message], kind: str, column: list[Medium], markers: Markers, finder: MediaFinder
) -> list[Medium]:
    """Turns the kind's markers into slots, as the layout has it. Returns all its media, in the slots' order."""
    if slots := [medium for turn in turns for medium in turn.media[kind]]:  # the row gives places, so markers are text
        if (empty := sum(isinstance(slot, Row) for slot in slots)) != len(column):
            raise InputError(
                f"the messages have {empty} empty {kind} blocks for the {len(column)} {kind}s "
                f"of the {kind} column. Give each {kind} one block."
            )
        waiting = iter(column)
        return [_in_block(next(waiting), slot, finder) if isinstance(slot, Row) else slot for slot in slots]
    # A system prompt may speak of the marker, so it has a say only if the other turns lack some.
    marked = [turn for turn in turns if turn.role != "system"]
    if 0 < (count := _count(marked, kind)) < len(column) or (not count and _count(turns, kind) == len(column)):
        marked = turns
    if column and markers != "text" and (markers != "if_matching" or _count(marked, kind) == len(column)):
        for turn in marked:
            turn.text = _marker(kind).sub("" if markers == "deleted" else _slot(kind), turn.text)
    return column


def lend_image_markers(turns: list[Message], kind: str, count: int) -> None:
    """Makes `<image>` markers mark another kind of medium, as LLaVA's rows use them."""
    marked = [turn for turn in turns if turn.role == "user"]
    if _count(marked, "image") == count and not _count(marked, kind):
        for turn in marked:
            turn.text = turn.text.replace("<image>", f"<{kind}>")


def retag_markers(turns: list[Message], kind: str, column: list[Medium]) -> None:
    """Where a column for `kind` has a marker for each medium, makes each marker say what its medium is."""
    marked = [turn for turn in turns if turn.role != "system"]
    if _count(marked, kind) == len(column):
        markers = (f"<{modality_of(medium).name}>" for medium in column)
        for turn in marked:
            turn.text = _marker(kind).sub(lambda _: next(markers), turn.text)


def observations(turns: list[Message], media: Mapping[str, list[Medium]]) -> list[Observation]:
    """The turns with media in their slots or, where their kind has none, before the first user text."""
    texts = [turn.text for turn in turns]
    for kind in reversed(row_modalities()):
        slot, count = _slot(kind), len(media[kind])
        texts = texts if count else [text.replace(slot, f"<{kind}>") for text in texts]
        if not (slots := sum(text.count(slot) for text in texts)):
            first = next((index for index, turn in enumerate(turns) if turn.role == "user"), -1)
            texts[first] = slot * count + texts[first]
        elif slots != count:
            raise InputError(
                f"the prompt has {slots} <{kind}> markers for {count} {kind}s. Give each {kind} one marker, or none."
            )
    waiting = {_slot(kind): iter(media[kind]) for kind in row_modalities()}
    return [Observation(tuple(_parts(text, waiting)), turn.role) for turn, text in zip(turns, texts, strict=True)]


def looks_marked(turn: Observation, kind: str) -> bool:
    """Whether a marker opens or closes a line, as a placeholder does and a word in a sentence seldom does."""
    marker = f"<{kind}>"
    if turn.role != "user" or marker not in turn.text or f"</{kind}>" in turn.text:
        return False
    return any(line.startswith(marker) or line.endswith(marker) for line in map(str.strip, turn.text.splitlines()))


def _in_block(medium: Medium, block: Row, finder: MediaFinder) -> Medium:
    return modality_of(medium).with_settings(medium, block, finder)


def _parts(text: str, waiting: Mapping[str, Iterator[Medium]]) -> Iterator[Part]:
    for piece in filter(None, re.split(f"([{''.join(waiting)}])", text)):
        yield next(waiting[piece]) if piece in waiting else Text(whole_text(piece))


def _slot(kind: str) -> str:
    """The character that holds a medium's place in a text. No row has it, since half a surrogate pair is refused."""
    return chr(0xDBFF - list(row_modalities()).index(kind))


@cache
def _marker(kind: str) -> re.Pattern[str]:
    """A tag that is closed, as in HTML or around a quoted text, is no marker. <image> always is one."""
    return re.compile("<image>" if kind == "image" else f"<{kind}>(?!(?:(?!</?{kind}>).)*+</{kind}>)", re.S)


def _count(turns: list[Message], kind: str) -> int:
    return sum(len(_marker(kind).findall(turn.text)) for turn in turns)
