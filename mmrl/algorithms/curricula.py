"""Curricula: parts that choose tasks, or limit their episodes, as training goes on."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from mmrl.algorithms.annotations import Config, SamplingContext
from mmrl.algorithms.batch import Batch, Memory, Sampling
from mmrl.config.section import Positive, Rate
from mmrl.errors import MendableError
from mmrl.grouping import grouped
from mmrl.types import Group, Task

DART_MARGIN = 2  # steps


class Dump:
    """Draws most from the data sources whose advantages are largest (DUMP)."""

    WINDOW = 300  # samples
    needs = ("sources", "unweighted", "synchronous")

    def __call__(self, context: SamplingContext, memory: Memory) -> list[Group]:
        names = sorted({task.source for task in context.tasks})
        recent, seen = zip(*(memory.get(name, ([], 0)) for name in names), strict=True)
        chances = dump_probabilities([fmean(values or [0]) for values in recent], seen)
        chosen = context.rng().choice(len(names), context.config.rollout.prompts_per_step, p=chances)
        return context.play([task for index in chosen for task in context.draw_from(f"source {names[index]}", 1)])

    def observe(self, batch: Batch, memory: Memory) -> None:
        for sample in batch.rollouts:
            recent, seen = memory.get(sample.task.source, ([], 0))
            memory[sample.task.source] = [*recent, sample.magnitude][-self.WINDOW :], seen + 1


def dump_probabilities(mean_advantages: Sequence[float], seen: Sequence[int]) -> list[float]:
    """A softmax over the sources' recent mean |advantage|, with a bonus for those seen least."""
    scores = np.array(mean_advantages) + np.sqrt(2 * math.log(max(1, sum(seen)) + 1) / (np.array(seen) + 1))
    weights = np.exp((scores - scores.max()) / 0.1)
    return list(map(float, weights / weights.sum()))


@dataclass(frozen=True)
class Difficulty:
    """Draws most the tasks that were solved least when they were last rolled out (after VLA-RL)."""

    difficulty_temperature: Rate = 0.5
    """A task of success rate p has the weight exp((0.5 - p) / this). An unseen one has p = 0.5."""
    difficulty_by: str | None = None
    """A column, or `source`, whose equal values share one success rate: for seeds, say, which seldom recur."""

    needs = ("unweighted",)

    def __call__(self, context: SamplingContext, memory: Memory) -> list[Group]:
        def draw(count: int) -> list[Task]:
            tasks = context.tasks
            chances = self.chances([memory.get(self._key(task), 0.5) for task in tasks])
            return context.augment([tasks[n] for n in context.rng().choice(len(tasks), count, p=chances)])

        groups = context.play_next(draw)
        alike = grouped((group for group in groups if group.scored), lambda group: self._key(group.task))
        for key, own in alike.items():
            memory[key] = fmean(e.solved for group in (own if self.difficulty_by else own[-1:]) for e in group.scored)
        return groups

    def _key(self, task: Task) -> str:
        if self.difficulty_by is None:
            return task.id
        if (value := {**task.columns, "source": task.source}.get(self.difficulty_by)) is None:
            cause = f"{task.name} has no column {self.difficulty_by}. Add it, or name another, or `source`."
            raise MendableError(f"algorithm.difficulty_by: {cause}", "algorithm")
        return str(value)

    def chances(self, rates: Sequence[float]) -> list[float]:
        weights = np.exp((min(rates) - np.array(rates)) / self.difficulty_temperature)
        return list(map(float, weights / weights.sum()))


def dart(context: SamplingContext, memory: Memory) -> list[Group]:
    """Gives a task that is mostly solved fewer rollouts, which are little longer than its longest success (DART)."""

    def budget(task: Task, size: int, most: int) -> tuple[int, int]:
        rate, longest = memory.get(task.id, (0.0, 0))
        return dart_count(rate, size), min(longest + DART_MARGIN, most) if longest else most

    groups = context.play_next(budget=budget)
    for group in (group for group in groups if group.scored):
        lengths = [len(episode.steps) for episode in group.scored if episode.solved]
        memory[group.task.id] = group.solved / len(group.scored), max([memory.get(group.task.id, (0, 0))[1], *lengths])
    return groups


def dart_count(rate: float, group_size: int) -> int:
    """Fewer rollouts as a task's success rate passes 0.6. DART's formula is for groups of 8, and is scaled."""
    return group_size if rate <= 0.6 else min(group_size, max(2, int((9 / rate - 7) * group_size / 8 + 1e-9)))


@dataclass(frozen=True)
class Horizons:
    """Raises the limit on an episode's steps as training goes on (ScalingInter, of AgentGym-RL)."""

    horizons: tuple[Positive, ...] = ()
    """Rising limits on an episode's steps, each held for `horizon_steps` training steps."""
    horizon_steps: Positive = 100
    """How long each of `horizons` holds."""

    needs = ("several_steps",)

    def wrap_sampling(self, sample: Sampling, context: SamplingContext) -> list[Group]:
        context.max_steps = self.horizons[min((context.stage_step - 1) // self.horizon_steps, len(self.horizons) - 1)]
        return sample()

    def conflicts(self, config: Config) -> Iterator[str]:
        longest = max(config.source_settings(), key=lambda settings: settings.max_steps)
        if max(self.horizons) > longest.max_steps:
            limit = "tools.max_calls and the answer" if longest.tools.use else "env.max_steps"
            yield f"algorithm.horizons goes past {limit} ({longest.max_steps}), which evaluation uses. Raise that."
