"""Trains on real data sets, and writes the table and the figure of docs/learning.md.

    python benchmarks/learning.py DATA [TASK ...] [--seeds N ...] [--arms NAME ...] [--runs runs]

`DATA` is a folder of the data sets that docs/learning.md lists. Each run's scores are kept in results/learning.json,
and a run that is there is not trained again. Delete its entry after a change that bears on it. A run takes one
thread, so start the command once a core, for different tasks.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock

import filelock
import torch
from learning_clock import TrainingClock
from learning_report import write_report
from learning_tasks import TASKS, Settings, Task

import mmrl
from mmrl.runs.folder import RunFolder
from mmrl.training.evaluation import Evaluator

RESULTS = Path(__file__).with_name("results") / "learning.json"
TRIAL_STEPS = 10


def train(task: Task, settings: Settings, store: Path) -> tuple[mmrl.Run, dict[str, Any]]:
    """The run, and its steps and seconds. Only a verdict needs the evaluation with exchanged images."""
    clock = TrainingClock(store, time.perf_counter if task.is_live else time.process_time)
    with clock.timing(), mock.patch.object(Evaluator, "_add_exchanged"):
        run = mmrl.train(task.recipe, settings)
    seconds = {"seconds": round(run.summary["seconds"]), "tower_seconds": round(clock.tower_seconds)}
    return run, {"steps": run.summary["steps"], **seconds}


def scores(run: mmrl.Run) -> dict[str, Any]:
    folder, summary = RunFolder(run.dir), run.summary
    before, after = (folder.predictions(step) for step in (0, summary["best_step"]))
    units = list(dict.fromkeys(row["unit"] for row in before))
    return {
        "blind": round(summary["baseline"]["score"], 4),
        "units": [units.index(row["unit"]) for row in before],
        "before": [short(row["score"]) for row in before],
        "after": [short(row["score"]) for row in after],
    }


def short(score: float) -> float:
    return int(score) if score == int(score) else round(score, 3)


def steps_for(name: str, arm: str, seed: int, settings: Settings, store: Path) -> int:
    """The steps that fit in the recipe's time. A rate that decays needs the length in advance.

    The pace, apart from the tower's work, is that of the arm's runs on other seeds, or else of a short trial.
    """
    task, results = TASKS[name], read_results()
    if not (timed := [run for key, run in results.items() if key.startswith(f"{name}/{arm}/")]):
        trial = {"train.steps": TRIAL_STEPS, "eval.limit": 0, "data.validation": 0}
        timed = [train(task, settings | trial | {"run.dir": f"{settings['run.dir']}-trial"}, store)[1]]
    pace = sum(run["seconds"] - run["tower_seconds"] for run in timed) / sum(run["steps"] for run in timed)
    own = results[f"{name}/{task.arm}/{seed}"]
    return round((own["seconds"] - own["tower_seconds"] * task.rivals_see_all) / pace)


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
    task, store = TASKS[name], options.runs / "tower"
    for arm, own in {task.arm: {}, **task.rivals}.items():
        is_wanted = arm == task.arm or options.rivals is None or arm in options.rivals
        if not is_wanted or f"{name}/{arm}/{seed}" in read_results():
            continue
        folder = options.runs / f"{name}-{arm.lower().replace(',', '').replace(' ', '-')}-seed{seed}"
        settings = task.settings(options.data) | own | {"run.seed": seed, "run.dir": folder}
        if own:
            settings |= {"train.steps": steps_for(name, arm, seed, settings, store), "train.patience": None}
        run, cost = train(task, settings, store)
        record(f"{name}/{arm}/{seed}", cost | scores(run))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.split("\n")[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("tasks", nargs="*", default=list(TASKS), help=", ".join(TASKS))
    parser.add_argument("--seeds", type=int, nargs="*", help="with none, it only writes the table and the figure")
    parser.add_argument("--rivals", nargs="*", help='"SFT alone", "RL alone". By default, all that a task has')
    parser.add_argument("--runs", type=Path, default=Path("runs"), help="the folder for the run folders")
    options = parser.parse_args()
    torch.set_num_threads(1)
    for name in options.tasks:
        for seed in TASKS[name].seeds if options.seeds is None else options.seeds:
            train_missing(name, seed, options)
    print(write_report(read_results(), TASKS))


if __name__ == "__main__":
    main()
