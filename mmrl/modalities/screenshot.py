"""Screenshots: their adapter, and how they are shown to the policy, with numbered marks, and only the latest few."""

from collections.abc import Sequence
from dataclasses import replace

import PIL.ImageDraw
import PIL.ImageFont

from mmrl.errors import InputError
from mmrl.modalities.image import ImageModality, frozen_pixels, load_image, png_bytes
from mmrl.types import Image, Observation, Screenshot, Text

FORGOTTEN = Text("(image no longer shown)")
_COLOURS = ("#d00000", "#0040d0", "#007020", "#9000b0", "#a05000")  # all dark enough for white digits


class ScreenshotModality(ImageModality):
    """An image of a screen, with the boxes of its controls. It comes from an environment or a recording."""

    name, noun, part_types, suffixes = "screenshot", "a screenshot", (Screenshot,), ""

    def frozen(self, part: Image) -> Screenshot:
        assert isinstance(part, Screenshot)
        marks = tuple((float(x1), float(y1), float(x2), float(y2)) for x1, y1, x2, y2 in part.marks)
        if any(x2 < x1 or y2 < y1 for x1, y1, x2, y2 in marks):
            raise InputError("a screenshot's marks must be boxes, (x1, y1, x2, y2).")
        return Screenshot(frozen_pixels(part.source), marks)


def with_marks(observation: Observation) -> Observation:
    parts = (_marked(part) if isinstance(part, Screenshot) and part.marks else part for part in observation.parts)
    return replace(observation, parts=tuple(parts))


def _marked(screenshot: Screenshot) -> Screenshot:
    image = load_image(screenshot.source)
    draw, font = PIL.ImageDraw.Draw(image), PIL.ImageFont.load_default(max(11, min(image.size) // 45))
    for number, (x1, y1, x2, y2) in enumerate(screenshot.marks, start=1):
        colour, corner = _COLOURS[number % len(_COLOURS)], (max(x1, 0) + 1, max(y1, 0) + 1)
        draw.rectangle((x1, y1, x2, y2), outline=colour, width=max(1, min(image.size) // 400))
        left, top, right, bottom = draw.textbbox(corner, str(number), font, anchor="lt")
        draw.rectangle((left - 1, top - 1, right + 1, bottom + 1), fill=colour)
        draw.text(corner, str(number), "white", font, anchor="lt")
    return replace(screenshot, source=png_bytes(image))


def windowed(observations: Sequence[Observation], history: int | None) -> list[Observation]:
    """The latest observation that has images keeps them, and so do `history` before it."""
    pictured = [index for index, observation in enumerate(observations) if observation.images]
    old = set() if history is None else set(pictured[: -history - 1])
    return [_forgotten(seen) if index in old else seen for index, seen in enumerate(observations)]


def _forgotten(observation: Observation) -> Observation:
    return replace(observation, parts=tuple(FORGOTTEN if isinstance(p, Image) else p for p in observation.parts))


def latest_screenshot(observations: Sequence[Observation]) -> Screenshot | None:
    shots = [image for observation in observations for image in observation.images if isinstance(image, Screenshot)]
    return shots[-1] if shots else None
