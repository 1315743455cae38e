"""Where a step's time goes: each phase by operator and kernel, in profile.txt."""

import time
from collections.abc import Callable

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from gpu_parts.checks import Trial
from gpu_parts.models import random_qwen, run_settings
from mmrl.models.request import Request
from mmrl.rollout.sampler import LocalSampler
from mmrl.training.learner import Learner
from tests.support.policies import ask, configure, learn, make_groups, make_policy
from tests.support.rows import picture

DECODED = 8  # tokens. The profiler takes longer to read its events than the GPU takes to make them


def write_profile(image_size: int, long_answer: int, trial: Trial) -> None:
    bench = trial.bench
    settings = run_settings(trial, random_qwen(bench)) | {"data.max_pixels": image_size**2}
    settings |= {"rollout.min_new_tokens": DECODED, "rollout.max_new_tokens": DECODED, "train.micro_batch_tokens": 4096}
    policy = make_policy(settings["model.name"], settings)
    learner = Learner(policy, configure(settings["model.name"], settings), steps=10)

    def questions(count: int, side: int) -> list:
        return [ask("Describe this image in detail.", picture(size=(side, side), seed=seed)) for seed in range(count)]

    def read_prompts() -> None:
        policy.vision.clear_cache()
        policy.act([policy.renderer.start(prompt) for prompt in large], None, limit=1)

    large = questions(2, image_size)
    small = [policy.renderer.start(prompt) for prompt in questions(bench.size(8, 1), 64)]
    requests = [Request(context, seed) for context in small for seed in range(8)]
    on_images = make_groups(policy, large, lengths=(bench.size(64, 4),) * 8)
    on_answers = make_groups(policy, questions(1, 64), lengths=(long_answer,) * 8)
    phases = {
        "reading 2 large images": read_prompts,
        f"decoding {DECODED} tokens": lambda: LocalSampler(policy).sample(requests),
        "update on 2 large images": lambda: learn(policy, on_images, settings, learner),
        "update on 8 long answers": lambda: learn(policy, on_answers, settings, learner),
    }
    with (bench.out / "profile.txt").open("w", buffering=1) as file:
        for name, work in phases.items():
            trial.figures[name], table = _profile(work, on_gpu=not bench.is_dry_run)
            print(f"{name}: {trial.figures[name]}\n{table}", file=file)


def _profile(work: Callable[[], object], on_gpu: bool) -> tuple[str, str]:
    """A line and a table. The seconds are those of a warm run without the profiler, which slows the host."""

    def timed() -> float:
        started = time.perf_counter()
        work()
        if on_gpu:
            torch.cuda.synchronize()
        return time.perf_counter() - started

    timed()
    seconds = timed()
    with profile(activities=[ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * on_gpu]) as profiler:
        timed()
    averages = profiler.key_averages()
    kernels = [event for event in averages if event.device_type == DeviceType.CUDA and not event.is_user_annotation]
    busy, count = sum(event.self_device_time_total for event in kernels) / 1e6, sum(event.count for event in kernels)
    orders = ["self_device_time_total"] * on_gpu + ["self_cpu_time_total"]
    tables = [averages.table(sort_by=order, row_limit=25, max_name_column_width=70) for order in orders]
    return f"{seconds:.3f} s ({busy:.3f} s in {count} kernels)", "\n".join(tables)
