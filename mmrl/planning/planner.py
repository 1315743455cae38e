"""Adds up each phase of a run, and chooses the batch sizes that a recipe leaves open."""

import math
from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import torch

from mmrl.config.schema import Config
from mmrl.config.stages import plan_stages
from mmrl.errors import explaining
from mmrl.models.families import Family
from mmrl.models.sizes import GIB, EngineSize, engine_size
from mmrl.planning.sampling import fullest, sampling_parts
from mmrl.planning.shape import Shape, family_on_meta
from mmrl.planning.update import update_parts
from mmrl.planning.weights import Parts, WeightMemory, frozen_bytes
from mmrl.planning.workload import Batches, Lengths, Workload

SPARE = 0.1  # of a card is left for the gaps between tensors, and for the plan's own error
CUDA, VLLM = "CUDA", "vLLM"
# What a model raises that names its sizes in its own way.
_UNUSUAL = (AttributeError, KeyError, TypeError, ValueError, ZeroDivisionError)
CONTEXT_BYTES, _NCCL_BYTES = 3 * GIB // 4, GIB  # allowances, since neither shows on a CPU
_BUSY_TOKENS, _MOST_TOKENS, _TOKEN_STEP = 4096, 16384, 256  # a pass of the first size is taken to keep a GPU busy
FrozenModels = Mapping[str, Sequence[Config]]  # the recipes of a teacher and of judges, by their part of the plan


@dataclass(frozen=True)
class MemoryPlan:
    """The bytes on each GPU in each phase of a run, by what takes them."""

    phases: dict[str, Parts]
    batches: Batches
    lengths: Lengths
    card: int

    def total(self, phase: str) -> int:
        return sum(self.phases[phase].values())

    def tensors(self, phase: str) -> int:
        """The bytes of the trainer's own tensors, which `torch.cuda.max_memory_allocated` counts."""
        return sum(size for part, size in self.phases[phase].items() if part not in (CUDA, VLLM))

    @property
    def peak(self) -> int:
        return max(map(self.total, self.phases))

    @property
    def fits(self) -> bool:
        return self.peak <= self.card

    @property
    def has_spare(self) -> bool:
        return self.peak <= (1 - SPARE) * self.card


