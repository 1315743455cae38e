"""The stages of a run. Each has an algorithm and an optimiser of its own."""

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

from mmrl.algorithms.algorithm import Algorithm
from mmrl.algorithms.batch import Batch, UpdateStats
from mmrl.algorithms.hints import hint_of
from mmrl.algorithms.sampling import SamplingContext, Teacher
from mmrl.config.algorithm_conflicts import unmet
from mmrl.config.schema import Config
from mmrl.config.stages import Plan, plan_stages
from mmrl.data.loading import Splits
from mmrl.data.order import Mixture
from mmrl.errors import InputError
from mmrl.log import log
from mmrl.models.device import wait_for
from mmrl.models.policy import Policy
from mmrl.rewards.judging.reward import JUDGE
from mmrl.rollout.demonstrator import Demonstrator
from mmrl.rollout.runner import RolloutRunner
from mmrl.runs.checkpoints import Checkpoint
from mmrl.runs.first_release import named_memories
from mmrl.seeds import derive_seed
from mmrl.training.backends.base import Backend
from mmrl.training.learner import Learner
from mmrl.training.loss_scaling import LossScale
from mmrl.training.metrics import Metrics, logged_metrics, step_metrics
from mmrl.types import Group, Task


class Stage:
    """A running stage, whose methods are the steps of the training loop: sample, prepare, update and observe."""

    def __init__(self, plan: Plan, context: SamplingContext, learner: Learner) -> None:
        self.plan, self._context, self._learner = plan, context, learner
        self._algorithm = Algorithm(plan.config, context)
        self.seconds: dict[str, float] = {}  # of the latest step, by the metric of each phase

    @property
    def rolled_out(self) -> list[Group]:
        return self._context.rolled_out

    def next_groups(self, step: int) -> list[Group]:
        runner = self._context.runner
        self.seconds = {"sampling_seconds": 0.0, "reward_seconds": 0.0, "update_seconds": 0.0}
        runner.reward_seconds = 0.0
        with self._timing("sampling_seconds"):
            self._context.begin(step, step - self.plan.first_step + 1)
            self._learner.policy.sample_with(self.plan.config.rollout)
            groups = self._algorithm.next_groups()
            # Each rank scores its own groups, and all wait for the slowest.
            self.seconds["reward_seconds"] = max(runner.ranks.gather(runner.reward_seconds))
        self.seconds["sampling_seconds"] -= self.seconds["reward_seconds"]
        return groups

    def prepare(self, groups: Sequence[Group]) -> Batch:
        with self._timing("update_seconds"):
            self._context.runner.sampler.sleep()  # a critic's passes come before the update
            return self._algorithm.prepare(groups)

    def update(self, batch: Batch) -> UpdateStats:
        with self._timing("update_seconds"):
            self._context.runner.sampler.sleep()  # which an advantage may have woken
            return self._learner.update(batch, self._context.stage_step)

    def observe(self, batch: Batch, stats: UpdateStats) -> Metrics:
        """Shows the step's metrics to the algorithm's parts, and returns them with what those have logged."""
        metrics = step_metrics(self.rolled_out, stats)
        self._algorithm.observe(batch, stats, dict(metrics))
        return metrics | logged_metrics(stats)

    @contextmanager
    def _timing(self, metric: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        wait_for(self._learner.policy.device)
        self.seconds[metric] += time.perf_counter() - started

    def state(self) -> dict[str, Any]:
        """A copy of what a checkpoint must hold beside tensors, which later steps leave alone."""
        state = {**self._context.state(), "memory": self._algorithm.state()}
        return state | ({"loss_scale": asdict(scale)} if (scale := self._learner.loss_scale) else {})

    def checkpoint(self, state: Mapping[str, Any]) -> Checkpoint:
        """A checkpoint whose tensors are gathered as it is saved, which must be before the next update."""
        learner, policy = self._learner, self._learner.policy
        return Checkpoint(policy.gathered(), learner.backend.state(), policy.gathered(learner.reference), state)

    def restore(self, checkpoint: Checkpoint) -> None:
        learner, state = self._learner, checkpoint.state
        if learner.reference:
            learner.policy.load_snapshot(learner.reference, checkpoint.reference)
        learner.policy.load_weights(checkpoint.weights)
        learner.backend.load_state(checkpoint.optimizer)
        if learner.loss_scale and "loss_scale" in state:  # the run may have had another dtype
            learner.loss_scale = LossScale(**state["loss_scale"])
        self._context.load(state)
        self._algorithm.memory |= state.get("memory") or named_memories(state["sources"], self.plan.config)


class Schedule:
    """Gives each step its `Stage`, and builds a stage's learner and task order as it begins."""

    def __init__(
        self,
        config: Config,
        splits: Splits,
        backend: Backend,
        runner: RolloutRunner,
        total_steps: int,
        teachers: Mapping[str, Teacher],
    ) -> None:
        self._teachers = teachers
        self._plans, self._splits, self._total_steps = plan_stages(config), splits, total_steps
        self._backend, self._policy, self._runner = backend, backend.policy, runner
        self._demonstrator = Demonstrator(runner, config.data.demonstrations, splits.trained)
        self._stage: Stage | None = None

    def current(self, step: int) -> Stage:
        plan = next(plan for plan in reversed(self._plans) if plan.first_step <= step)
        if self._stage is None or self._stage.plan is not plan:
            place = f"Stage {plan.number} of {len(self._plans)}, " if len(self._plans) > 1 else ""
            self._policy.sample_with(plan.config.rollout)
            log.info(place + _describe(plan.config, self._policy))
            self._runner.sampler.sleep()  # the stage's reference is made while the last one's is still held
            self._stage = self._start(plan)
        return self._stage

    def _start(self, plan: Plan) -> Stage:
        splits = self._splits.in_stage(plan.number)
        tasks, shown = stage_tasks(plan, splits, self._demonstrator)
        aside = _set_aside(tasks) if plan.config.algorithm.needs("set_aside") else {}
        tasks, shown = ([task for task in own if task.id not in aside] for own in (tasks, shown))
        pools = {"tasks": _weighted(splits, tasks), "shown": _weighted(splits, shown)}
        pools |= {"set aside": [(1.0, list(aside.values()))]} if aside else {}
        if plan.config.algorithm.needs("sources"):
            names = {task.source for task in tasks}
            pools |= {
                f"source {name}": [(1.0, [task for task in tasks if task.source == name])] for name in sorted(names)
            }
        seed = (plan.config.run.seed, *([plan.number] if plan.number > 1 else []))
        orders = {name: Mixture(own, *seed, *([] if name == "tasks" else [name])) for name, own in pools.items()}
        steps = plan.steps or self._total_steps - plan.first_step + 1
        learner = Learner(self._policy, plan.config, steps, self._backend)
        ends = self._total_steps, min(self._total_steps, plan.first_step + steps - 1)
        parts = self._runner, self._demonstrator, learner
        context = SamplingContext(plan.config, tasks, shown, orders, *parts, *ends, self._teachers, aside.keys())
        return Stage(plan, context, learner)


def _set_aside(tasks: Sequence[Task]) -> dict[str, Task]:
    """A tenth of the tasks by their ids, in whole units."""
    units = sorted({task.unit or task.id for task in tasks}, key=lambda unit: derive_seed("set aside", unit))
    chosen = set(units[: max(1, len(units) // 10)])
    return {task.id: task for task in tasks if (task.unit or task.id) in chosen}


def _describe(config: Config, policy: Policy) -> str:
    own = [f"{part.key} {part.name.rpartition(':')[2]}" for part in config.algorithm.parts.values() if part.is_own]
    name, rollout = " with ".join([config.algorithm.name, *own]), config.rollout
    if not config.algorithm.samples:
        return f"{name}: {rollout.prompts_per_step} demonstrations a step."
    count = 1 if config.algorithm.provides("q_values") else math.prod(config.updates)  # a replay's number varies
    updates = f" and {count} updates" if count > 1 else ""
    size = f"{rollout.prompts_per_step} tasks x {rollout.group_size} rollouts{updates}"
    length = f", up to {config.limits.max_new_tokens} tokens" if config.writes_text else ""
    return f"{name}: {size} a step, sampled {policy.sampling_description}{length}."


def stage_tasks(plan: Plan, splits: Splits, demonstrator: Demonstrator) -> tuple[list[Task], list[Task]]:
    """The tasks that a stage rolls out, and those whose demonstrations it may draw."""
    algorithm, where, splits = plan.config.algorithm, f"Stage {plan.number}", splits.in_stage(plan.number)
    if not any(_is_selected(task, plan.only) for task in splits.train):
        raise InputError(f"{where}: no training task has {dict(plan.only)}. Correct `only`.")
    if not (tasks := [task for task in splits.drawn if _is_selected(task, plan.only)]):
        raise InputError(f"{where}: all of its tasks are in sources whose weight is 0. Raise one.")
    if algorithm.samples and any(task.trajectory for task in tasks):
        raise InputError(
            f"{where}: data.train holds demonstrations, which cannot be rolled out. Set algorithm=sft, or name them in "
            "data.demonstrations and set env."
        )
    unlabelled = [task for task in tasks if not task.settings.is_rewarded]
    if unlabelled and not algorithm.provides("teaching"):
        remedy = "Label it, leave it out with `only`, or distil in this stage too."
        raise InputError(f"{where} learns from rewards or labels alone, and {unlabelled[0].name} has none. {remedy}")
    in_env = any(task.has_env or task.trajectory for task in tasks)
    single = all(task.is_single_step for task in tasks)
    these = f"these tasks {'are in an environment' if in_env else 'have tools'}. Train without it."
    if plan.config.data.augment and in_env and not single:
        raise InputError(f"{where}: data.augment is for questions of one step, and {these}")
    lacking = {
        "single_step": not single and these,
        "several_steps": single and "a question has only one. Train without it.",
        "sources": len({task.source for task in tasks}) < 2 and "the rows have one. Give them a `source`.",
        "labels": all(task.answer is None for task in tasks) and "no row has an `answer`.",
        "images": not (in_env or any(task.media for task in tasks)) and "no row has one.",
        "rewards": unlabelled and f"{unlabelled[0].name} has no label. Label it, or leave it out with `only`.",
        "separate_scores": any(map(_is_ranked, tasks)) and "a judge of `pairs` ranks them. Give it another `grading`.",
        "set_aside": len({task.unit or task.id for task in tasks}) < 2 and "all rows share one image or group.",
    }
    if algorithm.needs("hints") and not any(map(hint_of, tasks)):
        lacking["hints"] = "no row has the column `hint`. Add it, or show demonstrations with algorithm.sft=egsr."
    if algorithm.needs("variants") and len({task.group or task.id for task in tasks}) == len(tasks):
        lacking["variants"] = "no two rows are of one problem. Name the column that says so in data.group_by."
    if algorithm.needs("open_thought") and not all(map(demonstrator.opens_thought, tasks)):
        lacking["open_thought"] = "some of these do not. Use a thinking model, or set 'data.reply_start=<think>'."
    for task in [t for t in tasks if not demonstrator.can_label(t)][:1] if algorithm.needs("expert") else ():
        method = "`expert_slot`, or unset env.batch" if (task.settings.env.batch or 1) > 1 else "`expert`"
        lacking["expert"] = f"{task.name} has none. Give it an environment with the method {method}."
    for reason in unmet(algorithm.parts.values(), lacking):
        raise InputError(f"{where}: {reason}")
    if not algorithm.needs("demonstrations"):
        return tasks, []
    shown = [task for task in tasks if demonstrator.has(task)]
    if not algorithm.needs("matched_demonstrations"):
        shown += [task for task in splits.imitated if _is_selected(task, plan.only)]
    if not shown:
        remedy = "give the environment an `expert`" if in_env else "set data.demonstrations to `labels`"
        remedy = "label the rows" if len(unlabelled) == len(tasks) else remedy
        raise InputError(
            f"{where} needs demonstrations, and none of its tasks has one. Add a `demonstration` column, name a file "
            f"in data.demonstrations, or {remedy}. For RL alone, set 'stages=[{{}}]' algorithm.sft=none."
        )
    return tasks, shown


def _is_ranked(task: Task) -> bool:
    return any(own.name == JUDGE and own.options.get("grading") == "pairs" for own in task.settings.rewards)


def _is_selected(task: Task, only: Mapping[str, Any]) -> bool:
    columns = {**task.columns, "source": task.source}
    return all(
        str(columns.get(name)) in map(str, wanted if isinstance(wanted, list) else [wanted])
        for name, wanted in only.items()
    )


def _weighted(splits: Splits, tasks: Sequence[Task]) -> list[tuple[float, Sequence[Task]]]:
    kept = set(tasks)
    pools = [(weight, [task for task in own if task in kept]) for weight, own in splits.weights]
    extra = [task for task in splits.imitated if task in kept]
    return [(weight, own) for weight, own in [*pools, (1.0, extra)] if own] if splits.weights else [(1.0, tasks)]
