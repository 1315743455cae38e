"""Fits a camera's picture into a pretrained policy's input size, as the policy's maker does."""

import numpy as np
import PIL.Image
import torch
from torch import Tensor
from torch.nn import functional


def resize_with_pad(
    image: PIL.Image.Image, height: int, width: int, *, antialias: bool, centred: bool, bar: float = -1.0
) -> Tensor:
    """Scales an RGB picture bilinearly until it fits, and then pads it. Gives [3, height, width], from -1 to 1.

    openpi antialiases, with Pillow, and LeRobot does not. Bars that are not `centred` lie at the left and the top.
    `bar` is their value in the result, where black is -1.
    """
    ratio = max(image.width / width, image.height / height)
    rows, columns = max(1, int(image.height / ratio)), max(1, int(image.width / ratio))
    if antialias:
        pixels = _pixels(image.resize((columns, rows), PIL.Image.Resampling.BILINEAR))
    else:
        pixels = functional.interpolate(_pixels(image)[None], (rows, columns), mode="bilinear")[0]
    across, down = width - columns, height - rows
    left, top = (across // 2, down // 2) if centred else (across, down)
    return functional.pad(pixels * 2 - 1, (left, across - left, top, down - top), value=bar)


def _pixels(image: PIL.Image.Image) -> Tensor:
    """The picture as [3, height, width], from 0 to 1."""
    return torch.from_numpy(np.array(image)).permute(2, 0, 1).contiguous() / 255
