"""GLM-4.1V, GLM-4.5V and GLM-4.6V: images of any shape, and positions along three axes."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.glm4v.image_processing_glm4v import smart_resize
from transformers.models.glm4v_moe.modeling_glm4v_moe import Glm4vMoeTextTopkRouter

from mmrl.models.families.patch_grid import PatchGrid
from mmrl.types import Clip


class Float32Router(Glm4vMoeTextTopkRouter):  # type: ignore[misc]
    """GLM's router, outside autocast. It asks for float32, and rounded scores would choose other experts."""

    def forward(self, hidden_states: Tensor) -> Any:
        with torch.autocast(hidden_states.device.type, enabled=False):
            return super().forward(hidden_states)


def _with_lengths_beside_patches(_: nn.Module, arguments: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """Moves the images' lengths, which `tower_arguments` keeps on the host, to the position embeddings' device."""
    patches, lengths, *others = arguments
    return patches, lengths.to(patches.device), *others


class GlmV(PatchGrid):
    """GLM-V, dense or with experts. Each pair of a video's frames is an image to it, followed by its time."""

    counted_frames = 2
    end_of_turn = ("<|user|>", "<|observation|>")  # the next turn's header
    shape_syntax = "glm"

    def __init__(self, model: Any, processor: Any, max_pixels: int | None) -> None:
        super().__init__(model, processor, max_pixels)
        self.tower.get_submodule("embeddings").register_forward_pre_hook(_with_lengths_beside_patches)
        for module in self.language.modules():
            if type(module) is Glm4vMoeTextTopkRouter:
                module.__class__ = Float32Router

    def media_token_ids(self) -> set[int]:
        names = (f"{kind}_{edge}_token_id" for kind in ("image", "video") for edge in ("start", "end"))
        return super().media_token_ids() | {getattr(self.config, name) for name in names}

    def _resized_to(self, size: tuple[int, int]) -> Hashable:
        least, most = self._limits(self.max_pixels).values()
        return tuple(smart_resize(2, size[1], size[0], factor=self._token_side, min_pixels=least, max_pixels=most))

    def video_prompt(self, clip: Clip, placeholder: str) -> str:
        tokens = placeholder.count(self.processor.image_token)
        pairs = "".join(self.processor.replace_frame_token_id(time, tokens) for time in clip.times[::2])
        return f"<|begin_of_video|>{pairs}<|end_of_video|>"
