"""Clips and pages made of the handwritten digits. No digit of a test scene is in a training scene."""

import hashlib
import io
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import PIL.Image
import PIL.ImageDraw
from numpy.typing import NDArray

from mmrl.data.digits import digit_rows
from mmrl.seeds import generator

_COUNTS = {"train": 2000, "test": 300}
_FRAMES = 3
_CLIP_DIGITS = 300  # of each split: few, so that a CPU soon has every frame in its cache
_PAGE, _CARD, _RING = 1000, 20, 130  # pixels: two sides and a radius
_CORNERS = [(x, y) for y in (160, 490, 820) for x in (160, 490, 820)]


def clip_rows(split: str) -> Iterator[dict[str, Any]]:
    """Rows with a video of three digits, one a second, that ask which comes first or last."""
    pictures, labels = _digits(split, most=_CLIP_DIGITS)
    for number in range(_COUNTS[split]):
        random = generator("digit clip", split, number)
        shown = [random.choice(np.flatnonzero(labels == label)) for label in random.permutation(10)[:_FRAMES]]
        place, word = ((0, "first"), (-1, "last"))[number % 2]
        yield {
            "prompt": f"Which digit is shown {word}?",
            "videos": [[pictures[index] for index in shown]],
            "answer": str(labels[shown[place]]),
            "demonstration": f"{'-'.join(map(str, labels[shown]))}. Answer: {labels[shown[place]]}",
        }


def page_rows(split: str) -> Iterator[dict[str, Any]]:
    """Rows with nine tiny digits on a large page, that ask for the one in a ring."""
    pictures, labels = _digits(split)
    for number in range(_COUNTS[split]):
        random = generator("digit page", split, number)
        shown, marked = random.choice(len(labels), len(_CORNERS), replace=False), int(random.integers(len(_CORNERS)))
        x, y = _CORNERS[marked]
        yield {
            "prompt": "Which digit is circled?",
            "images": [_Page(tuple(pictures[index] for index in shown), marked, f"{split}-{number}")],
            "answer": str(labels[shown[marked]]),
            "evidence": [x, y, x + _CARD, y + _CARD],
        }


def _digits(split: str, most: int | None = None) -> tuple[list[Any], NDArray[np.int64]]:
    rows = list(digit_rows(split))[:most]
    return [row["images"][0] for row in rows], np.array([int(row["answer"]) for row in rows])


@dataclass(frozen=True)
class _Page:
    """A page of digits, which is drawn when it is read."""

    digits: tuple[bytes, ...]
    marked: int
    name: str

    @property
    def size(self) -> tuple[int, int]:
        return _PAGE, _PAGE

    @property
    def digest(self) -> str:
        return hashlib.sha256(b"".join(self.digits) + bytes([self.marked])).hexdigest()

    def read_bytes(self) -> bytes:
        page = PIL.Image.new("RGB", self.size, "white")
        for digit, corner in zip(self.digits, _CORNERS, strict=True):
            page.paste(PIL.Image.open(io.BytesIO(digit)).resize((_CARD, _CARD), PIL.Image.Resampling.BICUBIC), corner)
        x, y = (side + _CARD // 2 for side in _CORNERS[self.marked])
        PIL.ImageDraw.Draw(page).circle((x, y), _RING, outline="red", width=50)
        file = io.BytesIO()
        page.save(file, "BMP")
        return file.getvalue()

    def __str__(self) -> str:
        return f"the page {self.name}"
