"""Prints how many responses each rule verifier scores in a second, on one core.

    python benchmarks/verifiers.py [--responses 8000] [--cpu-time]

Each label has a group of eight responses, as in training: some right, some near and some wrong, in several
spellings, each after two sentences of thinking. No response is cached. `detection` and `json` read a
group's label once, here as in training.
"""

import argparse
import json
import platform
import random
import time
from collections.abc import Callable
from datetime import date, timedelta
from typing import Any

from mmrl.rewards.verifiers import VERIFIERS
from mmrl.syntax.coordinates import SYNTAXES, write_shapes

GROUP = 8
THINGS = ["cat", "traffic light", "bicycle", "red blood cell", "umbrella", "coffee cup", "invoice", "person", "bus"]
Case = tuple[Any, Callable[[], str]]  # a label, and what makes an answer to it


def words(rng: random.Random) -> Case:
    label = rng.choice(THINGS)
    return label, lambda: rng.choice([label, label.title(), f"**{label}**", f"a {label}.", rng.choice(THINGS)])


def annotations(rng: random.Random) -> Case:
    label, answer = words(rng)
    return [label if rng.random() < 0.7 else rng.choice(THINGS) for _ in range(10)], answer


def letter(rng: random.Random) -> Case:
    forms = ["{}", "({})", "{}. The one on the left", "I think it is {}."]
    return rng.choice("ABCD"), lambda: rng.choice(forms).format(rng.choice("ABCD"))


def listed(rng: random.Random) -> Case:
    label, forms = rng.sample(THINGS, 3), ["{}, {}, {}", "{}, {} and {}.", "1. {}\n2. {}\n3. {}"]
    return label, lambda: rng.choice(forms).format(*rng.choice([label, rng.sample(label, 3), rng.sample(THINGS, 3)]))


def quantity(rng: random.Random) -> Case:
    label, forms = round(rng.uniform(1, 900), 1), ["{:.1f}", "{:.2f}", "{:.1f}%", "about {:.1f} tonnes"]
    return str(label), lambda: rng.choice(forms).format(label * rng.choice([1, 1, 1.03, 1.4]))


def random_box(rng: random.Random) -> list[int]:
    x, y = rng.randint(10, 400), rng.randint(10, 300)
    return [x, y, x + rng.randint(30, 200), y + rng.randint(30, 200)]


def near(rng: random.Random, values: list[int]) -> list[int]:
    return [value + rng.randint(-10, 10) for value in values]


def spelled(rng: random.Random, value: Any) -> str:
    return write_shapes(json.dumps(value), rng.choice(SYNTAXES))


def box(rng: random.Random) -> Case:
    label = random_box(rng)
    return label, lambda: spelled(rng, near(rng, label))


def click(rng: random.Random) -> Case:
    label = random_box(rng)
    return label, lambda: spelled(rng, near(rng, label[:2]))


def objects(rng: random.Random) -> Case:
    label = [{"label": rng.choice(THINGS[:3]), "box": random_box(rng)} for _ in range(5)]

    def answer() -> str:
        found = [{**item, "box": near(rng, item["box"])} for item in rng.sample(label, rng.choice([4, 5, 5]))]
        return spelled(rng, found + [{"label": "cat", "box": random_box(rng)}] * rng.choice([0, 0, 1]))

    return label, answer


def interval(rng: random.Random) -> Case:
    start = rng.randint(3, 30)
    forms = ["[{}, {}]", "from {} to {} s", "0:{:02}-0:{:02}"]
    return [start, start + 9.5], lambda: rng.choice(forms).format(
        start + rng.randint(-3, 3), start + rng.randint(5, 15)
    )


def receipt(rng: random.Random) -> Case:
    day, prices = date(2024, 1, 1) + timedelta(rng.randrange(700)), [rng.randint(100, 9000) / 100 for _ in range(3)]
    items = [{"name": name, "price": price} for name, price in zip(rng.sample(THINGS, 3), prices, strict=True)]
    label = {"store": f"Shop {rng.randrange(999)}", "date": str(day), "number": f"00{rng.randrange(9999)}"}
    fields = {**label, "tip": None, "items": items, "total": round(sum(prices), 2)}

    def answer() -> str:
        changes = {
            "date": day.strftime(rng.choice(["%Y-%m-%d", "%Y/%m/%d", "%d.%m.%Y", "%d %B %Y"])),
            "items": rng.sample(items, rng.choice([2, 3, 3])),
            "total": rng.choice(["${:.2f}", "{:.2f}"]).format(sum(prices) + rng.choice([0, 0, 1])),
        }
        return rng.choice(["{}", "```json\n{}\n```"]).format(json.dumps(fields | changes, indent=rng.choice([None, 2])))

    return fields, answer


CASES: dict[str, Callable[[random.Random], Case]] = {
    "match": words,
    "choice": letter,
    "set": listed,
    "order": listed,
    "number": quantity,
    "relaxed": quantity,
    "anls": words,
    "vqa": annotations,
    "iou": box,
    "detection": objects,
    "point": click,
    "temporal_iou": interval,
    "json": receipt,
}


def response(rng: random.Random, answer: str) -> str:
    thought = (
        f"The image shows {rng.randint(2, 9)} objects, and the {rng.choice(THINGS)} near the edge stands out. "
        f"It is about {rng.randint(20, 300)} pixels from the {rng.choice(THINGS)}, which settles the question."
    )
    ending = rng.choice(["<answer>{}</answer>", "<answer>\n{}\n</answer>", "Answer: {}", "{}"])
    return f"<think>{thought}</think>\n{ending.format(answer)}"


def measure(name: str, count: int, clock: Callable[[], float]) -> tuple[float, float]:
    """Responses a second, and their mean score, which shows that they were really read."""
    rng, score = random.Random(0), VERIFIERS[name].score
    cases = [CASES[name](rng) for _ in range(-(-count // GROUP))]
    rows = [(response(rng, answer()), label) for label, answer in cases for _ in range(GROUP)]
    for row in rows[-200:]:  # so that imports are not timed
        score(*row)
    start = clock()
    scores = [score(*row) for row in rows]
    return len(rows) / (clock() - start), sum(filter(None, scores)) / len(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--responses", type=int, default=8000, help="for each verifier")
    parser.add_argument("--cpu-time", action="store_true", help="count this process's time, for a busy machine")
    arguments = parser.parse_args()
    if arguments.responses < 1:
        parser.error("--responses must be 1 or more")
    clock = time.process_time if arguments.cpu_time else time.perf_counter
    print(f"Python {platform.python_version()} on {platform.machine()}, timed by {clock.__name__}\n")
    print("| Verifier | Responses a second | Mean score |\n| --- | ---: | ---: |")
    for name in (name for name, verifier in VERIFIERS.items() if verifier.is_rule):
        rate, mean = measure(name, arguments.responses, clock)
        print(f"| `{name}` | {round(rate, -2):,.0f} | {mean:.2f} |", flush=True)


if __name__ == "__main__":
    main()
