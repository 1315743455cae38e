"""Gemma 4: images of any shape in one of five numbers of tokens, and an input of its own for each layer."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import PIL.Image
import torch
from torch import Tensor, nn
from transformers.models.gemma4.image_processing_gemma4 import get_aspect_ratio_preserving_size

from mmrl.modalities.image import pad_to_ratio
from mmrl.models.families.base import ProcessedImage
from mmrl.models.families.gemma4_markup import Gemma4Markup
from mmrl.models.families.patch_grid import AnyShape
from mmrl.models.families.smolvlm import clock
from mmrl.syntax.coordinates import Frame
from mmrl.types import Clip, Media

_TOKEN_BUDGETS = (70, 140, 280, 560, 1120)  # the only ones that its processor takes


class Gemma4(AnyShape):
    """Gemma 4, dense or with experts. Its audio tower, if it has one, is left as it is."""

    connector_path = "embed_vision"
    merge_setting = "pooling_kernel_size"
    marker_names = ("boi_token", "eoi_token", "audio_token", "boa_token", "eoa_token")
    end_of_turn = ("<turn|>", "<|tool_response>")
    shape_syntax = "gemma4"
    markup = Gemma4Markup()
    has_video_token = True
    max_ratio = _TOKEN_BUDGETS[0]  # one row of tokens must fit the smallest budget, or the image would be squeezed

    @property
    def unused(self) -> list[nn.Module]:
        return [part for part in (self.backbone.audio_tower, self.backbone.embed_audio) if part is not None]

    # The language model

    @property
    def image_attention(self) -> tuple[str, ...]:
        is_two_way = self.config.text_config.use_bidirectional_attention == "vision"
        return ("sliding_attention",) if is_two_way else ()

    def language_arguments(self, features: Tensor | None, is_image: Tensor, tokens: Tensor) -> dict[str, Any]:
        if not self.config.text_config.hidden_size_per_layer_input:
            return {}
        ids = tokens.masked_fill(is_image, self.config.text_config.pad_token_id)
        return {"per_layer_inputs": self.backbone.language_model.get_per_layer_inputs(ids, None)}

    def backbone_arguments(self, is_image: Tensor) -> dict[str, Any]:
        return {"mm_token_type_ids": is_image.long()}

    # Images

    def least_pixels(self) -> int:
        return _TOKEN_BUDGETS[0] * self._token_side**2

    def default_pixels(self) -> int:
        return int(self.processor.image_processor.max_soft_tokens) * self._token_side**2

    def describe_images(self) -> str:
        return f"{super().describe_images()}, in up to {self._tokens(self.max_pixels)} tokens"

    def limit_processor(self) -> None:
        self.processor.image_processor.max_soft_tokens = self.processor.image_seq_length = self._tokens(self.max_pixels)

    def _tokens(self, max_pixels: int) -> int:
        return max(tokens for tokens in _TOKEN_BUDGETS if tokens * self._token_side**2 <= max_pixels)

    def _resized_to(self, size: tuple[int, int]) -> Hashable:
        images = self.processor.image_processor
        patches = images.max_soft_tokens * images.pooling_kernel_size**2
        resized = get_aspect_ratio_preserving_size(*size[::-1], images.patch_size, patches, images.pooling_kernel_size)
        return tuple(resized)

    def prepare(self, image: PIL.Image.Image, **options: Any) -> ProcessedImage:
        output = self._process(pad_to_ratio(image, self.max_ratio, max_side=4096), **options)
        columns, rows = (output["image_position_ids"][0].amax(0) + 1).tolist()
        return self._processed(output, "image_position_ids", (1, rows, columns))

    def join_images(self, tensors: Sequence[Tensor]) -> Tensor:
        """Pads frames to the longest budget among them as the processor does: pixels with 0, and positions with -1."""
        if tensors[0].ndim == 1:  # counts of frames
            return super().join_images(tensors)
        padding = 0 if tensors[0].is_floating_point() else -1
        return nn.utils.rnn.pad_sequence([own[0] for own in tensors], batch_first=True, padding_value=padding)

    def patches(self, tower_output: Tensor, media: Media) -> Tensor:
        return tower_output

    # Videos

    @property
    def usual_frame_pixels(self) -> int:
        return int(self.processor.video_processor.max_soft_tokens) * self._token_side**2

    def prepare_frames(self, frames: Sequence[PIL.Image.Image], max_pixels: int) -> ProcessedImage:
        return self.prepare(frames[0], max_soft_tokens=self._tokens(max_pixels))

    def video_prompt(self, clip: Clip, placeholder: str) -> str:
        return " ".join(f"{clock(time)} {placeholder}" for time in clip.times)

    def frame_arguments(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        return {
            "pixel_values_videos": tensors["pixel_values"],
            "video_position_ids": tensors["image_position_ids"],
            "num_frames_per_video": torch.ones(1, dtype=torch.long, device="cpu"),
        }

    # Coordinates

    def frame(self, size: tuple[int, int], grid: tuple[int, ...]) -> Frame:
        return replace(super().frame(size, grid), y_first=True)
