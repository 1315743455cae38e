"""Any image-text model that has no family of its own. Its parts are found by structure, and its processor is asked."""

import inspect
import re
from collections.abc import Hashable, Sequence
from copy import deepcopy
from functools import cached_property
from typing import Any

import PIL.Image
import torch
from torch import Tensor, nn
from torch.nn import functional

from mmrl.log import log
from mmrl.modalities.image import pad_to_ratio
from mmrl.models.families.base import Family, ProcessedImage
from mmrl.models.families.text import USUAL_ENDS
from mmrl.models.image_limits import limit_images
from mmrl.models.unsupported import unsupported

TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")
_OF_TEXT = ("input_ids", "attention_mask", "labels", "text_replacement_offsets", *TOKEN_TYPES)
_MEDIA_ID = re.compile(r"(image|video|vision|visual|audio|boi|eoi)_\w*token_(ids?|index)")
_CONNECTOR = re.compile("project|connector|merger|aligner|adapter|resampler|embed|mlp")
_OTHER_MEDIA = re.compile("audio|video_tower|^generation_")  # parts that hear, take whole videos or draw
_UNSCALED = ("cohere2_vision",)  # their forward pass ignores the `logit_scale` of their language model
_LARGE, _SMALL = (1200, 900), (90, 120)


class GenericFamily(Family):
    """The family for any model that puts image features in the place of one token, before a causal decoder."""

    needs_check = True
    splits_at_connector = False
    end_of_turn = USUAL_ENDS

    # The parts of the model

    @property
    def backbone(self) -> Any:
        if self.config.is_encoder_decoder:
            raise unsupported(self.config.model_type, "it is an encoder-decoder")
        if (backbone := self.model.base_model) is self.model:
            raise unsupported(self.config.model_type, "it has no base model that runs without the output layer")
        return backbone

    @property
    def language(self) -> nn.Module:
        module: nn.Module = self.backbone.get_decoder()
        return module

    @cached_property
    def tower(self) -> nn.Module:
        found: nn.Module = self.backbone.get_encoder(modality="image")
        return nn.Identity() if found is self.backbone else found

    @property
    def unused(self) -> list[nn.Module]:
        return [child for name, child in self.backbone.named_children() if _OTHER_MEDIA.search(name)]

    @property
    def connectors(self) -> list[nn.Module]:
        """The layers beside the tower and the language model, or else those at the tower's end."""
        beside = {
            name: child
            for name, child in self.backbone.named_children()
            if child not in (self.tower, self.language, *self.unused)
        }
        found = [child for name, child in beside.items() if _CONNECTOR.search(name)]
        return found or [child for name, child in self.tower.named_children() if "merger" in name]

    def sharing_obstacle(self) -> str | None:
        return f"sharing is untested on {self.config.model_type}"

    # Tokens

    def media_token_ids(self) -> set[int]:
        return set(self._media_ids)

    @cached_property
    def _media_ids(self) -> frozenset[int]:
        """The media tokens that the config or processor names, and other added tokens in an image's placeholder."""
        named = [value for name, value in vars(self.config).items() if _MEDIA_ID.fullmatch(name) and value is not None]
        ids = {token for value in named for token in (value if isinstance(value, list | tuple) else [value])}
        added = self.processor.tokenizer.get_added_vocab()
        written = {token for output in self._samples for token in output["input_ids"][0].tolist()}
        ids |= {token for text, token in added.items() if token in written and text.strip()}
        ids |= self._known_ids([self.processor.image_token, getattr(self.processor, "audio_token", None)])
        return frozenset((ids | super().media_token_ids()) - self.stop_token_ids())

    def backbone_arguments(self, is_image: Tensor) -> dict[str, Any]:
        taken = inspect.signature(self.backbone.forward).parameters
        return {name: is_image.long() for name in TOKEN_TYPES if name in taken and name in self._samples[0]}

    def finish_logits(self, logits: Tensor) -> Tensor:
        return logits if self.config.model_type in _UNSCALED else super().finish_logits(logits)

    # Images

    @property
    def max_ratio(self) -> int:
        """1 for a processor that crops to the central square, which would hide the sides of any other shape."""
        images = self.processor.image_processor
        crops = getattr(images, "do_center_crop", False) and not hasattr(images, "image_grid_pinpoints")
        return 1 if crops else 20

    def least_pixels(self) -> int:
        return self._least_pixels

    @cached_property
    def _least_pixels(self) -> int:
        """The pixels that the processor makes of a large image under its lowest limits."""
        images = self.processor.image_processor
        self.processor.image_processor = lowest = deepcopy(images)
        try:
            is_limited = limit_images(lowest, deepcopy(self.config), 1)
            large, small = (self._pixels(self._process(PIL.Image.new("RGB", size))) for size in (_LARGE, _SMALL))
        finally:
            self.processor.image_processor = images
        return max(large, small) if is_limited or large == small else 1

    def limit_processor(self) -> None:
        if not limit_images(self.processor.image_processor, self.config, self.max_pixels) and self._least_pixels == 1:
            log.warning("data.max_pixels does not bound this model's images. Shrink large ones beforehand.")

    @cached_property
    def _samples(self) -> list[Any]:
        """The processor's output for images of several shapes."""
        return [self._process(PIL.Image.new("RGB", size)) for size in (_LARGE, _SMALL)]

    def layout_key(self, size: tuple[int, int]) -> Hashable:
        return None if self.max_ratio == 1 else size

    def prepare(self, image: PIL.Image.Image, **options: Any) -> ProcessedImage:
        output = self._process(pad_to_ratio(image, self.max_ratio, max_side=4096), **options)
        tensors = {name: own for name, own in output.items() if isinstance(own, Tensor) and name not in _OF_TEXT}
        if (replaced := output.get("text_replacement_offsets")) and replaced[0]:
            placeholder = replaced[0][0]["replacement"]
        else:
            placeholder = self.processor.tokenizer.decode(output["input_ids"][0], clean_up_tokenization_spaces=False)
        grid = tuple(tensors["image_grid_thw"][0].tolist()) if "image_grid_thw" in tensors else ()
        # Rounding in a processor that mmrl does not know is no reason to stop a run.
        return ProcessedImage(tensors, placeholder, min(self._pixels(output), self.max_pixels), grid)

    def _process(self, image: PIL.Image.Image, **options: Any) -> Any:
        """Runs the whole processor on a text that is this image alone."""
        options |= {"add_special_tokens": False, "return_text_replacement_offsets": True, "return_tensors": "pt"}
        with torch.device("cpu"):
            return self.processor(text=[self.processor.image_token], images=[[image]], **options)

    def _pixels(self, output: Any) -> int:
        frames = getattr(self.processor.image_processor, "temporal_patch_size", None) or 1
        return int(output["pixel_values"].numel() // 3 // frames)

    def join_images(self, tensors: Sequence[Tensor]) -> Tensor:
        """Batches the tensors, with zeros at the end of every other axis, as processors pad tiles or sides."""
        largest = [max(sizes) for sizes in zip(*(own.shape for own in tensors), strict=True)]

        def padded(own: Tensor) -> Tensor:
            missing = [0 if axis == self.image_axis else most - own.shape[axis] for axis, most in enumerate(largest)]
            return functional.pad(own, [side for count in reversed(missing) for side in (0, count)])

        return super().join_images([padded(own) for own in tensors])
