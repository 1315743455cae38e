"""Videos, as files or as lists of frames: how long they last, and which frames are shown when.

Nothing here decodes more than a file's first frame. The others wait until their pixels are read.
"""

import hashlib

from mmrl.modalities.image import content_digest
from mmrl.modalities.video.decoding import probe
from mmrl.modalities.video.files import file_digest
from mmrl.modalities.video.frames import lazy_frames
from mmrl.modalities.video.timeline import Timeline
from mmrl.types import Clip, Span, Video


def video_span(video: Video) -> Span:
    """The span that is shown, clamped to the video. The whole of it runs from 0 to the end of the last frame."""
    return _timeline(video).clamp(video.span)


def sample_video(video: Video, *, count: int | None, fps: float | None, most: int, max_pixels: int) -> Clip:
    """The frames on screen at `count` evenly spaced times, or else `fps` times a second, but at `most` so many.

    A file's frames are shrunk to `max_pixels`. A list's are left as they are.
    """
    timeline = _timeline(video)
    span = timeline.clamp(video.span)
    numbers = timeline.choose(span, count, fps, most)
    if isinstance(video.source, tuple):
        frames = tuple(video.source[number] for number in numbers)
    else:
        frames = lazy_frames(video.source, numbers, max_pixels)
    return Clip(frames, tuple(timeline.times[numbers].tolist()), span)


def video_digest(video: Video) -> str:
    """A hash of the content, even if it is damaged, whatever its name and whichever span is shown."""
    if not isinstance(video.source, tuple):
        return file_digest(video.source)
    return hashlib.sha256(" ".join(content_digest(frame.source) for frame in video.source).encode()).hexdigest()


def _timeline(video: Video) -> Timeline:
    if isinstance(video.source, tuple):
        return Timeline.of_list(len(video.source), video.times)
    index = probe(video.source)
    return Timeline(str(video.source), index.times, index.end)
