"""Where a policy's weights are. Here each is whole; a backend may shard them among the ranks instead."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from torch import Tensor

from mmrl.models.token_scores import TokenScores


class ParameterStore:
    """Reads and writes a policy's weights on one device. FSDP2 and ZeRO override it to gather and cut shards.

    A sharded policy can only score, and all ranks must call `run` and `whole` together.
    """

    def run(self, score: Callable[[], TokenScores]) -> TokenScores:
        return score()

    def local(self, weight: Tensor) -> Tensor:
        """This rank's part."""
        return weight.data

    def gather(self, weight: Tensor, part: Tensor | None = None) -> Tensor:
        """The weight, or what it would be if each rank's `part` were its own."""
        return weight.data if part is None else part

    def shard(self, weight: Tensor, whole: Tensor) -> Tensor:
        """What this rank would hold of the weight if it were `whole`."""
        return whole

    def assign(self, weight: Tensor, whole: Tensor) -> None:
        self.local(weight).copy_(self.shard(weight, whole))

    @contextmanager
    def swapped(self, weights: Mapping[str, Tensor], others: Mapping[str, Tensor]) -> Iterator[None]:
        """With `others` as their local parts."""
        current = {name: weight.data for name, weight in weights.items()}
        try:
            for name, weight in weights.items():
                weight.data = others[name]
            yield
        finally:
            for name, weight in weights.items():
                weight.data = current[name]
