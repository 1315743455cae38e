"""Writes a task's demonstration as the tokens that the policy would have sampled."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import islice

from mmrl.config.schema import Config
from mmrl.data.labels import demonstrated_turns
from mmrl.errors import InputError, suggest
from mmrl.rewards.parsing.span import STYLES
from mmrl.rewards.scoring import Scorer
from mmrl.rewards.tool_use import evidence_of
from mmrl.rollout.player import Player
from mmrl.syntax.coordinates import write_shapes
from mmrl.types import Command, Context, Ending, Episode, Script, Step, Task
from mmrl.values import as_text, structured

# A label has no reasoning, so it is never given a thought of its own.
_FORMS = {"answer": "<answer>{}</answer>", "boxed": "\\boxed{{{}}}"}


class Demonstrator:
    """Makes the steps that SFT imitates, from demonstrations, labels or an environment's expert."""

    def __init__(self, player: Player, scorer: Scorer, config: Config, tasks: Sequence[Task]) -> None:
        self._player, self._renderer, self._scorer = player, player.renderer, scorer
        setting = config.data.demonstrations
        self.from_labels = setting == "labels" or (setting == "auto" and not any(map(_brings_its_own, tasks)))
        self._form = "{}"
        for options in (reward.options for reward in config.rewards if reward.name == "format"):
            if (style := str(options.get("style", "think_answer"))) not in STYLES:
                raise InputError(f"rewards: there is no format style {style}. {suggest(style, STYLES)}")
            self._form = _FORMS[style.removeprefix("think_")]

    def has(self, task: Task) -> bool:
        """A live environment's expert takes the place of a label."""
        if task.env == "question":
            return bool(self.text(task))
        return _brings_its_own(task) or (self.from_labels and self._player.envs.spec.has_expert)

    def steps(self, task: Task, context: Context | None = None, seed: int = 0) -> tuple[Step, ...]:
        """The whole demonstration, or nothing. Given the first `context` of the task's rollouts, it shares that."""
        if task.is_single_step:
            return (step,) if (step := self.step(task, context)) else ()
        if task.env == "shown":
            return self._player.interface.demonstration(task, seed)
        if not self.has(task):
            return ()
        (episode,) = self.play([task])
        if episode.ending is Ending.LOST:
            return ()
        if (self._scorer.main == "success" and episode.ending is not Ending.SUCCESS) or has_bad_calls(episode):
            self._player.warn_once("its demonstration does not succeed. No such one is imitated.", task)
            return ()
        first = episode.steps[0].context
        return _rooted(episode.steps, context) if context and context.key == first.key else tuple(episode.steps)

    def play(self, tasks: Sequence[Task], quiet: bool = False) -> list[Episode]:
        """For tasks that have an environment or tools."""
        scripts = [[*_calls(task), self.text(task) or ""] if task.tools else _script(task) for task in tasks]
        return self._player.follow(tasks, scripts, quiet)

    def text(self, task: Task, formatted: bool = True) -> str | None:
        """The answer, after any calls, in the user's pixels. Not `formatted`, it is the bare label."""
        if task.demonstration and formatted:
            return demonstrated_turns(task.demonstration)[-1]
        if task.answer is None or (formatted and not self.from_labels):
            return None
        label = self._scorer.right_answer(task)
        form = self._form if formatted else "{}"
        return form.format(write_shapes(label, self._renderer.shape_syntax, form != "{}") if task.spatial else label)

    def step(self, task: Task, context: Context | None = None, text: str | None = None) -> Step | None:
        """The demonstration of a question, or else `text`."""
        if not (text := text or self.text(task)):
            return None
        context = context or self._renderer.task_context(task)
        return Step(context, self._renderer.write(self._renderer.to_model(context, text, task.spatial), context))


def _brings_its_own(task: Task) -> bool:
    return bool(task.demonstration or task.recording or task.trajectory)


def _listed(task: Task) -> list[str]:
    """The items of a demonstration that is a list, and else none."""
    listed = structured(task.demonstration)
    return list(map(as_text, listed)) if isinstance(listed, list) else []


def _script(task: Task) -> Script | None:
    """A list of actions, or one a line."""
    if task.recording or not task.demonstration:
        return None
    return _listed(task) or [line.strip() for line in task.demonstration.splitlines() if line.strip()]


def _calls(task: Task) -> Sequence[str | Command]:
    """Those of the demonstration. A row with only a label looks at its `evidence`, if a tool can."""
    if task.demonstration or not (evidence := evidence_of(task)):
        return demonstrated_turns(task.demonstration)[:-1]
    able = ((tool.name, name) for tool in task.tools for name in tool.arguments_for(evidence))
    return [Command(tool, {argument: list(evidence)}) for tool, argument in islice(able, 1)]


def has_bad_calls(episode: Episode) -> bool:
    return bool(episode.task.tools) and (episode.timed_out or any(step.invalid for step in episode.steps))


def _rooted(steps: Sequence[Step], first: Context) -> tuple[Step, ...]:
    """With an equal first context in the place of their own."""
    contexts: dict[Context | None, Context] = {steps[0].context: first}
    for context in (step.context for step in steps[1:]):
        contexts[context] = replace(context, earlier=contexts.get(context.earlier, context.earlier))
    return tuple(replace(step, context=contexts[step.context]) for step in steps)
