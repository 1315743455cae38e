"""Sources for stages without RL. Those that sample do so from the policy that the stage started with."""

from dataclasses import replace

from mmrl.algorithms.sampling import Source
from mmrl.types import Episode, Group, Step, Task


class Demonstrations(Source):
    def next_groups(self) -> list[Group]:
        return [self.supplies.demonstrate(Group(task)) for task in self.supplies.draw_from("shown")]


class _FromStart(Source):
    """The same as building a data set before the stage, but only for the tasks that it reaches."""

    def next_groups(self) -> list[Group]:
        tasks, learner = self.supplies.draw(), self.supplies.learner
        needed = [task for task in tasks if self.needs_rollouts(task)]
        with learner.policy.with_weights(learner.reference):
            played = iter(self.supplies.play(needed))
        return [self.choose(next(played) if task in needed else Group(task)) for task in tasks]

    def needs_rollouts(self, task: Task) -> bool:
        return True

    def choose(self, group: Group) -> Group:
        raise NotImplementedError


class Rise(_FromStart):
    """After Metis-RISE: its own right answer where it is unreliable, and the demonstration where it always fails."""

    def choose(self, group: Group) -> Group:
        if not group.solved:
            return self.supplies.demonstrate(group)
        if group.solved == len(group.scored):
            return group
        return replace(group, demonstration=tuple(map(_as_written, max(group.scored, key=_merit).steps)))


class Preferences(_FromStart):
    """A row's own `chosen` and `rejected`; or else the best rollout, or the demonstration, over the worst."""

    def needs_rollouts(self, task: Task) -> bool:
        return _column(task, "rejected") is None

    def choose(self, group: Group) -> Group:
        task, demonstrator = group.task, self.supplies.demonstrator
        if not group.episodes and not self.supplies.runner.damage(task):
            chosen = demonstrator.step(task, text=_column(task, "chosen"))
            return _pair(group, chosen, chosen and demonstrator.step(task, chosen.context, _column(task, "rejected")))
        if group.solved == len(group.scored):
            return group
        best, worst = max(group.scored, key=_merit), min(group.scored, key=_merit)
        given = _column(task, "chosen")
        chosen = (
            _as_written(best.steps[0])
            if best.solved and not given
            else demonstrator.step(task, best.steps[0].context, given)
        )
        return _pair(group, chosen, _as_written(worst.steps[0]))


class FormatPreferences(_FromStart):
    """After SPECS: both sides are right, and only the chosen one is well formed."""

    def choose(self, group: Group) -> Group:
        demonstrator = self.supplies.demonstrator
        chosen = next(iter(self.supplies.demonstrate(group).demonstration), None)
        right = {bool(e.scores["format"]): _as_written(e.steps[0]) for e in group.scored if e.solved}
        if (chosen := right.get(True, chosen)) is None:
            return group
        bare = demonstrator.step(group.task, chosen.context, demonstrator.text(group.task, formatted=False))
        return _pair(group, chosen, right.get(False, bare))


def _column(task: Task, name: str) -> str | None:
    """A response in a row: text, or the last message of a chat."""
    value = task.columns.get(name)
    while isinstance(value, list | dict) and value:
        value = value[-1] if isinstance(value, list) else value.get("content", value.get("value", value.get("text")))
    return str(value).strip() or None if isinstance(value, str | int | float) else None


def _merit(episode: Episode) -> tuple[bool, bool, float]:
    return episode.solved, not episode.cut_off, episode.reward


def _as_written(step: Step) -> Step:
    return Step(step.context, replace(step.action, log_probs=()))


def _pair(group: Group, chosen: Step | None, rejected: Step | None) -> Group:
    return replace(group, demonstration=(chosen,), rejected=rejected) if chosen and rejected else group
