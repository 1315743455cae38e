"""Add-ons that train again on the samples or successes of earlier steps."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from statistics import fmean, pstdev
from typing import Any

from mmrl.algorithms.annotations import SamplingContext
from mmrl.algorithms.batch import Batch, Memory, Sample, Sampling
from mmrl.config.section import Count
from mmrl.types import Action, Ending, Episode, Group, Step


@dataclass(frozen=True)
class Replay:
    """Recent samples, drawn by their advantage's size, replace those that have none (after Skywork R1V2)."""

    replay: Count = 0
    """Keep samples for this many steps, to take the place of later ones that have no advantage."""

    needs, provides = ("single_step", "fixed_prompts", "idle_samples"), ("old_samples",)

    def revise(self, batch: Batch, context: SamplingContext, memory: Memory) -> Batch:
        version = context.learner.policy.version
        kept = [item for item in memory.get("samples", []) if version - item["version"] <= self.replay]
        kept = [item for item in kept if item["task"] in context.by_id]  # a resumed run may have skipped the row
        memory["samples"] = kept + [stored(sample) for sample in batch.rollouts if sample.magnitude]
        idle = [sample for sample in batch.rollouts if not sample.magnitude][: len(kept)]
        if not idle:
            return batch
        chosen = sorted(context.rng().choice(len(kept), len(idle), replace=False, p=replay_probabilities(kept)))
        alike: dict[object, Sample] = {}
        replayed = [revived(context, kept[index], alike) for index in chosen]
        groups = [[sample for sample in group if sample not in idle] for group in batch.groups]
        return replace(batch, groups=[group for group in [*groups, replayed] if group])


def replay_probabilities(items: list[dict[str, Any]]) -> list[float]:
    sizes = [fmean(map(abs, item.get("token_advantages") or [item["advantage"]])) for item in items]
    return [size / sum(sizes) for size in sizes]


def stored(sample: Sample) -> dict[str, Any]:
    """A sample of a question as JSON values, without its context."""
    action = sample.step.action
    return {
        "task": sample.task.id,
        "seed": sample.task.seed,
        "tokens": action.tokens,
        "log_probs": action.log_probs,
        "version": action.version,
        "advantage": sample.advantage,
        "token_advantages": sample.token_advantages,
    }


def revived(context: SamplingContext, item: Mapping[str, Any], alike: dict[object, Sample]) -> Sample:
    """The stored sample, with its prompt rendered again. `alike` lets the samples of one task share a prompt."""
    key = item["task"], item["seed"]
    action = Action(tuple(item["tokens"]), log_probs=tuple(item["log_probs"]), version=item["version"])
    if key not in alike:
        task = context.revive(*key)
        alike[key] = Sample(task, Step(context.runner.renderer.task_context(task), action))
    step, by_token = Step(alike[key].step.context, action), tuple(item.get("token_advantages", ()))
    return Sample(alike[key].task, step, advantage=item["advantage"], token_advantages=by_token)


@dataclass(frozen=True)
class Arpo:
    """In a group that all failed, one of the task's earlier successes takes the first one's place (ARPO)."""

    successes: Count = 0
    """Keep this many successes of each task, to put one in a group that has none."""

    needs, provides = ("failed_groups",), ("old_samples",)

    def wrap_sampling(self, sample: Sampling, context: SamplingContext, memory: Memory) -> list[Group]:
        groups = sample()
        mended = [_with_success(group, memory.get(group.task.id, []), context) for group in groups]
        for group in groups:
            good = [e for e in group.scored if (e.score or 0) > 0.1]
            if fresh := [{"steps": list(e.steps), "reward": e.reward, "score": e.score} for e in good]:
                memory[group.task.id] = [*memory.get(group.task.id, []), *fresh][-self.successes :]
        return mended


def _with_success(group: Group, kept: list[dict[str, Any]], context: SamplingContext) -> Group:
    scores = [episode.score or 0.0 for episode in group.scored]
    if not (kept and scores and fmean(scores) < 0.2 and pstdev(scores) < 0.05):
        return group
    earlier = Episode(group.task, ending=Ending.SUCCESS, **kept[context.rng().integers(len(kept))])
    return replace(group, episodes=[earlier, *group.scored[1:]])
