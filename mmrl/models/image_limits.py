"""Writes a pixel budget into any image processor, by the settings that those of transformers share."""

import math
from typing import Any

_TILE_COUNTS = ("max_patches", "max_tiles", "max_num_tiles", "max_crops", "max_slice_nums")
_SIDES = 4096  # a longest edge above this is a count of pixels


def limit_images(images: Any, config: Any, budget: int) -> bool:
    """Lowers the processor's limits to the `budget`, or as far as they go. Returns whether it has any such setting."""
    return _limit_grids(images, config, budget) or _limit_tiles(images, budget) or _limit_size(images, budget)


def _limit_grids(images: Any, config: Any, budget: int) -> bool:
    """Limits a LLaVA-NeXT-style processor: one of several listed sizes, and an overview. The model has the list too."""
    if not (grids := getattr(images, "image_grid_pinpoints", None)):
        return False
    most = max(budget - config.vision_config.image_size**2, min(map(math.prod, grids)))
    images.image_grid_pinpoints = config.image_grid_pinpoints = [own for own in grids if math.prod(own) <= most]
    return True


def _limit_tiles(images: Any, budget: int) -> bool:
    """Limits a processor that cuts up to so many square tiles, and adds an overview if there are several."""
    count = next((name for name in _TILE_COUNTS if getattr(images, name, None)), None)
    side = getattr(images, "tile_size", None) or getattr(images, "scale_resolution", None) or _size(images, "height")
    if count is None or not side:
        return False
    tiles = max(1, min(getattr(images, count), budget // side**2 - 1))
    setattr(images, count, tiles)
    if hasattr(images, least := count.replace("max", "min")):
        setattr(images, least, min(getattr(images, least), tiles))
    return True


def _limit_size(images: Any, budget: int) -> bool:
    """Limits a processor that keeps any shape, by a count of pixels (Qwen) or a longest side (Pixtral)."""
    if (longest := _size(images, "longest_edge")) < 2:
        return False
    if longest > _SIDES or hasattr(images, "merge_size"):
        most = max(budget, (getattr(images, "patch_size", 16) * getattr(images, "merge_size", 2)) ** 2)
        least = most // 4  # a small image is enlarged and both sides are rounded up
    else:
        patch = getattr(images, "patch_size", None) or 16
        cell = 2 * (patch if isinstance(patch, int) else patch["height"])  # sides are rounded up to merged patches
        most = least = max(math.isqrt(budget) // cell, 1) * cell
    limits = {"longest_edge": min(longest, most)}
    if shortest := _size(images, "shortest_edge"):
        limits["shortest_edge"] = min(shortest, least)
    images.size = type(images.size)(**limits)
    return True


def _size(images: Any, name: str) -> int:
    return int((getattr(images, "size", None) or {}).get(name) or 0)
