"""Counts how often the host waits for the device while it decodes, on fake CUDA tensors and tiny models.

    python benchmarks/waits.py [--families qwen3_vl ...] [--workloads reference ...] [key=value ...]

A wait is a value read back, a shape that depends on one, a blocking upload, or the capture of a CUDA graph. The same
requests are sampled for one token and then in full, and the difference is decoding's. It needs no GPU, and runs none.
"""

import argparse
import sys
import tempfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import pytest
from common import print_header, print_row
from picture_env import picture
from workloads import PROMPT, WORKLOADS, BenchmarkError, with_lengths

from mmrl.config.recipes import parse_overrides
from mmrl.models.language_policy import LanguagePolicy
from mmrl.models.request import Request
from mmrl.rollout.sampler import LocalSampler

sys.path.append(str(Path(__file__).resolve().parents[1]))  # the tests' models are not installed with mmrl

from tests.support.fake_cuda import FakeCuda, with_card
from tests.support.policies import ask, make_policy
from tests.support.tiny_models import SPECS, build

GROUP_SIZE = 8
LEAST_TOKENS_A_WAIT = 8


def count_waits(gpu: FakeCuda, policy: LanguagePolicy, prompts: int, lengths: Sequence[int]) -> tuple[int, Counter]:
    """The waits up to the first token, and the others by kind."""
    contexts = [policy.renderer.start(ask(PROMPT, picture(number, 64))) for number in range(prompts)]
    requests = [Request(context, seed) for context in contexts for seed in range(GROUP_SIZE)]

    def waits_of(limits: Sequence[int]) -> Counter:
        limited = with_lengths(requests, limits)
        with gpu.recording([]) as waits:
            actions = LocalSampler(policy).sample(limited)
        if [len(action.tokens) for action in actions] != [request.max_new_tokens for request in limited]:
            raise BenchmarkError("The answers have other lengths than were asked for.")
        return Counter(wait.kind for wait in waits)

    waits_of([1])  # which caches the images' features
    first = waits_of([1])
    return first.total(), waits_of(lengths) - first


def main(words: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("overrides", nargs="*", help="for the recipe, as key=value")
    parser.add_argument("--families", nargs="+", default=["smolvlm", "qwen3_vl", "qwen3_5", "gemma3"], choices=SPECS)
    parser.add_argument("--workloads", nargs="+", default=list(WORKLOADS), choices=WORKLOADS)
    options = parser.parse_intermixed_args(words)
    longest = max(max(WORKLOADS[name].response_tokens) for name in options.workloads)
    settings = {"model.device": "cuda", "rollout.min_new_tokens": longest, "rollout.max_new_tokens": longest}

    print_header("Family", "Work", "Waits up to the first token", "Later tokens", "Reads", "Uploads", "Tokens a wait")
    is_too_often = False
    for family in options.families:
        with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
            model = str(build(family, Path(folder)))
            with_card(patch)
            with FakeCuda() as gpu:
                policy = make_policy(model, settings | parse_overrides(options.overrides))
                for name in options.workloads:
                    lengths = WORKLOADS[name].response_tokens
                    first, later = count_waits(gpu, policy, WORKLOADS[name].prompts, lengths)
                    tokens = max(lengths) - 1  # of the longest answer, and not of all rows together
                    spacing = tokens / max(1, later.total())
                    print_row(family, name, first, tokens, later["read"], later["upload"], f"{spacing:.1f}")
                    is_too_often |= spacing < LEAST_TOKENS_A_WAIT
    if is_too_often:
        sys.exit(f"waits: decoding waits more than once in {LEAST_TOKENS_A_WAIT} tokens.")


if __name__ == "__main__":
    main()
