"""Knapsack RL, which gives more rollouts to the tasks that have more to teach."""

import math
from collections.abc import Sequence
from dataclasses import replace

from mmrl.algorithms.annotations import SamplingContext
from mmrl.algorithms.batch import Batch, Memory, Sample
from mmrl.types import Group

FEWEST, MOST = 2, 128  # rollouts of one task
LARGEST_ADVANTAGE = 5  # one success in a large group would otherwise outweigh the rest of the step


class Knapsack:
    """Divides the step's rollouts among its tasks by each one's last success rate (Knapsack RL)."""

    needs = ("group", "synchronous")

    def __call__(self, context: SamplingContext, memory: Memory) -> list[Group]:
        tasks = context.draw()
        counts = knapsack_counts([memory.get(task.id) for task in tasks], context.config.rollout.group_size)
        groups = context.play(tasks, counts)
        memory.update({group.task.id: group.solved / len(group.scored) for group in groups if group.scored})
        return groups

    def revise(self, batch: Batch) -> Batch:
        return replace(batch, groups=[list(map(_bounded, group)) for group in batch.groups])


def _bounded(sample: Sample) -> Sample:
    values = (sample.advantage, *sample.token_advantages)
    advantage, *by_token = (min(max(value, -LARGEST_ADVANTAGE), LARGEST_ADVANTAGE) for value in values)
    return replace(sample, advantage=advantage, token_advantages=tuple(by_token))


def rollout_value(rate: float, count: int) -> float:
    """The chance that `count` rollouts differ, times the gain to expect if they do."""
    return (1 - rate**count - (1 - rate) ** count) * rate * (1 - rate) ** 2


def knapsack_counts(rates: Sequence[float | None], each: int) -> list[int]:
    """Shares out `each` rollouts a task by past success rates, which are None for tasks not yet seen.

    Each further rollout of a task is worth less than the one before, so giving them one at a time to whichever
    task gains most solves the knapsack exactly.
    """
    counts = [each if rate is None else FEWEST for rate in rates]
    mixed = {index: rate for index, rate in enumerate(rates) if rate is not None and 0 < rate < 1}
    unsolved = [index for index, rate in enumerate(rates) if rate == 0]
    spare = each * len(rates) - sum(counts)
    needed = sum(min(MOST, int(math.log(0.1) / math.log(max(rate, 1 - rate)))) for rate in mixed.values())
    surplus = max(spare - needed, 0) if unsolved else 0
    for place in range(surplus):
        counts[unsolved[place % len(unsolved)]] += 1

    def gain(index: int) -> float:
        return rollout_value(mixed[index], counts[index] + 1) - rollout_value(mixed[index], counts[index])

    for _ in range(spare - surplus if mixed else 0):
        counts[max(mixed, key=lambda index: (counts[index] < MOST, gain(index)))] += 1
    return [min(count, max(MOST, each)) for count in counts]
