"""Compares hybrid training with RL alone and SFT alone, at equal training time, on a task that starts from zero.

    python benchmarks/hybrid.py [--runs runs] [NAME ...]
    python benchmarks/hybrid.py --tune --seconds 200 cold-start ahpo constant decay sasr

Each handwritten digit stands for a word, which the prompt does not give. The first 20 training rows have a
demonstration, and the others only a reward. `--tune` scores on the last 150 training rows, which it does not train on.
Finished runs are read, not trained again.
"""

import argparse
import json
from pathlib import Path
from statistics import fmean

from common import difference, evaluated, print_header, print_row, scores, train_for, tuned

import mmrl
from mmrl.data.digits import digit_rows

WORDS = ("apple", "river", "stone", "cloud", "tiger", "piano", "lemon", "chair", "ocean", "bread")
SHOWN, TUNING = 20, 150
TASK = {"data.max_pixels": 128**2, "model.tower_layers": 4, "rollout.max_new_tokens": 4}  # for speed
BRISK = {"train.learning_rate": 5e-4, "train.connector_learning_rate": 1e-4}
COLD_START = {"steps": 20, "algorithm": "sft", **BRISK}
SCHEDULES = {
    "hybrid": {},
    "rl": BRISK | {"stages": [{}], "algorithm.sft": "none"},
    "sft": BRISK | {"stages": [{"algorithm": "sft"}]},
    "cold-start": {"stages": [COLD_START, {}], "algorithm.sft": "none"},
    **{name: {"stages": [COLD_START, {}], "algorithm.sft": name} for name in ("ahpo", "constant")},
    **{name: BRISK | {"stages": [{}], "algorithm.sft": name} for name in ("decay", "sasr")},
}


def write_rows(folder: Path, name: str, tasks: list, shown: int = 0) -> str:
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / name).open("w") as file:
        for index, task in enumerate(tasks):
            image, word = f"{task['id']}.png", WORDS[int(task["answer"])]
            (folder / image).write_bytes(task["images"][0])
            row = {"prompt": "What is this digit's code word?", "images": [image], "answer": word}
            print(json.dumps(row | ({"demonstration": word} if index < shown else {})), file=file)
    return str(folder / name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.split("\n")[0])
    parser.add_argument("names", nargs="*", default=["hybrid", "rl", "sft"], help=", ".join(SCHEDULES))
    parser.add_argument("--seconds", type=float, default=400, help="of training for each, unless hybrid comes first")
    parser.add_argument("--tune", action="store_true")
    parser.add_argument("--runs", type=Path, default=Path("runs"), help="the folder for the run folders")
    options = parser.parse_args()

    folder, tasks = options.runs / f"hybrid-{'tuning' if options.tune else 'test'}", list(digit_rows("train"))
    train, test = (tasks[:-TUNING], tasks[-TUNING:]) if options.tune else (tasks, list(digit_rows("test")))
    rows = {"data.train": write_rows(folder / "rows", "train.jsonl", train, SHOWN)}
    held_out = {"data.eval": write_rows(folder / "rows", "test.jsonl", test), "eval.limit": len(test)}

    print_header("Training", "Steps", "Seconds", "Score", f"{options.names[0]} less this (paired 95% interval)")
    results: list[list[float]] = []
    for name in options.names:
        settings = TASK | rows | SCHEDULES[name] | {"run.dir": folder / name, "checkpoint.every": 1000}
        if name == "hybrid":  # the recipe's own length, which the others then match
            run = mmrl.train(tuned("hybrid"), settings | {"eval.limit": 0})
            options.seconds = run.summary["seconds"]
        else:
            run = train_for(options.seconds, tuned("hybrid"), settings, steps=26)
        results.append(found := evaluated(run, held_out))
        gap = difference(results[0], found) if results[1:] else ""
        print_row(name, run.summary["steps"], f"{run.summary['seconds']:.0f}", f"{fmean(found):.1%}", gap)
    if not options.tune:
        intact = TASK | {"model.tower_layers": None, "rollout.max_new_tokens": 16}
        untrained = mmrl.evaluate(tuned("hybrid"), intact | held_out, out=folder)
        found = scores(untrained["predictions"])
        print_row("untrained", 0, 0, f"{fmean(found):.1%}", difference(results[0], found))
        said = [json.loads(line) for line in Path(untrained["predictions"]).read_text().splitlines()]
        print(f"\nUntrained, the word is anywhere in {fmean(r['answer'] in r['response'].lower() for r in said):.1%}.")
        print(f"The input-blind baseline is {untrained['baseline']['score']:.1%}.")


if __name__ == "__main__":
    main()
