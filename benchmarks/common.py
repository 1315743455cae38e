"""What the benchmarks of learning share: runs of equal length in time, and paired comparisons."""

import json
import math
from pathlib import Path
from statistics import fmean
from typing import Any

import mmrl
from mmrl.runs.statistics import student_interval


def tuned(name: str) -> str:
    """The file of a recipe as it is tuned for its benchmark. The shipped one of that name is for users' data."""
    return str(Path(__file__).with_name("recipes") / f"{name}.yaml")


def train_for(seconds: float, recipe: str, overrides: dict[str, Any], steps: int) -> mmrl.Run:
    """Extends a run from `steps` until its steps have taken `seconds`, to within 2%. It is not evaluated."""
    history = Path(overrides["run.dir"], "metrics.jsonl")
    steps = max(steps, len(history.read_text().splitlines()) if history.exists() else 0)
    while True:
        run = mmrl.train(recipe, overrides | {"train.steps": steps, "eval.limit": 0})
        if (left := seconds - run.summary["seconds"]) <= 0.02 * seconds:
            return run
        pace = fmean(json.loads(line)["seconds"] for line in history.read_text().splitlines()[-5:])
        steps += math.ceil(0.8 * left / pace)  # steps vary, and time that is overshot cannot be given back


def scores(predictions: Path | str) -> list[float]:
    return [json.loads(line)["score"] for line in Path(predictions).read_text().splitlines()]


def scores_at(run: mmrl.Run, step: int) -> list[float]:
    """From the run's own evaluation after that step."""
    return scores(run.dir / f"evals/step_{step:06}/predictions.jsonl")


def evaluated(run: mmrl.Run, overrides: dict[str, Any]) -> list[float]:
    return scores(mmrl.evaluate(str(run.dir), overrides)["predictions"])


def difference(first: list[float], second: list[float], unit: float = 100, decimals: int = 1) -> str:
    """The mean of the first less the second, with its paired 95% interval."""
    changes = [one - other for one, other in zip(first, second, strict=True) if None not in (one, other)]
    mean, low, high = (f"{unit * value:+.{decimals}f}" for value in (fmean(changes), *student_interval(changes)))
    return f"{mean} ({low} to {high})"


def print_stages(name: str, run: mmrl.Run, first: list[float]) -> list[float]:
    """A row for a run of a cold start and then RL, beside the `first` run's last scores. Returns its own."""
    summary = run.summary
    before, warm, last = (scores_at(run, n) for n in (0, summary["stages"][0]["last_step"], summary["steps"]))
    shown = [f"{fmean(scores):.1%}" for scores in (before, warm, last)]
    shown += [difference(last, warm), difference(first, last) if first else ""]
    print_row(name, *shown, f"{summary['baseline']['score']:.1%}", f"{summary['seconds']:.0f} s")
    return last


def print_row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def print_header(*cells: str) -> None:
    print_row(*cells)
    print_row(*["---"] * len(cells))


CLICKS_BY_GRPO = {  # for timing `recipes/gui_agent.yaml` in steps of 32 episodes that are all rolled out
    "algorithm": "grpo",
    "env.workers": 8,
    "rollout.prompts_per_step": 8,
    "train.learning_rate": 3e-5,
    "train.connector_learning_rate": 1e-4,
    "train.schedule": "constant",
}
