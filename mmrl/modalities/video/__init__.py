"""Videos, as files or as lists of frames: how long they last, and which frames are shown when."""

import hashlib

from mmrl.errors import InputError
from mmrl.modalities.image import content_digest, image_size
from mmrl.modalities.video.timeline import Timeline
from mmrl.types import Clip, Image, Span, Video

__all__ = ["configure_decoding", "sample_video", "video_digest", "video_size", "video_span"]


def video_span(video: Video) -> Span:
    return Timeline.of_list(len(_frames(video)), video.times).clamp(video.span)


def video_size(video: Video) -> tuple[int, int]:
    return image_size(_frames(video)[0].source)


def sample_video(video: Video, *, count: int | None, fps: float | None, most: int, max_pixels: int) -> Clip:
    frames = _frames(video)
    timeline = Timeline.of_list(len(frames), video.times)
    span = timeline.clamp(video.span)
    chosen = timeline.choose(span, count, fps, most)
    return Clip(tuple(frames[number] for number in chosen), tuple(timeline.times[chosen].tolist()), span)


def video_digest(video: Video) -> str:
    return hashlib.sha256(" ".join(content_digest(frame.source) for frame in _frames(video)).encode()).hexdigest()


def configure_decoding(cache_bytes: int, deadline: float) -> None:
    """Lists of frames need no decoder."""


def _frames(video: Video) -> tuple[Image, ...]:
    if not isinstance(video.source, tuple):
        raise InputError(f"{video.source} is a video file. Give a list of its frames.")
    return video.source
