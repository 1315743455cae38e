"""The order in which tasks are trained on."""

from collections.abc import Sequence
from typing import Any

from mmrl.seeds import generator
from mmrl.types import Task


class Mixture:
    """Draws from pools of tasks by weight, as evenly as whole numbers allow, and from each in shuffled epochs."""

    def __init__(self, pools: Sequence[tuple[float, Sequence[Task]]], *seed: int | str) -> None:
        self._pools, self._seed = pools, seed
        self._drawn = [0] * len(pools)  # from each pool
        self._orders: dict[int, tuple[int, Any]] = {}  # by pool, the last epoch that was shuffled and its permutation

    def draw(self, count: int) -> list[Task]:
        return [self._draw_from(self._furthest_behind()) for _ in range(count)]

    def state(self) -> list[int]:
        return list(self._drawn)

    def load(self, state: Sequence[int]) -> None:
        self._drawn = [drawn for _, drawn in zip(self._pools, state, strict=True)]

    def _furthest_behind(self) -> int:
        return min(range(len(self._pools)), key=lambda pool: (self._drawn[pool] + 0.5) / self._pools[pool][0])

    def _draw_from(self, pool: int) -> Task:
        _, tasks = self._pools[pool]
        epoch, index = divmod(self._drawn[pool], len(tasks))
        if pool not in self._orders or self._orders[pool][0] != epoch:
            self._orders[pool] = epoch, generator(*self._seed, "order", pool, epoch).permutation(len(tasks))
        self._drawn[pool] += 1
        return tasks[int(self._orders[pool][1][index])]
