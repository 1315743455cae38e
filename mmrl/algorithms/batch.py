"""What a learner is handed: samples, and the loss terms that apply to them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from mmrl.algorithms.aggregations import Aggregation, Selection
from mmrl.algorithms.losses import LossInputs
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
    calibration: Callable[[LossInputs], Mapping[str, float]] | None = None  # a whole update, to arguments of the loss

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
