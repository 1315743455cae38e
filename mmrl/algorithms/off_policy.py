"""Off-policy training of a robot: a Q critic on a replay buffer, and the actor that follows it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from math import ceil
from typing import Annotated, NamedTuple

import numpy as np
from pydantic import Field

from mmrl.algorithms.aggregations import response_mean
from mmrl.algorithms.annotations import Config, SamplingContext, Tensor
from mmrl.algorithms.batch import Batch, Log, LossTerm, Memory, Sample, TokenBatch, UpdateStats
from mmrl.config.section import Amount, Count, Number, Positive, Rate, Share
from mmrl.errors import MendableError
from mmrl.types import Context, Episode, Group, Step, Task


class Transition(NamedTuple):
    """A step with the discounted rewards of the next few. `following` is the step after those, unless it had ended."""

    task: str  # its id
    step: Step
    reward: float
    following: Step | None
    discount: float  # of the value of `following`


def transitions(
    task: Task, steps: Sequence[Step], rewards: Sequence[float], last: Step | None, gamma: float, n_step: int
) -> list[Transition]:
    """An episode's n-step transitions. `last` is the step that would have come after a time-out."""
    found = []
    for number, step in enumerate(steps):
        near = rewards[number : number + n_step]
        reward = sum(gamma**delay * own for delay, own in enumerate(near))
        found.append(Transition(task.id, step, reward, [*steps, last][number + len(near)], gamma ** len(near)))
    return found


