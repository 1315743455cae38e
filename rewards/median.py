"""A new advantage: rewards against their group's median, which one wild reward cannot move.

mmrl train image_qa data.train=rows.jsonl algorithm.advantage=rewards/median.py:around_the_median
"""

from torch import Tensor


def around_the_median(rewards: Tensor) -> Tensor:
    """One group's rewards [G], to its advantages [G]."""
    differences = rewards - rewards.quantile(0.5)
    return differences / (differences.abs().mean() + 1e-6)
