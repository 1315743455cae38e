"""Decides whether a task's label still holds once its image is flipped or cropped. In doubt, it does not."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from PIL.ImageColor import colormap

from mmrl.data.labels import demonstrated_turns
from mmrl.syntax.coordinates import find_shapes, rewrite_tagged
from mmrl.types import Task
from mmrl.values import as_text

# Matched against whole words.
_POSITION = r"""
    \w*(?:left|right)\w* | lft | rt | top(?:most)? | bottom\w* | up(?:per\w*|wards?|side)? | down\w* | low(?:er\w*|est)?
    | high(?:er|est)? | above | below | over | under\w* | beneath | atop | (?:north|south|east|west)\w*
    | \w*clockwise | o'?clock | horizontal\w* | vertical\w* | diagonal\w* | rows? | columns? | axis | quadrant
    | tall\w* | wide\w* | narrow\w* | short\w* | landscape | portrait | mirror\w* | flipp\w* | rotat\w* | invert\w*
    | tilt\w* | lean\w* | facing | towards? | ris(?:e|es|ing) | fall\w* | [ai]ncreas\w* | decreas\w* | peak
    | (?:a|de)scend\w* | max\w* | min(?:imum)? | slope | trend | (?:driver|passenger)(?:'?s)?[ ]side | port | starboard
    | medial | lateral | superior | inferior | anterior | posterior
    | links | linke\w* | recht\w* | oben | obere\w* | unten | untere\w* | gauche | droite? | haut | bas
    | izquierd\w* | derech\w* | arriba | abajo | esquerd\w* | direit\w* | sinistr\w* | destr[ao] | sopra | sotto
"""
_ORDER = r"""
    first(?!,|[ ](?:think|output|reason)) | second | third | (?:four|fif|six|seven|eigh|nin|ten)th | \d+(?:st|nd|rd|th)
    | last | next | previous | order\w* | preced\w* | start\w* | begin\w* | ends?
"""
_READING = r"""
    text | words? | letters? | digits? | numbers? | characters? | reads? | says? | written | labell?ed | titled? | named
    | signs? | arrows? | back | forward | undo | redo | click | tap | press | buttons? | icons? | links? | menus?
    | the[ ](?:\d+|[b-z]) | \d+[ ]?(?:x|by)[ ]?\d+
"""
# A crop moves the middle and the edges, and may cut away the neighbour that tells an object from its like.
_SURROUNDINGS = r"""
    cent(?:er|re|ral)\w* | middle | corner | edge | side | half | border | margin | near\w* | clos(?:e|er|est) | by
    | (?:far|fur)(?:th\w+)? | beside | between | behind | front | adjacent | opposite | around | among | same | than
    | with(?:out)? | holding | touching | (?:on|in|inside|outside|at)[ ](?:an?|the)[ ](?!image|picture|photo)\w+
"""
_DEPENDS_ON_DIRECTION = re.compile(rf"\b(?:{_POSITION}|{_ORDER}|{_READING})\b", re.X)
_DEPENDS_ON_SURROUNDINGS = re.compile(rf"\b(?:{_SURROUNDINGS})\b", re.X)
_ENGLISH = re.compile(r"\b(?:the|box|find|locate|detect|where|what|which|every|each|all|colou?r)\b")
# How to write the answer, which says nothing of the image.
_ANSWER_FORMAT = re.compile(r"\b(?:answer|reply|respond) with\b|\b(?:top|upper).left and (?:bottom|lower).right\b")


def safe_changes(task: Task, changes: Sequence[str]) -> list[str]:
    """The changes under which the task's label is known to hold. A row's `augment` column overrules this."""
    if (stated := str(task.columns.get("augment")).strip().lower()) in ("true", "false"):
        return list(changes) if stated == "true" else []
    words = _ANSWER_FORMAT.sub("", " ".join(_texts(task)).lower().replace("_", " "))
    is_understood = _ENGLISH.search(task.prompt.text.lower()) and all(c.isascii() or not c.isalpha() for c in words)
    is_alone = len(task.images) == len(task.media) == 1  # or the question may compare them
    if not (is_understood and is_alone) or _DEPENDS_ON_DIRECTION.search(words) or _has_fixed_shapes(task):
        return []
    label = demonstrated_turns(task)[-1] if task.answer is None else as_text(task.answer).strip()
    is_shapes = task.spatial and (label == "[]" or bool(find_shapes(label)))
    if is_shapes and not _DEPENDS_ON_SURROUNDINGS.search(words):
        return list(changes)
    # Any other answer in words may be read from the image, or count what a crop cuts away.
    return [change for change in changes if change != "crop"] if is_shapes or label.lower() in colormap else []


def is_box(value: Any) -> bool:
    return isinstance(value, list) and len(value) == 4 and all(isinstance(number, int | float) for number in value)


def _texts(task: Task) -> Iterator[str]:
    yield from (turn.text for turn in task.turns)
    written = (task.answer, task.demonstration, task.columns.get("chosen"), task.columns.get("rejected"))
    yield from (as_text(value).strip() for value in written if value is not None)


def _has_fixed_shapes(task: Task) -> bool:
    """Whether it holds a shape that would not move with the image: untagged in a prompt, or in another column."""
    asked = " ".join(turn.text for turn in task.turns if turn.role != "assistant")
    others = (value for name, value in task.columns.items() if name != "evidence" and is_box(value))
    return bool(find_shapes(rewrite_tagged(asked, lambda _: ""))) or any(box != task.answer for box in others)
