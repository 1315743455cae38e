"""What the parts of an algorithm are given to draw tasks, roll them out and score them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Protocol

import numpy as np
import torch

from mmrl.algorithms.batch import Sample
from mmrl.config.schema import Config
from mmrl.data.augment import augmented
from mmrl.data.order import Mixture
from mmrl.deadlines import paused
from mmrl.models.policy import Policy
from mmrl.models.token_scores import TokenScores
from mmrl.rollout.demonstrator import Demonstrator
from mmrl.rollout.runner import PerTask, RolloutRunner, held_by
from mmrl.rollout.stream import RolloutStream
from mmrl.seeds import derive_seed, generator
from mmrl.types import Action, Group, Step, Task


class Learner(Protocol):
    """The members of the stage's learner that parts use."""

    policy: Policy
    reference: dict[str, torch.Tensor]

    def score(self, samples: Sequence[Sample]) -> dict[Sample, TokenScores]: ...
    def score_as_reference(self, samples: Sequence[Sample]) -> dict[Sample, TokenScores]: ...


@dataclass
class SamplingContext:
    """A stage's tasks, rollout runner and learner, as its parts use them.

    A part is given this as `context`. Of it, `tasks`, `step`, `draw`, `play` and `rng` are public.
    """

    config: Config
    tasks: Sequence[Task]
    shown: Sequence[Task]  # those that have a demonstration
    orders: dict[str, Mixture]
    runner: RolloutRunner
    demonstrator: Demonstrator
    learner: Learner
    total_steps: int
    last_step: int  # of the stage, counted as the run's are
    step: int = 0  # of the run
    stage_step: int = 0  # of the stage
    rolled_out: list[Group] = field(default_factory=list)  # in this step, whether or not they are trained on
    max_steps: int = 0  # a limit on episodes' steps below their own, or 0 for none
    _calls: int = 0
    _resumed: list[Task] = field(default_factory=list)  # those that a stop left unfinished

    def begin(self, step: int, stage_step: int) -> None:
        self.step, self.stage_step, self.rolled_out, self._calls = step, stage_step, [], 0

    def draw(self, count: int | None = None) -> list[Task]:
        """The next tasks, by default a step's worth."""
        return self.draw_from("tasks", count)

    def draw_from(self, order: str, count: int | None = None) -> list[Task]:
        return self.augment(self.orders[order].draw(self.config.rollout.prompts_per_step if count is None else count))

    @paused()
    def augment(self, tasks: Sequence[Task]) -> list[Task]:
        changes = self.config.data.augment
        return [augmented(task, changes, self._seed()) for task in tasks] if changes else list(tasks)

    @paused()
    def play(
        self, tasks: Sequence[Task], group_size: PerTask | None = None, max_steps: PerTask | None = None
    ) -> list[Group]:
        """A scored group for each task. By default, the recipe says how many episodes it has, and how long they are."""
        sizes = self.config.rollout.group_size if group_size is None else group_size
        limits = self.step_limits(tasks) if max_steps is None else max_steps
        groups = self.runner.run(tasks, sizes, self._seed(), self.step / self.total_steps, limits)
        self.rolled_out += groups
        return list(groups)

    def step_limits(self, tasks: Sequence[Task]) -> list[int]:
        return [min(self.max_steps or task.max_steps, task.max_steps) for task in tasks]

    @paused()
    def play_next(self) -> list[Group]:
        """A step's worth of the next tasks. With `rollout.staleness`, of those that are first to finish."""
        rollout, stream = self.config.rollout, self._stream
        if stream is None:
            return self.play(self.draw())
        wanted = (1 + min(rollout.staleness, self.last_step - self.step)) * rollout.prompts_per_step
        tasks, self._resumed = self._resumed, []
        if (missing := wanted - len(stream.unfinished) - len(tasks)) > 0:
            tasks += self.draw(missing)
        stream.begin(self.learner.policy.version, tasks, rollout.group_size, self.step_limits(tasks), self._seed())
        groups = stream.take(rollout.prompts_per_step, self.step / self.total_steps)
        self.rolled_out += groups
        return groups

    def state(self) -> dict[str, Any]:
        unfinished = [*self._resumed, *(self._stream.unfinished.values() if self._stream else ())]
        orders = {name: order.state() for name, order in self.orders.items()}
        return {"orders": orders, "unfinished": [(task.id, task.seed) for task in unfinished]}

    def load(self, state: Mapping[str, Any]) -> None:
        for name, order in self.orders.items():
            order.load(state["orders"][name])
        self._resumed = [self.revive(*task) for task in state["unfinished"] if task[0] in self.by_id]

    def revive(self, name: str, seed: int) -> Task:
        """The task of this id, as it was drawn."""
        return augmented(self.by_id[name], self.config.data.augment, seed)

    @cached_property
    def _stream(self) -> RolloutStream | None:
        return RolloutStream(self.runner, self.config.rollout.staleness) if self.config.rollout.staleness else None

    @paused()
    def demonstrate(self, group: Group, weight: float = 1.0) -> Group:
        """The group with its task's demonstration, if it has one."""
        task, context = group.task, group.scored[0].steps[0].context if group.scored else None

        def write() -> tuple[Step, ...]:
            seed = derive_seed(self.step, task.id)
            return () if self.runner.damage(task) else self.demonstrator.steps(task, context, seed)

        # What an environment or a tool shows may differ from one rank to the next.
        has_turns = task.has_env or bool(task.tools)
        steps = self.runner.ranks.first(write, [*held_by([task]), *filter(None, [context])]) if has_turns else write()
        return replace(group, demonstration=steps, sft_weight=weight)

    @cached_property
    def shows_every_task(self) -> bool:
        return list(self.shown) == list(self.tasks)

    def log_probs(self, groups: Sequence[Group], as_reference: bool = False) -> dict[Action, list[float]]:
        """The log-probs of each action's tokens, by the policy as it is now or by the reference."""
        samples = [Sample(group.task, step) for group in groups for episode in group.scored for step in episode.steps]
        scores = self.learner.score_as_reference(samples) if as_reference else self.learner.score(samples)
        return {sample.step.action: found.log_probs.tolist() for sample, found in scores.items()}

    def values(self, samples: Sequence[Sample]) -> list[float]:
        """The critic's value of each sample's context."""
        scores = self.learner.score(samples).values()
        return torch.stack([found.values[0] for found in scores if found.values is not None]).tolist()

    def rng(self) -> np.random.Generator:
        """A new generator, which is the same on every rank and after resuming."""
        return generator(self._seed())

    @cached_property
    def by_id(self) -> dict[str, Task]:
        return {task.id: task for task in self.tasks}

    def _seed(self) -> int:
        """A new one at each call, which depends only on the step and on the calls before it in that step."""
        self._calls += 1
        return derive_seed(self.config.run.seed, "rollout", self.step, *([self._calls] if self._calls > 1 else []))
