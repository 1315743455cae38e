"""Turns a recorded episode into things to draw: pictures with boxes and clicks on them, time spans and calls."""

import hashlib
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from mmrl.rewards.parsing.commitment import answer_span
from mmrl.rewards.parsing.times import read_interval
from mmrl.rewards.verifiers import VERIFIERS
from mmrl.rewards.verifiers.temporal import interval_label
from mmrl.runs.pictures import MOST_FRAMES, MOST_STEPS, TINY, Sight, spread
from mmrl.syntax.coordinates import find_shapes
from mmrl.ui.charts import Axis
from mmrl.ui.pages import clip

Record = Mapping[str, Any]
Role = Literal["label", "said", "call"]
MOST_MARKS, MOST_PARTS = 40, 12


@dataclass(frozen=True)
class Mark:
    """A box, point, drag or time span to draw: a label's, a response's or a tool call's."""

    kind: Literal["box", "point", "drag", "span"]
    role: Role
    values: tuple[float, ...]  # in pixels, or in seconds
    text: str = ""
    page: int | None = None


@dataclass
class Figure:
    """A picture on the page, with the marks on it."""

    key: str
    width: int
    height: int
    time: float | None = None
    page: int | None = None
    label: str = ""
    marks: list[Mark] = field(default_factory=list)

    @property
    def is_tiny(self) -> bool:
        return max(self.width, self.height) <= TINY


@dataclass
class Timeline:
    """A video's time axis, with its frames and spans."""

    times: list[float]  # of the frames that were shown
    spans: list[Mark]

    @property
    def axis(self) -> Axis:
        known = [*self.times, *(time for span in self.spans for time in span.values)]
        return Axis([], min(known), max(max(known), min(known) + 1e-3))


@dataclass
class Moment:
    """What the policy saw, and what it then did. After its last step it did nothing."""

    number: int
    figures: list[Figure]
    heard: str
    step: Record | None

    @property
    def command(self) -> Record | None:
        return self.step and self.step["command"]

    @property
    def action(self) -> str:
        if self.step is None:
            return ""
        if self.command:
            given = (f"{name}={clip(_rounded(value), 200)}" for name, value in self.command["arguments"].items())
            return f"{self.command['name']}({', '.join(given)})"
        if moves := self.step.get("moves"):
            return "\n".join(" ".join(f"{value:+.2f}" for value in move) for move in spread(moves, 4))
        return str(self.step["written"])


@dataclass
class Drawn:
    """An episode that is ready for the templates."""

    record: Record
    moments: list[Moment]
    timeline: Timeline | None

    @property
    def is_single_step(self) -> bool:
        return "steps" not in self.record

    @property
    def figures(self) -> list[Figure]:
        return [figure for moment in self.moments for figure in moment.figures]

    @property
    def parts(self) -> list[tuple[str, float]]:
        """Each reward before its weight, and the environment's rewards along the way."""
        total = sum(step["reward"] for step in self.record.get("steps", ()))
        return [*self.record["scores"].items(), *([("steps", total)] if total else [])][:MOST_PARTS]


