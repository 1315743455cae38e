"""Part 2: each way to decode, and the episodes' cache, against eager decoding and the trainer, with their times."""

import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import product
from typing import NamedTuple
from unittest.mock import patch

import torch
from torch._dynamo.utils import counters
from workloads import with_lengths

from gpu_parts.checks import Bench, Check, Trial, require
from gpu_parts.exactness import MARGIN
from gpu_parts.models import MOST_SAMPLER_GAP, random_qwen, run_settings
from mmrl.models.language_policy import LanguagePolicy
from mmrl.models.request import EpisodeKey, Request
from mmrl.rollout.sampler import LocalSampler
from mmrl.types import Step
from tests.support.policies import ask, make_policy
from tests.support.rows import picture
from tests.support.tiny_models import build

FAMILIES = ("qwen3_vl", "qwen3_5", "gemma4")  # a fused step, linear attention, and sliding windows with reused keys
EAGER = {"cuda_graphs": False, "compile": False, "cpu_kernel": False}
WAYS = {
    "captured": {"cuda_graphs": True},
    "compiled": {"compile": True},
    "compiled and captured": {"compile": True, "cuda_graphs": True},
}
GROUP_SIZE, REPLY_TOKENS = 8, 16
SECONDS = 180


class Sizes(NamedTuple):
    """How much a check samples. Its batch holds half of the groups, so that the others take finished rows' places."""

    groups: int
    lengths: tuple[int, ...]  # of a group's answers
    turns: int
    image_size: int


SMALL = Sizes(4, (150, 70, 40, 20, 20, 9, 3, 1), turns=3, image_size=64)  # long enough for the buffers to grow
LARGE = Sizes(16, (256, 256, 128, 96, 64, 32, 16, 8), turns=8, image_size=448)


