"""`train.optimizer=adamw_8bit`: bitsandbytes' AdamW, whose moments are quantised by blocks (Dettmers et al. 2022)."""

from collections.abc import Mapping
from typing import Any

import torch
from bitsandbytes.optim import AdamW8bit
from torch import Tensor, nn

from mmrl.models.policy import Policy
from mmrl.ranks import Ranks
from mmrl.training.backends.base import Backend

_MOMENTS = ("state1", "state2")
_SAVED = (*_MOMENTS, "absmax1", "absmax2")  # the tables that decode them are constants


class EightBitBackend(Backend):
    """`ddp` with 8-bit Adam. Moments are saved as they are held, so a run resumes exactly."""

    def __init__(self, policy: Policy, ranks: Ranks) -> None:
        super().__init__(policy, ranks, AdamW8bit)

    def reset_optimizer(self) -> None:
        """Zeroes the state. Embeddings get float32 moments, as in the paper: rare tokens' gradients vary widely."""
        optimizer: Any = self.optimizer
        embeddings = {module.weight for module in self.policy.model.modules() if isinstance(module, nn.Embedding)}
        optimizer.state.clear()
        for number, group in enumerate(optimizer.param_groups):
            for place, weight in enumerate(group["params"]):
                if weight in embeddings:
                    optimizer.state[weight] = {"step": 0, **{kind: torch.zeros_like(weight) for kind in _MOMENTS}}
                else:
                    optimizer.init_state(group, weight, number, place)

    def state(self) -> Mapping[str, Tensor]:
        tensors = {}
        for name, weight in self.policy.trained.items():
            own = self.optimizer.state[weight]
            tensors[f"{name}/step"] = torch.tensor(own["step"], device="cpu")
            tensors |= {f"{name}/{kind}": own[kind] for kind in _SAVED if kind in own}
        return tensors

    def load_state(self, tensors: Mapping[str, Tensor]) -> None:
        for name, weight in self.policy.trained.items():
            own = self.optimizer.state[weight]
            own["step"] = int(tensors[f"{name}/step"])
            for kind in own.keys() & _SAVED:
                own[kind].copy_(tensors[f"{name}/{kind}"])
