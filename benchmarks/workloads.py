"""The named workloads on which speed is compared, and the options that change them. It imports no torch."""

import argparse
import json
from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle
from pathlib import Path
from typing import Any, NamedTuple

from picture_env import picture

MODEL = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
PROMPT = "Describe this image in detail."
TILE = 512  # SmolVLM cuts a larger image into tiles of this side, and adds one of the whole


class BenchmarkError(Exception):
    """A run failed, or its numbers cannot be compared."""


class Workload(NamedTuple):
    """The work of one step of the recipe `reference`, and how it is timed."""

    prompts: int
    response_tokens: tuple[int, ...]  # of every answer, or of each answer of a group
    steps: int  # that are timed, after one to warm up
    trl_micro_batch: int  # TRL's fastest on a CPU
    trl_vllm: bool  # whether TRL is faster there with vLLM
    overrides: tuple[str, ...] = ()  # for mmrl's recipe. As in `reference`, a pass holds one group


WORKLOADS = {
    "reference": Workload(2, (32,), 2, 1, True),
    "long": Workload(1, (256,), 2, 1, False, ("train.micro_batch_tokens=2200",)),
    "unequal": Workload(1, (512, 256, 128, 96, 64, 32, 16, 8), 1, 1, True, ("train.micro_batch_tokens=2200",)),
}


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("overrides", nargs="*", help="for mmrl's recipe, as key=value")
    parser.add_argument("--model", default=MODEL, help="a SmolVLM, Qwen2.5-VL or Qwen3-VL checkpoint")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--dtype", default="auto", choices=["auto", "float32", "bfloat16"])
    parser.add_argument("--steps", type=int, help="steps timed after one to warm up; 0 times that one")
    parser.add_argument("--prompts", type=int)
    parser.add_argument("--group-size", type=int, default=8)
    parser.add_argument(
        "--response-tokens",
        type=lambda text: [int(length) for length in text.split(",")],
        help="the length of every answer, or of each answer of a group, with commas between",
    )
    parser.add_argument("--image-size", type=int, default=512, help="the side of each square image, in pixels")


def resolve(parser: argparse.ArgumentParser, given: argparse.Namespace, name: str) -> argparse.Namespace:
    """The options, with the named workload's values for those not given, and the `lengths` of a group's answers."""
    workload, options = WORKLOADS[name], argparse.Namespace(**vars(given))
    for key in ("prompts", "response_tokens", "steps"):
        if getattr(options, key) is None:
            setattr(options, key, getattr(workload, key))
    lengths = list(vars(options).pop("response_tokens"))
    options.lengths = lengths * options.group_size if len(lengths) == 1 else lengths
    options.overrides = [*workload.overrides, *given.overrides]
    if len(options.lengths) != options.group_size or min(lengths) < 1:
        parser.error(f"--response-tokens must be one positive length, or one for each of {options.group_size} answers")
    if options.steps < 0:
        parser.error("--steps cannot be negative")
    return options


def recipe_settings(options: argparse.Namespace) -> dict[str, Any]:
    """The workload as keys of mmrl's recipe. No stop token is allowed, so each answer runs to its limit."""
    return {
        "model.name": options.model,
        "model.dtype": options.dtype,
        "model.device": options.device,
        "data.max_pixels": options.image_size**2 + TILE**2 * (options.image_size > TILE),
        "rollout.prompts_per_step": options.prompts,
        "rollout.group_size": options.group_size,
        "rollout.min_new_tokens": max(options.lengths),
        "rollout.max_new_tokens": max(options.lengths),
    }


def with_lengths(requests: Sequence[Any], lengths: Sequence[int]) -> list[Any]:
    """A sampler's requests for whole groups, each limited to its own length."""
    return [replace(request, max_new_tokens=length) for request, length in zip(requests, cycle(lengths))]


def write_rows(folder: Path, count: int, size: int) -> Path:
    """Writes rows whose images all differ, so that no step finds one in a cache."""
    rows = folder / "rows.jsonl"
    with rows.open("w") as file:
        for index in range(count):
            picture(index, size).save(folder / f"{index}.png")
            print(json.dumps({"prompt": PROMPT, "images": [f"{index}.png"], "answer": str(index)}), file=file)
    return rows
