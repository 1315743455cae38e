"""SmolVLM (an Idefics3 model) and SmolVLM2: square tiles, and one overview of the whole image."""

import math
from collections.abc import Hashable
from datetime import timedelta
from typing import Any, ClassVar

import PIL.Image
from num2words import num2words
from transformers.models.smolvlm import video_processing_smolvlm as wording

from mmrl.errors import InputError
from mmrl.models.families.base import Family, seconds
from mmrl.types import Clip


class SmolVLM(Family):
    """SmolVLM, SmolVLM2 and Idefics3."""

    tower_path = "vision_model"
    connector_path = "connector"
    language_path = "text_model"
    image_axis = 1
    marker_names = ("fake_image_token",)
    end_of_turn = ("<end_of_utterance>",)
    untiled: ClassVar[dict[str, Any]] = {"do_image_splitting": False, "do_resize": False}

    @property
    def _token_side(self) -> int:
        """The side in pixels of the square that becomes one token."""
        return int(self.config.vision_config.patch_size * self.config.scale_factor)

    @property
    def removable_layers(self) -> int:
        return len(self.backbone.vision_model.encoder.layers)

    def shorten_tower(self, layers: int) -> None:
        encoder = self.backbone.vision_model.encoder
        if layers > len(encoder.layers):
            raise InputError(f"model.tower_layers is {layers}, and this model's tower has {len(encoder.layers)}.")
        del encoder.layers[layers:]
        self.config.vision_config.num_hidden_layers = layers

    def least_pixels(self) -> int:
        return self._token_side**2

    def limit_processor(self) -> None:
        """Shrinks the one tile for a small budget, and splits images if 2 x 2 tiles and the overview fit."""
        images = self.processor.image_processor
        fitting = math.isqrt(self.max_pixels) // self._token_side * self._token_side
        tile = min(self.config.vision_config.image_size, fitting)
        across = min(math.isqrt(self.max_pixels // tile**2 - 1), images.size["longest_edge"] // tile)
        images.do_image_splitting = images.do_resize = across >= 2
        images.max_image_size = {"longest_edge": tile}
        if images.do_image_splitting:
            images.size = type(images.size)(longest_edge=across * tile)
        self.processor.image_seq_len = (tile // self._token_side) ** 2

    def layout_key(self, size: tuple[int, int]) -> Hashable:
        return size if self.processor.image_processor.do_image_splitting else None

    def _process(self, image: PIL.Image.Image, **options: Any) -> Any:
        return self.processor.image_processor([[image]], return_tensors="pt", return_row_col_info=True, **options)

    def run_on_pixels(self, **arguments: Any) -> Any:
        """Runs with embeddings in the tower's dtype, as SmolVLM2 needs. They differ if only one is trained."""
        dtype = self.backbone.dtype
        with self.model.get_input_embeddings().register_forward_hook(lambda _, __, output: output.to(dtype)):
            return super().run_on_pixels(**arguments)

    def video_prompt(self, clip: Clip, placeholder: str) -> str:
        """The processor's own wording, except that a time keeps its fraction of a second."""
        length = timedelta(seconds=int(clip.span[1]))
        intro: str = wording.DEFAULT_VIDEO_INTRO.format(frame_count=num2words(len(clip.times)), video_duration=length)
        frames = (wording.FRAME_TIMESTAMP_MESSAGE.format(timestamp=clock(time)) + placeholder for time in clip.times)
        return intro + "".join(frames) + str(wording.DEFAULT_MEDIA_OUTTRO)


def clock(time: float) -> str:
    """Minutes and seconds, as in 01:02.5."""
    minutes, rest = divmod(round(time, 2), 60)
    return f"{minutes:02.0f}:{'0' * (rest < 10)}{seconds(rest)}"
