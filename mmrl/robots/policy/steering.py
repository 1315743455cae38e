"""A head that steers a frozen flow head by its initial noise (DSRL, Wagenmaker et al. 2025)."""

from torch import Tensor

from mmrl.robots.policy.flow import Flow
from mmrl.robots.policy.heads import Gaussian, Head, Sample, Sizes, Trace
from mmrl.robots.policy.layers import RowRng, normal_log_density
from mmrl.robots.policy.readers import EncodedObs


class Steering(Head):
    """A Gaussian over a flow head's initial noise, which is RL's action. Cloning trains only the flow head.

    It starts as N(0, 1), and so acts as the flow head does. It covers the moves and values that are carried out. A
    pretrained expert's other noise stays N(0, 1), since the learner has no place for its log-probs.
    """

    def __init__(self, base: Flow, sizes: Sizes) -> None:
        super().__init__()
        self.base, self.noise = base, Gaussian(sizes, 1.0)

    def sample(self, obs: EncodedObs, rng: RowRng, temperature: float, greedy: bool) -> Sample:
        """A greedy chunk keeps its noise too, as the flow head's own does."""
        mean, deviation = self.noise.mean(obs.detached()), self.noise.log_deviation.exp()
        deviation = deviation if greedy else deviation * temperature
        start, (_, moves, values) = rng.normal(self.base.shape), mean.shape
        steered = start[:, :moves, :values] = mean + deviation * start[:, :moves, :values]
        chunks = self.base.denoise(obs, start)[:, :moves, :values]
        # A chunk that is not finite is found by its log-probs.
        return Sample(chunks, normal_log_density(steered, mean, deviation) + 0 * chunks, {"noise": steered})

    def score(self, obs: EncodedObs, chunks: Tensor, trace: Trace, temperature: float) -> tuple[Tensor, Tensor]:
        return self.noise.score(obs.detached(), trace["noise"], {}, temperature)

    def cloning_loss(self, obs: EncodedObs, chunks: Tensor, rng: RowRng) -> Tensor:
        return self.base.cloning_loss(obs, chunks, rng)
