"""Trains on real data sets, and writes the table and the figure of docs/learning.md.

    python benchmarks/learning.py DATA [TASK ...] [--seeds N ...] [--arms NAME ...] [--runs runs]

`DATA` is a folder of the data sets that docs/learning.md lists. Each run's scores are kept in results/learning.json,
and a run that is there is not trained again. Delete its entry after a change that bears on it. The default's run sets
the time that the other arms get.
"""

import argparse
import json
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

import filelock
from common import tuned
from learning_report import write_report

import mmrl
from mmrl.runs.folder import RunFolder

RESULTS = Path(__file__).with_name("results") / "learning.json"
SEEDS = (11, 12, 13, 14, 15, 16, 17, 18, 19, 20)  # none of them was used in choosing the defaults
SMALL = {"data.max_pixels": 256**2}
ALONE = {"SFT alone": {"algorithm": "sft"}, "RL alone": {"algorithm": "grpo"}}
TRIAL_STEPS = 12


@dataclass(frozen=True)
class Task:
    title: str
    recipe: str
    rows: tuple[str, ...] = ()  # for training and for testing, under DATA
    settings: dict[str, Any] = field(default_factory=dict)
    others: dict[str, dict[str, Any]] = field(default_factory=dict)  # the arms beside the default, by name
    seeds: int = 3


TASKS = {
    "cifar10": Task("CIFAR-10", "image_qa", ("cifar10/train.parquet", "cifar10/test.parquet"), SMALL, ALONE),
    "amounts": Task(
        "SROIE amounts", "image_qa", ("sroie/amounts_train.parquet", "sroie/amounts_test.parquet"), SMALL, ALONE
    ),
    "vqa_rad": Task("VQA-RAD", "image_qa", ("vqa_rad/train.jsonl", "vqa_rad/test.jsonl"), SMALL, ALONE),
    "chartqa": Task("ChartQA", "image_qa", ("chartqa/train.jsonl", "chartqa/test.jsonl"), {}, ALONE),
    "quickstart": Task("Digits", "quickstart", seeds=10),
    "click": Task("MiniWoB click-test", tuned("gui_agent"), seeds=5),
}


def measure(run: mmrl.Run) -> dict[str, Any]:
    folder, summary = RunFolder(run.dir), run.summary
    before, after = (folder.predictions(step) for step in (0, summary["best_step"]))
    units = list(dict.fromkeys(row["unit"] for row in before))
    return {
        "steps": summary["steps"],
        "seconds": round(summary["seconds"]),
        "blind": round(summary["baseline"]["score"], 4),
        "units": [units.index(row["unit"]) for row in before],
        "before": [short(row["score"]) for row in before],
        "after": [short(row["score"]) for row in after],
    }


def short(score: float) -> float:
    return int(score) if score == int(score) else round(score, 3)


def steps_for(seconds: float, recipe: str, settings: dict[str, Any], folder: Path) -> int:
    """The steps that fit, at the pace of a short trial. A rate that decays needs the length in advance."""
    trial = mmrl.train(recipe, settings | {"train.steps": TRIAL_STEPS, "eval.limit": 0, "run.dir": f"{folder}-trial"})
    return max(1, round(seconds / fmean(step["seconds"] for step in RunFolder(trial.dir).metrics()[2:])))


def read_results() -> dict[str, Any]:
    return json.loads(RESULTS.read_text()) if RESULTS.exists() else {}


def record(key: str, result: dict[str, Any]) -> None:
    """One line a run. Several of these commands may run side by side."""
    RESULTS.parent.mkdir(exist_ok=True)
    with filelock.FileLock(Path(tempfile.gettempdir(), "mmrl-learning.lock")):
        results = sorted((read_results() | {key: result}).items())
        lines = (f"{json.dumps(name)}: {json.dumps(own, separators=(',', ':'))}" for name, own in results)
        RESULTS.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def train_missing(name: str, seed: int, options: argparse.Namespace) -> None:
    task = TASKS[name]
    rows = dict(zip(("data.train", "data.eval"), (options.data / path for path in task.rows), strict=False))
    for arm, own in {"Default": {}, **task.others}.items():
        if f"{name}/{arm}/{seed}" in read_results() or arm not in ("Default", *(options.arms or task.others)):
            continue
        folder = options.runs / f"{name}-{arm.split()[0].lower()}-seed{seed}"
        settings = rows | task.settings | own | {"run.seed": seed}
        if own:
            seconds = read_results()[f"{name}/Default/{seed}"]["seconds"]
            settings["train.steps"] = steps_for(seconds, task.recipe, settings, folder)
        record(f"{name}/{arm}/{seed}", measure(mmrl.train(task.recipe, settings | {"run.dir": folder})))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.split("\n")[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("tasks", nargs="*", default=list(TASKS), help=", ".join(TASKS))
    parser.add_argument("--seeds", type=int, nargs="*", help="with none, it only writes the table and the figure")
    parser.add_argument("--arms", nargs="+", help=f"Default, {', '.join(ALONE)}")
    parser.add_argument("--runs", type=Path, default=Path("runs"), help="the folder for the run folders")
    options = parser.parse_args()
    for name in options.tasks:
        for seed in SEEDS[: TASKS[name].seeds] if options.seeds is None else options.seeds:
            train_missing(name, seed, options)
    print(write_report(read_results(), {name: task.title for name, task in TASKS.items()}))


if __name__ == "__main__":
    main()
