"""Times the default sampler against `rollout.sampler=vllm`, on the same requests and the same device.

    python benchmarks/versus_vllm.py [--workloads reference long unequal] [key=value ...]

Each sampler has a process of its own, and warms up on short answers. Images are encoded before the clock starts.

On a CPU it takes the vLLM that `scripts/test.sh --all` puts in .venv/vllm. That wheel has GPU kernels only, and plain
PyTorch stands in for the CPU's, attention above all. So vLLM's seconds are also given as if those kernels took no time.
Its LoRA layers are slow there, so it gets none, while the default sampler keeps its own. They start at zero, so both
sample one distribution. No figure from a CPU says how fast vLLM is on a GPU.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median
from typing import Any

import cpu_vllm
from common import print_header, print_row
from workloads import WORKLOADS, BenchmarkError, add_options, recipe_settings, resolve

WITHOUT_LORA = {"model.language": "frozen", "model.connector": "full"}


def run_side(name: str, given: dict[str, Any], launch: list[str], variables: dict[str, str]) -> dict[str, Any]:
    print(f"== {name}", file=sys.stderr, flush=True)
    environment = os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1"} | variables
    command = [sys.executable, *launch, Path(__file__).with_name("sampler_side.py"), json.dumps(given)]
    ended = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True)
    if ended.returncode:
        raise BenchmarkError(f"{name} failed (see above).")
    return json.loads(ended.stdout.splitlines()[-1])


def compare(options: argparse.Namespace, works: dict[str, argparse.Namespace], folder: Path) -> list[dict[str, Any]]:
    """The results of the default sampler and of vLLM. One engine, sized for the largest, serves all workloads."""
    largest = argparse.Namespace(**vars(max(works.values(), key=lambda work: max(work.lengths))))
    largest.prompts = max(work.prompts for work in works.values())
    settings, on_cpu = recipe_settings(largest), options.device == "cpu"
    given = {"workloads": {name: vars(work) for name, work in works.items()}, "overrides": options.overrides}
    local = run_side("The default sampler", given | {"settings": settings, "has_stand_ins": False}, [], {})

    settings = settings | {"rollout.sampler": "vllm"} | ({} if options.vllm_lora or not on_cpu else WITHOUT_LORA)
    launch, variables = cpu_vllm.launcher(options.vllm_packages, folder) if on_cpu else ([], {})
    vllm = run_side("vLLM", given | {"settings": settings, "has_stand_ins": on_cpu}, launch, variables)
    for key in ("dtype", "threads") if on_cpu else ("dtype",):
        if local[key] != vllm[key]:
            raise BenchmarkError(f"The two differ in their {key}: {local[key]} and {vllm[key]}.")
    return [local, vllm]


def report(local: dict[str, Any], vllm: dict[str, Any]) -> None:
    print_header("Work", "Default sampler", "vLLM", "Ratio", "vLLM less its stand-in kernels", "Ratio")
    for name in local["steps"]:
        own, theirs = (side["steps"][name][1:] or side["steps"][name] for side in (local, vllm))
        seconds = median(step["seconds"] for step in own)
        others = [median(step["seconds"] - less * step["stand_in_seconds"] for step in theirs) for less in (0, 1)]
        print_row(name, f"{seconds:.2f} s", *(f"{other:.2f} s | {other / seconds:.2f}" for other in others))
    print(f"\nSeconds are those of one step's sampling, in {local['dtype']} and on {local['threads']} threads.")


def main(words: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--workloads", nargs="+", default=list(WORKLOADS), choices=WORKLOADS)
    add_options(parser)
    cpu_vllm.add_option(parser)
    parser.add_argument("--vllm-lora", action="store_true", help="vLLM runs the LoRA layers on a CPU too")
    options = parser.parse_intermixed_args(words)
    works = {name: resolve(parser, options, name) for name in options.workloads}
    try:
        with tempfile.TemporaryDirectory(prefix="versus-vllm-") as folder:
            report(*compare(options, works, Path(folder)))
    except BenchmarkError as error:
        sys.exit(f"versus_vllm: {error}")


if __name__ == "__main__":
    main()
