"""What a check is, and the loop that runs a part's checks. gpu.py imports this, so it imports no package."""

import faulthandler
import gc
import json
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

from gpu_parts.results import Results

MINUTES = 7.5  # for a part. The first has to install and import within them too
MORE_TO_DO = 75  # an exit status: a new process should go on with the part
GB = 2**30

Figures = dict[str, Any]


@dataclass(frozen=True)
class Bench:
    """The settings that all checks share."""

    out: Path
    work: Path
    is_dry_run: bool
    minutes: float
    only: str = ""

    @property
    def device(self) -> str:
        return "cpu" if self.is_dry_run else "cuda"

    @cached_property
    def results(self) -> Results:
        return Results(self.out)

    def size(self, real: int, small: int) -> int:
        return small if self.is_dry_run else real

    def to_json(self) -> str:
        return json.dumps(asdict(self), default=str)

    @classmethod
    def from_json(cls, text: str) -> Self:
        values = json.loads(text)
        return cls(**values | {name: Path(values[name]) for name in ("out", "work")})


class Trial(NamedTuple):
    """What a check is given: a folder of its own, and a place for figures that are kept even if it then fails."""

    bench: Bench
    folder: Path
    figures: Figures


class Check(NamedTuple):
    """A function that passes unless it raises, within `seconds` under the default time limit of a part."""

    name: str
    run: Callable[[Trial], None]
    seconds: float


class CheckError(Exception):
    """A check ran, and found a wrong result."""


def require(holds: object, problem: str) -> None:
    if not holds:
        raise CheckError(problem)


def run_checks(part: str, checks: Iterable[Check], bench: Bench, deadline: float) -> int:
    """Runs those that have no record yet, and returns the exit status."""
    faulthandler.enable()
    done = {record["check"] for record in bench.results.of(part)}
    for check in checks:
        if check.name in done or bench.only not in check.name:
            continue
        limit, left = check.seconds * bench.minutes / MINUTES, deadline - time.time()
        if left < limit / 3:
            bench.results.add(part, check.name, "skipped", error="No time was left. Choose it with --only.")
            continue
        # It prints every thread's stack and exits, even from inside a kernel launch that never returns.
        faulthandler.dump_traceback_later(min(limit, left), exit=True)
        _run(part, check, bench)
        if not free_device():
            return MORE_TO_DO
        faulthandler.cancel_dump_traceback_later()
    return 0


def _run(part: str, check: Check, bench: Bench) -> None:
    print(f"\n=== {part}: {check.name}", flush=True)
    bench.results.add(part, check.name, "started")
    started, figures, failure = time.perf_counter(), {}, {}
    with tempfile.TemporaryDirectory(dir=bench.work, ignore_cleanup_errors=True) as folder:
        try:
            check.run(Trial(bench, Path(folder), figures))
        except Exception as error:
            traceback.print_exc()
            failure = {"error": f"{type(error).__name__}: {error}", "traceback": traceback.format_exc()}
    seconds = round(time.perf_counter() - started, 1)
    bench.results.add(part, check.name, "failed" if failure else "passed", seconds=seconds, figures=figures, **failure)


def free_device() -> bool:
    """Whether the GPU still works, and holds nothing that would count towards the next check's memory."""
    torch = sys.modules.get("torch")
    if torch is None or not torch.cuda.is_initialized():
        return True
    try:
        gc.collect()
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    except RuntimeError:  # after a kernel's fault, every CUDA call fails
        return False
    return torch.cuda.memory_allocated() < GB / 4  # cuBLAS keeps its workspaces
