"""The quick start's data: scikit-learn's copy of the UCI handwritten digits, by Alpaydin and Kaynak."""

import io
from collections.abc import Iterator
from typing import Any

import numpy as np
import PIL.Image
import PIL.ImageOps
from numpy.typing import NDArray

SPLITS = {"train": slice(None, -300), "test": slice(-300, None)}
PROMPT = "What digit is this?\nAnswer the question using a single word or phrase."


def digit_rows(split: str) -> Iterator[dict[str, Any]]:
    from sklearn.datasets import load_digits  # slow to import, and only this data set needs it

    digits = load_digits()
    for index in range(len(digits.target))[SPLITS[split]]:
        picture, label = _picture(digits.images[index]), str(digits.target[index])
        yield {"id": f"digit-{index}", "prompt": PROMPT, "images": [picture], "answer": label}


def _picture(ink: NDArray[np.float64]) -> bytes:
    """8 x 8 counts from 0 to 16, as dark ink on white paper with a margin. The processor enlarges it."""
    image = PIL.Image.fromarray((255 - ink * 255 / 16).round().astype(np.uint8))
    file = io.BytesIO()
    PIL.ImageOps.expand(image, border=2, fill=255).save(file, "PNG")
    return file.getvalue()
