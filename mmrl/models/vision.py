"""Turns images into features. Frozen layers run once an image, and trained ones once a pass."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import PIL.Image
import torch
from torch import Tensor, nn

from mmrl.caches import BoundedCache
from mmrl.errors import InputError, RunError
from mmrl.modalities.image import image_size, load_image
from mmrl.models.families import Family
from mmrl.models.families.base import ProcessedImage
from mmrl.types import Image, Media


@dataclass(frozen=True)
class ImageLayout:
    """An image's placeholder text, token count and grid. They follow from its size, so nothing is decoded."""

    placeholder: str
    tokens: int
    grid: tuple[int, ...]


class ImageEncoder:
    """Runs the processor, tower and connector on images. Its preprocessing is fixed, so it caches by content alone."""

    def __init__(self, family: Family, device: torch.device, cache_bytes: int, frame_pixels: int | None = None) -> None:
        self.family, self.device = family, device
        self.frame_pixels = max(min(frame_pixels or family.max_pixels, family.max_pixels), family.least_pixels())
        self.cache = BoundedCache(cache_bytes, _nbytes, keep_oversized=False)
        self.images_encoded = 0
        self._layouts: dict[Hashable, ImageLayout] = {}
        self._tensor_names: list[str] = []
        connector = _trained(family.connectors)
        self._connector_trained = bool(connector)
        self._tower_trained = bool(_trained([family.tower]) - connector)
        # Such as LLaVA-NeXT's `image_newline`, a weight beside the three parts may enter an image's features.
        self._is_any_trained = bool(_trained([family.backbone]) - _trained([family.language]))

    def clear_cache(self) -> None:
        self.cache.clear()
        self.images_encoded = 0

    def cached(self, key: Hashable, compute: Callable[[], Sequence[Tensor]]) -> list[Tensor]:
        """The tensors that `compute` returns, kept in host memory."""
        # Copies, because a view would keep the whole of its source alive uncounted.
        return self.cache.get(key, lambda: [tensor.detach().to("cpu", copy=True) for tensor in compute()])

    def layout(self, image: Image, is_frame: bool = False) -> ImageLayout:
        family, size = self.family, image_size(image.source)
        key = ("frame", size) if is_frame else family.layout_key(size)
        if key not in self._layouts:
            blank = self._prepare([PIL.Image.new("RGB", size)] * family.frames_at_once, is_frame)
            processor, placeholder = family.processor, blank.placeholder
            if is_frame and family.has_video_token:
                placeholder = placeholder.replace(processor.image_token, processor.video_token)
            ids = processor.tokenizer.encode(placeholder, add_special_tokens=False)
            tokens = ids.count(family.frame_token_id if is_frame else family.image_token_id)
            self._layouts[key] = ImageLayout(placeholder, tokens, blank.grid)
        return self._layouts[key]

    def pixels(self, media: Media) -> dict[str, Tensor]:
        """The tower's arguments, for passes that run it every time."""
        tensors = self.cached(("pixels", media.key), lambda: list(self._load(media).values()))
        return dict(zip(self._tensor_names or self._load(media), tensors, strict=True))

    def features(self, media: Media) -> Tensor:
        """An image's features [connectors, tokens, hidden]. Each runs alone, so a cache hit changes no number."""
        if not self.family.splits_at_connector:
            features = self._whole_features(media)
        elif self._tower_trained:
            features = self.family.connect(self._run_tower(self.pixels(media)), media)
        elif self._connector_trained:
            features = self.family.connect(self._tower_states(media), media)
        else:
            (features,) = self.cached(
                ("features", media.key), lambda: [self.family.connect(self._run_frozen_tower(media), media)]
            )
        if features.shape[1] != len(media.slots):
            raise RunError(
                f"The model made {features.shape[1]} features of an image, where its processor wrote "
                f"{len(media.slots)} tokens. Check that they come from the same checkpoint."
            )
        return features.to(self.device)

    def language_inputs(self, tokens: Tensor, images: Sequence[Media], places: Sequence[int]) -> dict[str, Any]:
        """The language model's arguments, with the features of `images` at rising `places` of the flattened tokens."""
        family = self.family
        if not images:
            return family.text_inputs(tokens)
        distinct = {key: self.features(media) for key, media in {media.key: media for media in images}.items()}
        index = torch.tensor(places, device=tokens.device)
        is_image = index.new_zeros(tokens.numel(), dtype=torch.bool).index_fill_(0, index, True).view_as(tokens)
        embeddings = family.embed(tokens.masked_fill(is_image, 0))  # a placeholder's id may have no embedding
        features = torch.cat([distinct[media.key] for media in images], dim=1).to(embeddings.dtype)
        embeddings = embeddings.flatten(0, 1).index_copy(0, index, features[0]).view_as(embeddings)
        return {"inputs_embeds": embeddings, **family.language_arguments(features, is_image, tokens)}

    def _whole_features(self, media: Media) -> Tensor:
        def run(tensors: dict[str, Tensor]) -> Tensor:
            self.images_encoded += 1
            return self.family.image_features(self.family.tower_arguments(tensors, self.device))

        if self._is_any_trained:
            return run(self.pixels(media))
        with torch.no_grad():
            return self.cached(("features", media.key), lambda: [run(self._load(media))])[0]

    def patches(self, media: Media, cached: bool = True) -> Tensor:
        """The tower's own states [places, width]. A caller that keeps what it makes of them needs none `cached`."""
        if not self.family.splits_at_connector:
            raise InputError("robot.reads: mmrl cannot read this model's tower on its own. Set it to [language].")
        if self._tower_trained:
            outputs = self._run_tower(self.pixels(media))
        else:
            outputs = self._tower_states(media) if cached else self._run_frozen_tower(media)
        return self.family.patches(outputs[0], media)

    def _tower_states(self, media: Media) -> list[Tensor]:
        states = self.cached(("tower", media.key), lambda: self._run_frozen_tower(media))
        return [tensor.to(self.device) for tensor in states]

    def _prepare(self, images: Sequence[PIL.Image.Image], are_frames: bool) -> ProcessedImage:
        image = images[0]
        with torch.device("cpu"):
            prepared = (
                self.family.prepare_frames(images, self.frame_pixels) if are_frames else self.family.prepare(image)
            )
        if prepared.pixels > self.family.max_pixels:
            raise RunError(
                f"The processor made {prepared.pixels} pixels of a {image.width} x {image.height} image, "
                f"past the budget of {self.family.max_pixels}. Raise data.max_pixels, in a new run.dir."
            )
        self._tensor_names = list(prepared.tensors)
        return prepared

    def _load(self, media: Media) -> dict[str, Tensor]:
        return self._prepare([load_image(image.source) for image in media.images], bool(media.times)).tensors

    def _run_frozen_tower(self, media: Media) -> list[Tensor]:
        with torch.no_grad():
            return self._run_tower(self._load(media))

    def _run_tower(self, tensors: dict[str, Tensor]) -> list[Tensor]:
        """Returns each connector's input. transformers has no call that stops there, so hooks read it off."""
        seen: dict[nn.Module, Tensor] = {}
        connectors = self.family.connectors

        def read(module: nn.Module, arguments: tuple[Tensor, ...], named: dict[str, Tensor]) -> None:
            seen[module] = (*arguments, *named.values())[0]

        with ExitStack() as hooks:
            for connector in connectors:
                hooks.enter_context(connector.register_forward_pre_hook(read, with_kwargs=True))
            self.family.backbone.get_image_features(**self.family.tower_arguments(tensors, self.device))
        self.images_encoded += 1
        return [seen[connector] for connector in connectors]


def _trained(modules: Iterable[nn.Module]) -> set[nn.Parameter]:
    return {parameter for module in modules for parameter in module.parameters() if parameter.requires_grad}


def _nbytes(tensors: list[Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)
