"""Sampling strategies that roll out the next tasks: once, or until their groups have something to teach."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from mmrl.algorithms.annotations import SamplingContext
from mmrl.config.section import Positive
from mmrl.types import Group


def fresh(context: SamplingContext) -> list[Group]:
    """One group for each of the step's tasks."""
    return context.play_next()


@dataclass(frozen=True)
class Dynamic:
    """Rolls out more tasks until a step's worth of groups have unequal scores (DAPO, Yu et al. 2025)."""

    rounds: Positive = 4
    """The most times that a step samples."""

    needs, prevents = ("group",), ("failed_groups", "idle_samples")

    def __call__(self, context: SamplingContext) -> list[Group]:
        wanted = context.config.rollout.prompts_per_step
        mixed: list[Group] = []
        for _ in range(self.rounds):
            mixed += [group for group in context.play_next() if len({episode.score for episode in group.scored}) > 1]
            if len(mixed) >= wanted:
                break
        return mixed[:wanted]


@dataclass(frozen=True)
class Ada:
    """Rolls a task out again until half of a group can be right and half wrong (Reinforce-Ada)."""

    rounds: Positive = 4
    """The most times that a step samples."""

    needs, provides = ("group", "fixed_rewards", "fixed_prompts"), ("baseline",)

    def __call__(self, context: SamplingContext) -> list[Group]:
        groups, size = [replace(group) for group in context.play_next()], context.config.rollout.group_size
        for _ in range(self.rounds - 1):
            if lopsided := [g for g in groups if g.scored and min(g.solved, len(g.scored) - g.solved) < size // 2]:
                for group, more in zip(lopsided, context.play([g.task for g in lopsided]), strict=True):
                    group.episodes = group.episodes + more.episodes
        return [_thinned(group, size) if group.scored else group for group in groups]


def _thinned(group: Group, size: int) -> Group:
    episodes = group.scored
    kept = evenly_split([episode.solved for episode in episodes], size)
    return Group(group.task, [episodes[index] for index in kept], fmean(episode.reward for episode in episodes))


def evenly_split(solved: Sequence[bool], count: int) -> list[int]:
    """The indices of `count` rollouts, as near to half solved as there are."""
    ranks = [list(solved[:index]).count(outcome) for index, outcome in enumerate(solved)]
    return sorted(sorted(range(len(solved)), key=ranks.__getitem__)[:count])
