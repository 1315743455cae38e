"""An objective turns scored groups into samples, and says what loss they get."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from statistics import fmean

import torch

from mmrl.algorithms import advantages, aggregations, losses
from mmrl.algorithms.batch import Batch, LossTerm, Sample
from mmrl.config.schema import Config
from mmrl.errors import MendableError
from mmrl.types import Context, Episode, Group, Step
from mmrl.user_code import import_part

Critic = Callable[[Sequence[Sample]], list[float]]
"""The value of each sample's context."""


class Objective:
    def __init__(self, config: Config, critic: Critic | None = None) -> None:
        self._config, self._critic = config.algorithm, critic
        self._terms = tuple(term for term in _terms(config) if term.weight)
        self._advantage: Callable[[Sequence[Group]], list[list[Sample]]] = self._with_critic
        if self._config.advantage not in ("gae", "none"):
            name = self._config.advantage
            function = advantages.ADVANTAGES.get(name) or import_part(name, "algorithm.advantage", self._config.timeout)
            if function in (advantages.gigpo, advantages.ui_s1):
                function = partial(function, gamma=self._config.gamma)
            self._advantage = partial(_with_advantages, advantages.over_groups(function))

    def prepare(self, groups: Sequence[Group], step: int = 1) -> Batch:
        """`step` counts from the start of the stage."""
        played = [group for group in groups if group.scored and self._config.is_rl]
        rollouts = dict(zip(map(id, played), self._advantage(played) if played else [], strict=True))
        typical = fmean([episode.tokens for group in played for episode in group.scored] or [0])
        samples = [[*self._weighted(g, rollouts.get(id(g), []), typical), *_written(g)] for g in groups]
        warming_up = step <= self._config.critic_warmup
        terms = tuple(term for term in self._terms if not warming_up or "values" in term.needs)
        return Batch([own for own in samples if own], terms)

    def _weighted(self, group: Group, samples: list[Sample], typical: float) -> list[Sample]:
        """`typical` is the mean length of an episode."""
        low, high = self._config.success_range
        if samples and not low <= group.solved / len(group.scored) <= high:
            return [replace(sample, weight=0.0) for sample in samples]
        if samples and self._config.aggregation == "episode_mean":
            lengths = (episode.tokens for episode in group.scored for _ in episode.steps)
            return [replace(sample, weight=typical / length) for sample, length in zip(samples, lengths, strict=True)]
        return samples

    def _with_critic(self, groups: Sequence[Group]) -> list[list[Sample]]:
        assert self._critic is not None
        # A value depends on the context alone, so one token of one action in each is enough to run.
        probes = {
            context: Sample(episode.task, Step(context, replace(action, tokens=action.tokens[:1])))
            for episode in (episode for group in groups for episode in group.scored)
            for action in [episode.steps[0].action]
            for context in [*(step.context for step in episode.steps), episode.last_context]
            if context is not None
        }
        values = dict(zip(probes, self._critic(list(probes.values())), strict=True))
        samples: list[list[Sample]] = [[] for _ in groups]
        for own, group in zip(samples, groups, strict=True):
            for episode in group.scored:
                rewards, expected = episode.step_rewards, [values[step.context] for step in episode.steps]
                last = self._last_value(episode, values)
                raw = advantages.gae(rewards, expected, self._config.gamma, self._config.gae_lambda, last).tolist()
                for step, value, advantage in zip(episode.steps, expected, raw, strict=True):
                    own.append(Sample(group.task, step, advantage=advantage, value=value, target=value + advantage))
        raws = [torch.tensor([s.advantage for s in own], dtype=torch.float64, device="cpu") for own in samples]
        return [
            [replace(sample, advantage=advantage) for sample, advantage in zip(own, scaled.tolist(), strict=True)]
            for own, scaled in zip(samples, advantages.standardised(raws), strict=True)
        ]

    def _last_value(self, episode: Episode, values: Mapping[Context, float]) -> float:
        if not (episode.timed_out and episode.task.has_env and self._config.bootstrap):  # no answer is a wrong one
            return 0.0
        if episode.last_context:
            return values[episode.last_context]
        # With no state to value, the last step is taken to have gone as expected.
        return (values[episode.steps[-1].context] - episode.step_rewards[-1]) / self._config.gamma


def _with_advantages(advantage: advantages.Advantage, groups: Sequence[Group]) -> list[list[Sample]]:
    samples = []
    for group, found in zip(groups, advantage(groups), strict=True):
        values = torch.as_tensor(found, device="cpu").flatten()
        steps = [step for episode in group.scored for step in episode.steps]
        if len(values) not in (len(group.scored), len(steps)) or not values.isfinite().all():
            raise MendableError(
                f"algorithm.advantage gave {values.tolist()} for the rewards {advantages.rewards_of(group).tolist()} "
                f"of {group.task.name}. It must give a finite number for each.",
                "algorithm",
            )
        if len(values) != len(steps):
            values = values.repeat_interleave(torch.tensor([len(e.steps) for e in group.scored], device="cpu"))
        samples.append([Sample(group.task, s, advantage=a) for s, a in zip(steps, values.tolist(), strict=True)])
    return samples


