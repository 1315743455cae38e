"""Part 3: a step beside TRL's at Qwen3-VL-4B's shape, on large images and on long answers, and a profile."""

import argparse
import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import versus_trl
from workloads import write_rows

from gpu_parts.checks import GB, Bench, Check, Trial
from gpu_parts.models import random_qwen
from gpu_parts.profiling import write_profile

SECONDS = 200  # for one side's steps, with its start-up
TOO_LARGE = {"outcome": "out of memory"}


class Workload(NamedTuple):
    """The work of a step, which is 8 prompts of one image with 8 answers each."""

    name: str
    image_size: int
    response_tokens: int
    steps: int  # of which the first only warms up


def checks(bench: Bench) -> Iterator[Check]:
    images = Workload("large images", bench.size(1024, 128), bench.size(64, 4), steps=3)
    answers = Workload("long answers", bench.size(448, 64), bench.size(512, 24), steps=2)

    def trl(workload: Workload, micro_batch: int, cudnn: bool = False) -> Check:
        name = f"{workload.name}, TRL by {micro_batch}{' with cuDNN attention' * cudnn}"
        return Check(name, partial(time_trl, workload, micro_batch, cudnn), SECONDS)

    def fitting(workload: Workload, micro_batch: int) -> Iterator[Check]:
        """Halves TRL's micro-batches for as long as they do not fit."""
        yield (check := trl(workload, micro_batch))
        records = bench.results.chosen("speed", check.name)
        if micro_batch > 1 and any(record.get("figures") == TOO_LARGE for record in records):
            yield from fitting(workload, micro_batch // 2)

    yield Check(f"{images.name}, mmrl", partial(time_mmrl, images), SECONDS)  # it builds the model
    yield from fitting(images, 4)
    yield Check(f"{answers.name}, mmrl", partial(time_mmrl, answers), SECONDS)
    yield from fitting(answers, 8)
    yield Check("profile", partial(write_profile, images.image_size, answers.response_tokens), 120)
    # What else might be faster for TRL. It turns compiling off, and has no continuous batching for images.
    yield trl(images, 8)
    yield trl(answers, 16)
    yield trl(images, 4, cudnn=True)


def _baseline(bench: Bench, workload: Workload) -> Path:
    return bench.work / f"{workload.name} on {bench.device}.json"


def _prepare(trial: Trial, workload: Workload, *more: str) -> tuple[argparse.Namespace, Path]:
    """The options of versus_trl.py, and its rows."""
    bench = trial.bench
    words = [f"--model={random_qwen(bench)}", f"--device={bench.device}", "--dtype=bfloat16", "--trl-autocast"]
    words += [f"--image-size={workload.image_size}", f"--response-tokens={workload.response_tokens}"]
    words += [f"--prompts={bench.size(8, 2)}", "--group-size=8", "--no-trl-vllm", *more]
    options = versus_trl.parse_options([*words, "train.micro_batch_tokens=null", "data.cache_mb=1024"])
    return options, write_rows(trial.folder, options.prompts * workload.steps, options.image_size)


def _note(trial: Trial, run: versus_trl.Measurement) -> None:
    each = " ".join(f"{step['seconds']:.2f}" for step in run.steps)
    trial.figures.update(seconds_a_step=run.seconds, steps=each, peak_gb=run.summary()["peak_bytes"] / GB)


def time_mmrl(workload: Workload, trial: Trial) -> None:
    _baseline(trial.bench, workload).unlink(missing_ok=True)
    options, rows = _prepare(trial, workload)
    run = versus_trl.run_mmrl(options, rows, workload.steps)
    _note(trial, run)
    trial.figures.update(prompt_tokens=round(run.steps[-1]["prompt_tokens"]), sampler_gap=run.steps[-1]["sampler_gap"])
    versus_trl.verify("mmrl", run, options, workload.steps)
    _baseline(trial.bench, workload).write_text(json.dumps(run._asdict()))


def time_trl(workload: Workload, micro_batch: int, cudnn: bool, trial: Trial) -> None:
    """The ratio is given only beside a run of mmrl that did the same work."""
    options, rows = _prepare(trial, workload, *["--trl-cudnn-attention"] * cudnn)
    try:
        run = versus_trl.run_trl(options, rows, workload.steps, micro_batch)
    except versus_trl.KilledError:
        trial.figures.update(TOO_LARGE)
        return
    _note(trial, run)
    if (baseline := _baseline(trial.bench, workload)).exists():
        ours = versus_trl.Measurement(**json.loads(baseline.read_text()))
        versus_trl.verify_trl(run, ours, options, workload.steps)
        trial.figures["over_mmrl"] = run.seconds / ours.seconds
