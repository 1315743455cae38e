"""Gemma 3: one input size, and image tokens that see each other in both directions."""

from typing import Any

from torch import Tensor

from mmrl.models.attention_patterns import FULL, SLIDING
from mmrl.models.families.base import Family


class Gemma3(Family):
    """Gemma 3's vision-language models, with pan-and-scan switched off."""

    marker_names = ("boi_token",)
    end_of_turn = ("<end_of_turn>",)
    image_attention = (FULL, SLIDING)

    def limit_processor(self) -> None:
        self.processor.image_processor.do_pan_and_scan = False

    def finish_logits(self, logits: Tensor) -> Tensor:
        """Leaves the logits alone: unlike its text-only form, Gemma 3 ignores `final_logit_softcapping`."""
        return logits

    def backbone_arguments(self, is_image: Tensor) -> dict[str, Any]:
        return {"token_type_ids": is_image.long()}
