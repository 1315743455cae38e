"""Keeps what frozen layers make of images: recent ones in memory, and an evaluation's for the run and on disk."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Literal

import safetensors.torch
from torch import Tensor

from mmrl.caches import BoundedCache, DiskCache
from mmrl.modalities.image import exact_digest
from mmrl.types import Media

Stage = Literal["tower", "features"]  # the connectors' inputs, or their outputs


class FeatureCache:
    """Tensors in host memory, by the content of their image. A policy's copies share one.

    `recent` drops what was used longest ago. The images of an evaluation have as much room again, from which nothing is
    dropped: each evaluation reads them all in turn, so dropping the oldest would lose every one.
    """

    def __init__(self, max_bytes: int) -> None:
        self.recent = BoundedCache(max_bytes, _nbytes, keep_oversized=False)
        self._kept: dict[tuple[Stage, str], list[Tensor]] = {}
        self._room = max_bytes
        # A set and no switch, since training's rollouts may go on meanwhile on another thread.
        self._evaluated: frozenset[str] = frozenset()
        self._disk: DiskCache | None = None

    @contextmanager
    def evaluating(self, images: Iterable[Media], disk: DiskCache | None) -> Iterator[None]:
        """Inside the block, these images' tensors are kept, and are read from and written to the `disk`."""
        self._evaluated, self._disk = frozenset(media.key for media in images), disk
        try:
            yield
        finally:
            self._evaluated, self._disk = frozenset(), None

    def find(self, stage: Stage, media: Media) -> list[Tensor] | None:
        if (kept := self._kept.get((stage, media.key))) is not None:
            return kept
        recent, disk = self.recent.find((stage, media.key)), self._disk
        if media.key not in self._evaluated:
            return recent
        if disk and (saved := disk.read(f"{stage} {media_digest(media)}")):
            named = safetensors.torch.load(saved)
            self._keep(stage, media, tensors := host_copies(named[str(place)] for place in range(len(named))))
            return tensors
        if recent:
            self.add(stage, media, recent)
        return recent

    def add(self, stage: Stage, media: Media, tensors: Sequence[Tensor]) -> None:
        copies, disk = host_copies(tensors), self._disk
        if media.key not in self._evaluated:
            self.recent.get((stage, media.key), lambda: copies)
            return
        self._keep(stage, media, copies)
        if disk:
            named = {str(place): tensor for place, tensor in enumerate(copies)}
            disk.write(f"{stage} {media_digest(media)}", safetensors.torch.save(named))

    def _keep(self, stage: Stage, media: Media, tensors: list[Tensor]) -> None:
        if (size := _nbytes(tensors)) <= self._room:
            self._kept[stage, media.key], self._room = tensors, self._room - size
        else:
            self.recent.get((stage, media.key), lambda: tensors)

    def clear(self) -> None:
        """Drops what is in memory."""
        self.recent.clear()
        self._kept, self._room = {}, self.recent.max_bytes


def media_digest(media: Media) -> str:
    """Names an image or frames beyond one run. `Media.key` would not do, since a video's is of parts of its file."""
    digests = [exact_digest(image.source) for image in media.images]
    return hashlib.sha256(repr((digests, bool(media.times), media.max_pixels)).encode()).hexdigest()


def host_copies(tensors: Iterable[Tensor]) -> list[Tensor]:
    # Copies, because a view would keep the whole of its source alive uncounted.
    return [tensor.detach().to("cpu", copy=True).contiguous() for tensor in tensors]


def _nbytes(tensors: list[Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)
