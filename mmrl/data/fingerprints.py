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
from mmrl.modalities.image import content_digest, once
from mmrl.modalities.video import video_digest
from mmrl.redaction import map_texts, map_urls, redact_urls
from mmrl.types import Image, Part, Stored, Task, Text, Video
from mmrl.values import plain

_UNREADABLE = "unreadable"
_PIXEL_DIGESTS: WeakKeyDictionary[Image, str] = WeakKeyDictionary()  # of PIL images, for as long as their task lives


class FileName(str):
    """A source that is only called after its file. The fingerprint ignores the name, so the file may be renamed."""


def question_key(task: Task) -> Hashable:
    """Equal for tasks that show the same images, frames and text."""
    media = (*map(image_key, task.images), *map(_as_shown, task.videos))
    return media, tuple(turn.text for turn in task.turns), _setting(task)


def fingerprint(tasks: Sequence[Task], signed: bool = False) -> str:
    """A digest of what the tasks say, with only a sample of each video file. Released runs hold it, so it is fixed.

    The credentials of URLs may change, and count only if `signed`, as they did in the first release.
    """
    digest, said = hashlib.sha256(), partial(_said, signed=signed)
    for task in tasks:
        turns = [
            [turn.role, *(said(part.text) if isinstance(part, Text) else _shown(part, signed) for part in turn.parts)]
            for turn in task.turns
        ]
        source = None if isinstance(task.source, FileName) else task.source
        # A table writes an absent value as an empty cell, where JSON leaves the key out.
        naming_files = (*FILE_KEYS, "steps") if task.recording else FILE_KEYS
        columns = {fold(k): v for k, v in task.columns.items() if v is not None and fold(k) not in naming_files}
        labels = plain([task.answer, task.verifier, task.demonstration, task.spatial, columns], _type_name)
        labels += [task.reply_start] if task.reply_start else []
        labels += [(step.observation.text, repr(step.command)) for step in task.recording]
        content = [task.id, turns, [image_key(image, signed) for image in task.images], source, said(labels)]
        digest.update(json.dumps(content, sort_keys=True).encode())
        if task.trajectory:
            digest.update(task.trajectory.moves.tobytes() + task.trajectory.states.tobytes())
    return digest.hexdigest()


def fingerprint_like(recorded: str | None, tasks: Sequence[Task]) -> str:
    """The tasks' fingerprint, to compare with one that a run of any release recorded."""
    return recorded if recorded is not None and recorded == fingerprint(tasks, signed=True) else fingerprint(tasks)


def row_fingerprint(task: Task) -> str:
    """A digest of all that one task says and shows. It stays the same when its files move."""
    whole = [fingerprint([task]), *map(_whole_video_key, task.videos)]
    return hashlib.sha256(" ".join(whole).encode()).hexdigest()[:16]


def _whole_video_key(video: Video) -> str:
    key, source = video_key(video), video.source
    if isinstance(source, tuple | Download) or key.startswith(_UNREADABLE):
        return key
    return cached_digest(source) if isinstance(source, Path) else once(_stored_digest, source)


def _stored_digest(source: Stored) -> str:
    return hashlib.sha256(source.read_bytes()).hexdigest()


def _said(value: Any, signed: bool) -> Any:
    return value if signed else map_texts(partial(map_urls, _unsigned), value)


def _unsigned(url: str) -> str:
    return Download(redact_urls(url, only_credentials=True)).unsigned


def _shown(part: Part, signed: bool) -> Hashable:
    return _as_shown(part, signed) if isinstance(part, Video) else None


def _as_shown(video: Video, signed: bool = False) -> Hashable:
    return video_key(video, signed), video.span, video.times, video.frames


def _type_name(value: Any) -> str:
    """An object's `repr` may hold its address, which differs in each process."""
    return type(value).__name__


def content_keys(task: Task, signed: bool = False) -> list[str]:
    media = [*(image_key(own, signed) for own in task.images), *(video_key(own, signed) for own in task.videos)]
    text = "\n".join(turn.text for turn in task.turns if turn.role != "system")
    return media or [text + _setting(task)]


def _setting(task: Task) -> str:
    """What else decides a live episode: its seed, and any other column."""
    if not task.is_live:
        return ""
    apart = ("id", "seed", "prompt", "demonstration", "source", "split")
    columns = {fold(k): str(v) for k, v in task.columns.items() if v is not None and fold(k) not in apart}
    return json.dumps([task.seed, columns], sort_keys=True)


def image_key(image: Image, signed: bool = False) -> str:
    """Images count by content, so a copy under another name is the same image.

    A URL counts as written, but for its signature, since a split must not change with a server's health.
    """
    if isinstance(image.source, Download):
        return image.source.url if signed else image.source.unsigned
    try:
        if not isinstance(image.source, PIL.Image.Image):
            return content_digest(image.source)
        return _PIXEL_DIGESTS.get(image) or _PIXEL_DIGESTS.setdefault(image, content_digest(image.source))
    except InputError:  # reported, by row, where the image is needed
        return _unreadable(image.source)


def video_key(video: Video, signed: bool = False) -> str:
    """As for an image, whatever the span. Lists that only share some frames differ, or a black frame would link all."""
    if isinstance(video.source, tuple):  # `video_digest` would download the frames that are URLs
        return hashlib.sha256(" ".join(image_key(frame, signed) for frame in video.source).encode()).hexdigest()
    if isinstance(video.source, Download):
        return video.source.url if signed else video.source.unsigned
    try:
        return video_digest(video)
    except InputError:
        return _unreadable(video.source)


def _unreadable(source: object) -> str:
    return f"{_UNREADABLE} {source.name if isinstance(source, Path) else ''}"
