"""Units: sets of tasks that are not independent, because they share media, a prompt or a group.

A unit stays on one side of every split, and counts once in an interval.
"""

import hashlib
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress

from scipy.cluster.hierarchy import DisjointSet

from mmrl.data.copies import find_copies
from mmrl.data.downloads import Download
from mmrl.data.fingerprints import content_keys, media_key
from mmrl.errors import InputError
from mmrl.modalities import modality_of
from mmrl.modalities.image import Described
from mmrl.types import ImageSource, Medium, Task


def find_units(tasks: Sequence[Task], near_copies: bool) -> dict[Task, str]:
    """The name of each task's unit. It comes from the unit's first task, so rows that are added leave it as it is."""
    keys = {task: [*([f"group {task.group}"] if task.group else []), *content_keys(task)] for task in tasks}
    # A recording's screens resemble every other's.
    compared = [part for task in tasks if near_copies and not task.recording for part in task.media]
    links = linked([*keys.values(), *_near_copies(compared)])
    names: dict[str, str] = {}
    return {
        task: names.setdefault(links[own[0]], hashlib.sha256(own[0].encode()).hexdigest()[:16])
        for task, own in keys.items()
    }


def linked(groups: Collection[Sequence[str]]) -> DisjointSet:
    """The connected sets of keys, where those of one group are connected."""
    links = DisjointSet(key for keys in groups for key in keys)
    for first, *others in groups:
        for key in others:
            links.merge(first, key)
    return links


def _near_copies(media: Sequence[Medium]) -> Iterator[tuple[str, str]]:
    """Pairs of keys of media whose pictures are all copies of each other's. One blank page in common links nothing."""
    sources: dict[str, ImageSource] = {}
    shown: list[tuple[str, list[str]]] = []
    for part in media:
        # A URL would have to be fetched, and a scene is drawn on demand. Damage is reported where the part is needed.
        if not isinstance(part.source, Download | Described):
            with suppress(InputError):
                pictures = [(media_key(own), own.source) for own in modality_of(part).pictures(part)]
                sources.update(pictures)
                shown.append((media_key(part), [key for key, _ in pictures]))
    copies = linked([*([key] for key in sources), *find_copies(sources)])
    first_with: dict[tuple[str, ...], str] = {}
    for key, own in shown:
        if own:
            yield first_with.setdefault(tuple(copies[picture] for picture in own), key), key


def overlapping(train: Sequence[Task], held_out: Sequence[Task], near_copies: bool = True) -> list[Task]:
    """The held-out tasks that share a unit with training."""
    units = find_units([*train, *held_out], near_copies)
    trained = {units[task] for task in train}
    return [task for task in held_out if units[task] in trained]
