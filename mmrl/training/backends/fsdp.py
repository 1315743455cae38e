"""`fsdp2`: torch shards the weights, gradients and optimiser."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from mmrl.models.policy import Policy, Scores
from mmrl.ranks import ranks
from mmrl.training.backends.in_step import InStep, Root


class Fsdp(InStep):
    def __init__(self, policy: Policy) -> None:
        root, mesh = Root(policy), init_device_mesh(policy.device.type, (ranks.count,))
        root.parts = nn.ModuleList(policy.modules.values())
        layered = {weight for layer in policy.layers for weight in layer.parameters()}
        # Gathered for all of every pass, these would take more memory in shards than whole.
        whole = {weight for weight in root.parameters() if not weight.requires_grad and weight not in layered}
        for layer in policy.layers:
            fully_shard(layer, mesh=mesh)
        self._root = root
        self._sharded = fully_shard(root, mesh=mesh, ignored_params=whole, reshard_after_forward=False)
        policy.trained = {name: root.find(name) for name in policy.trained}
        super().__init__(policy)
        policy.holder = self

    def run(self, score: Callable[[], Scores]) -> Scores:
        found = self._root.unpack(self._root(score))
        if not torch.is_grad_enabled():  # or the root's weights would stay as they are now through the next change
            self._sharded.reshard()
        return found

    def local(self, weight: Tensor) -> Tensor:
        return own.to_local() if isinstance(own := weight.detach(), DTensor) else own

    def whole(self, weight: Tensor) -> Tensor:
        return own.full_tensor() if isinstance(own := weight.detach(), DTensor) else own

    def assign(self, weight: Tensor, whole: Tensor) -> None:
        assert isinstance(weight, DTensor)
        part = distribute_tensor(whole, weight.device_mesh, weight.placements, src_data_rank=None)
        self.local(weight).copy_(part.to_local())

    def _sum_gradients(self) -> None:
        """Each backward pass has done that."""
