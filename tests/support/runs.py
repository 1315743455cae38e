"""Starting runs, and comparing what they leave."""

import json
import sys
from pathlib import Path
from typing import NamedTuple

from tests.support.rows import read_rows


class Result(NamedTuple):
    status: int
    out: str
    err: str


def as_words(*words):
    overrides = [f"{k}={json.dumps(v)}" for word in words if isinstance(word, dict) for k, v in word.items()]
    return [str(word) for word in words if not isinstance(word, dict)] + overrides


def command(*words):
    return [sys.executable, "-m", "mmrl", *as_words(*words)]


def metrics(run):
    return read_rows(Path(run) / "metrics.jsonl")


def untimed(run):
    return [{key: value for key, value in step.items() if not key.endswith("seconds")} for step in metrics(run)]


def outcome(run):
    """All that must be the same, bit for bit, however often a run was stopped."""
    run = Path(run)
    last = max((run / "checkpoints").glob("step_??????"))
    files = [*filter(Path.is_file, last.rglob("*")), *(run / "rollouts").iterdir()]
    return untimed(run), {str(path.relative_to(run)): hash(path.read_bytes()) for path in files}
