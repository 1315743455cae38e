"""Actions on a screen as text: reading them in JSON or in UI-TARS's syntax, and writing them in either.

An environment lists its actions as `{name: {argument: kind}}`. A kind is `point`, `text`, `keys`, `number` or
choices such as `up|down`, with a `?` after it if the argument may be left out.
"""

import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from mmrl.errors import InvalidAction
from mmrl.syntax.coordinates import Frame, write_number
from mmrl.syntax.thoughts import outside_thought
from mmrl.types import Box, Command

Actions: TypeAlias = Mapping[str, Mapping[str, str]]
Syntax = Literal["json", "ui_tars"]

SCREEN_ACTIONS: Actions = {
    "click": {"point": "point"},
    "double_click": {"point": "point"},
    "right_click": {"point": "point"},
    "type": {"text": "text"},
    "key": {"key": "keys"},
    "scroll": {"direction": "up|down|left|right", "point": "point?"},
    "drag": {"point": "point", "to": "point"},
    "wait": {},
    "finish": {"text": "text?"},
}
KIND = re.compile(r"(?:point|text|keys|number|[\w -]+(?:\|[\w -]+)+)\??")
MAX_CHARACTERS = 10_000  # of a response, after its reasoning
_MAX_TRIES = 50  # places where an action might begin

_UI_TARS_NAMES = {"double_click": "left_double", "right_click": "right_single", "key": "hotkey", "finish": "finished"}
_UI_TARS_ARGUMENTS = {"point": "start_box", "to": "end_box", "text": "content"}
_NAMES = {theirs: ours for ours, theirs in _UI_TARS_NAMES.items()} | {  # and Qwen's computer_use
    "left_click": "click",
    "left_click_drag": "drag",
    "press": "key",
    "terminate": "finish",
}
_ARGUMENTS = {
    "point": ("start_box", "start_point", "coordinate", "point_2d", "mark"),
    "to": ("end_box", "end_point", "coordinate2"),
    "text": ("content",),
    "key": ("keys",),
}
_KEYS = {"control": "ctrl", "return": "enter", "esc": "escape", "cmd": "meta", "super": "meta", "del": "delete"}

_AFTER_THOUGHT = re.compile(r"^[ \t]*+Action:", re.M)
_START = re.compile(r"\{|\b[A-Za-z_]\w*+\(")
_KEYWORD = re.compile(
    r"""\s*+(\w++)\s*+=\s*+(?:'((?:[^'\\]|\\.)*+)'|"((?:[^"\\]|\\.)*+)"|([-\d.]++|[(\[][-\d., ]++[)\]]))\s*+,?""", re.S
)
_CLOSE = re.compile(r"\s*+\)")
_ESCAPE = re.compile(r"\\([nt'\"\\])")
_NUMBER = re.compile(r"-?(?:\d++\.?\d*+|\.\d++)(?:e[-+]?\d++)?", re.A)


@dataclass(frozen=True)
class Screen:
    """The screenshot that a command's points refer to, with the model's frame and the numbered marks."""

    size: tuple[int, int]
    frame: Frame = field(default_factory=Frame)  # the text's coordinates; by default, pixels
    marks: Sequence[Box] = ()  # those that are numbered, from 1


def read_command(text: str, actions: Actions, screen: Screen) -> Command:
    """The one action in a response. Raises `InvalidAction`, in words for the policy."""
    text = outside_thought(text)
    if marker := _AFTER_THOUGHT.search(text):
        text = text[marker.end() :]
    if len(text) > MAX_CHARACTERS:
        raise InvalidAction(f"It is longer than {MAX_CHARACTERS} characters.")
    found = list(_calls(text))
    known = [call for call in found if _own_name(call[0], actions) in actions]
    if len(known) > 1:
        raise InvalidAction("Give one action at a time.")
    if not found:
        raise InvalidAction("No action was found.")
    return build_command(*(known or found)[0], actions, screen)


