"""Part 4: the peak memory of whole runs beside what `mmrl plan` says of them."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple
from unittest.mock import patch

import psutil
import torch
from workloads import write_rows

import mmrl
from gpu_parts.checks import GB, Bench, Check, Trial, require
from gpu_parts.models import DRY_RUN_CARD, random_qwen, run_settings, train
from mmrl.planning.planner import CONTEXT_BYTES, CUDA
from mmrl.planning.report import as_text
from mmrl.rollout.sampler import LocalSampler
from mmrl.training.learner import Learner
from tests.support.runs import metrics

RECIPE = "image_qa_gpu"
TOLERANCE = 0.15
STEPS = 2  # the optimiser's state is there from the second


class Setup(NamedTuple):
    """Changes to the recipe, with answers of exactly `tokens`. With `card_gb`, the run may use no more of the GPU."""

    settings: dict[str, Any]
    tokens: int = 64
    image_size: int = 768
    layers: int | None = None
    card_gb: int | None = None


FEW = {"rollout.prompts_per_step": 2}
SETUPS = {
    f"{RECIPE} in 24 GB": Setup({}, tokens=256, card_gb=24),
    "no checkpointing": Setup({"train.activation_checkpointing": False}),
    "large images, with LoRA on the tower": Setup(FEW | {"model.tower": "lora", "model.connector": "lora"}, 32, 1536),
    "the plain path": Setup(FEW | {"train.shared_context": False}),
    "long answers": Setup(FEW, tokens=512, image_size=448),
    # A checkpoint of all 36 layers and their optimiser would be 70 GB.
    "all weights of 4 layers, with a reference": Setup(
        {"model.language": "full", "algorithm.kl": 0.01, "train.learning_rate": 1e-6}, layers=4
    ),
}


def checks(bench: Bench) -> Iterator[Check]:
    for name, setup in SETUPS.items():
        yield Check(name, partial(compare, setup), 180)  # the first builds the model, and the last saves 13 GB


class Peaks:
    """The most bytes of tensors in each phase, and the most that torch held. A CPU has only the process's size."""

    def __init__(self, on_gpu: bool) -> None:
        self.on_gpu, self.tensors, self.reserved = on_gpu, dict.fromkeys(("sampling", "update", "other"), 0), 0

    def close_phase(self, phase: str) -> None:
        if self.on_gpu:
            tensors, reserved = torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()
            torch.cuda.reset_peak_memory_stats()
        else:
            tensors = reserved = psutil.Process().memory_info().rss
        self.tensors[phase], self.reserved = max(self.tensors[phase], tensors), max(self.reserved, reserved)

    def watching(self, owner: type, method: str, phase: str) -> Any:
        real = getattr(owner, method)

        def watched(*arguments: Any, **options: Any) -> Any:
            self.close_phase("other")
            result = real(*arguments, **options)
            self.close_phase(phase)
            return result

        return patch.object(owner, method, watched)


@contextmanager
def limited_to(card: int) -> Iterator[None]:
    """Torch gives no more than a card of this size would have."""
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction((card - CONTEXT_BYTES) / total)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def refusals() -> int:
    """Allocations that failed so far. mmrl hides them, as it goes on with smaller batches."""
    return torch.cuda.memory_stats().get("num_ooms", 0) if torch.cuda.is_initialized() else 0


def compare(setup: Setup, trial: Trial) -> None:
    bench, figures, on_gpu = trial.bench, trial.figures, not trial.bench.is_dry_run
    side, tokens = bench.size(setup.image_size, 64), bench.size(setup.tokens, 4)
    settings = run_settings(trial, random_qwen(bench, setup.layers)) | setup.settings | (FEW if not on_gpu else {})
    settings |= {"rollout.min_new_tokens": tokens, "rollout.max_new_tokens": tokens, "train.steps": STEPS}
    settings |= {"data.max_pixels": side**2, "data.max_prompt_tokens": 4096, "rewards": ["noise"]}
    settings["data.train"] = str(write_rows(trial.folder, 8 * STEPS, side))
    whole = torch.cuda.get_device_properties(0).total_memory if on_gpu else DRY_RUN_CARD
    card = min(whole, setup.card_gb * GB) if setup.card_gb else whole

    peaks, refused = Peaks(on_gpu), refusals()
    sampling, updates = peaks.watching(LocalSampler, "sample", "sampling"), peaks.watching(Learner, "update", "update")
    with limited_to(card) if on_gpu else nullcontext(), sampling, updates:
        run = train(trial, RECIPE, settings, card if card < whole else None)
    peaks.close_phase("other")

    # The plan takes every prompt to be as long as the recipe allows, and these all have one length.
    length = round(metrics(run.dir)[-1]["prompt_tokens"])
    plan = mmrl.plan(RECIPE, settings | {"data.max_prompt_tokens": length}, gpu_memory=card / GB)
    print(as_text(plan))
    errors = {}
    for phase in ("sampling", "update"):
        planned, measured = plan["phases"][phase], peaks.tensors[phase] / GB
        errors[phase] = (planned["total_gb"] - planned["parts"].get(CUDA, 0)) / measured - 1
        figures[f"{phase}_gb"], figures[f"{phase}_plan"] = measured, f"{errors[phase]:+.0%}"
    figures.update(other_gb=peaks.tensors["other"] / GB, reserved_gb=peaks.reserved / GB, plan_gb=plan["peak_gb"])
    if on_gpu:  # CUDA's context and libraries, for which the plan makes an allowance
        free, total = torch.cuda.mem_get_info()
        figures["cuda_gb"] = (total - free - torch.cuda.memory_reserved()) / GB
    require(refusals() == refused, "The planned batches ran out of memory.")
    require(max(map(abs, errors.values())) <= TOLERANCE or not on_gpu, f"The plan is over {TOLERANCE:.0%} off.")
