"""What the decoder's process does. No other process runs a native decoder."""

from importlib import import_module
from typing import Any

import PIL.Image

from mmrl.modalities.image import SIDEWAYS
from mmrl.modalities.video.files import Content
from mmrl.modalities.video.index import Index
from mmrl.modalities.video.probing import read_index


def run(job: str, content: Content, *request: Any) -> Index | list[bytes]:
    """Makes a file's `index`, or reads some of its frames with `pyav` or `decord`."""
    if job == "index":
        return read_index(content)
    index, numbers, size = request
    decoder = import_module(f"mmrl.modalities.video.with_{job}")  # decord is optional
    return [_finished(frame, index, size) for frame in decoder.read_frames(content, index, numbers)]


def _finished(frame: PIL.Image.Image, index: Index, size: tuple[int, int]) -> bytes:
    """Upright and of that size, as a PPM file: bare pixels, which cost nothing to write or to read."""
    width, height = size
    frame = frame.resize((height, width) if index.turn in SIDEWAYS else size, PIL.Image.Resampling.BICUBIC)
    frame = frame if index.turn is None else frame.transpose(index.turn)
    return f"P6 {width} {height} 255\n".encode() + frame.tobytes()