def build_command(name: str, given: Mapping[str, Any], actions: Actions, screen: Screen) -> Command:
    if (name := _own_name(name, actions)) not in actions:
        raise InvalidAction(f"There is no action {encodable(name):.40}. Choose from: {', '.join(actions)}.")
    given = {"point": [given["x"], given["y"]], **given} if {"x", "y"} <= given.keys() else given
    arguments = {}
    for argument, kind in actions[name].items():
        spellings = (argument, *_ARGUMENTS.get(argument, ()))
        if (value := next((given[key] for key in spellings if given.get(key) is not None), None)) is not None:
            arguments[argument] = _value(argument, kind.removesuffix("?"), value, screen)
        elif not kind.endswith("?"):
            raise InvalidAction(f"{name} needs {argument}.")
    return Command(name, arguments)


def _own_name(name: str, actions: Actions) -> str:
    return name if name in actions else _NAMES.get(name.strip().lower(), name.strip().lower())


def _calls(text: str) -> Iterator[tuple[str, Mapping[str, Any]]]:
    place = 0
    for _ in range(_MAX_TRIES):
        if not (start := _START.search(text, place)):
            return
        call, place = _json_call(text, start.start()) if start[0] == "{" else _keyword_call(text, start)
        if call:
            yield call


def _json_call(text: str, start: int) -> tuple[tuple[str, Mapping[str, Any]] | None, int]:
    try:
        fields, end = json.JSONDecoder(strict=False).raw_decode(text, start)
    except (ValueError, RecursionError):
        return None, start + 1
    fields = {**fields, **fields["arguments"]} if isinstance(fields.get("arguments"), dict) else fields
    name = fields.get("action", fields.get("name"))
    return ((name, fields), end) if isinstance(name, str) else (None, start + 1)


def _keyword_call(text: str, start: re.Match[str]) -> tuple[tuple[str, Mapping[str, Any]] | None, int]:
    fields, place = {}, start.end()
    while found := _KEYWORD.match(text, place):
        value = next(group for group in found.groups()[1:] if group is not None)
        fields[found[1]] = _ESCAPE.sub(lambda escape: {"n": "\n", "t": "\t"}.get(escape[1], escape[1]), value)
        place = found.end()
    return ((start[0][:-1], fields), end.end()) if (end := _CLOSE.match(text, place)) else (None, start.end())


def _value(argument: str, kind: str, value: Any, screen: Screen) -> Any:
    if kind == "point":
        return _point(argument, _numbers(value), screen)
    if kind == "number":
        if len(numbers := _numbers(value)) != 1:
            raise InvalidAction(f"{argument} must be a number.")
        return numbers[0]
    if kind == "keys" and isinstance(value, list) and all(isinstance(key, str) for key in value):
        value = " ".join(value)
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise InvalidAction(f"{argument} must be text.")
    text = encodable(str(value))
    if kind == "text":
        return text
    if kind == "keys":
        return _keys(text)
    choices = {choice.lower(): choice for choice in kind.split("|")}
    if text.strip().lower() not in choices:
        raise InvalidAction(f"{argument} must be one of: {', '.join(choices.values())}.")
    return choices[text.strip().lower()]


def encodable(text: str) -> str:
    """Replaces halves of surrogate pairs, which JSON can spell and no encoder accepts."""
    return text.encode(errors="replace").decode()


def _numbers(value: Any) -> list[float]:
    numbers = [float(number) for number in _NUMBER.findall(str(value))]
    return numbers if all(map(math.isfinite, numbers)) else []


def _point(argument: str, numbers: Sequence[float], screen: Screen) -> tuple[float, float]:
    """A mark's number, a point, or a box that stands for its centre."""
    scales = screen.frame.scale_x, screen.frame.scale_y
    if len(numbers) == 1 and screen.marks:
        if numbers[0] not in range(1, len(screen.marks) + 1):
            raise InvalidAction(f"There is no mark {write_number(numbers[0])}.")
        numbers, scales = screen.marks[int(numbers[0]) - 1], (1, 1)
    if len(numbers) not in (2, 4):
        raise InvalidAction(f"{argument} must be a point, [x, y].")
    x, y = (round((numbers[axis] + numbers[axis - 2]) / 2 / scales[axis], 2) for axis in (0, 1))
    width, height = screen.size
    if not (0 <= x <= width and 0 <= y <= height):
        raise InvalidAction(f"{argument} is outside the screen.")
    return min(x, width - 1), min(y, height - 1)


