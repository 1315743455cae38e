"""Access to a policy's parameters, whether they are whole or sharded among ranks."""

from collections.abc import Callable
from functools import partial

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

    def swap(self, weight: Tensor, part: Tensor) -> Callable[[], object]:
        """Makes `part` this rank's shard of the weight, and returns the call that undoes it."""
        undo = partial(setattr, weight, "data", weight.data)
        weight.data = part
        return undo
