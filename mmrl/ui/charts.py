"""The geometry of line charts and score bars. The templates draw them, with no script."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from mmrl.runs.pictures import spread

Point = tuple[float, float]
Range = tuple[float, float, float]  # a step, and the low and high values at it
MOST_POINTS = 200


@dataclass(frozen=True)
class Line:
    """One series of a chart, as points of step and value."""

    name: str
    points: Sequence[Point]
    faint: Sequence[Point] = ()  # the values before smoothing
    band: Sequence[Range] = ()
    dots: bool = False
    colour: int = 0
    exact: Mapping[float, float] = field(default_factory=dict)  # each step's own value, where `points` are smoothed


@dataclass(frozen=True)
class Axis:
    """The range and ticks of a chart's axis."""

    ticks: list[float]
    low: float
    high: float

    @classmethod
    def around(cls, values: Iterable[float], whole: bool = False) -> "Axis":
        """An axis with round ticks that spans the values. Unless they are `whole` steps, it ends at ticks."""
        low, high = min(listed := list(values)), max(listed)
        high = high if high - low > 1e-12 * max(abs(low), 1e-9) else low + (abs(low) or 1)
        power = 10 ** math.floor(math.log10((high - low) / 5))
        gap = max(next(power * factor for factor in (1, 2, 5, 10) if 5.001 * power * factor >= high - low), whole)
        first, last = math.floor(low / gap + 1e-9), math.ceil(high / gap - 1e-9)
        ticks = [gap * count for count in range(first, last + 1)]
        return cls([t for t in ticks if low <= t <= high], low, high) if whole else cls(ticks, ticks[0], ticks[-1])

    def share(self, value: float) -> float:
        return (value - self.low) / (self.high - self.low)

    def percent(self, value: float) -> float:
        return round(100 * self.share(value), 2)


@dataclass
class Chart:
    """A line chart, which maps steps and values to SVG coordinates."""

    title: str
    note: str
    lines: Sequence[Line]
    stage_ends: Sequence[float] = ()
    baseline: float | None = None
    is_share: bool = False
    steps: Axis = field(init=False)
    scale: Axis = field(init=False)

    WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 360, 190, 46, 348, 10, 166

    def __post_init__(self) -> None:
        points = [point for line in self.lines for point in (*line.points, *line.faint)]
        edges = [value for line in self.lines for _, *own in line.band for value in own]
        self.steps = Axis.around((step for step, _ in points), whole=True)
        self.scale = Axis.around([0, self.is_share, self.baseline or 0, *edges, *(value for _, value in points)])

    def x(self, step: float) -> float:
        return round(self.LEFT + self.steps.share(step) * (self.RIGHT - self.LEFT), 1)

    def y(self, value: float) -> float:
        return round(self.BOTTOM - self.scale.share(value) * (self.BOTTOM - self.TOP), 1)

    def path(self, points: Sequence[Point]) -> str:
        return " ".join(f"{self.x(step)},{self.y(value)}" for step, value in points)

    def outline(self, band: Sequence[Range]) -> str:
        return self.path([*((step, low) for step, low, _ in band), *((step, high) for step, _, high in band[::-1])])

    def label(self, value: float) -> str:
        return f"{value:.0%}" if self.is_share else f"{value:.4g}"


def points_of(metrics: Sequence[Mapping[str, Any]], name: str) -> list[Point]:
    values = ((row["step"], row.get(name)) for row in metrics)
    return [(step, value) for step, value in values if isinstance(value, int | float) and math.isfinite(value)]


def smoothed(points: Sequence[Point]) -> list[Point]:
    """A centred moving mean, at no more than `MOST_POINTS` steps."""
    reach = len(points) // 16
    return [
        (points[middle][0], fmean(value for _, value in points[max(middle - reach, 0) : middle + reach + 1]))
        for middle in spread(range(len(points)), MOST_POINTS)
    ]


def curve(name: str, points: Sequence[Point], colour: int = 0, alone: bool = True) -> Line:
    faint = spread(points, MOST_POINTS) if alone else ()
    return Line(name, smoothed(points), faint, dots=len(points) < 8, colour=colour, exact=dict(points))
