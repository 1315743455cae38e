"""Action heads that choose a whole chunk in one pass. Tensors are [N, moves, values] unless they say otherwise."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from types import MappingProxyType
from typing import NamedTuple

import torch
from torch import Tensor, nn

from mmrl.robots.policy.layers import Draws, Output, Trunk, normal_entropy, normal_log_density
from mmrl.robots.policy.readers import Seen

EDGES = 256  # OpenVLA's, evenly spaced from -1 to 1
Trace = Mapping[str, Tensor]


class Drawn(NamedTuple):
    chunks: Tensor
    log_probs: Tensor
    trace: Trace = MappingProxyType({})


class Sizes(NamedTuple):
    features: int
    state: int
    width: int
    moves: int
    values: int

    def trunk(self) -> Trunk:
        return Trunk(self.features, self.state, self.width)


class Head(nn.Module, ABC):
    """The temperature scales the exploration, in sampling and scoring alike."""

    @abstractmethod
    def sample(self, seen: Seen, draws: Draws, temperature: float, greedy: bool) -> Drawn: ...

    @abstractmethod
    def score(self, seen: Seen, chunks: Tensor, trace: Trace, temperature: float) -> tuple[Tensor, Tensor]:
        """Log-probs and entropies."""

    @abstractmethod
    def cloning_loss(self, seen: Seen, chunks: Tensor, draws: Draws) -> Tensor: ...


class Gaussian(Head):
    def __init__(self, sizes: Sizes, noise: float) -> None:
        super().__init__()
        self.mean = nn.Sequential(sizes.trunk(), Output(sizes.width, sizes.moves, sizes.values))
        self.log_deviation = nn.Parameter(torch.full((sizes.values,), math.log(noise)))

    def sample(self, seen: Seen, draws: Draws, temperature: float, greedy: bool) -> Drawn:
        mean, deviation = self.mean(seen), self.log_deviation.exp() * temperature
        chunks = mean if greedy else mean + deviation * draws.normal(mean.shape[1:])
        return Drawn(chunks, normal_log_density(chunks, mean, deviation))

    def score(self, seen: Seen, chunks: Tensor, trace: Trace, temperature: float) -> tuple[Tensor, Tensor]:
        deviation = self.log_deviation.exp() * temperature
        return normal_log_density(chunks, self.mean(seen), deviation), normal_entropy(deviation).expand_as(chunks)

    def cloning_loss(self, seen: Seen, chunks: Tensor, draws: Draws) -> Tensor:
        """L1, which leaves the deviation alone: fitted to a few demonstrations, it would leave RL no exploration."""
        loss: Tensor = (self.mean(seen) - chunks).abs()
        return loss


def bin_of(values: Tensor) -> Tensor:
    edges = torch.linspace(-1, 1, EDGES, device=values.device)
    return (torch.bucketize(values.contiguous(), edges, right=True) - 1).clamp(0, EDGES - 2)


def centre_of(bins: Tensor) -> Tensor:
    return (2 * bins + 1) / (EDGES - 1) - 1


class Bins(Head):
    """One token a value, all decoded in parallel and independent given the observation, as in OpenVLA-OFT.

    The logits are a bell curve plus a free correction. Without the curve, nothing learned of a bin would carry over
    to its neighbours.
    """

    def __init__(self, sizes: Sizes, noise: float) -> None:
        super().__init__()
        self.trunk, self.peak = sizes.trunk(), Output(sizes.width, sizes.moves, sizes.values, 1)
        self.correction = Output(sizes.width, sizes.moves, sizes.values, EDGES - 1)
        self.log_deviation = nn.Parameter(torch.full((sizes.values,), math.log(noise)))

    def _distribution(self, seen: Seen, temperature: float) -> Tensor:
        """Log-probs [N, moves, values, bins]."""
        hidden = self.trunk(seen)
        distances = centre_of(torch.arange(EDGES - 1, device=hidden.device)) - self.peak(hidden)
        bell = -(distances / self.log_deviation.exp()[:, None]).square() / 2
        logits: Tensor = bell + self.correction(hidden) / math.sqrt(hidden.shape[-1])
        return (logits / temperature).log_softmax(-1)

    def sample(self, seen: Seen, draws: Draws, temperature: float, greedy: bool) -> Drawn:
        log_probs = self._distribution(seen, temperature)
        noise = 0 if greedy else draws(lambda generator: generator.gumbel(size=log_probs.shape[1:]))
        bins = (log_probs + noise).argmax(-1)
        return Drawn(centre_of(bins), log_probs.gather(-1, bins[..., None])[..., 0])

    def score(self, seen: Seen, chunks: Tensor, trace: Trace, temperature: float) -> tuple[Tensor, Tensor]:
        log_probs = self._distribution(seen, temperature)
        return log_probs.gather(-1, bin_of(chunks)[..., None])[..., 0], -(log_probs.exp() * log_probs).sum(-1)

    def cloning_loss(self, seen: Seen, chunks: Tensor, draws: Draws) -> Tensor:
        return -self.score(seen, chunks, {}, temperature=1.0)[0]


class Residual(Head):
    """A Gaussian correction to another head's greedy chunk. Cloning trains only that head, and RL only this one."""

    def __init__(self, base: Head, sizes: Sizes, noise: float) -> None:
        super().__init__()
        self.base, self._moves, self._values = base, sizes.moves, sizes.values
        self.correction = Gaussian(sizes._replace(state=sizes.state + sizes.moves * sizes.values), noise)

    def sample(self, seen: Seen, draws: Draws, temperature: float, greedy: bool) -> Drawn:
        base = self.base.sample(seen, draws, temperature, greedy=True).chunks[:, : self._moves, : self._values]
        drawn = self.correction.sample(self._with(seen, base), draws, temperature, greedy)
        return Drawn(base + drawn.chunks, drawn.log_probs, {"base": base})

    def score(self, seen: Seen, chunks: Tensor, trace: Trace, temperature: float) -> tuple[Tensor, Tensor]:
        return self.correction.score(self._with(seen, trace["base"]), chunks - trace["base"], {}, temperature)

    def cloning_loss(self, seen: Seen, chunks: Tensor, draws: Draws) -> Tensor:
        return self.base.cloning_loss(seen, chunks, draws)

    def _with(self, seen: Seen, base: Tensor) -> Seen:
        return replace(seen.detached(), state=torch.cat([seen.state, base.flatten(1)], dim=1))
