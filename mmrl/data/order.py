"""The order in which tasks are trained on."""

from collections.abc import Sequence
from typing import Any

from mmrl.seeds import generator
from mmrl.types import Task


class Epochs:
    """Draws tasks in an endless series of shuffled epochs."""

    def __init__(self, tasks: Sequence[Task], *seed: int | str) -> None:
        self.drawn = 0
        self._tasks, self._seed = tasks, seed
        self._shuffled: tuple[int, Any] = (-1, None)

    def draw(self) -> Task:
        epoch, index = divmod(self.drawn, len(self._tasks))
        if self._shuffled[0] != epoch:
            self._shuffled = epoch, generator(*self._seed, epoch).permutation(len(self._tasks))
        self.drawn += 1
        return self._tasks[int(self._shuffled[1][index])]


class Mixture:
    """Draws from each pool of tasks in proportion to its weight, as evenly as whole numbers allow."""

    def __init__(self, pools: Sequence[tuple[float, Sequence[Task]]], *seed: int | str) -> None:
        self._weights = [weight for weight, _ in pools]
        self._pools = [Epochs(tasks, *seed, "order", number) for number, (_, tasks) in enumerate(pools)]

    def draw(self, count: int) -> list[Task]:
        return [self._furthest_behind().draw() for _ in range(count)]

    def state(self) -> list[int]:
        return [pool.drawn for pool in self._pools]

    def load(self, state: Sequence[int]) -> None:
        for pool, drawn in zip(self._pools, state, strict=True):
            pool.drawn = drawn

    def _furthest_behind(self) -> Epochs:
        return min(zip(self._pools, self._weights, strict=True), key=lambda pair: (pair[0].drawn + 0.5) / pair[1])[0]
