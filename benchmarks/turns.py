"""Times the sampling of episodes in which every turn adds a picture, with an older mmrl and with this one.

    python benchmarks/turns.py REVISION_OR_FOLDER [key=value ...] [--pictures same own] [--image-size 512]

A group is sampled by the real runner, from worker processes, with the whole history kept and no update. Its episodes
see the `same` pictures, or after the first each its `own`. No picture is cached beforehand. Each side has a process of
its own, and warms up on two turns with other pictures. The benchmark fails if either did other work.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from common import print_header, print_row
from unchanged import ROOT, checkout
from workloads import MODEL, BenchmarkError

CASES = {"same": "All episodes see the same pictures", "own": "After the first, each episode has its own pictures"}


def run_side(code: Path, work: dict[str, Any]) -> dict[str, Any]:
    print(f"== {code}", file=sys.stderr, flush=True)
    environment = os.environ | {"PYTHONPATH": str(code), "HF_HUB_DISABLE_TELEMETRY": "1"}
    command = [sys.executable, Path(__file__).with_name("turns_side.py"), json.dumps(work)]
    ended = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True)
    if ended.returncode:
        raise BenchmarkError(f"sampling failed with the mmrl in {code} (see above).")
    side = json.loads(ended.stdout.splitlines()[-1])
    if Path(side["code"]) != code:
        raise BenchmarkError(f"the mmrl in {side['code']} ran in place of that in {code}.")
    return side


def verify(old: dict[str, Any], new: dict[str, Any], case: str, options: argparse.Namespace) -> None:
    """Fails unless both sides sampled the whole workload, on equally long contexts, and encoded each picture once."""
    shapes = [[turn + 1, options.response_tokens] for turn in range(options.turns)]
    images = [1] + [options.group_size if case == "own" else 1] * (options.turns - 1)
    for name, side in ("The older mmrl", old), ("This mmrl", new):
        if [[step[1:] for step in steps] for steps in side["episodes"]] != [shapes] * options.group_size:
            raise BenchmarkError(f"{name} sampled other episodes. Tokens, pictures and replies: {side['episodes']}")
        if (encoded := [turn["images"] for turn in side["turns"]]) != images:
            raise BenchmarkError(f"{name} encoded {encoded} pictures in its turns, not {images}.")
        if not all(turn["tokens_read"] for turn in side["turns"]):
            raise BenchmarkError(f"{name} read a turn's tokens where they are not counted.")
    if old["episodes"] != new["episodes"]:
        raise BenchmarkError("The contexts of the two sides differ in length.")


def report(old: dict[str, Any], new: dict[str, Any]) -> None:
    def total(side: dict[str, Any], key: str) -> float:
        return sum(turn[key] for turn in side["turns"])

    def print_costs(name: object, context: object, *costs: tuple[float, float]) -> None:
        cells = [cell for tokens, seconds in costs for cell in (f"{tokens:,}", f"{seconds:.2f}")]
        print_row(name, context, *cells, f"{costs[0][1] / costs[1][1]:.2f}")

    print_header("Turn", "Context", "Older: tokens read", "Seconds", "This: tokens read", "Seconds", "Ratio")
    for number, (step, *turns) in enumerate(zip(new["episodes"][0], old["turns"], new["turns"], strict=True), 1):
        print_costs(number, step[0], *((turn["tokens_read"], turn["seconds"]) for turn in turns))
    print_costs("All", "", *((total(side, "tokens_read"), total(side, "seconds")) for side in (old, new)))
    seconds, tower = ([total(side, key) for side in (old, new)] for key in ("seconds", "tower_seconds"))
    shares = [f"{part:.2f} s ({part / whole:.0%})" for part, whole in zip(tower, seconds, strict=True)]
    print(f"\nThe tower's {total(new, 'images')} pictures took {shares[0]} in the older mmrl, and {shares[1]} here.")
    print(f"The ratio of all the rest is {(seconds[0] - tower[0]) / (seconds[1] - tower[1]):.2f}.")


def parse_options(words: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("old", metavar="REVISION_OR_FOLDER")
    parser.add_argument("overrides", nargs="*", help="for this checkout's recipe, as key=value")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--dtype", default="auto", choices=["auto", "float32", "bfloat16"])
    parser.add_argument("--pictures", nargs="+", default=list(CASES), choices=CASES)
    parser.add_argument("--image-size", type=int, default=512, help="the side of each picture, by default one tile")
    parser.add_argument("--turns", type=int, default=8)
    parser.add_argument("--group-size", type=int, default=8)
    parser.add_argument("--response-tokens", type=int, default=16, help="by default, about those of one click")
    return parser.parse_intermixed_args(words)


def main() -> None:
    options = parse_options()
    try:
        old = run_side(checkout(options.old), vars(options) | {"overrides": []})
        new = run_side(ROOT, vars(options))
        if old["dtype"] != new["dtype"]:
            raise BenchmarkError(f"The older mmrl computed in {old['dtype']}, and this one in {new['dtype']}.")
        for case in options.pictures:
            sides = old["cases"][case], new["cases"][case]
            verify(*sides, case, options)
            print(f"\n{CASES[case]}, of {options.image_size} x {options.image_size}, in {new['dtype']}:\n")
            report(*sides)
    except BenchmarkError as error:
        sys.exit(f"turns: {error}")


if __name__ == "__main__":
    main()
