"""Writes a task's demonstration as the tokens that the policy would have sampled."""

import json
from collections.abc import Sequence
from dataclasses import replace

from mmrl.config.schema import Config
from mmrl.data.values import structured
from mmrl.modalities.coordinates import write_shapes
from mmrl.rewards.scoring import Scorer
from mmrl.rollout.player import Player
from mmrl.types import Context, Ending, Episode, Script, Step, Task

# A label shows no reasoning, so a style that wants some gets an empty block.
_STYLES = {
    "think_answer": "<think></think><answer>{}</answer>",
    "think_boxed": "<think></think>\\boxed{{{}}}",
    "answer": "<answer>{}</answer>",
    "boxed": "\\boxed{{{}}}",
}


class Demonstrator:
    def __init__(self, player: Player, scorer: Scorer, config: Config, tasks: Sequence[Task]) -> None:
        self._player, self._encoder, self._scorer = player, player.encoder, scorer
        setting, any_written = (
            config.data.demonstrations,
            any(task.demonstration or task.recording or task.trajectory for task in tasks),
        )
        self.from_labels = setting == "labels" or (setting == "auto" and not any_written)
        self._form = "{}"
        for options in (reward.options for reward in config.rewards if reward.name == "format"):
            self._form = _STYLES[options.get("style", "think_answer")]
            self._form = self._form.removeprefix("<think>") if options.get("think_opened") else self._form

    def has(self, task: Task) -> bool:
        """A live environment's expert takes the place of a label."""
        if task.env == "question":
            return bool(self.text(task))
        written = task.demonstration or task.recording or task.trajectory
        return bool(written) or (self.from_labels and self._player.worlds.offer.has_expert)

    def steps(self, task: Task, context: Context | None = None, seed: int = 0) -> tuple[Step, ...]:
        """The whole demonstration, or nothing. Given the first `context` of the task's rollouts, it shares that."""
        if task.env == "question":
            return (step,) if (step := self.step(task, context)) else ()
        if task.env == "shown":
            return self._player.interface.demonstration(task, seed)
        if not self.has(task):
            return ()
        (episode,) = self.play([task])
        if episode.ending is Ending.LOST:
            return ()
        if self._scorer.main == "success" and episode.ending is not Ending.SUCCESS:
            self._player.warn_once("its demonstration does not succeed. No such one is imitated.", task)
            return ()
        first, *rest = episode.steps
        return (replace(first, context=context) if context and context.key == first.context.key else first, *rest)

    def play(self, tasks: Sequence[Task], quiet: bool = False) -> list[Episode]:
        """For tasks that have an environment."""
        return self._player.follow(tasks, list(map(_script, tasks)), quiet)

    def text(self, task: Task, formatted: bool = True) -> str | None:
        """In the user's pixels. Not `formatted`, it is the bare label."""
        if task.demonstration and formatted:
            return task.demonstration
        if task.answer is None or (formatted and not self.from_labels):
            return None
        label = self._scorer.right_answer(task)
        label = write_shapes(label, self._encoder.shape_syntax) if task.spatial else label
        return self._form.format(label) if formatted else label

    def step(self, task: Task, context: Context | None = None, text: str | None = None) -> Step | None:
        """The demonstration of a question, or else `text`."""
        if not (text := text or self.text(task)):
            return None
        context = context or self._encoder.task_context(task)
        return Step(context, self._encoder.write(self._encoder.to_model(context, text, task.spatial)))


def _script(task: Task) -> Script | None:
    """A list of actions, or one a line."""
    if task.recording or not task.demonstration:
        return None
    if isinstance(listed := structured(task.demonstration), list) and listed:
        return [action if isinstance(action, str) else json.dumps(action) for action in listed]
    return [line.strip() for line in task.demonstration.splitlines() if line.strip()]
