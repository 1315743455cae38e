"""`fsdp2`: torch shards the weights, gradients and optimiser."""

import math
from collections.abc import Callable, Iterable
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from mmrl.models.deferred import placeholder
from mmrl.models.policy import Policy
from mmrl.models.precision import low_precision_weights
from mmrl.models.token_scores import TokenScores
from mmrl.ranks import Ranks
from mmrl.training.backends.sharded import RootModule, ShardedBackend


class _Outer(nn.Module):
    """Holds the weights that are gathered in float32, wherever they lie. FSDP gives a group only one dtype."""

    def __init__(self, root: RootModule, owners: Iterable[nn.Module]) -> None:
        super().__init__()
        self.root, self.owners = root, nn.ModuleList(owners)

    def forward(self, score: Callable[[], TokenScores]) -> Any:
        return self.root(score)


class FsdpBackend(ShardedBackend):
    """Shards with FSDP2: a decoder layer is gathered as a pass reaches it, other trained weights around the pass.

    Linear layers and experts are gathered in the policy's dtype. Gradients are summed in float32.
    """

    def __init__(self, policy: Policy, ranks: Ranks) -> None:
        mesh = init_device_mesh(policy.device.type, (ranks.count,))
        rounding = MixedPrecisionPolicy(policy.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        parts, precise = nn.ModuleList(policy.modules.values()), _precise_weights(policy)
        layered = {weight for layer in policy.layers for weight in layer.parameters()} - precise
        # Gathered for all of every pass, these would take more memory in shards than whole.
        whole = {weight for weight in parts.parameters() if not weight.requires_grad} - layered
        apart = precise - whole
        owners = [module for module in parts.modules() if not apart.isdisjoint(module.parameters(recurse=False))]
        root = self._root = RootModule(policy, layered)
        root.parts = parts
        for layer in policy.layers:
            policy.deferred.read(layer)
            _shard(layer, precise, mesh=mesh, mp_policy=rounding)
        _shard(root, whole | precise, mesh=mesh, mp_policy=rounding, reshard_after_forward=False)
        self._outer = _Outer(root, owners)
        _shard(self._outer, set(root.parameters()) - apart, mesh=mesh, reshard_after_forward=False)
        policy.trained = {name: policy.get_parameter(name) for name in policy.trained}
        super().__init__(policy, ranks)
        policy.store = self

    def run(self, score: Callable[[], TokenScores]) -> TokenScores:
        found = self._root.unpack(self._outer(score))
        if not torch.is_grad_enabled():  # or the roots' weights would stay as they are now through the next change
            for root in (self._root, self._outer):
                cast(FSDPModule, root).reshard()
        return found

    def local(self, weight: Tensor) -> Tensor:
        return own.to_local() if isinstance(own := weight.detach(), DTensor) else own

    def gather(self, weight: Tensor, part: Tensor | None = None) -> Tensor:
        if not isinstance(own := weight.detach(), DTensor):
            return super().gather(weight, part)
        if part is not None:
            own = DTensor.from_local(part, own.device_mesh, own.placements, shape=own.shape, stride=own.stride())
        return own.full_tensor()

    def shard(self, weight: Tensor, whole: Tensor) -> Tensor:
        """This rank's rows, cut before they travel to the device. The last ranks may get none."""
        rows = math.ceil(len(whole) / self.ranks.count)
        return whole[self.ranks.number * rows : (self.ranks.number + 1) * rows]

    def _sum_gradients(self) -> None:
        """Does nothing, since each backward pass has summed them."""


def _shard(module: nn.Module, ignored: set[nn.Parameter], **options: Any) -> None:
    """Calls `fully_shard`, and frees the full parameters that it replaces, whoever still refers to them."""
    before = set(module.parameters())
    fully_shard(module, ignored_params=ignored, **options)
    for weight in before.difference(module.parameters()):
        weight.data = placeholder(weight)


def _precise_weights(policy: Policy) -> set[nn.Parameter]:
    """The weights that must not be rounded to the policy's dtype: norms, embeddings, routers and heads."""
    weights = {weight for module in policy.modules.values() for weight in module.parameters()}
    # FSDP looks no further than a layer that it has sharded, so what the layer itself trains must go with it.
    own = {weight for layer in policy.layers for weight in layer.parameters(recurse=False) if weight.requires_grad}
    return (
        {weight for weight in weights if weight.dtype != policy.dtype}
        - low_precision_weights(policy.family, policy.dtype)
        - own
    )
