"""Sources that make the most of rare successes in long episodes."""

from dataclasses import replace
from statistics import fmean, median, pstdev

from mmrl.algorithms import guidance
from mmrl.algorithms.batch import Batch, Sample
from mmrl.algorithms.sampling import Wrapper
from mmrl.types import Ending, Episode, Group


class Arpo(Wrapper):
    """ARPO: in a group that all failed, one of the task's earlier successes takes the first one's place."""

    def next_groups(self) -> list[Group]:
        groups = super().next_groups()
        mended = [self._mended(group) for group in groups]
        for group in groups:
            good = [e for e in group.scored if (e.score or 0) > 0.1]
            if fresh := [{"steps": list(e.steps), "reward": e.reward, "score": e.score} for e in good]:
                self.memory[group.task.id] = [*self.memory.get(group.task.id, []), *fresh][-self.settings.successes :]
        return mended

    def _mended(self, group: Group) -> Group:
        scores, kept = [episode.score or 0.0 for episode in group.scored], self.memory.get(group.task.id)
        if not (kept and scores and fmean(scores) < 0.2 and pstdev(scores) < 0.05):
            return group
        earlier = Episode(group.task, ending=Ending.SUCCESS, **kept[self.supplies.rng().integers(len(kept))])
        return replace(group, episodes=[earlier, *group.scored[1:]])


class Exploration(Wrapper):
    """SPEAR's bonus for acting at all, which fades as self-imitation comes in."""

    def next_groups(self) -> list[Group]:
        groups, settings = super().next_groups(), self.settings
        for episode in (episode for group in groups for episode in group.scored):
            valid, step = sum(not step.invalid for step in episode.steps), self.supplies.stage_step
            bonus = guidance.exploration_bonus(valid, settings.exploration, step, 2 * settings.ramp_steps)
            episode.pay("exploration", bonus)
        return groups


class SelfImitation(Wrapper):
    """SPEAR: samples that beat their group are gathered, and trained on again if they still beat the usual reward."""

    OLDEST, RECENT = 5, 256  # the steps that a sample may wait, and the groups that say what is usual

    def next_groups(self) -> list[Group]:
        self._groups = super().next_groups()
        return self._groups

    def revise(self, batch: Batch) -> Batch:
        supplies, waiting = self.supplies, self.memory.get("samples", [])
        means = [fmean(episode.reward for episode in group.scored) for group in self._groups if group.scored]
        means = self.memory["means"] = [*self.memory.get("means", []), *means][-self.RECENT :]
        rewards = {s.action: e.reward for group in self._groups for e in group.scored for s in e.steps}
        good = [sample for sample in batch.samples if sample.kind == "rollout" and sample.advantage > 0]
        fresh = [(sample.task.id, sample.step, rewards[sample.step.action], supplies.step) for sample in good]
        due = waiting and (len(waiting) >= self.settings.self_imitation or supplies.step - waiting[0][3] >= self.OLDEST)
        self.memory["samples"] = fresh if due else [*waiting, *fresh]
        terms = [term for term in batch.terms if term.name == "policy_loss"]
        usual = median(means or [0])
        replayed = [
            Sample(supplies.by_id[task], step, "replayed", advantage=reward - usual)
            for task, step, reward, _ in (waiting if due else [])
            if reward > usual and task in supplies.by_id  # a resumed run may have skipped the row
        ]
        if not (replayed and terms):
            return batch
        weight = guidance.ramp(supplies.stage_step, self.settings.ramp_steps)
        term = replace(terms[0], name="self_imitation_loss", kinds=("replayed",), weight=weight, selection=None)
        return Batch([*batch.groups, replayed], (*batch.terms, term))