def checks(bench: Bench) -> Iterator[Check]:
    def with_model(model: Callable[[Trial], str], sizes: Sizes, check: Callable[..., None], trial: Trial) -> None:
        settings = run_settings(trial, model(trial)) | {"rollout.batch_size": sizes.groups * GROUP_SIZE // 2}
        settings |= {"rollout.min_new_tokens": max(sizes.lengths), "rollout.max_new_tokens": max(sizes.lengths)}
        check(make_policy(settings["model.name"], settings | {"data.max_pixels": sizes.image_size**2}), sizes, trial)

    large = "Qwen3-VL-4B's shape", lambda _: random_qwen(bench), SMALL if bench.is_dry_run else LARGE
    first, *others = ((family, partial(_tiny, family), SMALL) for family in FAMILIES)
    for name, model, sizes in (first, large, *others):
        yield Check(f"episodes' cache, {name}", partial(with_model, model, sizes, check_turns), SECONDS)
        yield Check(f"captured, {name}", partial(with_model, model, sizes, partial(check_way, "captured")), SECONDS)
    # Only the fused step is compiled. That takes longest, so it comes last.
    for (name, model, sizes), way in product((first, large), ("compiled and captured", "compiled")):
        yield Check(f"{way}, {name}", partial(with_model, model, sizes, partial(check_way, way)), SECONDS)


def _tiny(family: str, trial: Trial) -> str:
    return str(build(family, trial.folder / "model"))


def check_way(way: str, policy: LanguagePolicy, sizes: Sizes, trial: Trial) -> None:
    """Samples the same requests eagerly and in this way. The first time also captures or compiles."""
    contexts = [policy.renderer.start(ask("Describe this.", _picture(sizes, seed))) for seed in range(sizes.groups)]
    members = [context for context in contexts for _ in range(GROUP_SIZE)]
    requests = with_lengths([Request(context, seed) for seed, context in enumerate(members)], sizes.lengths)

    def sample(settings: dict[str, bool]) -> list[Step]:
        policy.sample_with(policy.rollout.model_copy(update=EAGER | settings))
        return list(map(Step, members, LocalSampler(policy).sample(requests)))

    figures = trial.figures
    sample({})
    eager, figures["eager_seconds"] = _timed(partial(sample, {}))
    replay = torch.cuda.CUDAGraph.replay
    with patch.object(torch.cuda.CUDAGraph, "replay", autospec=True, side_effect=replay) as replays:
        _, figures["first_seconds"] = _timed(partial(sample, WAYS[way]))
    figures.update(replays=replays.call_count, compiled_graphs=counters["stats"]["unique_graphs"])
    replays.reset_mock()  # or its record of calls would keep the graphs' memory
    steps, figures["seconds"] = _timed(partial(sample, WAYS[way]))
    _compare(policy, sizes, steps, eager, trial)
    if policy.rollout.cuda_graphs and policy.device.type == "cuda":
        require(figures["replays"], "No CUDA graph was replayed. log.txt says why.")
    if policy.rollout.compile:
        require(figures["compiled_graphs"], "Nothing was compiled in this process.")


def check_turns(policy: LanguagePolicy, sizes: Sizes, trial: Trial) -> None:
    """Samples a group whose every turn adds a picture, with the whole history read at each turn and with the cache."""

    def converse(keys: Sequence[EpisodeKey | None]) -> list[Step]:
        sampler, steps = LocalSampler(policy), []
        contexts = [policy.renderer.start(ask("Watch.", _picture(sizes, 0)))] * len(keys)
        for turn in range(1, sizes.turns + 1):
            members = enumerate(zip(contexts, keys, strict=True), turn * len(keys))
            requests = [Request(own, seed, max_new_tokens=REPLY_TOKENS, episode=key) for seed, (own, key) in members]
            steps += map(Step, contexts, actions := sampler.sample(requests))
            shown = [ask("And now?", _picture(sizes, request.seed)) for request in requests]
            contexts = list(map(policy.renderer.extend, contexts, actions, shown))
        return steps

    def measured(prefix: str, keys: Sequence[EpisodeKey | None]) -> list[Step]:
        read, language_inputs = [], policy.vision.language_inputs

        def counting(tokens: torch.Tensor, *rest: object) -> object:
            read.append(tokens.numel())
            return language_inputs(tokens, *rest)

        with patch.object(policy.vision, "language_inputs", counting):
            steps, figures[f"{prefix}seconds"] = _timed(partial(converse, keys))
        figures[f"{prefix}tokens_read"] = sum(read)
        return steps

    figures = trial.figures
    converse([None] * GROUP_SIZE)  # which warms up, and caches the pictures' features
    uncached = measured("eager_", [None] * GROUP_SIZE)
    steps = measured("", [EpisodeKey() for _ in range(GROUP_SIZE)])
    _compare(policy, sizes, steps, uncached, trial)
    once = sum(len(step.context.tokens) for step in steps[-GROUP_SIZE:])
    once += sum(len(step.context.begun) for step in steps)  # an opening <think>, which the next turn drops
    require(figures["tokens_read"] <= once, "Some turns read their episode's history again.")


def _compare(policy: LanguagePolicy, sizes: Sizes, steps: Sequence[Step], eager: Sequence[Step], trial: Trial) -> None:
    """Rounding may change a token and so the rest of its answer. Hence each is held to the trainer's log-probs."""
    figures = trial.figures
    shifted = [Step(other.context, step.action) for step, other in zip(steps, steps[GROUP_SIZE:], strict=False)]
    figures.update(eager_gap=_gap(policy, eager), gap=_gap(policy, steps), control_gap=_gap(policy, shifted))
    same = sum(step.action.tokens == other.action.tokens for step, other in zip(steps, eager, strict=True))
    figures.update(same_answers=same / len(steps), speed_up=figures["eager_seconds"] / figures["seconds"])
    require([step.length for step in steps] == [step.length for step in eager], "The answers differ in length.")
    require(figures["eager_gap"] < MOST_SAMPLER_GAP, "Eager decoding's log-probs are not the trainer's.")
    allowed = MARGIN * figures["eager_gap"]
    require(figures["gap"] <= allowed, f"The gap from the trainer is over {MARGIN} times that of eager decoding.")
    if sizes is SMALL:  # a deep random model may take little notice of a picture
        require(figures["control_gap"] > allowed, "Other prompts would pass too, so rounding hides too much.")


@torch.no_grad()
def _gap(policy: LanguagePolicy, steps: Sequence[Step]) -> float:
    """The mean difference between the sampler's and the trainer's log-prob of a token."""
    groups = (steps[start : start + GROUP_SIZE] for start in range(0, len(steps), GROUP_SIZE))
    expected = torch.cat([policy.log_probs(group) for group in groups]).float().cpu()
    return (torch.tensor([value for step in steps for value in step.log_probs]) - expected).abs().mean().item()


def _picture(sizes: Sizes, seed: int) -> object:
    return picture(("red", "blue")[seed % 2], (sizes.image_size,) * 2, seed)


def _timed(sample: Callable[[], list[Step]]) -> tuple[list[Step], float]:
    """Sampling ends by reading its tokens back, so the device is idle by then."""
    started = time.perf_counter()
    return sample(), time.perf_counter() - started
