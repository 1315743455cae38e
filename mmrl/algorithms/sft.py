"""Learning from demonstrations: alone, or beside RL for as long as they are needed."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from mmrl.algorithms.aggregations import response_mean
from mmrl.algorithms.annotations import Config, SamplingContext
from mmrl.algorithms.batch import LossTerm, Memory, Sampling, UpdateStats
from mmrl.config.needs import needs
from mmrl.config.section import Amount, Positive
from mmrl.errors import MendableError
from mmrl.types import Group, Observation, Task, Text
from mmrl.user_code import finite

HINT, HINT_SHARES = "\nA solution begins like this:\n", (0.25, 0.5, 0.75)


@dataclass(frozen=True)
class Imitation:
    """The negative log-likelihood of demonstrations and of chosen responses."""

    sft_weight: Amount = 1.0
    """The weight of the loss on demonstrations."""

    def terms(self, terms: list[LossTerm], config: Config) -> list[LossTerm]:
        term = LossTerm("sft_loss", lambda tokens: -tokens.log_probs, response_mean, self.sft_weight)
        over_tasks = config.algorithm.needs("matched_demonstrations")
        return [*terms, replace(term, kinds=("demonstration", "chosen"), over_tasks=over_tasks)]

    def conflicts(self, config: Config) -> Iterator[str]:
        if not (config.algorithm.is_rl or self.sft_weight or config.algorithm.provides("pairs")):
            yield "every loss has the weight 0. Raise algorithm.sft_weight."


class Demonstrations:
    """Supervised fine-tuning: each step takes the next demonstrations, and samples nothing."""

    needs, prevents = ("demonstrations",), ("rollouts", "sampling")

    def __call__(self, context: SamplingContext, *, weight: float = 1.0) -> list[Group]:
        return [context.demonstrate(Group(task), weight) for task in context.draw_from("shown")]


class Constant:
    """Adds demonstrations to every step of RL (RL-Co)."""

    needs = ("demonstrations",)

    def weight(self, step: int) -> float:
        return 1.0

    def wrap_sampling(self, sample: Sampling, context: SamplingContext) -> list[Group]:
        groups, weight = sample(), self.weight(context.stage_step)
        if not weight:
            return groups
        if context.shows_every_task:  # then the step's own prompts serve, at no cost
            return [context.demonstrate(group, weight) for group in groups]
        return groups + Demonstrations()(context, weight=weight)


@dataclass(frozen=True)
class Decay(Constant):
    """Adds demonstrations to RL with a weight that falls in a straight line from 1 to 0."""

    sft_steps: Positive = 20
    """The steps over which `decay` reaches zero, or for which `sasr` warms up."""

    def weight(self, step: int) -> float:
        return max(0.0, 1 - (step - 1) / self.sft_steps)


@needs("failed_groups")
def ahpo(group: Group) -> float:
    """Imitates only where fewer than two rollouts succeeded (after MM-HELIX)."""
    return float(group.solved < 2)


def gated(gate: Callable[[Group], float], sample: Sampling, context: SamplingContext) -> list[Group]:
    """The groups, each with its demonstration at the weight that a function such as `ahpo` gives it."""

    def weight(group: Group) -> float:
        if (found := finite(given := gate(group))) is None or found < 0:
            raise MendableError(
                f"algorithm.sft gave {given!r:.60} for {group.task.name}. It must give a number from 0 up.", "algorithm"
            )
        return found

    weighted = [(group, weight(group) if group.scored else 0.0) for group in sample()]
    return [context.demonstrate(group, own) if own else group for group, own in weighted]


@dataclass(frozen=True)
class Sasr:
    """An SFT warm-up, and then SFT steps at a rate that follows their gradient's norm (after SASR)."""

    sft_steps: Positive = 20
    """The steps of the warm-up."""

    needs = ("demonstrations", "synchronous")

    def chance(self, step: int, memory: Memory) -> float:
        """That this step is one of SFT. It is high while their gradient stays large."""
        if step <= self.sft_steps:
            return 1.0
        norm: float = memory.get("norm", 0)
        return norm / (norm + memory.get("warm_norm", 0)) if norm else 0.0

    def wrap_sampling(self, sample: Sampling, context: SamplingContext, memory: Memory) -> list[Group]:
        is_imitating = context.rng().random() < self.chance(context.stage_step, memory)
        return Demonstrations()(context) if is_imitating else sample()

    def observe(self, stats: UpdateStats, context: SamplingContext, memory: Memory) -> None:
        if "sft_loss" in stats.losses and not stats.skipped_updates:
            memory["norm"] = fmean(stats.grad_norms)
            if context.stage_step <= self.sft_steps:
                memory["warm_norm"] = memory["norm"]


class Ghpo:
    """Rolls a group that all failed out again, with more and more of the solution in its prompt (GHPO)."""

    needs = ("demonstrations", "matched_demonstrations", "failed_groups", "single_step", "text")
    prevents = ("failed_groups", "fixed_prompts")

    def wrap_sampling(self, sample: Sampling, context: SamplingContext) -> list[Group]:
        groups = list(sample())
        solutions = {
            index: (group.task, steps[0].action.text)
            for index, group in enumerate(groups)
            if _failed(group) and (steps := context.demonstrate(group).demonstration)
        }
        for share in HINT_SHARES:
            failed = [index for index in solutions if _failed(groups[index])]
            hinted = [_hinted(*solutions[index], share) for index in failed]
            for index, group in zip(failed, context.play(hinted), strict=True):
                groups[index] = group
        return groups

    def imitated(self, tasks: Sequence[Task]) -> list[Task]:
        """Of these tasks, those whose demonstration it may train on. It only hints at them."""
        return []


def _failed(group: Group) -> bool:
    return bool(group.scored) and all((episode.score or 0) <= 0 for episode in group.scored)


def _hinted(task: Task, solution: str, share: float) -> Task:
    # The solution is in the model's frame already, so its tags must not ask for another conversion.
    hint = solution[: round(share * len(solution))].replace("</box>", "").replace("</point>", "")
    return replace(task, prompt=Observation((*task.prompt.parts, Text(HINT + hint))))
