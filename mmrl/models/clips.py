"""Chooses the frames of a video that fit a model's budget."""

from dataclasses import replace

from mmrl.config.video import USUAL_FPS, VideoConfig
from mmrl.errors import InputError
from mmrl.modalities.image import image_size, load_image, png_bytes
from mmrl.modalities.video import configure_decoding, sample_video, video_digest
from mmrl.models.vision import ImageEncoder
from mmrl.seeds import generator
from mmrl.types import Clip, Image, Video


class Clips:
    def __init__(self, vision: ImageEncoder, config: VideoConfig) -> None:
        self._vision, self._config, self._at_once = vision, config, vision.family.frames_at_once
        configure_decoding(config.cache_mb << 20, config.timeout)

    def of(self, video: Video) -> Clip:
        """Its frames have one size. The last is repeated if the model takes them in pairs and it has no partner."""
        config, pixels, most = self._config, self._vision.frame_pixels, self._most(video)
        if video.frames or (config.frames and not config.fps):
            clip = sample_video(video, count=video.frames or config.frames, fps=None, most=most, max_pixels=pixels)
        else:
            most = min(most, config.frames or most)
            clip = sample_video(video, count=None, fps=config.fps or USUAL_FPS, most=most, max_pixels=pixels)
        size = image_size(clip.frames[0].source)
        frames = [_at_size(frame, size) for frame in clip.frames]
        if config.shuffle:
            frames = [frames[index] for index in generator("shuffle", video_digest(video)).permutation(len(frames))]
        missing = -len(frames) % self._at_once
        return replace(clip, frames=(*frames, *frames[-1:] * missing), times=clip.times + clip.times[-1:] * missing)

    def _most(self, video: Video) -> int:
        first = sample_video(video, count=2, fps=None, most=2, max_pixels=self._vision.frame_pixels).frames[0]
        tokens, budget = self._vision.layout(first, is_frame=True).tokens, self._config.max_tokens
        if tokens > budget:
            raise InputError(f"one frame takes {tokens} tokens, and video.max_tokens is {budget}. Raise it.")
        return budget // tokens * self._at_once


def _at_size(frame: Image, size: tuple[int, int]) -> Image:
    return frame if image_size(frame.source) == size else Image(png_bytes(load_image(frame.source).resize(size)))
