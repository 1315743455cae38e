"""The places of a row's images and videos among its messages."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Literal

from mmrl.columns import Row
from mmrl.data.finder import MediaFinder, Medium
from mmrl.data.kinds import KINDS, Kind
from mmrl.errors import InputError
from mmrl.types import Observation, Part, Text, Video
from mmrl.values import whole_text

Role = Literal["system", "user", "assistant", "tool"]
# What a marker in a row's text does: it must place the media, does so if the counts match, is text, or is deleted.
Markers = Literal["counted", "if_matching", "text", "deleted"]

# Each holds a place in a text. No row can spell them, since half a surrogate pair is refused.
_SLOTS: dict[Kind, str] = {"image": "\udbff", "video": "\udbfe"}
_ANY_SLOT = re.compile(f"([{''.join(_SLOTS.values())}])")
_MARKERS: dict[Kind, re.Pattern[str]] = {
    "image": re.compile("<image>"),
    "video": re.compile("<video>(?!(?:(?!</?video>).)*+</video>)", re.S),  # one that is closed is HTML
}


@dataclass
class Message:
    role: Role
    text: str
    # One entry a slot. A `Row` is an empty content block, which awaits a medium from the row's column.
    media: dict[Kind, list[Medium | Row]] = field(default_factory=lambda: {kind: [] for kind in KINDS})

    def slots_for(self, kind: Kind, media: list[Medium] | list[Row]) -> str:
        """Takes the media, and returns the text that must hold their places."""
        self.media[kind] += media
        return _SLOTS[kind] * len(media)


def with_slots(template: str) -> str:
    """A template's markers are places in every layout."""
    for kind in KINDS:
        template = _MARKERS[kind].sub(_SLOTS[kind], template)
    return template


def mark_slots(
    turns: list[Message], kind: Kind, column: list[Medium], markers: Markers, finder: MediaFinder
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
            turn.text = _MARKERS[kind].sub("" if markers == "deleted" else _SLOTS[kind], turn.text)
    return column


def lend_image_markers(turns: list[Message], videos: int) -> None:
    """LLaVA's rows mark a video with `<image>`."""
    marked = [turn for turn in turns if turn.role == "user"]
    if _count(marked, "image") == videos and not _count(marked, "video"):
        for turn in marked:
            turn.text = turn.text.replace("<image>", "<video>")


def retag_markers(turns: list[Message], kind: Kind, column: list[Medium]) -> None:
    """Where a column for `kind` has a marker for each medium, makes each marker say what its medium is."""
    marked = [turn for turn in turns if turn.role != "system"]
    if _count(marked, kind) == len(column):
        markers = ("<video>" if isinstance(medium, Video) else "<image>" for medium in column)
        for turn in marked:
            turn.text = _MARKERS[kind].sub(lambda _: next(markers), turn.text)


def observations(turns: list[Message], media: Mapping[Kind, list[Medium]]) -> list[Observation]:
    """Media stand in their slots or, where their kind has none, before the first user text: images, then videos."""
    texts = [turn.text for turn in turns]
    for kind in reversed(KINDS):
        slot, count = _SLOTS[kind], len(media[kind])
        texts = texts if count else [text.replace(slot, f"<{kind}>") for text in texts]
        if not (slots := sum(text.count(slot) for text in texts)):
            first = next((index for index, turn in enumerate(turns) if turn.role == "user"), -1)
            texts[first] = slot * count + texts[first]
        elif slots != count:
            raise InputError(
                f"the prompt has {slots} <{kind}> markers for {count} {kind}s. Give each {kind} one marker, or none."
            )
    waiting = {_SLOTS[kind]: iter(media[kind]) for kind in KINDS}
    return [Observation(tuple(_parts(text, waiting)), turn.role) for turn, text in zip(turns, texts, strict=True)]


def looks_marked(turn: Observation, kind: Kind) -> bool:
    """A placeholder opens or closes a line, where a word in a sentence seldom does."""
    marker = f"<{kind}>"
    if turn.role != "user" or marker not in turn.text or f"</{kind}>" in turn.text:
        return False
    return any(line.startswith(marker) or line.endswith(marker) for line in map(str.strip, turn.text.splitlines()))


def _in_block(medium: Medium, block: Row, finder: MediaFinder) -> Medium:
    return finder.with_settings(medium, block) if isinstance(medium, Video) else medium


def _parts(text: str, waiting: Mapping[str, Iterator[Medium]]) -> Iterator[Part]:
    for piece in filter(None, _ANY_SLOT.split(text)):
        yield next(waiting[piece]) if piece in waiting else Text(whole_text(piece))


def _count(turns: list[Message], kind: Kind) -> int:
    return sum(len(_MARKERS[kind].findall(turn.text)) for turn in turns)
