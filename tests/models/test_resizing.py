import numpy as np
import pytest
import torch
from PIL import Image

from mmrl.robots.policy.resizing import resize_with_pad

# Every fourth column is white. Shrunk fourfold, the samples of a plain bilinear filter all fall between them.
STRIPES = Image.fromarray(np.tile(np.array([255, 0, 0, 0], np.uint8)[:, None], (20, 8, 3)))


@pytest.mark.parametrize(("antialias", "grey"), [(True, 2 * 64 / 255 - 1), (False, -1.0)])
@pytest.mark.parametrize(("centred", "top"), [(True, 1), (False, 3)])
def test_a_picture_is_resized_before_it_is_padded(antialias, grey, centred, top):
    pixels = resize_with_pad(STRIPES, 8, 8, antialias=antialias, centred=centred, bar=-3.0)
    expected = torch.full((3, 8, 8), -3.0)
    expected[:, top : top + 5] = grey
    torch.testing.assert_close(pixels[..., 1:-1], expected[..., 1:-1])
    upright = resize_with_pad(STRIPES.transpose(Image.Transpose.TRANSPOSE), 8, 8, antialias=antialias, centred=centred)
    torch.testing.assert_close(upright.mT, pixels.clamp(min=-1))
