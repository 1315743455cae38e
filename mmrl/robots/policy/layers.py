"""The layers and random numbers that the action heads and the critic share."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from mmrl.robots.policy.readers import EncodedObs

_FARTHEST = 5.0  # a state outside the demonstrations' is taken as no farther than this


class Standardiser(nn.Module):
    """Centres features and scales each block to unit length, since most of a robot's picture never changes.

    Its numbers are parameters so that checkpoints hold them. No gradient reaches them.
    """

    def __init__(self, sizes: Sequence[int]) -> None:
        super().__init__()
        self._sizes = list(sizes)
        self.mean = nn.Parameter(torch.zeros(sum(sizes)))
        self.factor = nn.Parameter(torch.tensor([size**-0.5 for size in sizes for _ in range(size)]))

    @torch.no_grad()
    def fit(self, features: Tensor) -> None:
        self.mean.copy_(features.mean(0))
        for block, factor in zip(features.split(self._sizes, 1), self.factor.split(self._sizes), strict=True):
            # Where the examples hardly differ, their size has to stand in for their spread.
            spread = block.var(0, correction=0).sum().maximum(1e-4 * block.square().mean(0).sum())
            factor.fill_((spread + 1e-12).rsqrt())

    def forward(self, features: Tensor) -> Tensor:
        return (features - self.mean.detach()) * self.factor.detach()


class Trunk(nn.Module):
    """An MLP from an observation's features, state and mark to [N, width]."""

    def __init__(self, features: int, state: int, width: int) -> None:
        super().__init__()
        # From a few examples, random weights on thousands of features would only add noise.
        self.from_features = nn.Parameter(torch.zeros(width, features))
        self.from_state = nn.Linear(state + 1, width)
        self.hidden = nn.Linear(width, width)

    def forward(self, obs: EncodedObs) -> Tensor:
        marks = obs.state.new_ones(len(obs.state)) if obs.marks is None else obs.marks
        state = torch.cat([obs.state.clamp(-_FARTHEST, _FARTHEST), marks[:, None]], dim=1)
        first = functional.linear(obs.features, self.from_features) + self.from_state(state)
        return functional.silu(self.hidden(functional.silu(first)))


class Output(nn.Linear):
    """A linear layer from [..., width] to [..., *shape]. It starts at zero, the middle of a head's range."""

    def __init__(self, width: int, *shape: int) -> None:
        super().__init__(width, math.prod(shape))
        self._shape = shape

    def reset_parameters(self) -> None:
        for parameter in self.parameters():
            nn.init.zeros_(parameter)

    def forward(self, hidden: Tensor) -> Tensor:
        output: Tensor = super().forward(hidden).unflatten(-1, self._shape)
        return output


class RowRng:
    """Random numbers [N, ...], each row's from its own seed and made on the host, so that no batch changes them."""

    def __init__(self, seeds: Sequence[int], device: torch.device) -> None:
        self._generators, self._device = list(map(np.random.default_rng, seeds)), device

    def __call__(self, draw: Callable[[np.random.Generator], Any]) -> Tensor:
        return torch.from_numpy(np.array(list(map(draw, self._generators)), np.float32)).to(self._device)

    def normal(self, shape: Sequence[int]) -> Tensor:
        return self(lambda generator: generator.standard_normal(tuple(shape)))


def normal_log_density(values: Tensor, mean: Tensor, deviation: Tensor) -> Tensor:
    return -((values - mean) / deviation).square() / 2 - deviation.log() - math.log(2 * math.pi) / 2


def normal_entropy(deviation: Tensor) -> Tensor:
    return deviation.log() + math.log(2 * math.pi * math.e) / 2
