"""Access to a policy's parameters, whether they are whole or sharded among ranks."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from torch import Tensor

from mmrl.models.token_scores import TokenScores


class ParameterStore:
    """Reads and writes a policy's parameters on one device. FSDP2 and ZeRO override it to gather and cut shards.

    A sharded policy can only score, and all ranks must call `run` and `gather` together.
    """

    def run(self, score: Callable[[], TokenScores]) -> TokenScores:
        return score()

    def local(self, weight: Tensor) -> Tensor:
        """This rank's shard of the weight."""
        return weight.data

    def gather(self, weight: Tensor, part: Tensor | None = None) -> Tensor:
        """The full weight, or what it would be if each rank's `part` were its shard."""
        return weight.data if part is None else part

    def shard(self, weight: Tensor, whole: Tensor) -> Tensor:
        """What this rank's shard would be if the full weight were `whole`."""
        return whole

    def assign(self, weight: Tensor, whole: Tensor) -> None:
        self.local(weight).copy_(self.shard(weight, whole))

    @contextmanager
    def swapped(self, weights: Mapping[str, Tensor], others: Mapping[str, Tensor]) -> Iterator[None]:
        """Uses `others` as the local shards of `weights` inside the block."""
        current = {name: weight.data for name, weight in weights.items()}
        try:
            for name, weight in weights.items():
                weight.data = others[name]
            yield
        finally:
            for name, weight in weights.items():
                weight.data = current[name]