def _written(group: Group) -> list[Sample]:
    if group.rejected is None:
        return [Sample(group.task, step, "demonstration", weight=group.sft_weight) for step in group.demonstration]
    return [Sample(group.task, group.demonstration[0], "chosen"), Sample(group.task, group.rejected, "rejected")]


def _terms(config: Config) -> Iterator[LossTerm]:
    algorithm, mean = config.algorithm, aggregations.response_mean
    if algorithm.is_rl:
        yield from _rl_terms(config)
    if algorithm.sft != "none" or not algorithm.is_rl or ":" in algorithm.sampling:
        gated = algorithm.sft == "ahpo" or ":" in algorithm.sft
        yield LossTerm(
            "sft_loss", losses.nll, mean, algorithm.sft_weight, ("demonstration", "chosen"), over_tasks=gated
        )
    for name, loss, weight in (("dpo_loss", losses.dpo, algorithm.dpo), ("bco_loss", losses.bco, algorithm.bco)):
        yield LossTerm(
            name, partial(loss, beta=algorithm.preference_beta), mean, weight, ("chosen", "rejected"), ("reference",)
        )


def _rl_terms(config: Config) -> Iterator[LossTerm]:
    algorithm = config.algorithm
    low, high = 1 - algorithm.clip, 1 + (algorithm.clip_high or algorithm.clip)
    policy_losses = {
        "clipped": partial(losses.clipped, dual=algorithm.dual_clip, low=low, high=high),
        "gspo": partial(losses.gspo, low=low, high=high),
        "cispo": partial(losses.cispo, cap=algorithm.ratio_cap),
        "clip_cov": partial(losses.clip_cov, low=low, high=high),
        "bapo": partial(losses.clipped, dual=algorithm.dual_clip),
    }
    calibrations: dict[str, Callable[[losses.TokenBatch], dict[str, float]]] = {
        "bapo": losses.bapo_bounds,
        "clip_cov": partial(losses.covariance_bounds, low=low, high=high),
    }
    known = {name: getattr(aggregations, name) for name in ("response_mean", "token_mean", "response_sum")}
    known["episode_mean"] = aggregations.token_mean  # of samples that are weighted by their episode's length
    known["constant"] = partial(aggregations.constant, max_tokens=config.rollout.max_new_tokens)
    aggregation = known.get(algorithm.aggregation) or import_part(
        algorithm.aggregation, "algorithm.aggregation", algorithm.timeout
    )
    policy_loss = policy_losses.get(algorithm.loss) or _users_loss(algorithm.loss, algorithm.timeout)
    tokens, steps = algorithm.entropy_tokens, algorithm.entropy_steps
    yield LossTerm(
        "policy_loss",
        losses.with_ratio(losses.corrected(policy_loss, *config.correction), algorithm.ratio),
        aggregation,
        needs=("advantage",) if algorithm.loss in policy_losses else (),
        selection=partial(aggregations.high_entropy, tokens=tokens, steps=steps) if min(tokens, steps) < 1 else None,
        calibration=calibrations.get(algorithm.loss),
    )
    if estimator := {"k2": losses.kl_k2, "k3": losses.kl_k3}.get(algorithm.kl_estimator):
        yield LossTerm("kl", estimator, aggregation, algorithm.kl, needs=("reference",))
    yield LossTerm("entropy_loss", losses.negative_entropy, aggregation, algorithm.entropy, needs=("entropies",))
    if algorithm.advantage == "gae":
        loss = partial(losses.value_error, clip=algorithm.value_clip)
        yield LossTerm("value_loss", loss, aggregations.response_mean, 0.5, needs=("values",))


def _users_loss(name: str, timeout: float) -> losses.TokenLoss:
    function = import_part(name, "algorithm.loss", timeout)

    def checked(inputs: losses.TokenBatch) -> torch.Tensor:
        """Another shape would be broadcast against the tokens' weights, and train on something else."""
        found, wanted = function(inputs), inputs.log_probs.shape
        if isinstance(found, torch.Tensor) and found.shape == wanted:
            return found
        given = f"the shape {list(found.shape)}" if isinstance(found, torch.Tensor) else f"{found!r:.60}"
        raise MendableError(
            f"algorithm.loss gave {given}. It must give a loss for each token: a tensor {list(wanted)}.", "algorithm"
        )

    return checked
