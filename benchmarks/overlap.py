"""Episodes trained a second, with and without `rollout.staleness`, on equal workers.

    python benchmarks/overlap.py [--staleness 4] [--seeds 0] [--only delays|browser|lengths]

The trainer is the real one. The model is the tests' tiny one, which stands for a large one on a GPU in that it leaves
most of the time to the environments, and in that a step of decoding takes about as long for many rows as for one.
It is so small that sampling and updating take turns at Python's lock, so the count of decoding steps is given too.
"""

import argparse
import json
import shutil
import sys
import tempfile
from contextlib import redirect_stdout
from itertools import count
from pathlib import Path
from statistics import fmean
from unittest.mock import patch

import torch
from common import CLICKS_BY_GRPO, print_header, print_row, tuned

import mmrl
from mmrl.models.decoding.loop import DecodingLoop

ROOT = Path(__file__).resolve().parents[1]
DELAYS = {
    "env": f"{ROOT}/tests/support/envs.py:Lock",
    "env.options": {"median_seconds": 1.0},
    "env.workers": 16,
    "env.history": 0,
    "data.max_pixels": 1024,
    "data.train": [{"seed": 0}, {"seed": 1}],
    "data.eval": [{"seed": 2}, {"seed": 3}],
    "rewards": ["success"],
    "rollout.prompts_per_step": 2,
    "rollout.group_size": 16,
    "rollout.max_new_tokens": 1,
    "rollout.min_new_tokens": 1,
    "train.learning_rate": 5e-3,
    "train.steps": 36,
}
BROWSER = CLICKS_BY_GRPO | {  # a cold start teaches it to click, and only the steps of RL are timed
    "env.deterministic": False,
    "model.language": "full",
    "model.tower_layers": None,
    "stages": [{"steps": 40, "algorithm": "sft", "rollout.prompts_per_step": 2, "train.learning_rate": 8e-3}, {}],
    "rollout.max_new_tokens": 32,  # its tokens are letters
    "train.steps": 52,
    "eval.limit": 0,
}
LENGTHS = {  # questions whose responses have a long tail, which a reward of noise and a low rate leave as it is
    "data.max_pixels": 1024,
    "rewards": ["noise"],
    "rollout.prompts_per_step": 4,
    "rollout.group_size": 4,
    "rollout.max_new_tokens": 512,
    "train.learning_rate": 1e-6,
    "train.steps": 24,
    "eval.limit": 0,
}
MEAN_LENGTH = 48
WORKLOADS = {
    "delays": ("image_qa", DELAYS),
    "browser": (tuned("gui_agent"), BROWSER),
    "lengths": ("quickstart", LENGTHS),
}


def measure(recipe: str, settings: dict) -> tuple[float, list[str]]:
    decoded, decode = count(), DecodingLoop.step

    def counted(loop: DecodingLoop) -> None:
        next(decoded)
        decode(loop)

    with patch.object(DecodingLoop, "step", counted):
        run = mmrl.train(recipe, settings)
    history = [json.loads(line) for line in (run.dir / "metrics.jsonl").read_text().splitlines()]
    timed = [step for step in history if step["reward"] is not None]
    assert not any(step["lost_episodes"] for step in timed)
    files = [run.dir / f"rollouts/step_{step['step']:06}.jsonl" for step in timed]
    episodes = sum(len(json.loads(line)["episodes"]) for file in files for line in file.read_text().splitlines())
    first, last = (fmean(step["reward"] for step in steps) for steps in (timed[:3], timed[-3:]))
    paused = fmean(step.get("paused_responses", 0) for step in timed)
    score = f"{after['score']:.0%}" if (after := run.summary["eval_after"]) else ""
    cells = [str(episodes), f"{fmean(step['response_tokens'] for step in timed):.0f}", f"{paused:.0%}"]
    return episodes / sum(step["seconds"] for step in timed), [
        *cells,
        str(next(decoded)),
        f"{first:.2f} to {last:.2f}",
        score,
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.split("\n")[0])
    parser.add_argument("--staleness", type=int, default=4)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--only", choices=WORKLOADS)
    options = parser.parse_args()
    sys.path.insert(0, str(ROOT))
    from tests.support.tiny_models import build, stop_more_often

    torch.set_num_threads(1)
    counts = "Episodes", "Tokens each", "Paused", "Decoding steps"
    print_header("Workload", "Seed", "Staleness", "Episodes a second", "Ratio", *counts, "Reward", "Greedy score")
    with tempfile.TemporaryDirectory() as scratch:
        (model := Path(scratch, "model")).mkdir()
        with redirect_stdout(sys.stderr):
            tiny = {"model.name": str(build("smolvlm", model)), "model.dtype": "float32", "model.device": "cpu"}
        uneven = {"model.name": stop_more_often(shutil.copytree(model, f"{model}-uneven"), MEAN_LENGTH)}
        for name, seed in (
            (name, seed) for name in WORKLOADS if options.only in (None, name) for seed in options.seeds
        ):
            recipe, settings = WORKLOADS[name]
            speeds = []
            for staleness in (0, options.staleness):
                own = {
                    "rollout.staleness": staleness,
                    "run.seed": seed,
                    "run.dir": f"{scratch}/{name}{seed}-{staleness}",
                }
                speed, cells = measure(recipe, settings | tiny | own | (uneven if name == "lengths" else {}))
                speeds.append(speed)
                print_row(name, seed, staleness, f"{speed:.2f}", f"{speed / speeds[0]:.2f}", *cells)


if __name__ == "__main__":
    main()
