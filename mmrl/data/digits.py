"""The built-in data sets of handwritten digits: single ones, clips and pages. Training and test rows share no digit.

They are made of scikit-learn's copy of the UCI handwritten digits, by Alpaydin and Kaynak.
"""

import hashlib
import io
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import PIL.Image
import PIL.ImageDraw
import PIL.ImageOps
from numpy.typing import NDArray

from mmrl.seeds import generator

SPLITS = {"train": slice(None, -300), "test": slice(-300, None)}
PROMPT = "What digit is this?\nAnswer the question using a single word or phrase."
_COUNTS = {"train": 2000, "test": 300}
_FRAMES = 3
_CLIP_DIGITS = 300  # of each split: few, so that a CPU soon has every frame in its cache
_PAGE, _CARD, _RING = 1000, 20, 130  # pixels: two sides and a radius
_CORNERS = [(x, y) for y in (160, 490, 820) for x in (160, 490, 820)]


def digit_rows(split: str) -> Iterator[dict[str, Any]]:
    """The quick start's rows, with one digit each."""
    for number, picture, label in zip(*_digits(split), strict=True):
        yield {"id": f"digit-{number}", "prompt": PROMPT, "images": [picture], "answer": str(label)}


def clip_rows(split: str) -> Iterator[dict[str, Any]]:
    """Rows with a video of three digits, one a second, that ask which comes first or last."""
    _, pictures, labels = _digits(split, most=_CLIP_DIGITS)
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
    _, pictures, labels = _digits(split)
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


def _digits(split: str, most: int | None = None) -> tuple[range, list[bytes], NDArray[np.int64]]:
    """The split's digits: their numbers in the whole set, their pictures and their labels."""
    from sklearn.datasets import load_digits  # slow to import, and only these data sets need it

    digits = load_digits()
    numbers = range(len(digits.target))[SPLITS[split]][:most]
    return numbers, [_picture(digits.images[number]) for number in numbers], digits.target[numbers]


def _picture(ink: NDArray[np.float64]) -> bytes:
    """8 x 8 counts from 0 to 16, as dark ink on white paper with a margin. The processor enlarges it."""
    image = PIL.Image.fromarray((255 - ink * 255 / 16).round().astype(np.uint8))
    file = io.BytesIO()
    PIL.ImageOps.expand(image, border=2, fill=255).save(file, "PNG")
    return file.getvalue()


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
