"""The formulas that decide which tasks get rollouts, and how many."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

FEWEST, MOST = 2, 128  # rollouts of one task under a knapsack budget


@dataclass(frozen=True)
class Belief:
    """SPO's running estimate of a task's success rate, as the counts of a Beta distribution."""

    wins: float = 0.5
    losses: float = 0.5

    @property
    def value(self) -> float:
        return self.wins / (self.wins + self.losses)

    @property
    def weight(self) -> float:
        """How often to draw the task: most where the outcome is least sure."""
        return math.sqrt(self.value * (1 - self.value)) + 0.05

    def after(self, reward: float, drift: float) -> "Belief":
        """`drift` is how far the policy has moved, in mean log-prob, since the last visit. Old counts fade with it."""
        memory = min(max(2 ** (-drift / 0.06), 0.875), 0.96)
        return Belief(memory * self.wins + reward, memory * self.losses + 1 - reward)


def dump_probabilities(mean_advantages: Sequence[float], seen: Sequence[int]) -> list[float]:
    """DUMP: sources by their recent mean |advantage|, with a bonus for those seen least."""
    scores = np.array(mean_advantages) + np.sqrt(2 * math.log(max(1, sum(seen)) + 1) / (np.array(seen) + 1))
    weights = np.exp((scores - scores.max()) / 0.1)
    return list(map(float, weights / weights.sum()))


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


def evenly_split(solved: Sequence[bool], count: int) -> list[int]:
    """Reinforce-Ada: the indices of `count` rollouts, as near to half solved as there are."""
    ranks = [list(solved[:index]).count(outcome) for index, outcome in enumerate(solved)]
    return sorted(sorted(range(len(solved)), key=ranks.__getitem__)[:count])


def replay_probabilities(advantages: Sequence[float]) -> list[float]:
    return [abs(advantage) / sum(map(abs, advantages)) for advantage in advantages]


def dart_count(rate: float, group_size: int) -> int:
    """DART: fewer rollouts as a task's success rate passes 0.6. The formula is for groups of 8, and is scaled."""
    return group_size if rate <= 0.6 else min(group_size, max(2, int((9 / rate - 7) * group_size / 8 + 1e-9)))


def horizon(step: int, horizons: Sequence[int], each: int) -> int:
    """ScalingInter's limit on an episode's length, at a step that counts from 1."""
    return horizons[min((step - 1) // each, len(horizons) - 1)]
