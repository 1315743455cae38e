"""Digests of what tasks show and say, which stay the same when their files move."""

import hashlib
import json
from collections.abc import Hashable, Sequence
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import PIL.Image

from mmrl.columns import fold
from mmrl.data.downloads import Download
from mmrl.data.file_digests import cached_digest
from mmrl.data.layouts import FILE_KEYS
from mmrl.errors import InputError
from mmrl.modalities import modality_of
from mmrl.modalities.image import content_digest
from mmrl.redaction import map_texts, map_urls, redact_urls
from mmrl.types import Image, Medium, Part, Task, Text
from mmrl.values import plain

_UNREADABLE = "unreadable"
_PIXEL_DIGESTS: WeakKeyDictionary[Medium, str] = WeakKeyDictionary()  # of PIL images, for as long as their task lives


class FileName(str):
    """A source's name that comes from its file. The fingerprint ignores it, so the file may be renamed."""


def question_key(task: Task) -> Hashable:
    """A key that is equal for tasks with the same text, media and media settings."""
    media = tuple(map(_as_shown, _images_first(task)))
    return media, tuple(turn.text for turn in task.turns), _setting(task)


def fingerprint(tasks: Sequence[Task], signed: bool = False) -> str:
    """A digest of what the tasks say, with each medium's own digest. Released runs hold it, so it is fixed.

    The credentials of URLs may change, and count only if `signed`, as they did in the first release.
    """
    digest = hashlib.sha256()
    for task in tasks:
        digest.update(json.dumps(_content(task, signed), sort_keys=True).encode())
        if task.trajectory:
            digest.update(task.trajectory.moves.tobytes() + task.trajectory.states.tobytes())
    return digest.hexdigest()


def _content(task: Task, signed: bool) -> list[Any]:
    """What the fingerprint covers of one task, as JSON."""

    def said(value: Any) -> Any:
        return value if signed else map_texts(partial(map_urls, _unsigned), value)

    def written(part: Part) -> Any:
        if isinstance(part, Text):
            return said(part.text)
        return None if isinstance(part, Image) else _as_shown(part, signed)  # images are listed apart

    turns = [[turn.role, *map(written, turn.parts)] for turn in task.turns]
    source = None if isinstance(task.source, FileName) else task.source
    naming_files = [*FILE_KEYS, *(key for own in map(modality_of, task.media) if own.suffixes for key in own.columns)]
    naming_files += ["steps"] if task.recording else []
    # A table writes an absent value as an empty cell, where JSON leaves the key out.
    columns = {fold(k): v for k, v in task.columns.items() if v is not None and fold(k) not in naming_files}
    # An object counts by its type, since its `repr` may hold its address, which differs in each process.
    labels = plain([task.answer, task.verifier, task.demonstration, task.spatial, columns], lambda v: type(v).__name__)
    labels += [task.reply_start] if task.reply_start else []
    labels += [(step.observation.text, repr(step.command)) for step in task.recording]
    labels += [step.boxes for step in task.recording if step.on_phone and step.boxes]  # others' are in their commands
    return [task.id, turns, [media_key(image, signed) for image in task.images], source, said(labels)]


def fingerprint_like(recorded: str | None, tasks: Sequence[Task]) -> str:
    """The tasks' fingerprint, to compare with one that a run of any release recorded."""
    return recorded if recorded is not None and recorded == fingerprint(tasks, signed=True) else fingerprint(tasks)


def row_fingerprint(task: Task) -> str:
    """A digest of all that one task says and shows. It stays the same when its files move."""
    whole = [fingerprint([task]), *(_whole_key(part) for part in task.media if modality_of(part).has_sampled_digest)]
    return hashlib.sha256(" ".join(whole).encode()).hexdigest()[:16]


def _whole_key(part: Medium) -> str:
    key, source = media_key(part), part.source
    if isinstance(source, tuple | Download) or key.startswith(_UNREADABLE):
        return key
    return cached_digest(source) if isinstance(source, Path) else content_digest(source)


def _unsigned(url: str) -> str:
    return Download(redact_urls(url, only_credentials=True)).unsigned


def _as_shown(part: Medium, signed: bool = False) -> Hashable:
    return media_key(part, signed), *modality_of(part).settings(part)


def _images_first(task: Task) -> list[Medium]:
    """The order from which recorded splits and units have their names."""
    return sorted(task.media, key=lambda part: not isinstance(part, Image))


def content_keys(task: Task, signed: bool = False) -> list[str]:
    """What a task has in common with those that must be on its side of a split: its media, or else its text."""
    media = [media_key(part, signed) for part in _images_first(task)]
    text = "\n".join(turn.text for turn in task.turns if turn.role != "system")
    return media or [text + _setting(task)]


def _setting(task: Task) -> str:
    """What else decides a live episode: its seed, and any other column."""
    if not task.is_live:
        return ""
    apart = ("id", "seed", "prompt", "demonstration", "source", "split")
    columns = {fold(k): str(v) for k, v in task.columns.items() if v is not None and fold(k) not in apart}
    return json.dumps([task.seed, columns], sort_keys=True)


def media_key(part: Medium, signed: bool = False) -> str:
    """A medium's key by content, so a copy under another name is the same medium, whichever part is shown.

    A URL counts as written, but for its signature, since a split must not change with a server's health.
    Lists that only share some frames differ, or a black frame would link them all.
    """
    source, digest = part.source, modality_of(part).digest
    if isinstance(source, tuple):
        return hashlib.sha256(" ".join(media_key(frame, signed) for frame in source).encode()).hexdigest()
    if isinstance(source, Download):
        return source.url if signed else source.unsigned
    try:
        if not isinstance(source, PIL.Image.Image):
            return digest(part)
        return _PIXEL_DIGESTS.get(part) or _PIXEL_DIGESTS.setdefault(part, digest(part))
    except InputError:  # reported, by row, where it is needed
        return f"{_UNREADABLE} {source.name if isinstance(source, Path) else ''}"
