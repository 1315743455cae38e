"""InternVL, in transformers' own layout (the `-hf` checkpoints): square tiles and a thumbnail."""

from collections.abc import Hashable
from typing import Any, ClassVar

from mmrl.models.families.base import Family


class InternVL(Family):
    marker_names = ("start_image_token", "end_image_token")
    end_of_turn = ("<|im_end|>",)
    shape_syntax = "internvl"
    untiled: ClassVar[dict[str, Any]] = {"crop_to_patches": False}

    def least_pixels(self) -> int:
        size = self.processor.image_processor.size
        return int(size["height"] * size["width"])

    def limit_processor(self) -> None:
        images = self.processor.image_processor
        tiles = self.max_pixels // self.least_pixels() - 1  # more than one brings the thumbnail
        images.crop_to_patches = True
        images.min_patches, images.max_patches = 1, max(1, min(tiles, images.max_patches))

    def layout_key(self, size: tuple[int, int]) -> Hashable:
        return size if self.processor.image_processor.max_patches > 1 else None
