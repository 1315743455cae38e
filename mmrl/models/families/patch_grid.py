"""Base classes of the families that see an image of any shape as a grid of patches: Gemma 4, Qwen and GLM."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import PIL.Image
import torch
from torch import Tensor
from transformers.utils.generic import is_flash_attention_requested
from transformers.vision_utils import get_vision_cu_seqlens

from mmrl.modalities.image import pad_to_ratio
from mmrl.models.families.base import Family, ProcessedImage
from mmrl.types import Media


class AnyShape(Family):
    """A family whose processor keeps an image's shape, and whose connector makes a token of each square of patches."""

    merge_setting: ClassVar[str] = "merge_size"  # the image processor's attribute for the side of that square

    @property
    def _token_side(self) -> int:
        images = self.processor.image_processor
        return int(images.patch_size * getattr(images, self.merge_setting))

    def layout_key(self, size: tuple[int, int]) -> Hashable:
        return ("padded", size) if max(size) > self.max_ratio * min(size) else self._resized_to(size)

    def _resized_to(self, size: tuple[int, int]) -> Hashable:
        raise NotImplementedError

    def _processed(self, output: Any, positions: str, grid: tuple[int, ...]) -> ProcessedImage:
        """The processor's `output`, in which the tensor named `positions` says where the patches lie."""
        return ProcessedImage(
            tensors={name: output[name] for name in ("pixel_values", positions)},
            placeholder=self.processor.replace_image_token(output, image_idx=0),
            pixels=math.prod(self.resized(grid)),
            grid=grid,
        )

    def on_grid(self, states: Tensor, media: Media) -> Tensor:
        return torch.unflatten(states, 0, (self.resized(media.grid)[1] // self._token_side, -1))

    def resized(self, grid: tuple[int, ...]) -> tuple[int, int]:
        patch = self.processor.image_processor.patch_size
        return grid[2] * patch, grid[1] * patch


class PatchGrid(AnyShape):
    """What Qwen and GLM share: limits in pixels, a connector inside the tower, and a video's frames in pairs."""

    tower_path = "visual"
    connector_path = "visual.merger"
    frames_at_once = 2
    counted_frames: ClassVar[int] = 1  # how often the processor's limits count each pixel of an image

    @property
    def max_ratio(self) -> int:
        """At most 200, past which the processor refuses, and such that one row of tokens fits the budget."""
        return min(200, self.max_pixels // self._token_side**2)

    def least_pixels(self) -> int:
        return self._token_side**2

    def limit_processor(self) -> None:
        images = self.processor.image_processor
        images.size = type(images.size)(**self._limits(self.max_pixels))

    def _limits(self, max_pixels: int) -> dict[str, int]:
        most = max_pixels * self.counted_frames
        # A small image is enlarged and both sides are rounded up, which can make it four times the minimum.
        least = min(self.processor.image_processor.size["shortest_edge"], most // 4)
        return {"shortest_edge": least, "longest_edge": most}

    def prepare(self, image: PIL.Image.Image, **options: Any) -> ProcessedImage:
        output = self._process(pad_to_ratio(image, self.max_ratio, self.max_ratio * self._token_side), **options)
        return self._processed(output, "image_grid_thw", tuple(output["image_grid_thw"][0].tolist()))

    def tower_arguments(self, tensors: dict[str, Tensor], device: torch.device) -> dict[str, Tensor]:
        """Keeps the images' lengths on the host: each layer reads them three times, and would wait for a GPU."""
        arguments = super().tower_arguments(tensors, device)
        if is_flash_attention_requested(self.tower.config):  # by a checkpoint. Its kernel reads them on the device
            return arguments
        return arguments | {"image_cu_seqlens": get_vision_cu_seqlens(tensors["image_grid_thw"])}

    def patches(self, tower_output: Tensor, media: Media) -> Tensor:
        """The mean of the patches that make each token, [tokens, width]."""
        return torch.unflatten(tower_output, 0, (len(media.slots), -1)).mean(1)

    def prepare_frames(self, frames: Sequence[PIL.Image.Image], max_pixels: int) -> ProcessedImage:
        """Processes a pair of frames. To the tower an image is two equal frames, and no pair mixes with another."""
        first, second = (self.prepare(frame, size=self._limits(max_pixels)) for frame in frames)
        halves = [own.tensors["pixel_values"].unflatten(1, (3, 2, -1))[:, :, 0] for own in (first, second)]
        return replace(first, tensors=first.tensors | {"pixel_values": torch.stack(halves, dim=2).flatten(1)})