@dataclass(frozen=True)
class QLearning:
    """Trains an ensemble of Q critics on a replay buffer and demonstrations, as RLPD and ResFiT do.

    The stage's reference weights are the target networks. They move once a step, by as much as its updates add up to.
    """

    gamma: Share = 0.99
    """The discount from one step of an episode to the next."""
    n_step: Positive = 3
    """The steps whose rewards a target sums, before it takes the critic's word for the rest."""
    bootstrap: bool = True
    """An episode that a time limit cut off is credited with the value of its last state, and else with nothing."""
    critic_warmup: Count = 0
    """Steps in which only the value head is trained."""
    buffer_size: Positive = 10_000
    """The latest chunks that the replay buffer keeps. Each checkpoint holds their frames."""
    batch_size: Positive = 64
    """The transitions of one update."""
    replay_ratio: Rate = 1.0
    """Updates for each chunk that a step adds to the buffer."""
    demonstration_share: Annotated[float, Field(ge=0, lt=1), Number] = 0.5
    """The share of an update's transitions that come from demonstrations."""
    target_rate: Share = 0.005
    """How far each update moves the target networks towards the trained ones."""

    provides, prevents = ("old_samples", "q_values"), ("idle_samples", "fixed_reference", "whole_contexts")

    @property
    def needs(self) -> tuple[str, ...]:
        return "q_critic", "reference", "gradients", *["demonstrations"] * bool(self.demonstration_share)

    def __call__(self, groups: Sequence[Group], context: SamplingContext, memory: Memory) -> list[list[float]]:
        """Adds the rollouts to the buffer. They get their advantages as `revise` draws them from it."""
        added = [own for group in groups for episode in group.scored for own in self._rolled_out(episode, context)]
        memory["buffer"] = [*memory.get("buffer", []), *added][-self.buffer_size :]
        return [[0.0] * len(group.scored) for group in groups]

    def _rolled_out(self, episode: Episode, context: SamplingContext) -> list[Transition]:
        if self.demonstration_share and any([*episode.step_scores, *(step.reward for step in episode.steps)]):
            raise MendableError(
                "The environment or a judge rewards each move, and demonstrations hold no such rewards. "
                "Set algorithm.demonstration_share=0, or train on success alone.",
                "algorithm",
            )
        last = episode.last_context if self.bootstrap and episode.timed_out else None
        following = _greedy([last], context)[0] if last else None
        return transitions(episode.task, episode.steps, episode.step_rewards, following, self.gamma, self.n_step)

    def _demonstrated(self, task: Task, context: SamplingContext) -> list[Transition]:
        """A demonstration, as if the policy had sampled it and each reward of success had scored it 1."""
        written, steps = context.demonstrate(Group(task)).demonstration, []
        for shown, own in zip(written, _greedy([step.context for step in written], context), strict=True):
            assert shown.action.chunk is not None
            moves = np.minimum(range(context.config.robot.chunk), len(shown.action.chunk) - 1)  # the last one repeats
            steps.append(Step(shown.context, replace(own.action, chunk=shown.action.chunk[moves])))
        first, *others = context.tasks[0].settings.rewards
        reward = first.weight + sum(own.weight for own in others if own.detects_success)
        return transitions(task, steps, [0.0] * (len(steps) - 1) + [reward], None, self.gamma, self.n_step)

    def revise(self, batch: Batch, context: SamplingContext, memory: Memory, log: Log) -> Batch:
        """Replaces the rollouts with a minibatch of transitions for each update."""
        buffer = [Transition(*own) for own in memory.get("buffer", []) if own[0] in context.by_id]
        shown = context.draw_from("shown") if self.demonstration_share else []
        demonstrated = [own for task in shown for own in self._demonstrated(task, context)]
        count = round(self.batch_size * self.demonstration_share) if demonstrated else 0
        rng, updates = context.rng(), ceil(self.replay_ratio * len(batch.rollouts))
        drawn = np.concatenate(
            [
                rng.integers(len(buffer), size=(updates, self.batch_size - count)),
                rng.integers(len(demonstrated), size=(updates, count)) + len(buffer),
            ],
            axis=1,
        )
        used, pool = np.unique(drawn).tolist(), [*buffer, *demonstrated]
        tasks = context.by_id | {task.id: task for task in shown}
        samples = dict(zip(used, self._with_targets([pool[n] for n in used], tasks, context), strict=True))
        log("buffer", len(buffer))
        log("target", [sample.target for sample in samples.values()])
        batch = replace(batch, groups=[[replace(samples[n]) for n in own] for own in drawn.tolist()], is_divided=True)
        return batch.training_only_critic() if context.stage_step <= self.critic_warmup else batch

    def _with_targets(
        self, chosen: Sequence[Transition], tasks: dict[str, Task], context: SamplingContext
    ) -> list[Sample]:
        """Samples with their targets. An advantage is the target less the value of what the actor would do now."""
        probes = {s.context: Sample(tasks[t.task], s) for t in chosen for s in (t.step, t.following) if s}
        values = dict(zip(probes, context.target_values(list(probes.values())), strict=True))
        rng, samples = context.rng(), []
        for own in chosen:
            target, value = own.reward, float(values[own.step.context].mean())
            if own.following:  # the lesser of two members, against overestimation (REDQ)
                target += own.discount * float(rng.choice(values[own.following.context], 2, replace=False).min())
            samples.append(Sample(tasks[own.task], own.step, "transition", target - value, value=value, target=target))
        return samples

    def q_loss(self, tokens: TokenBatch) -> Tensor:
        targets = tokens.to_tokens(tokens.log_probs.new_tensor([sample.target for sample in tokens.samples]))
        return (tokens.q_values - targets[:, None]).square().mean(1)

    def terms(self, terms: list[LossTerm]) -> list[LossTerm]:
        critic = LossTerm("q_loss", self.q_loss, response_mean, needs=("critic", "q_values"))
        return [replace(term, kinds=("transition",)) for term in (*terms, critic)]

    def observe(self, metrics: object, stats: UpdateStats, context: SamplingContext) -> None:
        context.average_reference(1 - (1 - self.target_rate) ** len(stats.grad_norms))

    def conflicts(self, config: Config) -> Iterator[str]:
        if config.robot.head != "gaussian" and not config.robot.residual:
            yield "the advantage q is for a robot's Gaussian policy. Set robot.residual, or robot.head=gaussian."
        if config.algorithm.sft != "none":
            yield "the advantage q replays the demonstrations itself. Set algorithm.sft=none."
        if "loss" in (parts := config.algorithm.parts) and "q_values" not in parts["loss"].needs:
            yield f"{parts['loss']} is for fresh rollouts, and the advantage q replays old ones. Use the loss q_actor."
        for part in (own for own in parts.values() if own.key not in ("advantage", "imitation")):
            if hasattr(part.body, "terms") or hasattr(part.body, "revise"):
                yield f"{part} acts on a step's rollouts, which the advantage q replaces. Train without it."


def _greedy(contexts: Sequence[Context], context: SamplingContext) -> list[Step]:
    """The policy's own action in each context, whose trace holds what a residual corrects."""
    actions = context.learner.policy.act(contexts, None) if contexts else []
    return [Step(seen, action) for seen, action in zip(contexts, actions, strict=True)]


@dataclass(frozen=True)
class QActor:
    """Moves the actor up the critics' gradient (TD3), and towards the replayed chunks that beat its own (AWAC)."""

    q_weight: Amount = 1.0
    """The weight of the critics' value of the actor's chunk."""
    imitation_weight: Amount = 0.03
    """The weight of the likelihood of replayed chunks."""
    imitation_temperature: Rate = 0.1
    """A replayed chunk weighs e times as much for each such step in its advantage."""

    MOST_WEIGHT = 3
    needs = ("q_values",)

    def __call__(self, tokens: TokenBatch) -> Tensor:
        weights = (tokens.advantages / self.imitation_temperature).exp().clamp(max=self.MOST_WEIGHT)
        return -self.q_weight * tokens.actor_values.mean(1) - self.imitation_weight * weights * tokens.log_probs
