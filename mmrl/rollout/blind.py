"""The input-blind baseline of an environment: the same actions in every episode, whatever is shown."""

import json
from collections import Counter
from collections.abc import Sequence
from statistics import median, median_high
from typing import cast

from mmrl.rewards.verifiers.constant import points
from mmrl.types import Command, Episode, Given, Script


def script_of(episode: Episode) -> Script:
    return [step.action.command or step.action.text for step in episode.steps if not step.invalid]


def typical_script(examples: Sequence[Script]) -> list[Command | str]:
    """At each step, the examples' commonest kind of action, at the point that most of their targets share."""
    length = median_high(map(len, examples)) if examples else 0
    return [_typical([script[turn] for script in examples if turn < len(script)]) for turn in range(length)]


def _typical(given: Sequence[Given]) -> Command | str:
    actions = cast("list[Command | str]", given)
    kinds = [action if isinstance(action, str) else (action.name,) for action in actions]
    commonest = Counter(kinds).most_common(1)[0][0]
    if isinstance(commonest, str):
        return commonest
    alike = [action for action in actions if isinstance(action, Command) and (action.name,) == commonest]
    arguments = {}
    for name, first in alike[0].arguments.items():
        values = [command[name] for command in alike if name in command.arguments]
        if name == "point" and (targets := [list(command.target) for command in alike if command.target]):
            arguments[name] = json.loads(points(targets)[-1])
        elif isinstance(first, tuple | list):
            arguments[name] = [median(axis) for axis in zip(*values, strict=True)]
        else:
            arguments[name] = Counter(values).most_common(1)[0][0]
    return Command(commonest[0], arguments)
