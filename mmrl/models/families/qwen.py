"""The Qwen models: any aspect ratio, positions along three axes, and connectors inside the tower."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize
from transformers.vision_utils import get_vision_window_index

from mmrl.models.families.base import seconds
from mmrl.models.families.patch_grid import PatchGrid
from mmrl.models.families.qwen_windows import batch_windows
from mmrl.types import Clip, Context, Media

_START, _END = "<|vision_start|>", "<|vision_end|>"


class Qwen2VL(PatchGrid):
    """Qwen2-VL, which the later Qwen models vary."""

    end_of_turn = ("<|im_end|>",)
    shape_syntax = "qwen2"
    tags_calls = True
    has_video_token = True

    def _resized_to(self, size: tuple[int, int]) -> Hashable:
        least = self.processor.image_processor.size["shortest_edge"]
        return tuple(smart_resize(size[1], size[0], self._token_side, least, self.max_pixels))

    def video_prompt(self, clip: Clip, placeholder: str) -> str:
        return self._time_note(clip) + _START + placeholder * (len(clip.times) // 2) + _END

    def _time_note(self, clip: Clip) -> str:
        """The text that gives the frames' times, which the position ids do not encode."""
        return f"Frames at {', '.join(map(seconds, clip.times))} s: "

    def frame_arguments(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        return {"pixel_values_videos": tensors["pixel_values"], "video_grid_thw": tensors["image_grid_thw"]}

    def positions(self, context: Context) -> Tensor:
        images, videos = [media for media in context.media if not media.times], _runs_of_frames(context)
        with torch.device("cpu"):
            tokens = torch.tensor([context.tokens])
            return self._mrope_positions(
                context,
                images,
                mm_token_type_ids=(tokens == self.image_token_id).int() + 2 * (tokens == self.frame_token_id),
                video_grid_thw=torch.tensor([(len(run), *run[0].grid[1:]) for run in videos]) if videos else None,
                second_per_grid_ts=torch.tensor([_usual_gap(run) for run in videos]) if videos else None,
            )


def _runs_of_frames(context: Context) -> list[list[Media]]:
    """Groups the frame pairs that have no text between them."""
    runs: list[list[Media]] = []
    for media in (media for media in context.media if media.times):
        if runs and runs[-1][-1].slots[-1] + 1 == media.slots[0]:
            runs[-1].append(media)
        else:
            runs.append([media])
    return runs


def _usual_gap(run: Sequence[Media]) -> float:
    return (run[-1].times[0] - run[0].times[0]) / max(1, len(run) - 1)


class Qwen25VL(Qwen2VL):
    """Qwen2.5-VL: a tower that attends in windows, and positions that tell a video's times."""

    coordinates = "resized"
    shape_syntax = "qwen_json"

    def __init__(self, model: Any, processor: Any, max_pixels: int | None) -> None:
        super().__init__(model, processor, max_pixels)
        batch_windows(self.tower)

    def _time_note(self, clip: Clip) -> str:
        return f"From {seconds(clip.times[0])} s on: " if round(clip.times[0], 2) else ""

    def positions(self, context: Context) -> Tensor:
        """M-RoPE position ids in which a video's inner pairs keep their times. transformers spaces them evenly."""
        positions, rate = super().positions(context), self.config.vision_config.tokens_per_second
        for first, *between, last in (run for run in _runs_of_frames(context) if len(run) > 2):
            start, end = (int(positions[0, media.slots[0]]) for media in (first, last))
            for media in between:
                place = start + int(rate * (media.times[0] - first.times[0]) + 1e-6)
                positions[0, media.slots[0] : media.slots[-1] + 1] = min(place, end)
        return positions

    def stack_features(self, projected: Sequence[Tensor], media: Media) -> Tensor:
        return self._in_order(super().stack_features(projected, media), media)

    def patches(self, tower_output: Tensor, media: Media) -> Tensor:
        return self._in_order(super().patches(tower_output, media), media)

    def _in_order(self, states: Tensor, media: Media) -> Tensor:
        """Puts patches back in raster order. The tower holds them in window order until after the connector."""
        vision = self.model.config.vision_config
        with torch.device("cpu"):
            order, _ = get_vision_window_index(
                torch.tensor([media.grid]), vision.spatial_merge_size, vision.window_size, vision.patch_size
            )
        return states.index_select(-2, order.argsort().to(states.device))


class Qwen35(Qwen2VL):
    """Qwen3.5, dense or with experts. It reads a video's times as text."""

    shape_syntax = "qwen_json"

    def video_prompt(self, clip: Clip, placeholder: str) -> str:
        pairs = zip(clip.times[::2], clip.times[1::2], strict=True)
        return "".join(f"<{(first + second) / 2:.1f} seconds>{_START}{placeholder}{_END}" for first, second in pairs)


class Qwen3VL(Qwen35):
    """Qwen3-VL, dense or with experts. Inner layers of its tower also feed the first layers of its language model."""

    def __init__(self, model: Any, processor: Any, max_pixels: int | None) -> None:
        super().__init__(model, processor, max_pixels)
        self.backbone.language_model._deepstack_process = _add_at_images

    @property
    def connectors(self) -> list[nn.Module]:
        return [*super().connectors, *self.backbone.visual.deepstack_merger_list]

    def language_arguments(self, features: Tensor | None, is_image: Tensor, tokens: Tensor) -> dict[str, Any]:
        return {} if features is None else {"visual_pos_masks": is_image, "deepstack_visual_embeds": list(features[1:])}


def _add_at_images(hidden: Tensor, is_image: Tensor, features: Tensor) -> Tensor:
    """Adds DeepStack features without indexing by the mask, for which transformers waits on the GPU twice a layer."""
    numbers = torch.arange(1, len(features) + 1, device=hidden.device)
    places = torch.searchsorted(is_image.flatten().cumsum(0), numbers)
    return hidden.flatten(0, 1).index_add(0, places, features.to(hidden.dtype)).view_as(hidden)
