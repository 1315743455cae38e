"""A run is a list of stages, and each stage is the recipe with some keys changed."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from mmrl.config.algorithm import PARTS
from mmrl.config.data import OWNED, merged
from mmrl.config.prompt_files import JINJA_SUFFIXES
from mmrl.config.recipes import build_config, overridden
from mmrl.config.schema import Config
from mmrl.config.tasks import RECIPE_KEYS, TaskSettings
from mmrl.errors import InputError, suggest

_RATES = ("learning_rate", *(f"{part}_learning_rate" for part in ("connector", "tower", "head", "value")))
_OPTIMISER = (*_RATES, "schedule", "warmup_steps", "weight_decay", "max_grad_norm", "minibatches", "update_epochs")
CHANGEABLE = (
    "algorithm.",
    *("data.augment", "env.", "tools.", "rewards", *RECIPE_KEYS.values()),
    *(f"rollout.{key}" for key in ("prompts_per_step", "group_size", "temperature", "top_p")),
    *(f"train.{key}" for key in _OPTIMISER),
)


@dataclass(frozen=True)
class Plan:
    number: int  # counted from 1, as steps are
    first_step: int
    steps: int | None  # None: to the end of the run
    only: Mapping[str, Any]
    config: Config


def plan_stages(config: Config) -> list[Plan]:
    """Boundaries are counted in steps from the start, so that extending a run moves none."""
    plans, first_step = [], 1
    for number, stage in enumerate(config.stages, start=1):
        try:
            if (stage.steps is None) != (number == len(config.stages)):
                raise InputError("give `steps` for each stage but the last, which runs until train.steps.")
            own = _with_sources(_changed(config, stage.settings), stage.sources)
            for reason in _conflicts(own, config):
                raise InputError(reason)
        except InputError as error:
            raise InputError(f"Stage {number}: {error}" if len(config.stages) > 1 else str(error)) from None
        plans.append(Plan(number, first_step, stage.steps, stage.only, own))
        first_step += stage.steps or 0
    return plans


def own_parts(config: Config) -> list[str]:
    """The parts that any stage names as `file.py:function`."""
    names = (getattr(plan.config.algorithm, part) for plan in plan_stages(config) for part in PARTS)
    return sorted({name for name in names if ":" in name})


def refuse_idle_settings(config: Config) -> None:
    """Raises `InputError` for a setting that could never act.

    `plan_stages` lets these pass, since a run that was trained with one must still open and resume.
    """
    for plan in plan_stages(config):
        for reason in _idle_settings(plan.config):
            raise InputError(f"Stage {plan.number}: {reason}" if len(config.stages) > 1 else reason)
    is_weighted = any(source.weight for source in config.data.sources("train"))
    if is_weighted and all(plan.config.algorithm.sampling in ("spo", "dump") for plan in plan_stages(config)):
        raise InputError("Sampling spo and dump choose tasks by their results. Remove each `weight` from data.train.")


def _idle_settings(config: Config) -> Iterator[str]:
    algorithm = config.algorithm
    if (idle := algorithm.off_policy_settings) and config.updates == (1, 1) and not algorithm.replays:
        key = "train.minibatches" if config.rollout.prompts_per_step > 1 else "train.update_epochs"
        yield (
            f"{' and '.join(idle)} would do nothing with one update a step, where every ratio is 1. "
            f"Set {key}=2, or train without that."
        )
    if algorithm.correction_cap and config.correction[0] == "none":
        yield "algorithm.correction_cap would do nothing, as no correction is made. Set algorithm.correction=truncated."


def needs_critic(config: Config) -> bool:
    return any(_changed(config, stage.settings).algorithm.advantage == "gae" for stage in config.stages)


def _changed(config: Config, settings: Mapping[str, Any]) -> Config:
    for key in settings:
        if not key.startswith(CHANGEABLE):
            raise InputError(f"{key} cannot change between stages. These can: {', '.join(CHANGEABLE)}.")
    values = config.flat()
    if "algorithm.name" in settings:  # the parts chosen for the recipe's own preset may not suit this one
        values = {key: value for key, value in values.items() if not key.startswith("algorithm.")}
    changed = build_config(overridden(values, settings)) if settings else config
    if changed.task_settings() != config.task_settings() and changed.source_settings() == config.source_settings():
        raise InputError("every source has its own value of what it changes. Change theirs, under `sources`.")
    return changed


def _with_sources(config: Config, changes: Mapping[str, Mapping[str, Any]]) -> Config:
    sources = config.data.written("train")
    for name, keys in changes.items():
        if name not in (titles := [source.title for source in sources]):
            raise InputError(f"sources: no training source is named {name}. {suggest(name, titles)}")
        for key in keys.keys() - OWNED - RECIPE_KEYS.keys():
            raise InputError(f"sources: {key} cannot change. These can: {', '.join(sorted({*OWNED, *RECIPE_KEYS}))}.")
    changed = [merged(source.model_dump(), changes.get(source.title, {})) for source in sources]
    return build_config(config.flat() | {"data.train": changed}) if changes else config


def all_settings(config: Config) -> list[TaskSettings]:
    """Those of every source, in the recipe itself and in each of its stages."""
    configs = [config, *(plan.config for plan in plan_stages(config))]
    return list({repr(settings): settings for own in configs for settings in own.source_settings()}.values())


def _conflicts(config: Config, run: Config) -> Iterator[str]:
    algorithm, rollout = config.algorithm, config.rollout
    compares = algorithm.compares_within_groups or algorithm.sampling in ("dynamic", "ada", "knapsack", "preferences")
    if rollout.group_size == 1 and compares:
        yield f"rollout.group_size is 1, and {algorithm.name} compares a task's rollouts. Raise it, or use spo."
    if algorithm.advantage in ("reinforce_pp", "spo", "gae") and rollout.group_size * rollout.prompts_per_step == 1:
        yield f"The advantage {algorithm.advantage} compares a step's rollouts. Raise rollout.prompts_per_step."
    if algorithm.advantage == "gae" and config.env.max_steps == 1:
        yield "With env.max_steps at 1, every miss is a time-out, from which gae learns nothing. Raise it, or use grpo."
    longest = max(config.source_settings(), key=lambda settings: settings.max_steps)
    if max(algorithm.horizons, default=0) > longest.max_steps:
        limit = "tools.max_calls and the answer" if longest.tools.use else "env.max_steps"
        yield f"algorithm.horizons goes past {limit} ({longest.max_steps}), which evaluation uses. Raise that."
    if algorithm.sampling == "format_preferences" and any(
        all(reward.name != "format" for reward in own.rewards) for own in config.source_settings()
    ):
        yield "specs teaches the form that the reward `format` asks for. Add that to `rewards`."
    if rollout.group_size == 1 and algorithm.success_range != [0, 1]:
        yield "algorithm.success_range looks at a group's rollouts, and rollout.group_size is 1. Raise it."
    if rollout.staleness and algorithm.is_rl:
        if algorithm.sampling not in ("fresh", "dynamic", "ada"):
            yield f"rollout.staleness starts tasks early, and sampling {algorithm.sampling} chooses them step by step."
        if config.eval.every and (rollout.temperature, rollout.top_p) != (run.rollout.temperature, run.rollout.top_p):
            yield (
                "with rollout.staleness, evaluations share the sampler with episodes that go on. Set "
                "rollout.temperature and rollout.top_p for the whole run and not for a stage, or set eval.every=0."
            )
        if algorithm.sft == "sasr":
            yield "sasr's steps of SFT would let waiting episodes grow older than rollout.staleness. Unset one of them."
    if algorithm.correction_cap and algorithm.correction == "none":
        yield "algorithm.correction_cap does nothing while no correction is made. Set algorithm.correction."
    if config.robot.head:
        yield from _robot_conflicts(config)


def acting_conflicts(config: Config) -> list[str]:
    """Settings that a robot's policy would ignore, in training and in evaluation alike."""
    sources = config.source_settings()
    templates = [own.prompt_template or "" for own in sources]
    for_text = {
        "rollout.top_p": config.rollout.top_p < 1,
        "env.marks": any(own.env.marks for own in sources),
        "data.system_prompt": any(own.system_prompt for own in sources),
        "data.prompt_template, with {prompt} or as a Jinja file,": any(
            "{prompt}" in own or own.endswith(JINJA_SUFFIXES) for own in templates
        ),
    }
    return _only_for_text(for_text) if config.robot.head else []


def _only_for_text(is_set: Mapping[str, object]) -> list[str]:
    return [f"{key} is for a policy that writes text. Unset it." for key in is_set if is_set[key]]


def _robot_conflicts(config: Config) -> Iterator[str]:
    algorithm = config.algorithm
    for_text = {
        "algorithm.care": algorithm.care,
        "algorithm rise": algorithm.sampling == "rise",
        f"algorithm.sft={algorithm.sft}": algorithm.sft not in ("none", "constant", "decay", "sasr"),
    }
    yield from acting_conflicts(config) + _only_for_text(for_text)
    if algorithm.entropy and config.robot.head == "flow_sde" and not config.robot.residual:
        yield "algorithm.entropy does nothing with flow_sde, whose noise is fixed. Set robot.noise."
    if config.robot.residual and algorithm.is_rl and (algorithm.sft != "none" or config.train.weight_decay):
        yield "robot.residual keeps the policy frozen in RL, and algorithm.sft or train.weight_decay would change it."