class Canvas:
    """Draws episodes for one page, which holds each picture once however often it appears."""

    def __init__(self, steps: int = MOST_STEPS) -> None:
        self.pictures: dict[str, tuple[Figure, str]] = {}  # with its WebP file in base64, by key
        self._steps = steps

    def draw(self, task: Record, episode: Record, sights: Sequence[Sight | None], pictures: Sequence[Record]) -> Drawn:
        """Draws a run's records of a task and an episode, with an `Album`'s sights and pictures if there are any."""
        steps = episode.get("steps", [None])
        if "results" in episode and steps and episode["response"]:  # in pixels, as the calls before it are
            steps = [*steps[:-1], {**steps[-1], "written": episode["response"]}]
        results = dict(enumerate(episode.get("results", ()), start=1))
        moments: list[Moment] = []
        for turn in spread(range(max(len(steps), len(sights))), self._steps):
            sight = (sights[turn] if turn < len(sights) else None) or {"text": results.get(turn, ""), "frames": []}
            figures = [self._figure(pictures[own["picture"]], own) for own in sight["frames"][:MOST_FRAMES]]
            if not figures and "results" not in episode and _follows_invalid(moments, turn):
                figures = [replace(own, marks=[]) for own in moments[-1].figures]  # the screen is as it was
            step = steps[turn] if turn < len(steps) else None
            moments.append(Moment(turn + 1, figures, sight["text"] if turn else "", step))
            if figures and step and "results" not in episode:
                figures[-1].marks += _on_screen(step["command"], sight.get("target"))
        marks = [*_of_label(task), *_of_calls(episode), *_of_response(task, episode)]
        stills = [figure for moment in moments[:1] for figure in moment.figures if figure.time is None]
        has_pages = any(figure.page for figure in stills)
        for mark in (mark for mark in marks if mark.kind != "span"):
            for figure in [own for own in stills if not has_pages or mark.page in (None, own.page)][:1]:
                figure.marks.append(mark)
        spans = [mark for mark in marks if mark.kind == "span"]
        times = spread(map(float, episode.get("frame_times", ())), 64)
        return Drawn(episode, moments, Timeline(times, spans) if spans else None)

    def _figure(self, picture: Record, shown: Record) -> Figure:
        width, height = (max(1, int(side)) for side in picture["size"])
        key = "p" + hashlib.sha256(f"{width} {height} {picture['webp']}".encode()).hexdigest()[:12]
        self.pictures.setdefault(key, (Figure(key, width, height), picture["webp"]))
        return Figure(key, width, height, shown["time"], shown.get("page"), shown.get("label", ""))


def prompt_of(task: Record, sights: Sequence[Sight | None]) -> str:
    """The task's prompt, or else the first observation's text, in which an environment may state it."""
    return str(task["prompt"] or (sights[0]["text"] if sights and sights[0] else "")).strip()


def _follows_invalid(moments: Sequence[Moment], turn: int) -> bool:
    return any(own.number == turn and own.step and own.step["invalid"] for own in moments[-1:])


def _of_label(task: Record) -> list[Mark]:
    with suppress(ValueError):  # a label that only the user's own reward reads
        if task["verifier"] == "temporal_iou":
            return [Mark("span", "label", interval_label(task["answer"]))]
        if verifier := VERIFIERS.get(task["verifier"] or ""):
            items = verifier.shapes(task["answer"])[:MOST_MARKS]
            return [Mark("box", "label", item.box, page=item.page) for item in items]
    return []


def _of_response(task: Record, episode: Record) -> list[Mark]:
    """Only a spatial task's response is in pixels. With no label to go by, any span in one about frames is drawn."""
    if "written" in episode:
        shapes = find_shapes(answer_span(episode["response"], verbatim=True) or "")[:MOST_MARKS]
        is_named = task["verifier"] not in ("iou", "point")
        return [
            Mark("box" if own.is_box else "point", "said", own.values, (own.label or "") if is_named else "", own.page)
            for own in shapes
        ]
    is_timed = task["verifier"] == "temporal_iou" or (task["answer"] is None and "frame_times" in episode)
    span = read_interval(answer_span(episode["response"]) or "") if is_timed else None
    return [Mark("span", "said", span)] if span else []


def _of_calls(episode: Record) -> Iterator[Mark]:
    calls = [step["command"] for step in episode["steps"] if step["command"]] if "results" in episode else []
    for call in calls[:MOST_STEPS]:
        for values in map(_numbers, list(call["arguments"].values())[:MOST_PARTS]):
            if len(values) == 4 or (len(values) == 2 and "frame_times" in episode):
                yield Mark("box" if len(values) == 4 else "span", "call", values, call["name"])


def _on_screen(command: Record | None, target: Any) -> list[Mark]:
    marks = [Mark("box", "label", box)] if len(box := _numbers(target)) == 4 else []
    points = [own for own in map(_numbers, command["arguments"].values() if command else ()) if len(own) == 2]
    marks += [Mark("drag", "said", points[0] + points[1])] if len(points) == 2 else []
    return marks + [Mark("point", "said", point) for point in points[:MOST_MARKS]]


def _numbers(value: Any) -> tuple[float, ...]:
    listed = value if isinstance(value, list | tuple) else ()
    return tuple(listed) if all(isinstance(item, int | float) and math.isfinite(item) for item in listed) else ()


def _rounded(value: Any) -> Any:
    return [round(item) if item == round(item) else round(item, 1) for item in _numbers(value)] or value
