"""Calling conventions of reward functions: mmrl's own, and those of TRL, verl and EasyR1.

Other trainers' rewards are given the text as the model wrote it, with no coordinates converted, and the label as
its row has it.
"""

import copy
import inspect
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

from mmrl.errors import InputError, suggest
from mmrl.modalities.image import load_image
from mmrl.types import Episode, Task

BATCHED = "_mmrl_batched"  # the attribute that `@mmrl.reward(batched=True)` sets
_OWN_NAMES = {"response", "responses", "episode", "episodes"}  # under which mmrl gives the response
_RESPONSE_NAME = re.compile(r"pred|completion|output|generat|hypothesis|candidate|(?:model|student)_|respon")
_LABEL_NAME = re.compile(
    r"(?:ground_?truth|truth|gt|gold|label|target|reference|ref|solution|answer|expected)s?(?:_\w+)?"
)


class Convention:
    """Calls a reward as mmrl does, with arguments by name. A batched one gets lists, under singular or plural names."""

    def __init__(self, name: str, function: Callable[..., Any], options: Mapping[str, Any], built_in: bool) -> None:
        self._name, self._function, self._options, self._built_in = name, function, options, built_in
        parameters = inspect.signature(function).parameters.values()
        named = [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
        self._takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters)
        self._names = [p.name for p in named]
        self._required = [p.name for p in named if p.default is p.empty]
        self._pictures = [name for name in ("image", "images") if name in self._names and name not in options]
        for option in options:
            if option not in self._names and not self._takes_all:
                raise InputError(f"The reward {name} has no option {option}. {suggest(option, self._names)}")

    @property
    def batched(self) -> bool:
        return getattr(self._function, BATCHED, False) or "responses" in self._names

    @property
    def reads_tokens(self) -> bool:
        return self._takes_all or not {"episode", "episodes", "completion_ids"}.isdisjoint(self._names)

    def alternative(self) -> "Convention | None":
        """Another way to call the function, to try if this one fails on every response."""
        return None

    def check(self, task: Task) -> None:
        """Raises `InputError` if the function asks for something that this row does not have."""
        available = self._arguments([Episode.written(task, "")], None)
        for name in self._required:
            if name not in (*available, *self._pictures):
                raise InputError(
                    f"the reward {self._name} asks for `{name}`, which this row does not have. "
                    f"{suggest(name, available)}"
                )

    def call(self, episodes: Sequence[Episode], progress: float | None) -> Any:
        arguments = self._arguments(episodes, progress) | self._decoded(episodes)
        if not self._takes_all:
            arguments = {name: arguments[name] for name in self._names if name in arguments}
        return self._function(**arguments)

    def _decoded(self, episodes: Sequence[Episode]) -> dict[str, Any]:
        """The rows' pictures as Pillow images, for a function that names them."""
        if not self._pictures:
            return {}
        images = [[load_image(image.source) for image in episode.task.images] for episode in episodes]
        found: dict[str, list[Any]] = {"images": images, "image": [next(iter(own), None) for own in images]}
        return {name: found[name] if self.batched else found[name][0] for name in self._pictures}

    def _arguments(self, episodes: Sequence[Episode], progress: float | None) -> dict[str, Any]:
        rows = [self._row(episode) for episode in episodes]
        arguments = rows[0]
        if self.batched:
            names = dict.fromkeys(name for row in rows for name in row)
            arguments = {name: [row.get(name) for row in rows] for name in names}
            plurals = {f"{name}s": column for name, column in arguments.items() if f"{name}s" in self._names}
            arguments = plurals | arguments | {k: plurals[k] for k in ("responses", "answers") if k in plurals}
        return {**arguments, **self._shared(progress), **self._options}

    def _row(self, episode: Episode) -> dict[str, Any]:
        task, text = episode.task, episode.task.prompt.text
        row = {"prompt": text, **({} if self._built_in else task.columns), "source": task.source}
        row |= {"response": episode.response, "task": task, "episode": episode}
        if task.answer is None:
            return row
        asks_for_truth = not {"ground_truth", "ground_truths"}.isdisjoint(self._required)
        return {**({"ground_truth": _label(task)} if asks_for_truth else {}), **row, "answer": task.answer}

    def _shared(self, progress: float | None) -> dict[str, Any]:
        return {"progress": progress}


class VerlConvention(Convention):
    """Calls a verl `compute_score(data_source, solution_str, ground_truth, extra_info)`, or its batched form."""

    @property
    def batched(self) -> bool:
        return "solution_strs" in self._names

    def _row(self, episode: Episode) -> dict[str, Any]:
        task = episode.task
        extra = {**(task.columns.get("extra_info") or {}), "num_turns": 2 * len(episode.steps)}
        row = {
            "data_source": task.columns.get("data_source", task.source),
            "solution_str": _as_written(episode),
            "ground_truth": _label(task),
            "extra_info": {**extra, "rollout_reward_scores": {}},
        }
        return {f"{name}s": value for name, value in row.items()} if self.batched else row

    def _shared(self, progress: float | None) -> dict[str, Any]:
        return {}


