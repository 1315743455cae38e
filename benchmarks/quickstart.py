"""Trains the quick start on several seeds, and prints what each gained on the 300 held-out digits.

    python benchmarks/quickstart.py [--seeds 0 1 2] [--runs runs]

Finished runs are read, not trained again. The last column takes the first digit of each response as its
answer. No change of format can move that figure, so its gain is in seeing.
"""

import argparse
import json
import re
from pathlib import Path
from statistics import fmean

from common import print_header, print_row

import mmrl


def first_digit_score(run: Path, step: int) -> float:
    rows = map(json.loads, (run / f"evals/step_{step:06}/predictions.jsonl").read_text().splitlines())
    return fmean(re.findall(r"\d", row["response"])[:1] == [row["answer"]] for row in rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.split("\n")[0])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--runs", type=Path, default=Path("runs"), help="the folder for the run folders")
    options = parser.parse_args()

    print_header(
        "Seed", "Before", "After", "Gain (paired 95% interval)", "Blind", "Unparsable", "Training", "First digit only"
    )
    for seed in options.seeds:
        run = mmrl.train("quickstart", {"run.seed": seed, "run.dir": options.runs / f"quickstart-seed{seed}"})
        before, after, gain = (run.summary[key] for key in ("eval_before", "eval_after", "gain"))
        cells = [
            str(seed),
            f"{before['score']:.1%}",
            f"{after['score']:.1%}",
            "{:+.1f} ({:.1f} to {:.1f})".format(*(100 * value for value in (gain["score"], *gain["interval"]))),
            f"{run.summary['baseline']['score']:.1%}",
            f"{before['unparsable']:.1%} to {after['unparsable']:.1%}",
            f"{run.summary['seconds']:.0f} s",
            f"{first_digit_score(run.dir, 0):.1%} to {first_digit_score(run.dir, run.summary['steps']):.1%}",
        ]
        print_row(*cells)


if __name__ == "__main__":
    main()