class Planner:
    """Plans one recipe on so many GPUs, for any size of card."""

    def __init__(
        self,
        config: Config,
        gpus: int = 1,
        lengths: Lengths | None = None,
        family: Family | None = None,
        auto_dtype: torch.dtype = torch.bfloat16,
        frozen: FrozenModels | None = None,
    ) -> None:
        """Without measured `lengths`, every input is as long as the recipe allows. `family` is on the meta device.

        `auto_dtype` is what `model.dtype=auto` gives on the card. Every GPU since the V100 has 16 bits.
        The `frozen` models share the card, whole.
        """
        self.config, self.gpus, self.auto_dtype = config, gpus, auto_dtype
        self._family = family or family_on_meta(config)
        with explaining(f"model.name: mmrl cannot work out the memory of {config.model.name}", *_UNUSUAL):
            self.shape = Shape(self._family, config, self._dtype(config))
        self._frozen = {part: sum(map(self._frozen_bytes, models)) for part, models in (frozen or {}).items()}
        self.lengths = lengths or Lengths.allowed(config, self.shape)
        self.stages = [Workload(stage.config, self.shape, self.lengths, gpus) for stage in plan_stages(config)]
        self.evaluation = Workload(self.stages[-1].config, self.shape, self.lengths, gpus, tested=config.limits)
        self.samples_here = config.rollout.sampler == "local"
        self._engines: dict[int, EngineSize] = {}

    def changed(self, config: Config, lengths: Lengths | None = None) -> Self:
        """A planner for other settings of the same model, whose configuration is not read again."""
        planner = type(self)(config, self.gpus, lengths or self.lengths, self._family, self.auto_dtype)
        planner._frozen = self._frozen
        return planner

    def plan(self, card: int, batches: Batches | None = None) -> MemoryPlan:
        """The plan for a card of so many bytes, by default with the batch sizes that `choose` gives."""
        batches = batches or self.choose(card)
        phases = {
            "loading": self._loading(card),
            "sampling": self._sampling(card, batches),
            "update": self._update(card, batches),
            "saving": fullest(
                [self._held(work, card) | {"exchange": WeightMemory(work).saving()} for work in self.stages]
            ),
        }
        used = {phase: {part: size for part, size in parts.items() if size} for phase, parts in phases.items()}
        return MemoryPlan(used, batches, self.lengths, card)

    @property
    def unsplit(self) -> Batches:
        """The smallest batches in which no group repeats its prompt."""
        wanted = self.wanted
        rows, tokens = (max(getattr(work, size) for work in self.stages) for size in ("sharers", "group_tokens"))
        return Batches(min(wanted.rows, rows), min(wanted.tokens, tokens))

    @property
    def wanted(self) -> Batches:
        """The batches that an unlimited card would get. Larger ones would be no faster."""
        group = max(work.group_tokens for work in self.stages)
        tokens = min(_MOST_TOKENS, max(_BUSY_TOKENS, math.ceil(group / _TOKEN_STEP) * _TOKEN_STEP))
        rows = min(self.config.rollout.rows, max(work.requests for work in self.stages))
        return Batches(rows, self.config.train.micro_batch_tokens or tokens)

    def choose(self, card: int) -> Batches:
        """The largest batches that leave room. The update's come first, as they also bound the reading of prompts."""
        rows, tokens = self.wanted.rows, self.wanted.tokens
        if self.config.train.micro_batch_tokens is None:
            few = self.config.rollout.batch_size or self.unsplit.rows
            sizes = range(_TOKEN_STEP, tokens + 1, _TOKEN_STEP)
            tokens = _largest(sizes, lambda size: self._update(card, Batches(few, size)), card)
        if self.config.rollout.batch_size is None and self.samples_here:
            phase = self._update if self.config.rollout.staleness else self._sampling
            most = _largest(range(1, rows + 1), lambda size: phase(card, Batches(size, tokens)), card)
            group = self.unsplit.rows
            rows = most if most == rows or most < group else most // group * group
        return Batches(rows, tokens)

    def evaluation_rows(self, plan: MemoryPlan) -> int:
        """The most rows, each with a prompt of its own, that an evaluation can decode within the run's peak."""
        held = sum(self._held(self.evaluation, plan.card, is_sampling=True).values())
        return self.evaluation_rows_within(plan.peak - held, plan.batches.tokens)

    def evaluation_rows_within(self, room: int, pass_tokens: int) -> int:
        """The most rows that an evaluation can decode in so many bytes beside the weights, and at least one."""

        def total(rows: int) -> int:
            return sum(sampling_parts(self.evaluation, Batches(rows, pass_tokens)).values())

        return max(1, bisect_right(range(1, self.config.rollout.rows + 1), room, key=total))

    def _dtype(self, config: Config) -> torch.dtype:
        return self.auto_dtype if config.model.dtype == "auto" else getattr(torch, config.model.dtype)

    def _frozen_bytes(self, config: Config) -> int:
        with explaining(f"mmrl cannot work out the memory of {config.model.name}", *_UNUSUAL):
            return frozen_bytes(config, self._dtype(config))

    def _held(self, work: Workload, card: int, is_sampling: bool = False) -> Parts:
        parts = self._trainer(work, is_sampling)
        if self.samples_here or self.config.vllm.url:
            return parts
        if card not in self._engines:
            taken = max(sum(self._trainer(own, is_sampling=True).values()) for own in self.stages)
            taken += sum(sampling_parts(work, Batches(1, 1)).values())
            self._engines[card] = engine_size(self.config, self.shape.config, self.shape.dtype, self.gpus, card, taken)
        return parts | {VLLM: self._engines[card].awake if is_sampling else self._engines[card].asleep}

    def _trainer(self, work: Workload, is_sampling: bool) -> Parts:
        context = (CONTEXT_BYTES + _NCCL_BYTES * (self.gpus > 1)) * work.on_gpu
        weights = WeightMemory(work)
        own_teacher = weights.replica() * any(own.config.algorithm.needs("own_teacher") for own in self.stages)
        frozen = self._frozen | {"teacher": self._frozen.get("teacher", 0) + own_teacher}
        return weights.resident(is_sampling) | frozen | {CUDA: context}

    def _loading(self, card: int) -> Parts:
        """The memory before the optimiser is made. vLLM has started by then."""
        work = self.stages[0]
        held = self._held(work, card, is_sampling=not self.samples_here)
        return held | {"optimiser": 0, "reference": 0, "exchange": WeightMemory(work).unsharded()}

    def _sampling(self, card: int, batches: Batches) -> Parts:
        return fullest([self._held(work, card, True) | sampling_parts(work, batches) for work in self.stages])

    def _update(self, card: int, batches: Batches) -> Parts:
        moments = []
        for work in self.stages:
            parts = self._held(work, card) | update_parts(work, batches.tokens)
            meanwhile = sampling_parts(work, batches) if self.config.rollout.staleness else {}
            moments.append(parts | {part: size + parts.get(part, 0) for part, size in meanwhile.items()})
        return fullest(moments)


def _largest(sizes: Sequence[int], parts: Callable[[int], Parts], card: int) -> int:
    """The largest size that leaves the spare room. If none does, the largest that takes half of what is left."""

    def total(size: int) -> int:
        return sum(parts(size).values())

    least, room = total(sizes[0]), int((1 - SPARE) * card)
    return sizes[bisect_right(sizes, room if least <= room else max(least, (least + card) // 2), key=total) - 1]
