"""The kinds of input that a model can be shown. Each has one adapter, a `Modality`, which is listed here.

The rest of mmrl loops over these adapters, or asks for that of a part.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import TYPE_CHECKING, Any

from mmrl.registry import Registry
from mmrl.types import Medium

if TYPE_CHECKING:
    from mmrl.modalities.base import Modality

# Where two claim a file, the later one has it. Media without a marker are shown in this order.
MODALITIES: Registry[type[Modality[Any]]] = Registry(
    "modality",
    {
        "image": "mmrl.modalities.image:ImageModality",
        "video": "mmrl.modalities.video.adapter:VideoModality",
        "screenshot": "mmrl.modalities.screenshot:ScreenshotModality",
        "robot": "mmrl.robots.modality:RobotModality",
    },
)


@cache
def modalities() -> dict[str, Modality[Medium]]:
    """Every adapter, by its name."""
    return {name: MODALITIES.load(name)() for name in MODALITIES}


@cache
def row_modalities() -> dict[str, Modality[Medium]]:
    """The adapters of media that rows name as files. The others' parts come from environments."""
    return {name: modality for name, modality in modalities().items() if modality.suffixes}


def find_modality(value: object) -> Modality[Medium] | None:
    """The adapter of a value's own class or nearest base class, if it is a medium."""
    return next((own for base in type(value).__mro__ for own in modalities().values() if base in own.part_types), None)


def modality_of(part: Medium) -> Modality[Medium]:
    """The adapter of a part that is not text."""
    if (modality := find_modality(part)) is None:
        raise TypeError(f"No modality has parts of the type {type(part).__name__}.")
    return modality


def timed(media: Iterable[Medium]) -> list[Medium]:
    """The media that are shown as frames with times. Spans in seconds refer to these."""
    return [part for part in media if modality_of(part).is_timed]


def stills(media: Iterable[Medium]) -> list[Medium]:
    """The media that are shown as single pictures. Boxes and points refer to these."""
    return [part for part in media if not modality_of(part).is_timed]


@contextmanager
def closing_decoders() -> Iterator[None]:
    """Leaves no decoder's process behind in a notebook or a sweep. The next file starts a new one."""
    try:
        yield
    finally:
        for modality in modalities().values():
            modality.close()
