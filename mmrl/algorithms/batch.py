"""What a learner is handed: samples, and the loss terms that apply to them."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal

from torch import Tensor

from mmrl.algorithms.aggregations import Aggregation, Selection
from mmrl.algorithms.losses import TokenBatch
from mmrl.types import Step, Task

Kind = Literal["rollout", "replayed", "demonstration", "chosen", "rejected"]


@dataclass(frozen=True, eq=False)
class Sample:
    """One step of one episode, or one written response, ready to train on."""

    task: Task
    step: Step
    kind: Kind = "rollout"
    advantage: float = 0.0
    weight: float = 1.0
    value: float = 0.0  # what the critic expected, and what it should have
    target: float = 0.0

    @property
    def length(self) -> int:
        return self.step.length


@dataclass(frozen=True, eq=False)
class LossTerm:
    name: str
    token_loss: Callable[..., Tensor]
    aggregation: Aggregation
    weight: float = 1.0
    kinds: tuple[Kind, ...] = ("rollout",)
    needs: tuple[Literal["advantage", "reference", "entropies", "values"], ...] = ()
    over_tasks: bool = False  # the mean also counts the update's tasks that have no sample of these kinds
    selection: Selection | None = None
    calibration: Callable[[TokenBatch], Mapping[str, float]] | None = None  # a whole update, to arguments of the loss

    def can_move(self, sample: Sample) -> bool:
        """False where the sample's loss is exactly zero, so that its passes can be skipped."""
        return (
            sample.kind in self.kinds
            and sample.weight != 0
            and ("advantage" not in self.needs or sample.advantage != 0)
        )


@dataclass(frozen=True)
class Batch:
    groups: list[list[Sample]]
    terms: tuple[LossTerm, ...]

    @property
    def samples(self) -> list[Sample]:
        return [sample for group in self.groups for sample in group]


@dataclass
class UpdateStats:
    """Sums over a step's updates."""

    learning_rate: float = 0.0
    losses: dict[str, float] = field(default_factory=dict)  # by term, before its weight
    grad_norms: list[float] = field(default_factory=list)  # one an update
    trained_tokens: int = 0
    sampler_gaps: list[float] = field(default_factory=list)  # |sampler's log-prob - trainer's|, one a token
    past_cap: list[bool] = field(default_factory=list)  # where a correction is made, one a rollout's token
    staleness: list[int] = field(default_factory=list)  # the steps since it was sampled, one a rollout's action
    loss_scale: float | None = None  # in float16, as the step leaves it
    overflows: int = 0  # how often an update was repeated at a lower loss scale
    is_forward_finite: bool = True  # looked at in float16 only

    @property
    def skipped_updates(self) -> int:
        return sum(not math.isfinite(norm) for norm in self.grad_norms)

    def add(self, other: "UpdateStats") -> None:
        self.losses |= {name: self.losses.get(name, 0.0) + loss for name, loss in other.losses.items()}
        self.trained_tokens += other.trained_tokens
        self.sampler_gaps += other.sampler_gaps
        self.past_cap += other.past_cap
