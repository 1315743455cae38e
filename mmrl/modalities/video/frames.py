"""A file's frames as images that are decoded when one of them is first read."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from mmrl.modalities.video.decoding import Selection, decode, probe
from mmrl.modalities.video.files import VideoFile, file_digest
from mmrl.types import Image


@dataclass(frozen=True, slots=True)
class _Frame:
    digest: str
    size: tuple[int, int]
    time: float
    selection: Selection = field(compare=False, repr=False)
    place: int = field(compare=False, repr=False)  # within the selection

    def read_bytes(self) -> bytes:
        return decode(self.selection)[self.place]

    def __str__(self) -> str:
        return f"{self.selection.file} at {self.time:g} s"


def lazy_frames(file: VideoFile, numbers: Sequence[int], max_pixels: int) -> tuple[Image, ...]:
    index = probe(file)
    size = _shrunk(index.size, max_pixels)
    selection = Selection(file, file_digest(file), tuple(sorted(set(numbers))), size)
    frames = {}
    for place, number in enumerate(selection.numbers):
        time = float(index.times[number])
        digest = hashlib.sha256(f"{selection.digest} {time} {size}".encode()).hexdigest()
        frames[number] = _Frame(digest, size, time, selection, place)
    return tuple(Image(frames[number]) for number in numbers)


def _shrunk(size: tuple[int, int], max_pixels: int) -> tuple[int, int]:
    width, height = size
    if width * height <= max_pixels:
        return size
    # A thin frame keeps one pixel across, so its length alone must fit.
    return (
        max(1, min(math.isqrt(max_pixels * width // height), max_pixels)),
        max(1, min(math.isqrt(max_pixels * height // width), max_pixels)),
    )
