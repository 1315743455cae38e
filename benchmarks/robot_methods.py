"""Trains the toy robot by each method that reuses experience, and prints its success on unseen starts.

python benchmarks/robot_methods.py [METHOD ...] [--seeds 0 1 2] [--runs runs] [--set key=value ...]
"""

import argparse
from pathlib import Path

from common import print_header, tuned

import mmrl
from mmrl.config.recipes import parse_overrides
from mmrl.runs.folder import RunFolder

WIDE = {"rollout.temperature": 3}  # three demonstrations leave most targets beyond the usual noise
CLONING = {"train.learning_rate": 2e-3, "rollout.group_size": 1, "rollout.prompts_per_step": 32, "train.minibatches": 4}
RECAP = {"name": "recap", "cloned_episodes": 128, "critic_warmup": 2, "good_steps": 0.1}
METHODS = {
    "grpo": {},
    "dagger": {
        "algorithm": {"name": "dagger", "expert_decay": 0.8},
        "train.learning_rate": 1e-3,
        "rollout.group_size": 1,
    },
    "filtered_bc": WIDE | CLONING | {"algorithm": "filtered_bc"},
    "recap": WIDE | CLONING | {"algorithm": RECAP},
    "steering": WIDE | {"robot.head": "flow_sde", "robot.steering": True, "train.learning_rate": 3e-3},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.split("\n")[0])
    parser.add_argument("methods", nargs="*", default=list(METHODS))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--runs", type=Path, default=Path("runs"), help="the folder for the run folders")
    parser.add_argument("--set", nargs="+", default=[], help="overrides for every run")
    options = parser.parse_args()

    print_header("Method", "After cloning", "At the end")
    for method in options.methods:
        scores = []
        for seed in options.seeds:
            own = {"run.seed": seed, "run.dir": options.runs / f"reach-{method}-seed{seed}", "eval.save_videos": 0}
            run = mmrl.train(tuned("robot_reach"), METHODS[method] | own | parse_overrides(options.set))
            evaluations = RunFolder(run.dir).evaluations()
            scores.append([f"{evaluations[step]['score']:.0%}" for step in sorted(evaluations)[-2:]])
        print(f"| {method} |", *(", ".join(column) + " |" for column in zip(*scores, strict=True)), flush=True)


if __name__ == "__main__":
    main()