class EasyR1Convention(Convention):
    """Calls an EasyR1 reward, which takes one dict, or a list of them, as its module's `REWARD_TYPE` says."""

    reads_tokens = True  # for their number

    @property
    def batched(self) -> bool:
        return getattr(_module(self._function), "REWARD_TYPE", "batch") != "sequential"

    def check(self, task: Task) -> None:
        pass

    def call(self, episodes: Sequence[Episode], progress: float | None) -> Any:
        inputs = [
            {"response": _as_written(e), "response_length": e.tokens, "ground_truth": _label(e.task)} for e in episodes
        ]
        return self._function(inputs if self.batched else inputs[0], **self._options)


class PositionalConvention(Convention):
    """Passes a response and its label under any names, as verl's own rewards and earlier EasyR1's take them.

    Plural names are given lists.
    """

    @property
    def _pair(self) -> list[str]:
        return [p.name for p in _required_parameters(self._function) if p.name not in self._options]

    @property
    def batched(self) -> bool:
        return getattr(self._function, BATCHED, False) or all(name.endswith("s") for name in self._pair)

    def check(self, task: Task) -> None:
        if task.answer is None:
            raise InputError(f"the reward {self._name} takes a response and its label, and there is no `answer`.")

    def call(self, episodes: Sequence[Episode], progress: float | None) -> Any:
        columns = [list(map(_as_written, episodes)), [_label(episode.task) for episode in episodes]]
        if _LABEL_NAME.fullmatch(self._pair[0]) and _RESPONSE_NAME.search(self._pair[1]):
            columns.reverse()
        return self._function(*(column if self.batched else column[0] for column in columns), **self._options)


class TrlConvention(Convention):
    """Calls a TRL reward with `prompts` and `completions`, which are message lists where the row's prompt is one.

    Other rows do not show which form the function was written for. It is given text, and messages if that
    fails: text used as messages always raises, whereas messages used as text can be wrong silently.
    """

    batched = True
    _wants_messages = False

    def alternative(self) -> Convention | None:
        other = copy.copy(self)
        other._wants_messages = True
        return None if self._wants_messages else other

    def _row(self, episode: Episode) -> dict[str, Any]:
        task, text = episode.task, _as_written(episode)
        row = {"solution": task.answer, "answer": task.answer} if task.answer is not None else {}
        row |= {**task.columns, "source": task.source}
        prompt = row.pop("prompt", None)
        is_chat = isinstance(prompt, list) or self._wants_messages
        if not isinstance(prompt, list):
            prompt = [{"role": turn.role, "content": turn.text} for turn in task.turns] if is_chat else task.prompt.text
        return row | {
            "prompts": prompt,
            "completions": [{"role": "assistant", "content": text}] if is_chat else text,
            "completion_ids": [token for step in episode.steps for token in step.action.tokens],
        }

    def _shared(self, progress: float | None) -> dict[str, Any]:
        # Rewards use the state for schedules, which need only the share of the run that is done.
        state = SimpleNamespace(global_step=round(1000 * (1 if progress is None else progress)), max_steps=1000)
        return {"trainer_state": state, "log_extra": _ignore, "log_metric": _ignore}


def choose_convention(
    name: str, function: Callable[..., Any], options: Mapping[str, Any], built_in: bool
) -> Convention:
    parameters = inspect.signature(function).parameters
    required = _required_parameters(function)
    kind = Convention
    if parameters.keys() & {"completions", "completion_ids"}:
        kind = TrlConvention
    elif parameters.keys() & {"solution_str", "solution_strs"}:
        kind = VerlConvention
    elif len(required) == 1 and _is_easyr1(function, required[0].name):
        return EasyR1Convention(name, function, options, built_in)
    elif parameters.keys().isdisjoint(_OWN_NAMES) and _is_pair([p.name for p in required if p.name not in options]):
        return PositionalConvention(name, function, options, built_in)
    if any(p.kind is p.POSITIONAL_ONLY for p in required) or all(
        p.kind is p.VAR_POSITIONAL for p in parameters.values()
    ):
        raise InputError(f"The reward {name} must take its arguments by name, such as `response`.")
    return kind(name, function, options, built_in)


def _required_parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    parameters = inspect.signature(function).parameters.values()
    return [p for p in parameters if p.default is p.empty and p.kind is not p.VAR_KEYWORD]


def _is_pair(names: Sequence[str]) -> bool:
    """Whether these name a response and a label. One of the names must say which is which."""
    if len(names) != 2 or {"task", "tasks", "prompt", "source", "progress"} & {*names}:
        return False
    first, second = names
    if _RESPONSE_NAME.search(second):
        return bool(_LABEL_NAME.fullmatch(first))
    return bool(_RESPONSE_NAME.search(first) or _LABEL_NAME.fullmatch(second))


def _is_easyr1(function: Callable[..., Any], parameter: str) -> bool:
    if parameter in (*_OWN_NAMES, "task", "tasks"):
        return False
    return parameter.startswith("reward_input") or hasattr(_module(function), "REWARD_TYPE")


def _module(function: Callable[..., Any]) -> Any:
    return sys.modules.get(getattr(function, "__module__", ""))


def _as_written(episode: Episode) -> str:
    return episode.steps[-1].action.text


def _label(task: Task) -> Any:
    """The label as its row has it, unless it has since been changed, as a box is when its image is flipped."""
    written = task.written_answer
    return written if written and str(task.answer) in written else task.answer


def _ignore(*_: Any, **__: Any) -> None:
    pass
