"""Sources that change rewards by what the reference model makes of each rollout."""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from statistics import fmean

import torch

from mmrl.algorithms.batch import Batch, Sample, UpdateStats
from mmrl.algorithms.guidance import care_bonuses
from mmrl.algorithms.sampling import Wrapper
from mmrl.models.token_scores import TokenScores
from mmrl.types import Action, Group


def _log_probs(score: Callable[..., dict[Sample, TokenScores]], groups: Sequence[Group]) -> dict[Action, list[float]]:
    samples = [Sample(group.task, step) for group in groups for episode in group.scored for step in episode.steps]
    return {sample.step.action: found.log_probs.tolist() for sample, found in score(samples).items()}


class KlInReward(Wrapper):
    """The estimator k1. As a loss on fresh samples its expected gradient would be zero."""

    def next_groups(self) -> list[Group]:
        groups, learner = super().next_groups(), self.supplies.learner
        # Not the sampler's log-probs: their rounding differs, and standardising would magnify that.
        current, reference = _log_probs(learner.score, groups), _log_probs(learner.score_as_reference, groups)
        for episode in (episode for group in groups for episode in group.scored):
            divergence = sum(sum(current[step.action]) - sum(reference[step.action]) for step in episode.steps)
            episode.pay("kl", -self.settings.kl * divergence)
        return groups


class Care(Wrapper):
    """GRPO-CARE. The reference is a slow moving average of the policy."""

    EVERY, RATE = 10, 0.005

    def next_groups(self) -> list[Group]:
        groups = super().next_groups()
        scoring = [group for group in groups if any(episode.score for episode in group.scored)]
        reference = _log_probs(self.supplies.learner.score_as_reference, scoring)
        for group in (group for group in groups if group.scored):
            actions = [episode.steps[-1].action for episode in group.scored]
            confidences = [
                math.exp(fmean(reference[a][self._answer_start(a) :])) if a in reference else 0 for a in actions
            ]
            bonuses = care_bonuses([episode.score or 0.0 for episode in group.scored], confidences, self.settings.care)
            for episode, bonus in zip(group.scored, bonuses, strict=True):
                episode.pay("care", bonus)
        return groups

    @torch.no_grad()
    def observe(self, batch: Batch, stats: UpdateStats) -> None:
        learner, policy = self.supplies.learner, self.supplies.learner.policy
        if self.supplies.stage_step % self.EVERY == 0:
            for name, weight in learner.reference.items():
                weight.lerp_(policy.store.local(policy.trained[name]), self.RATE)

    def _answer_start(self, action: Action) -> int:
        """The first token after the reasoning. A response that shows none is all answer."""
        decode, tokens = self.supplies.runner.renderer.decode, action.tokens
        for marker in (marker for marker in ("<answer>", "</think>") if marker in action.text):
            return bisect_left(range(len(tokens) - 1), True, key=lambda end: marker in decode(tokens[:end]))
        return 0
