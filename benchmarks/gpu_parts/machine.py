"""Before any part: the device, the versions, and every import that a part needs."""

import os
import platform
import shutil
import traceback
from collections.abc import Iterator
from importlib import import_module
from importlib.metadata import version

from gpu_parts import PARTS
from gpu_parts.checks import GB, Bench, Check, Trial, require

# The parts, and what they import only as they run.
MODULES = (
    *(f"gpu_parts.{part}" for part in PARTS),
    *("mmrl.agent", "mmrl.cli", "mmrl.robots.envs.reach", "mmrl.runs.export", "mmrl.training.trainer"),
    *("pytest", "trl_side", "xdist"),
)
VERSIONED = ("torch", "torchvision", "transformers", "peft", "trl")


def checks(bench: Bench) -> Iterator[Check]:
    yield Check("device", device, 90)
    if bench.results.of("machine")[0]["status"] == "passed":
        yield Check("imports", imports, 180)


def device(trial: Trial) -> None:
    import torch

    bench, figures = trial.bench, trial.figures
    figures |= {"python": platform.python_version(), "cpus": os.cpu_count()}
    figures["free_disk_gb"] = round(shutil.disk_usage(bench.work).free / GB)
    if bench.is_dry_run:
        figures["device"] = "the CPU (a dry run, whose times and memory mean nothing)"
        return
    require(torch.cuda.is_available(), f"torch {torch.__version__} sees no GPU. Add --dry-run to run on the CPU.")
    card = torch.cuda.get_device_properties(0)
    figures |= {"device": card.name, "memory_gb": card.total_memory / GB, "cuda": torch.version.cuda}
    require(
        torch.cuda.is_bf16_supported(including_emulation=False), "The checks need bfloat16: an Ampere GPU or later."
    )


def imports(trial: Trial) -> None:
    """A part whose own imports work still runs."""
    failures = {}
    for name in MODULES:
        try:
            import_module(name)
        except Exception as error:
            traceback.print_exc()
            failures[str(error.__cause__ or error)] = name
    named = "; ".join(f"{name}: {error}" for error, name in failures.items())
    require(not failures, f"{named}. Give --wheels, or run scripts/setup.sh dev.")
    trial.figures.update({name: version(name) for name in VERSIONED})
