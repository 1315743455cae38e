"""Writes the results of learning.py into docs/learning.md, as a table and a figure."""

import re
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from typing import Any

from mmrl.runs.changes import PredictionPair
from mmrl.runs.statistics import mean_gain

PAGE = Path(__file__).parents[1] / "docs/learning.md"
COLOURS = {"Untrained": "#999999", "Default": "#0072b2", "SFT alone": "#e69f00", "RL alone": "#cc79a7"}
LEFT, WIDTH, ROW = 150, 480, 16  # pixels

Runs = dict[int, dict[str, Any]]  # by seed
Results = dict[str, dict[str, Runs]]  # by the task's title, and then by arm


def write_report(flat: dict[str, Any], titles: dict[str, str]) -> str:
    """Returns the table."""
    results: Results = {}
    for name, title in titles.items():
        for key, run in flat.items():
            task, arm, seed = key.split("/")
            if task == name:
                results.setdefault(title, {}).setdefault(arm, {})[int(seed)] = run
    table = "\n".join(f"| {' | '.join(cells)} |" for cells in rows(results))
    PAGE.write_text(re.sub(r"(?m)^\| Task \|.*(?:\n\|.*)*", lambda _: table, PAGE.read_text(), count=1))
    PAGE.with_suffix(".svg").write_text("\n".join(figure(results)) + "\n")
    return table


def rows(results: Results) -> Iterator[list[str]]:
    yield ["Task", "Training", "Score on each seed", "Mean", "The default less this, on each seed", "Seconds"]
    yield ["---", "---", "---", "---:", "---", "---:"]
    for title, arms in results.items():
        default = arms["Default"]
        first = next(iter(default.values()))
        name = f"{title}, {len(first['units'])} tests"
        for arm, runs in arms.items():
            gaps = [gain(default[seed], run["after"]) for seed, run in runs.items() if arm != "Default"]
            scores = [fmean(run["after"]) for run in runs.values()]
            seconds = f"{fmean(run['seconds'] for run in runs.values()):.0f}"
            yield [name, arm, ", ".join(map(percent, scores)), percent(fmean(scores)), "; ".join(gaps), seconds]
            name = ""
        gaps = [gain(run, run["before"]) for run in default.values()]
        yield ["", "Untrained", "", percent(fmean(first["before"])), "; ".join(gaps), ""]
        yield ["", "The best constant", "", percent(first["blind"]), "", ""]


def percent(score: float) -> str:
    return f"{100 * score:.1f}"


def gain(run: dict[str, Any], others: list[float]) -> str:
    """The run's score less the others, with the paired 95% interval that a verdict would give."""
    pairs = [
        PredictionPair(0, 0, {"score": other}, {"score": own, "unit": f"unit {unit}"})
        for own, other, unit in zip(run["after"], others, run["units"], strict=True)
    ]
    found = mean_gain(pairs)
    return "{:+.0f} ({:.0f} to {:.0f})".format(*(100 * value for value in (found["score"], *found["interval"])))


def figure(results: Results) -> Iterator[str]:
    """A row of dots for each way of training on each task, with one dot a seed."""
    height = ROW * (sum(len(arms) + 2 for arms in results.values()) + 2)
    yield f'<svg xmlns="http://www.w3.org/2000/svg" width="{LEFT + WIDTH + 30}" height="{height}" font-size="12">'
    yield '<rect width="100%" height="100%" fill="white"/><g font-family="sans-serif">'
    for tick in range(0, 101, 20):
        x = LEFT + WIDTH * tick // 100
        yield f'<path d="M{x} 4V{height - 2 * ROW + 6}" stroke="#e4e4e4"/>'
        yield f'<text x="{x}" y="{height - 12}" text-anchor="middle">{tick}%</text>'
    y = 0
    for title, arms in results.items():
        y += ROW
        yield f'<text x="4" y="{y}" font-weight="bold">{title}</text>'
        scores = {"Untrained": [fmean(run["before"]) for run in arms["Default"].values()]}
        scores |= {arm: [fmean(run["after"]) for run in runs.values()] for arm, runs in arms.items()}
        for arm, own in scores.items():
            y += ROW
            yield f'<text x="16" y="{y}">{arm}</text>'
            for score in own:
                centre = f'cx="{LEFT + WIDTH * score:.1f}" cy="{y - 4}"'
                yield f'<circle {centre} r="4.5" fill="{COLOURS[arm]}" opacity=".7"/>'
    yield "</g></svg>"
