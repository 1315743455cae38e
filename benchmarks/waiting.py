"""The share of an RL step in which the policy waits for its environments, for a GUI agent and for a robot.

    python benchmarks/waiting.py [--steps 2 1] [--cold-starts 20 50] [key=value ...]

The recipes are those in recipes/, unevaluated and with shorter cold starts. Some is needed: an invalid action
never reaches the browser, and a group with equal rewards costs no update. The last two columns show whether it was
enough. Waiting is the time for which the scheduler blocks with no action to choose.
"""

import argparse
import json
import time
from collections import Counter
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from unittest.mock import patch

from common import CLICKS_BY_GRPO, print_header, print_row, tuned

import mmrl
from mmrl.config.recipes import load_config, parse_overrides
from mmrl.rollout import scheduler

RECIPES = ("gui_agent", "robot_maniskill")
CLICKS_BY_SFT = {
    "algorithm": "sft",
    "rollout.prompts_per_step": 4,
    "train.learning_rate": 2e-4,
    "train.connector_learning_rate": 3e-4,
}


def timed_steps(recipe: str, cold_start: int, steps: int, overrides: dict, folder: Path) -> list[dict]:
    """The metrics of each step of RL, with its seconds of `waiting`."""
    history, waited, wait = folder / "metrics.jsonl", Counter(), scheduler.wait

    def timed_wait(*arguments: object) -> object:
        step = 1 + (history.read_text().count("\n") if history.exists() else 0)
        started = time.perf_counter()
        answered = wait(*arguments)
        waited[step] += time.perf_counter() - started
        return answered

    imitation = load_config(recipe, overrides).stages[0].settings
    if recipe == tuned("gui_agent"):
        imitation, overrides = CLICKS_BY_SFT, CLICKS_BY_GRPO | overrides
    stages = [{"steps": cold_start, **imitation}, {}]
    settings = {"stages": stages, "train.steps": cold_start + steps, "eval.limit": 0, "run.dir": folder}
    with patch.object(scheduler, "wait", timed_wait):
        mmrl.train(recipe, overrides | settings)
    rows = map(json.loads, history.read_text().splitlines()[cold_start:])
    return [row | {"waiting": waited[row["step"]]} for row in rows]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.split("\n")[0])
    parser.add_argument("overrides", nargs="*")
    parser.add_argument(
        "--steps", type=int, nargs=2, default=[2, 1], help="of RL, for each recipe. A step has 32 episodes"
    )
    parser.add_argument("--cold-starts", type=int, nargs=2, default=[20, 50], help="steps of SFT, for each recipe")
    options = parser.parse_intermixed_args()

    print_header("Recipe", "Seconds a step", "Seconds waiting", "Share", "Invalid actions", "Useful groups")
    for recipe, cold_start, steps in zip(RECIPES, options.cold_starts, options.steps, strict=True):
        with TemporaryDirectory() as folder:
            rows = timed_steps(tuned(recipe), cold_start, steps, parse_overrides(options.overrides), Path(folder))
        seconds, waiting, invalid, useful = (
            fmean(row[name] for row in rows) for name in ("seconds", "waiting", "invalid_actions", "useful_groups")
        )
        shares = (f"{share:.0%}" for share in (waiting / seconds, invalid, useful))
        print_row(f"`{recipe}`", f"{seconds:.1f}", f"{waiting:.1f}", *shares)


if __name__ == "__main__":
    main()
