"""Sources that spend rollouts where they teach most."""

from collections.abc import Mapping
from dataclasses import astuple, replace
from statistics import fmean
from typing import Any

import torch

from mmrl.algorithms import curricula
from mmrl.algorithms.batch import Batch, Sample, UpdateStats
from mmrl.algorithms.curricula import Belief
from mmrl.algorithms.sampling import SamplingContext, Source, Wrapper
from mmrl.types import Action, Group, Step, Task


class Dynamic(Source):
    """DAPO: plays more tasks until a step's worth of groups have unequal scores."""

    def next_groups(self) -> list[Group]:
        wanted = self.rollout.prompts_per_step
        mixed: list[Group] = []
        for _ in range(self.settings.rounds):
            mixed += [group for group in super().next_groups() if len({episode.score for episode in group.scored}) > 1]
            if len(mixed) >= wanted:
                break
        return mixed[:wanted]


class Ada(Source):
    """Reinforce-Ada: plays a task again until half of a group can be right and half wrong."""

    def next_groups(self) -> list[Group]:
        groups, half = [replace(group) for group in super().next_groups()], self.rollout.group_size // 2
        for _ in range(self.settings.rounds - 1):
            if unsettled := [g for g in groups if g.scored and min(g.solved, len(g.scored) - g.solved) < half]:
                for group, more in zip(unsettled, self.supplies.play([g.task for g in unsettled]), strict=True):
                    group.episodes = group.episodes + more.episodes
        return [self._thinned(group) if group.scored else group for group in groups]

    def _thinned(self, group: Group) -> Group:
        episodes = group.scored
        kept = curricula.evenly_split([episode.solved for episode in episodes], self.rollout.group_size)
        return Group(group.task, [episodes[index] for index in kept], fmean(episode.reward for episode in episodes))


class Knapsack(Source):
    """Divides the step's rollouts among its tasks by how each did when last played."""

    def next_groups(self) -> list[Group]:
        tasks = self.supplies.draw()
        counts = curricula.knapsack_counts([self.memory.get(task.id) for task in tasks], self.rollout.group_size)
        groups = self.supplies.play(tasks, counts)
        self.memory.update({group.task.id: group.solved / len(group.scored) for group in groups if group.scored})
        return groups

    def revise(self, batch: Batch) -> Batch:
        """One success in a large group would otherwise outweigh the rest of the step."""
        groups = [[replace(s, advantage=min(max(s.advantage, -5), 5)) for s in group] for group in batch.groups]
        return replace(batch, groups=groups)


class Dart(Source):
    """DART: fewer rollouts of a task that is mostly solved, and little longer than its longest success."""

    MARGIN = 2  # steps

    def next_groups(self) -> list[Group]:
        supplies, tasks = self.supplies, self.supplies.draw()
        known = [self.memory.get(task.id, (0.0, 0)) for task in tasks]
        counts = [curricula.dart_count(rate, self.rollout.group_size) for rate, _ in known]
        limits = [
            min(longest + self.MARGIN, supplies.max_steps) if longest else supplies.max_steps for _, longest in known
        ]
        groups = supplies.play(tasks, counts, limits)
        for group, (_, longest) in zip(groups, known, strict=True):
            if group.scored:
                lengths = [len(episode.steps) for episode in group.scored if episode.solved]
                self.memory[group.task.id] = group.solved / len(group.scored), max([longest, *lengths])
        return groups


class Dump(Source):
    """DUMP: draws most from the data sources whose advantages are largest."""

    WINDOW = 300

    def next_groups(self) -> list[Group]:
        names = sorted({task.source for task in self.supplies.tasks})
        recent, seen = zip(*(self.memory.get(name, ([], 0)) for name in names), strict=True)
        chances = curricula.dump_probabilities([fmean(values or [0]) for values in recent], seen)
        chosen = self.supplies.rng().choice(len(names), self.rollout.prompts_per_step, p=chances)
        return self.supplies.play(
            [task for index in chosen for task in self.supplies.draw_from(f"source {names[index]}", 1)]
        )

    def observe(self, batch: Batch, stats: UpdateStats) -> None:
        for sample in (sample for sample in batch.samples if sample.kind == "rollout"):
            recent, seen = self.memory.get(sample.task.source, ([], 0))
            self.memory[sample.task.source] = [*recent, abs(sample.advantage)][-self.WINDOW :], seen + 1


