"""The Qwen models: any aspect ratio, positions along three axes, and connectors inside the tower."""

from collections.abc import Hashable, Sequence
from typing import Any

import PIL.Image
import torch
from torch import Tensor, nn
from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize
from transformers.vision_utils import get_vision_window_index

from mmrl.modalities.image import pad_to_ratio
from mmrl.models.families.base import Family, Prepared
from mmrl.types import Context, Media


class Qwen2VL(Family):
    tower_path = "visual"
    connector_path = "visual.merger"
    end_of_turn = ("<|im_end|>",)
    shape_syntax = "qwen2"

    @property
    def _token_side(self) -> int:
        images = self.processor.image_processor
        return int(images.patch_size * images.merge_size)

    @property
    def max_ratio(self) -> int:
        """Qwen refuses a ratio past 200, and one row of tokens must fit the budget."""
        return min(200, self.max_pixels // self._token_side**2)

    def least_pixels(self) -> int:
        return self._token_side**2

    def limit_processor(self) -> None:
        images = self.processor.image_processor
        # A small image is enlarged and both sides are rounded up, which can make it four times the minimum.
        least = min(images.size["shortest_edge"], self.max_pixels // 4)
        images.size = type(images.size)(shortest_edge=least, longest_edge=self.max_pixels)

    def layout_key(self, size: tuple[int, int]) -> Hashable:
        if max(size) > self.max_ratio * min(size):
            return "padded", size
        least = self.processor.image_processor.size["shortest_edge"]
        return tuple(smart_resize(size[1], size[0], self._token_side, least, self.max_pixels))

    def prepare(self, image: PIL.Image.Image) -> Prepared:
        output = self._process(pad_to_ratio(image, self.max_ratio, self.max_ratio * self._token_side))
        grid = tuple(output["image_grid_thw"][0].tolist())
        return Prepared(
            tensors={name: output[name] for name in ("pixel_values", "image_grid_thw")},
            placeholder=self.processor.replace_image_token(output, image_idx=0),
            pixels=grid[1] * grid[2] * self.processor.image_processor.patch_size**2,
            grid=grid,
        )

    def patches(self, tower_output: Tensor, media: Media) -> Tensor:
        """The mean of those that make each token."""
        return torch.unflatten(tower_output, 0, (len(media.slots), -1)).mean(1)

    def on_grid(self, states: Tensor, media: Media) -> Tensor:
        return torch.unflatten(states, 0, (media.grid[1] // self.processor.image_processor.merge_size, -1))

    def resized(self, grid: tuple[int, ...]) -> tuple[int, int]:
        patch = self.processor.image_processor.patch_size
        return grid[2] * patch, grid[1] * patch

    def positions(self, context: Context) -> Tensor:
        """Always explicit: left alone, the model reuses offsets that it remembers from its last call."""
        with torch.device("cpu"):
            tokens = torch.tensor([context.tokens])
            grids = torch.tensor([media.grid for media in context.media]) if context.media else None
            positions: Tensor = self.backbone.get_rope_index(
                tokens, mm_token_type_ids=(tokens == self.image_token_id).int(), image_grid_thw=grids
            )[0]
        return positions[:, 0]


class Qwen25VL(Qwen2VL):
    coordinates = "resized"
    shape_syntax = "qwen_json"

    def connect(self, tower_outputs: Sequence[Tensor], media: Media) -> Tensor:
        return self._in_order(super().connect(tower_outputs, media), media)

    def patches(self, tower_output: Tensor, media: Media) -> Tensor:
        return self._in_order(super().patches(tower_output, media), media)

    def _in_order(self, states: Tensor, media: Media) -> Tensor:
        """The tower works on patches in window order, and only puts them back after the connector."""
        vision = self.model.config.vision_config
        with torch.device("cpu"):
            order, _ = get_vision_window_index(
                torch.tensor([media.grid]), vision.spatial_merge_size, vision.window_size, vision.patch_size
            )
        return states.index_select(-2, order.argsort().to(states.device))


class Qwen3VL(Qwen2VL):
    """Also adds features from inner layers of the tower to the first layers of the language model."""

    shape_syntax = "qwen_json"

    @property
    def connectors(self) -> list[nn.Module]:
        return [*super().connectors, *self.backbone.visual.deepstack_merger_list]

    def language_arguments(self, features: Tensor, is_image: Tensor) -> dict[str, Any]:
        return {"visual_pos_masks": is_image, "deepstack_visual_embeds": list(features[1:])}


class Qwen35(Qwen2VL):
    shape_syntax = "qwen_json"
