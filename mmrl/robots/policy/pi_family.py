"""π0 and π0.5: a PaliGemma, and an action expert that reads its keys and values."""

from collections.abc import Sequence
from typing import Any

import PIL.Image
import PIL.ImageOps
import torch
from torch import nn

from mmrl.models.families.base import Family, ProcessedImage


class Pi(Family):
    """The parts, image preparation and prompt of π0 and π0.5."""

    @property
    def backbone(self) -> Any:
        return self.model.model.vlm

    @property
    def config(self) -> Any:
        return self.model.config.vlm_config

    @property
    def expert(self) -> list[nn.Module]:
        return [self.model.model.dit, self.model.embed_action_time, self.model.action_out_proj]

    def prepare(self, image: PIL.Image.Image, **options: Any) -> ProcessedImage:
        """Pads to a square with black bars on both sides, as in training. transformers pads one side with grey."""
        square, processor = PIL.ImageOps.pad(image, (max(image.size),) * 2), self.processor
        pixels = self._process(square)["pixel_values"]
        return ProcessedImage(
            {"pixel_values": pixels}, processor.image_token * processor.image_seq_length, pixels.numel() // 3
        )

    def stop_token_ids(self) -> set[int]:
        """None, since the model writes no text and has no generation config."""
        return set()

    def prompt(self, instruction: str, state: Sequence[float]) -> str:
        """The text that follows the images. These models have no chat template."""
        with torch.device("cpu"):
            return str(self.processor.build_prompts([instruction], [[]], torch.tensor([state]) if state else None)[0])
