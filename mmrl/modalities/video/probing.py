"""Indexes a file from its packets and its first frame, in the decoder's process."""

from __future__ import annotations

import re
from array import array
from collections.abc import Iterator
from fractions import Fraction

import av
import numpy as np
from av.container import InputContainer
from av.stream import Disposition
from PIL.Image import Transpose

from mmrl.errors import InputError
from mmrl.modalities.image import MAX_PIXELS, SIDEWAYS
from mmrl.modalities.video.files import Content
from mmrl.modalities.video.index import Index
from mmrl.modalities.video.with_pyav import decoded, opened

_SLACK = 1.0  # seconds by which a sound file's header may overstate its length
# By where the display matrix sends a step to the right, and then a step down.
_TURNS = {
    (-1, 0, 0, 1): Transpose.FLIP_LEFT_RIGHT,
    (1, 0, 0, -1): Transpose.FLIP_TOP_BOTTOM,
    (-1, 0, 0, -1): Transpose.ROTATE_180,
    (0, -1, 1, 0): Transpose.ROTATE_90,
    (0, 1, -1, 0): Transpose.ROTATE_270,
    (0, 1, 1, 0): Transpose.TRANSPOSE,
    (0, -1, -1, 0): Transpose.TRANSVERSE,
}


def read_index(content: Content) -> Index:
    with opened(content) as container:
        stream = _video_stream(container)
        codec, kind = stream.codec_context, container.format.name.split(",")[0]
        _within_limits(codec.width, codec.height)
        packets = _Packets()
        noted = packets.note(container.demux(stream))
        first = next(decoded(stream, noted), None)
        if first is None or first.pts is None:
            raise ValueError("it has no frame that can be decoded")
        for _ in noted:
            pass

        stamps = np.unique(packets.stamps)
        stamps = stamps[stamps >= first.pts]  # earlier ones refer to frames that were cut away
        tick = stream.time_base or Fraction(1)
        times = (stamps - stamps[0]).astype(np.float64) * tick.numerator / tick.denominator
        last_gap = times[-1] - times[-2] if len(times) > 1 else 1
        end = round(float(times[-1] + (packets.last_duration * tick or last_gap)), 9)
        stated = _stated_end(container, stream, kind)
        if stated - end - max(float(stamps[0] * tick), 0) > _SLACK:
            raise InputError(
                f"ends after {end:.1f} of its {stated:.1f} seconds. Copy it again, or encode what is left."
            )
        turn = _upright_turn(first)
        width, height = max(1, round(first.width * (stream.sample_aspect_ratio or 1))), first.height
        _within_limits(width, height)
        return Index(
            stream=stream.index,
            stamps=stamps,
            keys=np.array(packets.keys),
            times=times,
            end=end,
            size=(height, width) if turn in SIDEWAYS else (width, height),
            turn=turn,
            counted=kind == "avi" and codec.name in ("h264", "hevc") and codec.has_b_frames,  # AVI stores no such times
            # Elsewhere decord returns wrong frames under the right times, turns them wrongly, or hangs.
            suits_decord=(
                kind in ("mov", "matroska")
                and codec.name == "h264"
                and len(container.streams.video) == 1
                and turn is None
                and packets.count == len(stamps)
                and not packets.open_groups
            ),
        )


class _Packets:
    """The times of a stream's packets, without their data."""

    def __init__(self) -> None:
        self.stamps, self.keys = array("q"), array("q")
        self.count = 0  # with those that show nothing
        self.open_groups = False  # frames refer back across a key frame
        self.last_duration = 0

    def note(self, packets: Iterator[av.Packet[av.VideoStream]]) -> Iterator[av.Packet[av.VideoStream]]:
        """Passes on those that can be decoded."""
        latest = None
        for packet in packets:
            self.count += bool(packet.size)
            if not packet.size or packet.is_corrupt or not (self.keys or packet.is_keyframe):
                continue
            if (stamp := packet.pts) is not None:
                if packet.is_keyframe:
                    if self.keys and stamp < self.keys[-1]:
                        raise ValueError("its times run backwards")
                    self.keys.append(stamp)
                self.open_groups |= bool(self.keys) and stamp < self.keys[-1]
                if not packet.is_discard:  # an edit list hides it
                    self.stamps.append(stamp)
                    if latest is None or stamp > latest:
                        latest, self.last_duration = stamp, max(packet.duration or 0, 0)
            yield packet


def _video_stream(container: InputContainer) -> av.VideoStream:
    for stream in container.streams.video:
        if not stream.disposition & Disposition.attached_pic:  # a song's cover
            if stream.codec_context is None:
                raise InputError("has a codec that cannot be decoded. Convert it to H.264.")
            return stream
    raise InputError("has no video stream. Replace it or remove its row.")


def _stated_end(container: InputContainer, stream: av.VideoStream, kind: str) -> float:
    """The pictures' seconds by the header. 0 where it gives none, or only a length that may be the sound's."""
    if kind == "mov":
        return float((stream.duration or 0) * (stream.time_base or 0))
    if kind == "avi":  # FFmpeg shortens the duration to suit a file that is cut off, but not the count
        return float(stream.frames * (stream.time_base or 0))
    if kind != "matroska":
        return 0
    if tag := re.fullmatch(r"(\d+):(\d+):(\d+\.?\d*)", stream.metadata.get("DURATION", "")):
        return int(tag[1]) * 3600 + int(tag[2]) * 60 + float(tag[3])
    return (container.duration or 0) / av.time_base if len(container.streams) == 1 else 0


def _within_limits(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise InputError(f"has more than {MAX_PIXELS:,} pixels in a frame. Shrink or crop it.")


def _upright_turn(frame: av.VideoFrame) -> Transpose | None:
    """The display matrix, to the nearest quarter turn."""
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return None
    a, b, _, c, d, *_ = np.frombuffer(bytes(matrix), np.int32).tolist()
    nearest = (a, 0, 0, d) if abs(a) >= abs(b) else (0, b, c, 0)
    return _TURNS.get(tuple(np.sign(nearest).tolist()))
