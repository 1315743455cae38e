"""Holds tasks out for evaluation, so that none of their images or videos is trained on."""

import hashlib
import json
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from operator import attrgetter
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import PIL.Image
from scipy.cluster.hierarchy import DisjointSet

from mmrl.data.columns import fold
from mmrl.data.downloads import Download
from mmrl.data.layouts import FILE_KEYS
from mmrl.data.values import plain
from mmrl.errors import InputError
from mmrl.modalities.image import content_digest
from mmrl.modalities.video import video_digest
from mmrl.seeds import derive_seed, generator
from mmrl.types import Image, Part, Task, Text, Video

MAX_HELD_OUT = 1000

SourceOf = Callable[[Task], Hashable]
_OWN_SOURCE: SourceOf = attrgetter("source")
_PIXEL_DIGESTS: WeakKeyDictionary[Image, str] = WeakKeyDictionary()  # of PIL images, for as long as their task lives


class FileName(str):
    """A source that is only called after its file. The fingerprint ignores the name, so the file may be renamed."""


def hold_out(tasks: Sequence[Task], share: float, source_of: SourceOf = _OWN_SOURCE) -> tuple[list[Task], list[Task]]:
    """Training and held-out tasks. The choice depends on their content, not on a seed or on row order.

    Each source has tasks on both sides, if that takes no more than about twice the share.
    """
    clusters = _clusters(tasks)
    if len(clusters) < 2:
        raise InputError(
            "Nothing can be held out: the rows all share an image, a video or a prompt. "
            "Give data.eval, or set eval.limit=0."
        )
    wanted = min(max(1, round(share * len(tasks))), MAX_HELD_OUT)
    sizes = Counter(map(source_of, tasks))
    training = sizes.copy()
    held: set[Task] = set()

    def hold(cluster: list[Task], sparing: bool = True) -> None:
        taken = Counter(map(source_of, cluster))
        if not sparing or all(count < training[source] for source, count in taken.items()):
            held.update(cluster)
            training.subtract(taken)

    def fill(sparing: bool) -> None:
        for cluster in clusters:
            size = len(held) + len(cluster)
            if abs(size - wanted) < abs(len(held) - wanted) and size < len(tasks) and cluster[0] not in held:
                hold(cluster, sparing)

    if len(sizes) > 1:
        for cluster in sorted(clusters, key=len):
            fits = len(held) + len(cluster) <= min(2 * wanted + 1, MAX_HELD_OUT)
            if fits and any(training[source] == sizes[source] for source in map(source_of, cluster)):
                hold(cluster)
    fill(sparing=True)
    if len(sizes) > wanted > len(held):  # nearly every row is a source of its own
        fill(sparing=False)
    if not held:
        smallest = min(clusters, key=len)
        held.update(smallest)
    return [task for task in tasks if task not in held], [task for task in tasks if task in held]


def at_most(limit: int, tasks: Sequence[Task], source_of: SourceOf = _OWN_SOURCE) -> list[Task]:
    """A fixed random choice, since files are often sorted by label. One task of each source comes first."""
    order: list[int] = generator("eval.limit").permutation(len(tasks)).tolist()
    firsts = set({source_of(tasks[index]): index for index in reversed(order)}.values())
    chosen = sorted(order, key=lambda index: index not in firsts)[:limit]
    return [tasks[index] for index in sorted(chosen)]


def overlapping(train: Sequence[Task], held_out: Sequence[Task]) -> list[Task]:
    """The held-out tasks that share an image, a video or a whole text prompt with training."""
    seen = {key for task in train for key in _content(task)}
    return [task for task in held_out if seen.intersection(_content(task))]


def question_key(task: Task) -> Hashable:
    """Equal for tasks that show the same images, frames and text."""
    media = (*map(_image_key, task.images), *map(_as_shown, task.videos))
    return media, tuple(turn.text for turn in task.turns), _setting(task)


def fingerprint(tasks: Sequence[Task]) -> str:
    """A digest of all that the tasks say. It stays the same when their files move."""
    digest = hashlib.sha256()
    for task in tasks:
        turns = [[turn.role, *map(_described, turn.parts)] for turn in task.turns]
        source = None if isinstance(task.source, FileName) else task.source
        # A table writes an absent value as an empty cell, where JSON leaves the key out.
        naming_files = (*FILE_KEYS, "steps") if task.recording else FILE_KEYS
        columns = {fold(k): v for k, v in task.columns.items() if v is not None and fold(k) not in naming_files}
        labels = plain([task.answer, task.verifier, task.demonstration, task.spatial, columns], _type_name)
        labels += [(step.observation.text, repr(step.command)) for step in task.recording]
        content = [task.id, turns, [_image_key(image) for image in task.images], source, labels]
        digest.update(json.dumps(content, sort_keys=True).encode())
        if task.trajectory:
            digest.update(task.trajectory.moves.tobytes() + task.trajectory.states.tobytes())
    return digest.hexdigest()


def _described(part: Part) -> Hashable:
    return part.text if isinstance(part, Text) else _as_shown(part) if isinstance(part, Video) else None


def _as_shown(video: Video) -> Hashable:
    return _video_key(video), video.span, video.times, video.frames


def _type_name(value: Any) -> str:
    """An object's `repr` may hold its address, which differs in each process."""
    return type(value).__name__


def _content(task: Task) -> list[str]:
    media = [*map(_image_key, task.images), *map(_video_key, task.videos)]
    text = "\n".join(turn.text for turn in task.turns if turn.role != "system")
    return media or [text + _setting(task)]


def _setting(task: Task) -> str:
    """What else decides a live episode: its seed, and any other column."""
    if task.env != "live":
        return ""
    apart = ("id", "seed", "prompt", "demonstration", "source", "split")
    columns = {fold(k): str(v) for k, v in task.columns.items() if v is not None and fold(k) not in apart}
    return json.dumps([task.seed, columns], sort_keys=True)


def _image_key(image: Image) -> str:
    """Images count by content, so a copy under another name is the same image.

    A URL counts as written, since a split must not change with a server's health.
    """
    if isinstance(image.source, Download):
        return image.source.url
    try:
        if not isinstance(image.source, PIL.Image.Image):
            return content_digest(image.source)
        return _PIXEL_DIGESTS.get(image) or _PIXEL_DIGESTS.setdefault(image, content_digest(image.source))
    except InputError:  # reported, by row, where the image is needed
        return _unreadable(image.source)


def _video_key(video: Video) -> str:
    """As for an image, whatever the span. Lists that only share some frames differ, or a black frame would link all."""
    if isinstance(video.source, tuple):  # `video_digest` would download the frames that are URLs
        return hashlib.sha256(" ".join(map(_image_key, video.source)).encode()).hexdigest()
    if isinstance(video.source, Download):
        return video.source.url
    try:
        return video_digest(video)
    except InputError:
        return _unreadable(video.source)


def _unreadable(source: object) -> str:
    return f"unreadable {source.name if isinstance(source, Path) else ''}"


def _clusters(tasks: Sequence[Task]) -> list[list[Task]]:
    """Sets of tasks that are linked by shared content, in a fixed random order."""
    contents = [_content(task) for task in tasks]
    links = DisjointSet(key for keys in contents for key in keys)
    for first, *others in contents:
        for key in others:
            links.merge(first, key)
    clusters: dict[str, list[Task]] = {}
    for task, keys in zip(tasks, contents, strict=True):
        clusters.setdefault(links[keys[0]], []).append(task)
    return [clusters[root] for root in sorted(clusters, key=lambda root: derive_seed(min(links.subset(root))))]
