"""One side of versus_vllm.py: times the sampler that its settings name on each workload, and prints the results.

It takes the settings and the workloads as JSON.
"""

import gc
import json
import sys
import time
from argparse import Namespace
from collections.abc import Callable, Sequence
from contextlib import closing
from typing import Any

import torch
from picture_env import picture
from workloads import PROMPT, BenchmarkError, with_lengths

from mmrl.config.recipes import load_config, parse_overrides
from mmrl.models.language_policy import LanguagePolicy
from mmrl.models.request import Request
from mmrl.ranks import Ranks
from mmrl.rollout.sampler import Sampler
from mmrl.rollout.samplers import open_sampler
from mmrl.types import Image, Observation, Text

WARM_UP_TOKENS = 8


class StandIns:
    """Adds up the seconds of the PyTorch functions that stand in for vLLM's compiled CPU kernels."""

    def __init__(self, kernels: dict[str, Callable[..., Any]]) -> None:
        self.seconds = 0.0
        kernels.update({name: self._timed(kernel) for name, kernel in kernels.items()})

    def _timed(self, kernel: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*arguments: Any, **named: Any) -> Any:
            started = time.perf_counter()
            result = kernel(*arguments, **named)
            self.seconds += time.perf_counter() - started
            return result

        return timed


def new_requests(policy: LanguagePolicy, work: Namespace, name: str, lengths: Sequence[int]) -> list[Request]:
    """Groups on pictures that no other step has. The tower is the same for both samplers, so it runs beforehand."""
    pictures = (picture(f"{name} {number}", work.image_size) for number in range(work.prompts))
    contexts = [policy.renderer.start(Observation((Image(own), Text(PROMPT)))) for own in pictures]
    with torch.no_grad(), policy.autocast():
        for context in contexts:
            policy.vision.features(context.media[0])
    return with_lengths([Request(context, seed) for context in contexts for seed in range(len(lengths))], lengths)


def time_sampling(policy: LanguagePolicy, sampler: Sampler, requests: Sequence[Request]) -> float:
    encoded, started = policy.vision.images_encoded, time.perf_counter()
    actions = sampler.sample(requests)
    seconds = time.perf_counter() - started
    if policy.vision.images_encoded != encoded:
        raise BenchmarkError("Images were encoded while sampling was timed.")
    if [len(action.log_probs) for action in actions] != [request.max_new_tokens for request in requests]:
        raise BenchmarkError("The answers have other lengths than were asked for.")
    return seconds


def main() -> None:
    given = Namespace(**json.loads(sys.argv[1]))
    kernels = {}
    if given.has_stand_ins:
        from tests.support.vllm_cpu import KERNELS, UNSIZED

        kernels, given.settings["vllm.options"] = KERNELS, UNSIZED
    stand_ins = StandIns(kernels)
    policy = LanguagePolicy(config := load_config("reference", given.settings | parse_overrides(given.overrides)))
    policy.share_context(True)
    found: dict[str, list[dict[str, float]]] = {}
    with closing(open_sampler(policy, config, Ranks())) as sampler:
        sampler.refresh()
        gc.freeze()  # or a full collection of the libraries' objects adds up to a second to some step
        for name, values in given.workloads.items():
            work, found[name] = Namespace(**values), []
            short = [min(length, WARM_UP_TOKENS) for length in work.lengths]
            for step, lengths in enumerate([short] * bool(work.steps) + [work.lengths] * max(1, work.steps)):
                requests, stand_ins.seconds = new_requests(policy, work, f"{name} {step}", lengths), 0.0
                seconds = time_sampling(policy, sampler, requests)
                found[name].append({"seconds": seconds, "stand_in_seconds": stand_ins.seconds})
                print(f"{name}, step {step}: {seconds:.2f} s", file=sys.stderr, flush=True)
    print(json.dumps({"dtype": str(policy.dtype), "threads": torch.get_num_threads(), "steps": found}))


if __name__ == "__main__":
    main()
