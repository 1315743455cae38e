"""Trains a robot's recipe from recipes/, and prints its success on starts that it never trained on.

    python benchmarks/robots.py [RECIPE] [--blind] [--seed 0] [--runs runs] [key=value ...]

`--blind` adds the same training with no camera. Finished runs are read, not trained again.
"""

import argparse
from pathlib import Path

from common import print_header, print_stages, tuned

import mmrl
from mmrl.config.recipes import parse_overrides

BLIND = {"robot.cameras": [], "env.options.cameras": []}  # the second spares the rendering


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.split("\n")[0])
    parser.add_argument("recipe", nargs="?", default="robot_maniskill")
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--blind", action="store_true")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--runs", type=Path, default=Path("runs"), help="the folder for the run folders")
    options = parser.parse_intermixed_args()

    print_header(
        "Policy", "Before", "After cloning", "After RL", "RL's gain", "Behind the first", "Same moves", "Training"
    )
    first: list[float] = []
    for name, changes in {"camera": {}, **({"blind": BLIND} if options.blind else {})}.items():
        folder = options.runs / f"{options.recipe}-{name}-seed{options.seed}"
        settings = parse_overrides(options.overrides) | changes | {"run.seed": options.seed, "run.dir": folder}
        run = mmrl.train(tuned(options.recipe), settings)
        last = print_stages(name, run, first)
        first = first or last


if __name__ == "__main__":
    main()
