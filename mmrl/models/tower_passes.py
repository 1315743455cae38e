"""Runs a vision tower on batches of images, and divides its outputs among them."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from mmrl.models.families import Family
from mmrl.models.fast_tower import has_fused_mlps
from mmrl.types import Media

# The most pixel values in a batch. On a CPU, one image of 256 x 256 already keeps the cores busy. A GPU's is 4,096
# patches of Qwen3-VL, or eight tiles of SmolVLM.
VALUES_ON_A_CPU, VALUES_ON_A_GPU = 3 * 256**2, 6 * 1024**2

Pixels = dict[str, Tensor]  # one image, as the tower's arguments
Batch = Sequence[tuple[Media, Pixels]]


@dataclass(frozen=True)
class TowerOutput:
    """What one pass made of one image. Each list has a tensor for each connector."""

    media: Media
    states: list[Tensor]  # the connectors' inputs
    projected: list[Tensor] | None  # their outputs, unless the batch may have changed how those are rounded


class TowerPasses:
    """Puts images through the tower together where that is faster.

    A frozen tower's output is cached, and a CPU promises that a cache hit changes no number. There, a batch of each
    shape is used only after it has given the same bits as its images give alone.
    """

    def __init__(self, family: Family, device: torch.device, is_trained: bool) -> None:
        self._family, self._device = family, device
        self._most_values = VALUES_ON_A_CPU if device.type == "cpu" else VALUES_ON_A_GPU
        self._must_be_exact = device.type == "cpu" and not is_trained
        self._is_exact: dict[Hashable, bool] = {}
        # PyTorch's activations treat the last few values of each thread differently. In 16 bits that seldom changes
        # a result, so one comparison could miss it.
        is_narrow = any(weight.dtype != torch.float32 for weight in family.tower.parameters())
        if self._must_be_exact and is_narrow and not has_fused_mlps(family.tower):
            self._most_values = 0

    def run(self, images: Sequence[Media], load: Callable[[Media], Pixels]) -> Iterator[TowerOutput]:
        """Yields each image's output, in any order. Images are loaded as their batches fill."""
        for batch in self._batches(images, load):
            yield from self._run_exactly(batch) if self._must_be_exact else self._run(batch)

    def _batches(self, images: Sequence[Media], load: Callable[[Media], Pixels]) -> Iterator[Batch]:
        filling: dict[Hashable, list[tuple[Media, Pixels]]] = {}
        for media in images:
            loaded = media, load(media)
            batch = filling.setdefault(kind := self._kind(*loaded), [])
            if batch and sum(own["pixel_values"].numel() for _, own in [*batch, loaded]) > self._most_values:
                yield batch
                batch = filling[kind] = []
            batch.append(loaded)
            if loaded[1]["pixel_values"].numel() >= self._most_values:
                yield filling.pop(kind)
        yield from filling.values()

    def _kind(self, media: Media, pixels: Pixels) -> Hashable:
        """A key that is equal for images that can share a batch. Qwen's and GLM's need not be of one size."""
        shapes, axis = [tuple(own.shape) for own in pixels.values()], self._family.image_axis
        if self._must_be_exact:
            return media.grid, *shapes
        return tuple(shape[:axis] + shape[axis + 1 :] for shape in shapes)

    def _run_exactly(self, batch: Batch) -> Iterator[TowerOutput]:
        while len(batch) > 1:
            count = 1 << (len(batch).bit_length() - 1)  # a power of two, so that there are few shapes to compare
            yield from self._run_if_exact(batch[:count])
            batch = batch[count:]
        yield from self._run(batch) if batch else ()

    def _run_if_exact(self, batch: Batch) -> list[TowerOutput]:
        shape = self._kind(*batch[0]), len(batch), torch.get_num_threads()
        if self._is_exact.get(shape):
            # A connector has too few outputs for a comparison to be trusted, so it runs again on each image.
            return [TowerOutput(own.media, own.states, None) for own in self._run(batch)]
        alone = [output for image in batch for output in self._run([image])]
        if shape not in self._is_exact:
            pairs = zip(alone, self._run(batch), strict=True)
            self._is_exact[shape] = all(all(map(torch.equal, one.states, other.states)) for one, other in pairs)
        return alone

    def _run(self, batch: Batch) -> list[TowerOutput]:
        """One pass. transformers has no call that returns the connectors' inputs, so hooks read them off."""
        family, connectors = self._family, self._family.connectors
        states: dict[nn.Module, Tensor] = {}
        projected: dict[nn.Module, Tensor] = {}

        def read(module: nn.Module, arguments: tuple[Tensor, ...], named: dict[str, Tensor], output: Tensor) -> None:
            states[module], projected[module] = (*arguments, *named.values())[0], output

        joined = {name: family.join_images([pixels[name] for _, pixels in batch]) for name in batch[0][1]}
        with ExitStack() as hooks:
            for connector in connectors:
                hooks.enter_context(connector.register_forward_hook(read, with_kwargs=True))
            family.backbone.get_image_features(**family.tower_arguments(joined, self._device))
        tokens = [len(media.slots) for media, _ in batch]
        inputs, outputs = ([_divided(seen[own], tokens) for own in connectors] for seen in (states, projected))
        return [
            TowerOutput(media, [own[place] for own in inputs], [own[place] for own in outputs])
            for place, (media, _) in enumerate(batch)
        ]


def _divided(joined: Tensor, tokens: Sequence[int]) -> Sequence[Tensor]:
    """Splits tiles, patches or tokens along the first axis, among images that have so many tokens."""
    return torch.split(joined, [len(joined) * count // sum(tokens) for count in tokens])
