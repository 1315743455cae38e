"""Sources that add demonstrations to RL, for as long as they are needed."""

from collections.abc import Callable
from dataclasses import replace
from statistics import fmean

from mmrl.algorithms import guidance
from mmrl.algorithms.batch import Batch, UpdateStats
from mmrl.algorithms.offline import Demonstrations
from mmrl.algorithms.sampling import Source, Wrapper
from mmrl.errors import MendableError
from mmrl.types import Group, Observation, Task, Text
from mmrl.user_code import finite

HINT = "\nA solution begins like this:\n"


class Scheduled(Wrapper):
    """A constant or decaying SFT weight."""

    def __init__(self, inner: Source) -> None:
        super().__init__(inner)
        self._all_shown = list(self.supplies.shown) == list(self.supplies.tasks)

    def next_groups(self) -> list[Group]:
        supplies, groups = self.supplies, super().next_groups()
        weight = guidance.decay(supplies.stage_step, self.settings.sft_steps) if self.settings.sft == "decay" else 1.0
        if not weight:
            return groups
        if self._all_shown:  # then the step's own prompts serve, at no cost
            return [supplies.demonstrate(group, weight) for group in groups]
        return groups + [supplies.demonstrate(Group(task), weight) for task in supplies.draw_from("shown")]


class Gated(Wrapper):
    """A function of each group, such as AHPO's, says how much its demonstration counts."""

    def __init__(self, inner: Source, gate: Callable[[Group], float]) -> None:
        super().__init__(inner)
        self._gate = gate

    def next_groups(self) -> list[Group]:
        groups = super().next_groups()
        weights = [self._weight(group) if group.scored else 0.0 for group in groups]
        return [self.supplies.demonstrate(g, w) if w else g for g, w in zip(groups, weights, strict=True)]

    def _weight(self, group: Group) -> float:
        if (weight := finite(given := self._gate(group))) is None or weight < 0:
            raise MendableError(
                f"algorithm.sft gave {given!r:.60} for {group.task.name}. It must give a number from 0 up.", "algorithm"
            )
        return weight


class Sasr(Wrapper):
    """After SASR: an SFT warm-up, then SFT steps at a rate that follows their gradient's norm."""

    def next_groups(self) -> list[Group]:
        chance = 1.0
        if self.supplies.stage_step > self.settings.sft_steps:
            chance = guidance.sasr_probability(self.memory.get("norm", 0), self.memory.get("warm_norm", 0))
        imitating = self.supplies.rng().random() < chance
        return Demonstrations(self.supplies).next_groups() if imitating else super().next_groups()

    def observe(self, batch: Batch, stats: UpdateStats) -> None:
        if "sft_loss" in stats.losses and not stats.skipped_updates:
            self.memory["norm"] = fmean(stats.grad_norms)
            if self.supplies.stage_step <= self.settings.sft_steps:
                self.memory["warm_norm"] = self.memory["norm"]


class Ghpo(Wrapper):
    """GHPO: a group that all failed is played again, with more and more of the solution in its prompt."""

    def next_groups(self) -> list[Group]:
        groups = super().next_groups()
        solutions = {
            index: (group.task, steps[0].action.text)
            for index, group in enumerate(groups)
            if _failed(group) and (steps := self.supplies.demonstrate(group).demonstration)
        }
        for share in guidance.HINT_SHARES:
            failed = [index for index in solutions if _failed(groups[index])]
            hinted = [_hinted(*solutions[index], share) for index in failed]
            for index, group in zip(failed, self.supplies.play(hinted), strict=True):
                groups[index] = group
        return groups


def _failed(group: Group) -> bool:
    return bool(group.scored) and all((episode.score or 0) <= 0 for episode in group.scored)


def _hinted(task: Task, solution: str, share: float) -> Task:
    # The solution is in the model's frame already, so its tags must not ask for another conversion.
    hint = guidance.hint(solution, share).replace("</box>", "").replace("</point>", "")
    return replace(task, prompt=Observation((*task.prompt.parts, Text(HINT + hint))))
