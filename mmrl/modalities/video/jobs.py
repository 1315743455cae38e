"""What the decoder's process does. No other process runs a native decoder."""

from collections.abc import Callable, Sequence
from typing import Any

import PIL.Image

from mmrl.modalities.image import SIDEWAYS
from mmrl.modalities.video import with_pyav
from mmrl.modalities.video.files import Content
from mmrl.modalities.video.index import Index
from mmrl.modalities.video.probing import read_index


def run(job: str, *args: Any) -> Any:
    jobs: dict[str, Callable[..., Any]] = {"index": read_index, "pyav": _by_pyav, "decord": _by_decord}
    return jobs[job](*args)


def _by_pyav(content: Content, index: Index, numbers: Sequence[int], size: tuple[int, int]) -> list[bytes]:
    return [_finished(frame, index, size) for frame in with_pyav.read_frames(content, index, numbers)]


def _by_decord(content: Content, index: Index, numbers: Sequence[int], size: tuple[int, int]) -> list[bytes]:
    from mmrl.modalities.video import with_decord

    with with_decord.without_complaints():
        return [_finished(frame, index, size) for frame in with_decord.read_frames(content, index, numbers)]


def _finished(frame: PIL.Image.Image, index: Index, size: tuple[int, int]) -> bytes:
    """Upright and of that size, as a PPM file: bare pixels, which cost nothing to write or to read."""
    width, height = size
    frame = frame.resize((height, width) if index.turn in SIDEWAYS else size, PIL.Image.Resampling.BICUBIC)
    frame = frame if index.turn is None else frame.transpose(index.turn)
    return f"P6 {width} {height} 255\n".encode() + frame.tobytes()