def _keys(text: str) -> str:
    """`Control_L a` and `Ctrl+A` alike, as `ctrl+a`."""
    keys = re.findall(r"[^\s+]++|(?<![^\s+])\+$", text.strip().lower())
    keys = [re.sub(r"_[lr]$|(?<=\w)_|^arrow(?=.)", "", key) for key in keys]
    if not keys:
        raise InvalidAction("key must name a key, as in enter or ctrl+a.")
    return "+".join(_KEYS.get(key, key) for key in keys)


def write_command(command: Command, actions: Actions, syntax: Syntax, screen: Screen | None = None) -> str:
    """Writes a command in the model's syntax. Without a `screen`, points stay in pixels."""
    fields = {}
    for argument, value in command.arguments.items():
        if actions.get(command.name, {}).get(argument, "").startswith("point"):
            value = _mark_at(value, command, screen) or _written_point(value, screen)
        fields[argument] = value
    call = _spell(command.name, fields, syntax)
    if not command.thought:
        return call
    return (
        f"<think>{command.thought}</think>{call}" if syntax == "json" else f"Thought: {command.thought}\nAction: {call}"
    )


def _mark_at(point: Sequence[float], command: Command, screen: Screen | None) -> int | None:
    """The smallest mark that holds the point. It means its middle, which suits no drag and may miss a target."""
    found = []
    for number, box in enumerate(screen.marks if screen and command.name != "drag" else (), start=1):
        x1, y1, x2, y2 = box
        if holds(box, point) and holds(command.target or box, ((x1 + x2) / 2, (y1 + y2) / 2)):
            found.append(((x2 - x1) * (y2 - y1), number))
    return min(found)[1] if found else None


def holds(box: Box, point: Sequence[float]) -> bool:
    return box[0] <= point[0] <= box[2] and box[1] <= point[1] <= box[3]


def _written_point(point: Sequence[float], screen: Screen | None) -> list[float]:
    x, y = point
    frame = screen.frame if screen else Frame(decimals=2)
    values = round(x * frame.scale_x, frame.decimals), round(y * frame.scale_y, frame.decimals)
    return [int(value) if value == int(value) else float(value) for value in values]


def _spell(name: str, fields: Mapping[str, Any], syntax: Syntax) -> str:
    fields = {"mark" if key == "point" and isinstance(value, int) else key: value for key, value in fields.items()}
    if syntax == "json":
        return json.dumps({"action": name, **fields}, ensure_ascii=False)
    pieces = []
    for key, value in fields.items():
        if isinstance(value, list):
            value = f"({value[0]},{value[1]})"
        elif (name, key) == ("key", "key"):
            value = re.sub(r"\+(?=.)", " ", value)
        if isinstance(value, str):
            value = "'{}'".format(re.sub(r"['\\]", r"\\\g<0>", value).replace("\n", "\\n"))
        pieces.append(f"{_UI_TARS_ARGUMENTS.get(key, key)}={value}")
    return f"{_UI_TARS_NAMES.get(name, name)}({', '.join(pieces)})"


def describe_actions(actions: Actions, syntax: Syntax, unit: str, marks: bool) -> str:
    """Lists the actions for the prompt. `unit` says what coordinates count."""
    examples: dict[str, Any] = {"point": 1 if marks else ["x", "y"], "text": "...", "keys": "ctrl+a", "number": 1}
    lines = ["Reply with one action:"]
    for name, arguments in actions.items():
        kinds = {argument: kind.removesuffix("?") for argument, kind in arguments.items()}
        line = _spell(name, {argument: examples.get(kind, kind) for argument, kind in kinds.items()}, syntax)
        lines.append(line.replace('["x", "y"]', "[x, y]"))
    return "\n".join([*lines, "A mark is the number on a control." if marks else f"x and y are {unit}."])
