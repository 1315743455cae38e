"""Prepares OpenVLA's pictures and tokens as upstream's evaluation does, without TensorFlow or the checkpoint's code."""

import io
import json
import math
import shutil
from pathlib import Path

import numpy as np
import PIL.Image
import torch
from torch import Tensor
from torch.nn import functional
from transformers import LlamaTokenizer

from mmrl.robots.policy.checkpoints import Json, VlaCheckpoint

_PICTURES = "preprocessor_config.json"
_SETTINGS = (_PICTURES, "processor_config.json", "tokenizer_config.json", "generation_config.json")
_VOCABULARY = ("tokenizer.json", "tokenizer.model", "special_tokens_map.json", "added_tokens.json")
_CROPPED_AREA = 0.9  # that of training's random crops


class OpenVlaProcessor:
    """A checkpoint's tokenizer, and its preparation of pictures."""

    chat_template = None

    def __init__(self, checkpoint: VlaCheckpoint) -> None:
        self.checkpoint = checkpoint
        # Upstream tokenises the text alone. With `legacy`, it begins a word after an image's placeholders too.
        self.tokenizer = LlamaTokenizer.from_pretrained(checkpoint.folder, legacy=True)
        self.image_token = self.tokenizer.pad_token
        # Upstream applies these, which were rounded to bfloat16, and not the `means` and `stds` beside them.
        towers = checkpoint.side_file(_PICTURES).get("tvf_normalize_params")
        if not towers:
            raise ValueError(
                f"it has no {_PICTURES} with tvf_normalize_params. Copy that of the model it was tuned from"
            )
        self._means, self._deviations = (
            torch.tensor([own[key] for own in towers], device="cpu").view(6, 1, 1) for key in ("mean", "std")
        )

    def pixel_values(self, image: PIL.Image.Image) -> Tensor:
        """An RGB picture as [1, 6, side, side]: one copy for each tower."""
        config = self.checkpoint.config
        pixels = _as_in_training(image, config["image_sizes"][0])
        if config["center_crop"]:
            pixels = _centre_crop(pixels)
        return (pixels.repeat(1, 2, 1, 1) - self._means) / self._deviations

    def save_pretrained(self, folder: Path) -> None:
        """Copies the checkpoint's own files, since upstream's transformers could not read those of a newer one."""
        for name in _SETTINGS:
            if settings := self.checkpoint.side_file(name):
                write_settings(folder / name, settings)
        for name in _VOCABULARY:
            if (self.checkpoint.folder / name).is_file():
                shutil.copyfile(self.checkpoint.folder / name, folder / name)


def write_settings(file: Path, settings: Json) -> None:
    """Leaves out `auto_map`: an export holds no code, and upstream's programs register their own classes."""
    kept = {key: value for key, value in settings.items() if key != "auto_map"}
    file.write_text(json.dumps(kept, indent=2), encoding="utf-8")


def _as_in_training(image: PIL.Image.Image, side: int) -> Tensor:
    """The picture [1, 3, side, side] from 0 to 1, after the JPEG coding and Lanczos resizing of the RLDS data sets."""
    image.save(coded := io.BytesIO(), "JPEG", quality=95, subsampling="4:2:0")
    # In floats, as Pillow would otherwise round and clip between its two passes.
    bands = [
        band.convert("F").resize((side, side), PIL.Image.Resampling.LANCZOS) for band in PIL.Image.open(coded).split()
    ]
    return torch.from_numpy(np.array(bands)).round().clamp(0, 255)[None] / 255


def _centre_crop(pixels: Tensor) -> Tensor:
    """TensorFlow's `crop_and_resize` to the same size, and its conversion to bytes."""
    scaling = math.sqrt(_CROPPED_AREA) * torch.eye(2, 3)[None]
    grid = functional.affine_grid(scaling, list(pixels.shape), align_corners=True)
    return (functional.grid_sample(pixels, grid, align_corners=True) * 255.5).floor() / 255
