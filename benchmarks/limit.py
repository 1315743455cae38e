"""The least seconds in which this machine could take a workload's step, from its measured arithmetic and memory rates.

versus_trl.py runs this with its options as JSON, and reads the result from the output.

It counts only what no trainer can leave out: the matrix products of each distinct image, prompt and answer, once in
sampling and once forward and backward in the update. A step of decoding makes one token a row, and takes the longer of
its arithmetic and its reading of the weights and the cache, all in the model's dtype. Everything else counts as free.
"""

import argparse
import json
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import NamedTuple, Self

import torch
import workloads
from picture_env import picture
from torch import nn
from torch.nn import functional

from mmrl.config.recipes import load_config, parse_overrides
from mmrl.config.schema import Config
from mmrl.models.families import Family
from mmrl.models.loading import load_on_meta
from mmrl.models.renderer import PromptRenderer
from mmrl.models.vision import ImageEncoder
from mmrl.types import Image, Observation, Text

PRODUCTS = ((1024, 768, 3072), (2048, 2048, 2048))  # rows, inputs and outputs, of which the fastest counts
ON_A_GPU = (8192, 8192, 8192)
READ_BYTES = 2**29  # far more than a processor's caches hold


class Rates(NamedTuple):
    """What a device does in a second, at best."""

    flops: float
    read_bytes: float


def measure_rates(device: torch.device, dtype: torch.dtype) -> Rates:
    def least_seconds(work: Callable[..., torch.Tensor], *inputs: torch.Tensor) -> float:
        times = []
        for _ in range(8):
            started = time.perf_counter()
            work(*inputs).flatten()[0].item()  # which waits for a GPU
            times.append(time.perf_counter() - started)
        return min(times)

    def flops(rows: int, inputs: int, outputs: int) -> float:
        factors = (torch.randn(size, inputs, dtype=dtype, device=device) for size in (rows, outputs))
        return 2 * rows * inputs * outputs / least_seconds(functional.linear, *factors)

    shapes = (*PRODUCTS, ON_A_GPU) if device.type == "cuda" else PRODUCTS
    stored = torch.ones(READ_BYTES // 4096, 1024, device=device)
    reading = min(least_seconds(torch.sum, stored), least_seconds(torch.mv, stored, stored[0]))
    return Rates(max(flops(*shape) for shape in shapes), READ_BYTES / reading)


@dataclass(frozen=True)
class Costs:
    """What one prompt and the model cost. A product takes two FLOPs for each weight and token."""

    prompt_tokens: int
    image_flops: int  # of the tower and the connector
    weights: int  # in the language model's linear layers
    lora_weights: int
    head_weights: int
    pair_flops: int  # for one token to attend to another, in all layers
    cached_values: int  # keys and values of one token, in all layers
    value_bytes: int

    @classmethod
    def of(cls, config: Config, dtype: torch.dtype, image_size: int) -> Self:
        """Reads the shapes off the model's configuration, and loads no weights."""
        family, image = load_on_meta(config), picture(0, image_size)
        renderer = PromptRenderer(ImageEncoder(family, torch.device("cpu"), 0), config)
        prompt = renderer.start(Observation((Image(image), Text(workloads.PROMPT))))
        text, layers = family.config.get_text_config(), _linear_layers(family.language)
        head_size = getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads
        return cls(
            prompt_tokens=len(prompt.tokens),
            image_flops=_image_flops(family, family.prepare(image).pixels, len(prompt.media[0].slots)),
            weights=sum(layer.weight.numel() for layer in layers),
            lora_weights=config.model.lora_rank * sum(sum(layer.weight.shape) for layer in layers),
            head_weights=text.hidden_size * text.vocab_size,
            pair_flops=4 * text.num_hidden_layers * text.num_attention_heads * head_size,
            cached_values=2 * text.num_hidden_layers * text.num_key_value_heads * head_size,
            value_bytes=dtype.itemsize,
        )


def _linear_layers(*parts: nn.Module) -> set[nn.Module]:
    return {layer for part in parts for layer in part.modules() if isinstance(layer, nn.Linear | nn.Conv2d | nn.Conv3d)}


def _image_flops(family: Family, pixels: int, tokens: int) -> int:
    vision, connector = family.config.vision_config, _linear_layers(*family.connectors)
    patches = pixels // vision.patch_size**2
    products = patches * sum(layer.weight.numel() for layer in _linear_layers(family.tower) - connector)
    products += tokens * sum(layer.weight.numel() for layer in connector)
    # A patch attends to its tile in SmolVLM, to its window in most of Qwen2.5-VL's layers, and else to the image.
    side = getattr(vision, "image_size", None) or getattr(vision, "window_size", None)
    span = min(patches, (side // vision.patch_size) ** 2) if side else patches
    layers, whole = (
        getattr(vision, "depth", None) or vision.num_hidden_layers,
        getattr(vision, "fullatt_block_indexes", ()),
    )
    return 2 * products + 4 * vision.hidden_size * patches * ((layers - len(whole)) * span + len(whole) * patches)


def least_seconds(costs: Costs, rates: Rates, prompts: int, lengths: Sequence[int]) -> dict[str, float]:
    """By phase, for so many prompts that each have one image, and answers of these lengths."""
    prompt, layers = costs.prompt_tokens, costs.weights + costs.lora_weights
    prompt_pairs = prompt * (prompt + 1) // 2
    prefill = 2 * (prompt * layers + costs.head_weights) + prompt_pairs * costs.pair_flops

    decoding, answer_tokens, answer_pairs = 0.0, 0, 0
    for place in range(1, max(lengths)):  # the first token comes from the prompt's last state
        rows = sum(length > place for length in lengths)
        flops = prompts * rows * (2 * (layers + costs.head_weights) + (prompt + place) * costs.pair_flops)
        values = layers + costs.head_weights + prompts * (prompt + rows * place) * costs.cached_values
        decoding += max(flops / rates.flops, values * costs.value_bytes / rates.read_bytes)
        answer_tokens, answer_pairs = answer_tokens + rows, answer_pairs + rows * (prompt + place)

    # Backward, a frozen layer takes one more product, and a trained one or attention two.
    update = (prompt + answer_tokens) * (4 * costs.weights + 6 * costs.lora_weights)
    update += 3 * (prompt_pairs + answer_pairs) * costs.pair_flops + 4 * (1 + answer_tokens) * costs.head_weights
    seconds = prompts / rates.flops
    return {
        "tower": costs.image_flops * seconds,
        "prefill": prefill * seconds,
        "decoding": decoding,
        "update": update * seconds,
    }


def main() -> None:
    options = argparse.Namespace(**json.loads(sys.argv[1]))
    config = load_config("reference", workloads.recipe_settings(options) | parse_overrides(options.overrides))
    device, dtype = torch.device(options.device), getattr(torch, options.dtype)
    costs, rates = Costs.of(config, dtype, options.image_size), measure_rates(device, dtype)
    phases = least_seconds(costs, rates, options.prompts, options.lengths)
    print(json.dumps({"seconds": sum(phases.values()), "phases": phases, "rates": rates._asdict(), **asdict(costs)}))


if __name__ == "__main__":
    main()
