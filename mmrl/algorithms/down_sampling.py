"""Trains on the few rollouts and tokens that carry most of a step's signal."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from statistics import pvariance

from mmrl.algorithms.annotations import SamplingContext, Tensor
from mmrl.algorithms.batch import Batch, Sample


@dataclass(frozen=True)
class DownSampling:
    """Keeps the rollouts whose advantages vary most, and their tokens of largest |A| x entropy (after D³S)."""

    down_sample: bool = False
    """Keep a quarter of the rollouts and a fifth of their tokens at first, and all by the end of the run."""

    needs = ("entropy", "advantages", "group", "single_step")

    def revise(self, batch: Batch, context: SamplingContext) -> Batch:
        progress, dropped = context.step / context.total_steps, set()
        for group in batch.groups:
            rollouts = [sample for sample in group if sample.kind == "rollout"]
            count = max(2, math.ceil(len(rollouts) * (0.25 + 0.75 * progress) - 1e-9))
            kept = most_varied([sample.advantage for sample in rollouts], count)
            dropped |= {sample for index, sample in enumerate(rollouts) if index not in kept}
        term = replace(batch.terms[0], selection=partial(weightiest_tokens, share=0.2 + 0.8 * progress))
        return replace(batch.keeping(lambda sample: sample not in dropped), terms=(term, *batch.terms[1:]))


def most_varied(values: Sequence[float], count: int) -> list[int]:
    """The indices of the `count` values of largest variance, which are always some highest with some lowest."""
    ranked = sorted(range(len(values)), key=values.__getitem__)
    if count >= len(ranked):
        return ranked
    choices = (ranked[:low] + ranked[len(ranked) - count + low :] for low in range(count + 1))
    return max(choices, key=lambda indices: pvariance([values[index] for index in indices]))


def weightiest_tokens(entropies: Sequence[Tensor], samples: Sequence[Sample], share: float) -> list[Tensor]:
    import torch

    pairs = zip(entropies, samples, strict=True)
    sizes = [own * own.new_tensor(sample.token_advantages or sample.advantage).abs() for own, sample in pairs]
    threshold = torch.cat(sizes).quantile(max(0.0, 1 - share))
    return [own >= threshold for own in sizes]
