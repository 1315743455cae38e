"""Add-ons that act on the entropy of the policy's distribution at each token."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from mmrl.algorithms.annotations import Config, Tensor
from mmrl.algorithms.batch import LossTerm
from mmrl.config.section import Amount, Share


@dataclass(frozen=True)
class EntropyBonus:
    """Subtracts the entropy from the loss (Schulman et al. 2017, eq. 9)."""

    entropy: Amount = 0.0
    """The weight of the entropy bonus."""

    needs = ("entropy",)

    def terms(self, terms: list[LossTerm]) -> list[LossTerm]:
        bonus = LossTerm("entropy_loss", lambda tokens: -tokens.entropies, terms[0].aggregation, needs=self.needs)
        return [*terms, replace(bonus, weight=self.entropy)]

    def conflicts(self, config: Config) -> Iterator[str]:
        if config.robot.head == "flow_sde" and not (config.robot.residual or config.robot.steering):
            yield "algorithm.entropy does nothing with flow_sde, whose noise is fixed. Set robot.noise."


@dataclass(frozen=True)
class HighEntropy:
    """Trains only on the tokens (as TRL does) and the responses (after DART) of highest entropy."""

    entropy_tokens: Share = 1.0
    """Train on only this share of the tokens: those of highest entropy."""
    entropy_steps: Share = 1.0
    """Train on only this share of the responses: those of highest mean entropy."""

    needs = ("entropy", "advantages")

    def terms(self, terms: list[LossTerm]) -> list[LossTerm]:
        return [replace(terms[0], selection=self.masks), *terms[1:]]

    def masks(self, entropies: Sequence[Tensor], *_: object) -> list[Tensor]:
        import torch

        threshold = torch.cat(list(entropies)).quantile(1 - self.entropy_tokens)
        ranked = torch.stack([own.mean() for own in entropies]).argsort(descending=True, stable=True).tolist()
        kept = set(ranked[: max(1, int(self.entropy_steps * len(entropies) + 1e-9))])
        return [(own >= threshold) & (index in kept) for index, own in enumerate(entropies)]
