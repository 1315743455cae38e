"""The kinds of input that a model can be shown. Each has one adapter, a `Modality`, which is listed here.

The rest of mmrl loops over these adapters, or asks for that of a part. `register_modality` adds a user's own.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from mmrl.errors import InputError
from mmrl.modalities.base import Modality
from mmrl.registry import Registry
from mmrl.types import Medium

# Where two claim a file, the later one has it. Media without a marker are shown in this order.
MODALITIES: Registry[type[Modality[Any]]] = Registry(
    "data.modalities",
    {
        "image": "mmrl.modalities.image:ImageModality",
        "video": "mmrl.modalities.video:VideoModality",
        "document": "mmrl.modalities.document:DocumentModality",
        "screenshot": "mmrl.modalities.screenshot:ScreenshotModality",
        "robot": "mmrl.robots.modality:RobotModality",
    },
)
_registered: set[object] = set()  # a file is run once, so that the parts already made keep their adapter


@cache
def modalities() -> dict[str, Modality[Medium]]:
    """Every adapter, by its name."""
    return {name: MODALITIES.load(name)() for name in MODALITIES}


@cache
def row_modalities() -> dict[str, Modality[Medium]]:
    """The adapters of media that rows name as files. The others' parts come from environments."""
    return {name: modality for name, modality in modalities().items() if modality.suffixes}


def register_modality(modality: str | type[Modality[Any]]) -> None:
    """Adds a `Modality` subclass, or one named `file.py:Class`, for as long as this process lives."""
    if modality in _registered:
        return
    adapter = MODALITIES.load(modality) if isinstance(modality, str) else modality
    is_adapter = isinstance(adapter, type) and issubclass(adapter, Modality)
    if not (is_adapter and all(hasattr(adapter, own) for own in ("name", "noun", "part_types"))):
        raise InputError(f"{modality} must be a subclass of mmrl.Modality, with a name, a noun and part_types.")
    if not (adapter.name.isidentifier() and adapter.name.islower()) or adapter.name in MODALITIES:
        raise InputError(f"{modality} cannot have the name {adapter.name!r}. Give it a new word in lower case.")
    modalities()[adapter.name] = adapter()
    row_modalities.cache_clear()
    _registered.add(modality)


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
