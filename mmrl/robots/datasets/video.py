"""Frames from video files, by their times. A few decoders stay open, so reading on from the last frame is cheap.

`mmrl.modalities.video` indexes a whole file and decodes a chosen set of frames in another process. Here single frames
are drawn at random from files that hold many episodes.
"""

import math
import threading
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

import av
import numpy as np
import PIL.Image
from av.container import InputContainer
from numpy.typing import NDArray

from mmrl.caches import BoundedCache
from mmrl.modalities.image import png_bytes
from mmrl.robots.datasets.files import File, explained
from mmrl.robots.datasets.frames import Frames

_DECODERS = BoundedCache["_Decoder"](12, lambda _: 1)  # counted in open files
_TICKS = 1_000_000  # positions in a second
_ONLY_VIDEOS = {"format_whitelist": "mov,matroska,avi"}  # FFmpeg would follow a playlist to other files or hosts


def video_frames(file: File, times: NDArray[np.float64], fps: float) -> Frames:
    return Frames(_FrameSource(file, fps), np.rint(times * _TICKS).astype(np.int64))


@lru_cache(maxsize=64)
def last_time(file: File) -> float:
    """The time of a video's last frame in seconds, found without decoding any."""
    with explained(file.path), _open(file, codec_whitelist="none") as container:
        stream = container.streams.video[0]
        container.seek(1 << 40, stream=stream)
        packets = [(packet.pts, packet.is_corrupt) for packet in container.demux(stream) if packet.size]
        if not packets or packets[-1][1]:
            raise ValueError("it ends early")
        return float(max(time or 0 for time, _ in packets) * (stream.time_base or 0))


@dataclass(frozen=True, slots=True)
class _FrameSource:
    file: File
    fps: float

    def read(self, position: int) -> bytes:
        return png_bytes(_DECODERS.get(self, lambda: _Decoder(self)).image_at(position / _TICKS))

    def name(self, position: int) -> str:
        return f"{self.file.path} frame {round(position / _TICKS * self.fps)}"


class _Decoder:
    def __init__(self, source: _FrameSource) -> None:
        self._container, self._lock = _open(source.file), threading.Lock()
        weakref.finalize(self, self._container.close)  # once it has left the cache, and no thread reads from it
        self._stream = self._container.streams.video[0]
        self._stream.codec_context.thread_count = 1  # threads decode ahead, which a seek wastes
        self._slack = 0.5 / max(source.fps, float(self._stream.average_rate or 0))
        self._frames: Iterator[av.VideoFrame] = iter(())
        self._time = self._key_time = math.inf
        self._run = 0.0  # the longest time seen since a key frame: a shorter way is decoded, and a longer one sought

    def image_at(self, time: float) -> PIL.Image.Image:
        with self._lock:
            image: PIL.Image.Image = self._frame_at(time).to_image()
        return image

    def _frame_at(self, time: float) -> av.VideoFrame:
        near = self._slack < time - self._time <= self._run + 3 * self._slack
        frame = self._read_to(time) if near else None
        for start in (time + self._slack, time - 1, 0):  # a seek goes by decoding order, so it can land too late
            if frame is None:
                self._container.seek(int(max(start, 0) / (self._stream.time_base or 1)), stream=self._stream)
                self._frames, self._key_time = self._container.decode(self._stream), math.inf
                frame = self._read_to(time)
        if frame is None:
            raise ValueError(f"there is no frame at {time:.3f} s")
        return frame

    def _read_to(self, time: float) -> av.VideoFrame | None:
        for frame in self._frames:
            self._time = frame.time
            if frame.key_frame:
                self._key_time = frame.time
            self._run = max(self._run, frame.time - self._key_time)
            if frame.is_corrupt:  # the decoder has painted over damage, which the following frames would inherit
                self._frames = iter(())
                raise ValueError("it cannot be decoded")
            if frame.time >= time - self._slack:
                return frame if frame.time <= time + self._slack else None
        return None


def _open(file: File, **options: str) -> InputContainer:
    return av.open(str(file.path), "r", container_options=_ONLY_VIDEOS | options, metadata_errors="ignore")
