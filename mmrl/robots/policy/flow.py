"""Flow-matching heads, made stochastic as in π_RL. Time runs from 1, which is noise, to 0, which is the chunk.

Their log-prob is that of the path through the denoising steps, which a sampled action keeps as its trace.
"""

import math
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from mmrl.robots.policy.heads import Drawn, Head, Sizes, Trace
from mmrl.robots.policy.layers import Draws, Output, normal_entropy, normal_log_density
from mmrl.robots.policy.readers import Seen, Velocity


class Field(nn.Module):
    """A velocity for a model with no action expert: the exact one for Gaussian chunks, plus a free correction."""

    SPREAD = 0.2  # of those chunks

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.trunk, self.mean = sizes.trunk(), Output(sizes.width, sizes.moves, sizes.values)
        self.hidden = nn.Linear(sizes.width + sizes.moves * sizes.values + 1, sizes.width)
        self.correction = Output(sizes.width, sizes.moves, sizes.values)

    def forward(self, seen: Seen) -> Velocity:
        return partial(self._velocity, self.trunk(seen))

    def _velocity(self, hidden: Tensor, noisy: Tensor, times: Tensor) -> Tensor:
        mean, time = self.mean(hidden), times[:, None, None]
        slope = (time - (1 - time) * self.SPREAD**2) / (time**2 + ((1 - time) * self.SPREAD) ** 2)
        mixed = functional.silu(self.hidden(torch.cat([hidden, noisy.flatten(1), times[:, None]], dim=1)))
        velocity: Tensor = slope * (noisy - (1 - time) * mean) - mean + self.correction(mixed)
        return velocity


class Flow(Head):
    def __init__(self, sizes: Sizes, noise: float, steps: int, pretrained: bool) -> None:
        super().__init__()
        self.field = None if pretrained else Field(sizes)
        self._shape, self._noise, self._steps = (sizes.moves, sizes.values), noise, steps

    def velocity(self, seen: Seen) -> Velocity:
        if self.field is not None:
            found: Velocity = self.field(seen)
            return found
        assert seen.expert is not None
        return seen.expert(seen.rows)

    def denoise(self, seen: Seen, noisy: Tensor) -> Tensor:
        """With no noise on the way."""
        velocity = self.velocity(seen)
        for step in range(self._steps):
            noisy = noisy - velocity(noisy, self._times(step, noisy)) / self._steps
        return noisy

    def sample(self, seen: Seen, draws: Draws, temperature: float, greedy: bool) -> Drawn:
        start = draws.normal(self._shape)
        if not greedy:
            return self._explore(seen, start, draws, temperature)
        chunks = self.denoise(seen, start)
        return Drawn(chunks, 0 * chunks)  # not finite where the chunk is not

    def _explore(self, seen: Seen, noisy: Tensor, draws: Draws, temperature: float) -> Drawn:
        raise NotImplementedError

    def cloning_loss(self, seen: Seen, chunks: Tensor, draws: Draws) -> Tensor:
        """π0's, with its distribution of times."""
        noise, times = draws.normal(self._shape), draws(lambda generator: 0.999 * generator.beta(1.5, 1) + 0.001)
        noisy = torch.lerp(chunks, noise, times[:, None, None])
        return (self.velocity(seen)(noisy, times) - (noise - chunks)).square()

    def _times(self, step: int, like: Tensor) -> Tensor:
        return like.new_full((len(like),), 1 - step / self._steps)


def sde_step(noisy: Tensor, velocity: Tensor, time: Tensor, stride: float, noise: float) -> tuple[Tensor, Tensor]:
    """The next point's mean and deviation, on a path that has the same marginals as the noise-free one."""
    variance = noise**2 * time / (1 - time).clamp(min=stride)
    drift = velocity + variance / (2 * time) * (noisy + (1 - time) * velocity)
    return noisy - stride * drift, (variance * stride).sqrt()


class FlowSDE(Flow):
    """One step, chosen at random, is Gaussian. So scoring takes one pass, however many steps there are."""

    def _explore(self, seen: Seen, noisy: Tensor, draws: Draws, temperature: float) -> Drawn:
        velocity, stride = self.velocity(seen), 1 / self._steps
        chosen, noise = draws(lambda generator: generator.integers(self._steps)), draws.normal(self._shape)
        before = after = log_probs = torch.zeros_like(noisy)
        for step in range(self._steps):
            times, here = self._times(step, noisy), (chosen == step)[:, None, None]
            found = velocity(noisy, times)
            mean, deviation = sde_step(noisy, found, times[:, None, None], stride, self._noise * temperature)
            following = torch.where(here, mean + deviation * noise, noisy - stride * found)
            log_probs = torch.where(here, normal_log_density(following, mean, deviation), log_probs)
            before, after, noisy = torch.where(here, noisy, before), torch.where(here, following, after), following
        return Drawn(noisy, log_probs, {"time": 1 - chosen / self._steps, "before": before, "after": after})

    def score(self, seen: Seen, chunks: Tensor, trace: Trace, temperature: float) -> tuple[Tensor, Tensor]:
        noisy, times = trace["before"], trace["time"]
        found = self.velocity(seen)(noisy, times)
        mean, deviation = sde_step(noisy, found, times[:, None, None], 1 / self._steps, self._noise * temperature)
        return normal_log_density(trace["after"], mean, deviation), normal_entropy(deviation).expand_as(mean)


def bounded_deviation(output: Tensor, middle: float) -> Tensor:
    """Within a factor of 2 from end to end: π_RL's 0.08 to 0.16 has its middle at 0.1131."""
    return middle * (output.tanh() * math.log(2) / 2).exp()


class FlowNoise(Flow):
    """Every step is Gaussian, with a learned deviation. A value's log-prob is the sum over the steps."""

    def __init__(self, sizes: Sizes, noise: float, steps: int, pretrained: bool) -> None:
        super().__init__(sizes, noise, steps, pretrained)
        self.deviation = nn.Sequential(sizes.trunk(), Output(sizes.width, steps, 1, sizes.values))

    def _deviations(self, seen: Seen, temperature: float) -> Tensor:
        """[N, steps, 1, values]."""
        return bounded_deviation(self.deviation(seen.detached()), self._noise * temperature)

    def _explore(self, seen: Seen, noisy: Tensor, draws: Draws, temperature: float) -> Drawn:
        velocity, path, log_probs = self.velocity(seen), [noisy], torch.zeros_like(noisy)
        for step, deviation in enumerate(self._deviations(seen, temperature).unbind(1)):
            mean = path[-1] - velocity(path[-1], self._times(step, noisy)) / self._steps
            path.append(mean + deviation * draws.normal(self._shape))
            log_probs = log_probs + normal_log_density(path[-1], mean, deviation)
        return Drawn(path[-1], log_probs, {"path": torch.stack(path, dim=1)})

    def score(self, seen: Seen, chunks: Tensor, trace: Trace, temperature: float) -> tuple[Tensor, Tensor]:
        velocity, path, deviations = self.velocity(seen), trace["path"], self._deviations(seen, temperature)
        found = [velocity(path[:, step], self._times(step, path)) for step in range(self._steps)]
        means = path[:, :-1] - torch.stack(found, dim=1) / self._steps
        log_probs = normal_log_density(path[:, 1:], means, deviations).sum(1)
        return log_probs, normal_entropy(deviations).sum(1).expand_as(log_probs)
