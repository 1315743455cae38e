"""Opens a file with FFmpeg, in the decoder's process. Messages leave out its name, which the caller puts first."""

from __future__ import annotations

import io
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import av
from av.container import InputContainer

from mmrl.errors import InputError
from mmrl.modalities.image import MAX_PIXELS
from mmrl.modalities.video.files import Content

# FFmpeg goes by content, not by name, and would follow a playlist to other files or hosts.
_ONLY_VIDEOS = {"format_whitelist": "mov,matroska,avi,mpegts,mpeg,ogg,gif,flv,asf", "protocol_whitelist": "file"}


@contextmanager
def opened(content: Content) -> Iterator[InputContainer]:
    file = io.BytesIO(content) if isinstance(content, bytes) else content
    try:
        container = av.open(file, "r", container_options=_ONLY_VIDEOS, metadata_errors="ignore")
    except (av.FFmpegError, OSError) as error:
        raise InputError("is not a video in a known format, or its header is lost. Convert it to MP4.") from error
    with container:
        yield container


def decoded(stream: av.VideoStream, packets: Iterable[av.Packet[av.VideoStream]]) -> Iterator[av.VideoFrame]:
    """The frames in the order in which they are shown. A packet that the file's end cut short is left out."""
    codec = stream.codec_context
    if not codec.is_open:
        codec.thread_count = 1  # threads decode ahead, which a seek wastes
        codec.options = {"max_pixels": str(MAX_PIXELS)}  # frames may grow after the first
    for packet in packets:
        if packet.size and not packet.is_corrupt:
            yield from codec.decode(packet)
    yield from codec.decode(None)
