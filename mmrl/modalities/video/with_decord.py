"""Reads plain H.264 files. decord does not say which frame it really decoded, so PyAV checks its work."""

import io
import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import decord
import numpy as np
import PIL.Image

from mmrl.modalities.video import with_pyav
from mmrl.modalities.video.files import Content
from mmrl.modalities.video.index import Index

_STANDARD_ERROR = 2


def read_frames(content: Content, index: Index, numbers: Sequence[int]) -> Iterator[PIL.Image.Image]:
    """The frames as they are stored. `numbers` must increase."""
    with _without_complaints():
        witness = _witness(index, numbers)
        [expected] = with_pyav.read_frames(content, index, [witness])
        reader = decord.VideoReader(io.BytesIO(content) if isinstance(content, bytes) else content, num_threads=1)
        if len(reader) != len(index.times):
            raise ValueError(f"it counts {len(reader)} frames of {len(index.times)}")
        first, *starts = reader.get_frame_timestamp([0, *numbers])[:, 0]
        if not np.allclose(np.subtract(starts, first), index.times[list(numbers)], rtol=1e-6, atol=1e-4):
            raise ValueError("its times differ")
        for number in numbers:
            pixels = reader[number].asnumpy()  # a batch would hold them all at full size
            if number == witness and not np.array_equal(pixels, np.asarray(expected)):
                raise ValueError("its pixels differ")
            yield PIL.Image.fromarray(pixels)


@contextmanager
def _without_complaints() -> Iterator[None]:
    """decord paints over damage, of which the only sign is what its FFmpeg prints."""
    with tempfile.TemporaryFile() as printed:
        original = os.dup(_STANDARD_ERROR)
        os.dup2(printed.fileno(), _STANDARD_ERROR)
        try:
            yield
        finally:
            os.dup2(original, _STANDARD_ERROR)
            os.close(original)
        printed.seek(0)
        if complaint := printed.readline():
            raise ValueError(complaint.decode(errors="replace").strip())


def _witness(index: Index, numbers: Sequence[int]) -> int:
    """The frame that is cheapest to decode again, of those that take a seek, since seeks are what go wrong."""

    def rank(number: int) -> tuple[bool, int]:
        key = index.key_before(number)
        return key == index.keys[0], index.stamps[number] - key

    return min(numbers, key=rank)