class SingleStream(Source):
    """SPO: one rollout a task, against a running estimate of its success. A step has as many rollouts as any other."""

    def next_groups(self) -> list[Group]:
        supplies = self.supplies
        weights = [self._belief(task).weight for task in supplies.tasks]
        count, total = self.rollout.prompts_per_step * self.rollout.group_size, sum(weights)
        chosen = supplies.rng().choice(len(weights), count, count > len(weights), [w / total for w in weights])
        groups = supplies.play(supplies.augment([supplies.tasks[index] for index in chosen]), 1)
        groups = [replace(group, baseline=self._belief(group.task).value) for group in groups]
        played = [group.scored[0] for group in groups if group.scored]
        for episode, drift in zip(played, self._drifts([episode.task for episode in played]), strict=True):
            belief = self._belief(episode.task).after(episode.solved, drift)
            self.memory[episode.task.id] = astuple(belief), _stored(Sample(episode.task, episode.steps[0]))
        return groups

    def _belief(self, task: Task) -> Belief:
        return Belief(*self.memory[task.id][0]) if task.id in self.memory else Belief()

    def _drifts(self, tasks: list[Task]) -> list[float]:
        """How far the log-probs of each task's previous response have moved since it was sampled."""
        known = [task.id for task in tasks if task.id in self.memory]
        previous = {key: _revived(self.supplies, self.memory[key][1], {}) for key in known}
        scores = self.supplies.learner.score(list(previous.values()))
        drifts = {
            key: (scores[s].log_probs.cpu() - torch.tensor(s.step.action.log_probs, device="cpu")).abs().mean().item()
            for key, s in previous.items()
        }
        return [drifts.get(task.id, 0.0) for task in tasks]


class Replay(Wrapper):
    """After Skywork R1V2: recent samples, drawn by their |advantage|, take the place of those that have none."""

    def revise(self, batch: Batch) -> Batch:
        version = self.supplies.learner.policy.version
        kept = [item for item in self.memory.get("samples", []) if version - item["version"] <= self.settings.replay]
        kept = [item for item in kept if item["task"] in self.supplies.by_id]  # a resumed run may have skipped the row
        rollouts = [sample for sample in batch.samples if sample.kind == "rollout"]
        self.memory["samples"] = kept + [_stored(sample) for sample in rollouts if sample.advantage]
        idle = [sample for sample in rollouts if not sample.advantage][: len(kept)]
        if not idle:
            return batch
        chances = curricula.replay_probabilities([item["advantage"] for item in kept])
        chosen = sorted(self.supplies.rng().choice(len(kept), len(idle), replace=False, p=chances))
        contexts: dict[object, Sample] = {}
        replayed = [_revived(self.supplies, kept[index], contexts) for index in chosen]
        groups = [[sample for sample in group if sample not in idle] for group in batch.groups]
        return replace(batch, groups=[group for group in [*groups, replayed] if group])


def _stored(sample: Sample) -> dict[str, Any]:
    action = sample.step.action
    return {
        "task": sample.task.id,
        "seed": sample.task.seed,
        "tokens": action.tokens,
        "log_probs": action.log_probs,
        "version": action.version,
        "advantage": sample.advantage,
    }


def _revived(supplies: SamplingContext, item: Mapping[str, Any], alike: dict[object, Sample]) -> Sample:
    """The context is built again from the task. Samples that share `alike` share the contexts of equal tasks."""
    key = item["task"], item["seed"]
    action = Action(tuple(item["tokens"]), log_probs=tuple(item["log_probs"]), version=item["version"])
    if key not in alike:
        task = supplies.revive(*key)
        alike[key] = Sample(task, Step(supplies.runner.renderer.task_context(task), action))
    return Sample(alike[key].task, Step(alike[key].step.context, action), advantage=item["advantage"])
