"""SmolVLM (an Idefics3 model) and SmolVLM2: square tiles, and one overview of the whole image."""

import math
from collections.abc import Hashable
from typing import Any

import PIL.Image

from mmrl.errors import InputError
from mmrl.models.families.base import Family


class SmolVLM(Family):
    tower_path = "vision_model"
    connector_path = "connector"
    language_path = "text_model"
    image_axis = 1
    marker_names = ("fake_image_token",)
    end_of_turn = ("<end_of_utterance>",)

    @property
    def _token_side(self) -> int:
        """The side in pixels of the square that becomes one token."""
        return int(self.model.config.vision_config.patch_size * self.model.config.scale_factor)

    def shorten_tower(self, layers: int) -> None:
        encoder = self.backbone.vision_model.encoder
        if layers > len(encoder.layers):
            raise InputError(f"model.tower_layers is {layers}, and this model's tower has {len(encoder.layers)}.")
        del encoder.layers[layers:]
        self.model.config.vision_config.num_hidden_layers = layers

    def least_pixels(self) -> int:
        return self._token_side**2

    def limit_processor(self) -> None:
        """A small budget shrinks the one tile; one that holds 2 x 2 tiles and the overview splits."""
        images = self.processor.image_processor
        fitting = math.isqrt(self.max_pixels) // self._token_side * self._token_side
        tile = min(self.model.config.vision_config.image_size, fitting)
        across = min(math.isqrt(self.max_pixels // tile**2 - 1), images.size["longest_edge"] // tile)
        images.do_image_splitting = images.do_resize = across >= 2
        images.max_image_size = {"longest_edge": tile}
        if images.do_image_splitting:
            images.size = type(images.size)(longest_edge=across * tile)
        self.processor.image_seq_len = (tile // self._token_side) ** 2

    def layout_key(self, size: tuple[int, int]) -> Hashable:
        return size if self.processor.image_processor.do_image_splitting else None

    def _process(self, image: PIL.Image.Image) -> Any:
        return self.processor.image_processor([[image]], return_tensors="pt", return_row_col_info=True)
