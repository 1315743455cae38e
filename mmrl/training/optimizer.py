"""AdamW over the policy's trained weights, with its learning-rate schedule."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from mmrl.config.schema import TrainConfig
from mmrl.models.policy import HEAD, VALUE_HEAD, Policy


def rate_factor(config: TrainConfig, step: int, total_steps: int) -> float:
    """The share of the learning rate used at `step`, which counts from 1. No step gets zero."""
    if step <= config.warmup_steps:
        return step / config.warmup_steps
    progress = (step - 1 - config.warmup_steps) / (total_steps - config.warmup_steps)
    factors = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
    return factors[config.schedule]


class Optimizer:
    def __init__(self, policy: Policy, config: TrainConfig) -> None:
        self._parameters, self._max_norm = policy.trained, config.max_grad_norm
        rates = {"connector": config.connector_learning_rate, "tower": config.tower_learning_rate}
        rates |= {HEAD: config.head_learning_rate, "expert": config.head_learning_rate}
        rates[VALUE_HEAD] = config.value_learning_rate
        groups: dict[tuple[float, float], list[tuple[str, Tensor]]] = {}
        for name, parameter in self._parameters.items():
            rate = rates.get(policy.parts[name]) or config.learning_rate
            decay = config.weight_decay if parameter.ndim > 1 else 0.0
            groups.setdefault((rate, decay), []).append((name, parameter))
        self._rates = [rate for rate, _ in groups]
        self._names = [name for members in groups.values() for name, _ in members]
        self._adam = torch.optim.AdamW(
            [{"params": members, "lr": rate, "weight_decay": decay} for (rate, decay), members in groups.items()],
            fused=True,
        )

    def step(self, factor: float, only_critic: bool = False) -> float:
        """Apply the gradient unless it is not finite, and clear it. Returns its norm before clipping."""
        parameters = [p for name, p in self._parameters.items() if name.startswith(VALUE_HEAD) or not only_critic]
        for parameter in set(self._parameters.values()).difference(parameters):
            parameter.grad = None  # so that neither momentum nor weight decay moves it
        for parameter in parameters:
            if parameter.grad is None:  # so that skipping a zero loss is the same as computing it
                parameter.grad = torch.zeros_like(parameter)
        norm = torch.nn.utils.clip_grad_norm_(parameters, self._max_norm or math.inf).item()
        if math.isfinite(norm):
            for group, rate in zip(self._adam.param_groups, self._rates, strict=True):
                group["lr"] = rate * factor
            self._adam.step()
        self._adam.zero_grad()
        return float(norm)

    def state(self) -> dict[str, Tensor]:
        return {
            f"{name}/{kind}": tensor
            for name, parameter in self._parameters.items()
            for kind, tensor in self._adam.state.get(parameter, {}).items()
        }

    def load_state(self, tensors: Mapping[str, Tensor]) -> None:
        indices = {name: index for index, name in enumerate(self._names)}
        state: dict[int, dict[str, Tensor]] = {}
        for key, tensor in tensors.items():
            name, _, kind = key.rpartition("/")
            state.setdefault(indices[name], {})[kind] = tensor.clone()  # off the checkpoint's memory map
        self._adam.load_state_dict({**self._adam.state_dict(), "state": state})
