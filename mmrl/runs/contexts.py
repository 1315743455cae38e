"""Contexts as JSON and image files, for a checkpoint or a served teacher. Only what the model reads is kept."""

from collections.abc import Callable, Iterable, Iterator
from functools import cache
from typing import Any

import PIL.Image

from mmrl.modalities.image import load_image, png_bytes
from mmrl.types import Context, Image, Media


class NumberedContexts:
    """Gives each context and those that it extends a number, so that steps that shared one still do."""

    def __init__(self) -> None:
        self._numbers: dict[Context, int] = {}

    def number(self, context: Context) -> int:
        return [self._numbers.setdefault(own, len(self._numbers)) for own in context.lineage][-1]

    def described(self) -> list[dict[str, Any]]:
        return [
            {
                "tokens": context.tokens,
                "state": context.proprioception,
                "media": [
                    [media.key, media.slots, media.grid, media.times, media.max_pixels] for media in context.media
                ],
                "earlier": self._numbers[context.earlier] if context.earlier else None,
            }
            for context in self._numbers
        ]

    def files(self) -> Iterator[tuple[str, bytes]]:
        """The name and the content of each distinct image."""
        for media in {media.key: media for context in self._numbers for media in context.media}.values():
            for number, source in enumerate(image.source for image in media.images):
                source = png_bytes(load_image(source)) if isinstance(source, PIL.Image.Image) else source
                yield f"{media.key}-{number}", source if isinstance(source, bytes) else source.read_bytes()


def read_contexts(described: Iterable[dict[str, Any]], read: Callable[[str], bytes]) -> list[Context]:
    """The contexts in the order of their numbers. `read` gives an image's content by its name."""
    image = cache(lambda name: Image(read(name)))

    def media(key: str, slots: list[int], grid: list[int], times: list[float], max_pixels: int | None = None) -> Media:
        first, *later = (image(f"{key}-{number}") for number in range(len(times) or 1))
        return Media(first, key, tuple(slots), tuple(grid), tuple(times), tuple(later), max_pixels=max_pixels)

    contexts: list[Context] = []
    for saved in described:
        shown = tuple(media(*own) for own in saved["media"])
        earlier = None if saved["earlier"] is None else contexts[saved["earlier"]]
        contexts.append(Context((), tuple(saved["tokens"]), shown, tuple(saved["state"]), earlier))
    return contexts
