"""Actions on a screen, and reading the one that a response holds, in any dialect.

An environment lists its actions as `{name: {argument: kind}}`. A kind is `point`, `text`, `keys`, `number` or
choices such as `up|down`, with a `?` after it if the argument may be left out.
"""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, TypeAlias

from mmrl.errors import InvalidAction
from mmrl.grouping import grouped
from mmrl.syntax.coordinates import Frame, write_number
from mmrl.syntax.dialects import AMOUNTS, FORMS, PRESSES, Form
from mmrl.syntax.screen_calls import Call, find_calls
from mmrl.types import Box, Command

Actions: TypeAlias = Mapping[str, Mapping[str, str]]

SCREEN_ACTIONS: Actions = {
    "click": {"point": "point"},
    "double_click": {"point": "point"},
    "right_click": {"point": "point"},
    "type": {"text": "text"},
    "key": {"key": "keys"},
    "scroll": {"direction": "up|down|left|right", "point": "point?"},
    "drag": {"point": "point", "to": "point"},
    "wait": {"seconds": "number?"},
    "finish": {"text": "text?", "status": "success|failure?"},
}
"""Those of an environment that lists none."""
CLICKS: Mapping[str, tuple[Literal["left", "right", "middle"], int]] = {
    "click": ("left", 1),
    "double_click": ("left", 2),
    "triple_click": ("left", 3),
    "right_click": ("right", 1),
    "middle_click": ("middle", 1),
}
"""Each click's mouse button, and how often it is pressed."""
DESKTOP_ACTIONS: Actions = {
    **SCREEN_ACTIONS,
    **{name: {"point": "point", "hold": "keys?"} for name in CLICKS},  # `hold` is kept down meanwhile
    "scroll": {**SCREEN_ACTIONS["scroll"], "hold": "keys?"},
    "move": {"point": "point"},
    "long_press": {"point": "point", "seconds": "number?"},
}
PHONE_ACTIONS: Actions = {
    "click": SCREEN_ACTIONS["click"],
    "long_press": DESKTOP_ACTIONS["long_press"],
    "swipe": {"point": "point", "to": "point"},  # the finger's path
    "button": {"button": "back|home|menu|enter"},
    "open": {"text": "text"},  # an app's name
    **{name: SCREEN_ACTIONS[name] for name in ("type", "key", "wait", "finish")},
}
ALL_ACTIONS: Actions = {**PHONE_ACTIONS, **DESKTOP_ACTIONS}
KIND = re.compile(r"(?:point|text|keys|number|[\w -]+(?:\|[\w -]+)+)\??")
DIRECTIONS = {"left": (-1, 0), "right": (1, 0), "up": (0, -1), "down": (0, 1)}  # of a scroll: what comes into view

_SPELLINGS = {  # that any action's argument may have, whatever its form
    "point": ("start_box", "start_point", "coordinate", "point_2d", "mark"),
    "to": ("end_box", "end_point", "coordinate2"),
    "text": ("content",),
    "key": ("keys",),
    "seconds": ("time",),
}
_KEYS = {"control": "ctrl", "return": "enter", "esc": "escape", "del": "delete", "option": "alt"}
_KEYS |= {"pgup": "pageup", "pgdn": "pagedown", **dict.fromkeys(("cmd", "command", "super", "win"), "meta")}
_CHOICES = {"fail": "failure", "failed": "failure", "primary": "left", "secondary": "right"}
_NUMBER = re.compile(r"-?(?:\d++\.?\d*+|\.\d++)(?:e[-+]?\d++)?", re.A)
_SWIPED = 1 / 3  # of the screen, by a swipe that stands for a scroll
_FORMS_BY_NAME = grouped(
    [(action, form) for action, dialects in FORMS.items() for forms in dialects.values() for form in forms],
    lambda entry: entry[1].name.lower().rpartition(".")[2],
)


@dataclass(frozen=True)
class Screen:
    """The screenshot that a command's points refer to, with the model's frame and the numbered marks."""

    size: tuple[int, int]
    frame: Frame = field(default_factory=Frame)  # the text's coordinates; by default, pixels
    marks: Sequence[Box] = ()  # those that are numbered, from 1
    pointer: Sequence[float] | None = None  # where earlier commands left the mouse, in pixels


class _Pixels(NamedTuple):
    """A point that is in the screenshot's pixels already, and not in the model's frame."""

    x: float
    y: float


def read_command(text: str, actions: Actions, screen: Screen) -> Command:
    """The one action in a response. Raises `InvalidAction`, in words for the policy."""
    if not (found := find_calls(text)):
        raise InvalidAction("No action was found.")
    meant = [call for call in found if _is_meant(call, actions)]
    *earlier, call = meant or found[:1]
    if earlier:  # only a move, which says where the pointer is for a drag, a click or a scroll
        first, last = _form_of(earlier[0], actions), _form_of(call, actions)
        if len(earlier) > 1 or not (first and first[0] == "move" and last and last[1].at_pointer):
            raise InvalidAction("Give one action at a time.")
        screen = replace(screen, pointer=_command(earlier[0], DESKTOP_ACTIONS, screen)["point"])
    return _command(call, actions, screen)


def build_command(name: str, given: Mapping[str, Any], actions: Actions, screen: Screen) -> Command:
    """The command for an action's name and arguments, checked as if a response had held them."""
    return _command(Call(name, given), actions, screen)


def is_built_in(name: str, actions: Actions) -> bool:
    """Whether the environment means by this name what the dialects do. It may have an action of its own so named."""
    return name in ALL_ACTIONS and name in actions and _needed(name) <= actions[name].keys()


def _needed(name: str) -> set[str]:
    return {argument for argument, kind in ALL_ACTIONS.get(name, {}).items() if not kind.endswith("?")}


def pointer_after(commands: Iterable[Command]) -> Sequence[float] | None:
    """Where these commands leave the mouse, if any of them moves it."""
    ends = (command.arguments.get("to", command.arguments.get("point")) for command in commands)
    return next((end for end in reversed(list(ends)) if isinstance(end, tuple)), None)


def scroll_direction(swipe: Command) -> str:
    """The direction of the scroll that a swipe makes, which is the opposite of the finger's."""
    (x1, y1), (x2, y2) = swipe["point"], swipe["to"]
    if abs(x2 - x1) > abs(y2 - y1):
        return "left" if x2 > x1 else "right"
    return "up" if y2 > y1 else "down"


def holds(box: Box, point: Sequence[float]) -> bool:
    return box[0] <= point[0] <= box[2] and box[1] <= point[1] <= box[3]


# From a dialect's call to an action


def _own_name(call: Call, actions: Actions) -> str:
    """The call's name as the environment would list it. pyautogui's `drag` and `move` are relative, and so not its."""
    module, _, name = call.name.strip().rpartition(".")
    if call.name in actions or (module == "pyautogui" and is_built_in(name, actions)):
        return call.name
    return name if name in actions else name.lower()


def _is_meant(call: Call, actions: Actions) -> bool:
    """Whether the call is an attempt to act, and no chance word before a bracket."""
    is_listed = _own_name(call, actions) in {*actions, *ALL_ACTIONS} and not call.positional
    return call.is_python or is_listed or _form_of(call, actions) is not None


def _form_of(call: Call, actions: Actions) -> tuple[str, Form] | None:
    """The action and the form that take most of the call's parameters. None if it needs no translation."""
    if (name := _own_name(call, actions)) in actions and not is_built_in(name, actions):
        return None
    if _needed(name) and _needed(name) <= call.named.keys() and not call.is_python:
        return None
    entries = _FORMS_BY_NAME.get(call.name.strip().lower().rpartition(".")[2], [])
    python = [entry for entry in entries if entry[1].is_python]
    if call.positional or call.name.startswith("pyautogui.") or (call.is_python and python):
        entries = python
    given = call.named.keys()
    return max(entries, key=lambda entry: len(given & {*entry[1].parameters}), default=None)


def _command(call: Call, actions: Actions, screen: Screen) -> Command:
    if found := _form_of(call, actions):
        name, given = found[0], _arguments(call, found[1], actions.get(found[0], {}), screen)
    else:
        name, given = _own_name(call, actions), dict(call.named)
    if name in CLICKS and actions.get(name, {}).keys().isdisjoint(("button", "clicks")):
        name = _click(name, given)
    if name not in actions and (same := _equivalent(name, given, actions, screen)):
        name, given = same
    if name not in actions:
        raise InvalidAction(f"There is no action {encodable(name):.40}. Choose from: {', '.join(actions)}.")
    if given.get("hold") and "hold" not in actions[name]:
        raise InvalidAction(f"No keys can be held during {name} here.")
    return _checked(name, given, actions[name], screen)


def _arguments(call: Call, form: Form, declared: Mapping[str, str], screen: Screen) -> dict[str, Any]:
    """The call's values by the action's own names. One that the environment `declared` keeps its name."""
    parameters = {parameter.removeprefix("*"): argument for parameter, argument in form.parameters.items()}
    named = dict(call.named) | dict(zip(parameters, call.positional, strict=False))
    if "*keys" in form.parameters and len(call.positional) > 1:
        named["keys"] = list(call.positional)
    if "mark" in named and (first := next((own for own in parameters if parameters[own] in ("point", "to")), None)):
        named[first] = named.pop("mark")
    given: dict[str, Any] = {**form.implies}
    for argument, own in grouped(parameters, parameters.__getitem__).items():
        values = [named.pop(parameter) for parameter in own if parameter in named and parameter not in declared]
        if values := [value for value in values if value is not None]:
            given[argument] = values[0] if len(values) == 1 else values
    given = named | given
    for axis in AMOUNTS.keys() & given.keys():
        if len(amount := _numbers(given[axis])) != 1 or not amount[0]:
            raise InvalidAction("Scroll by a number other than 0.")
        given.setdefault("direction", AMOUNTS[axis][amount[0] < 0])
    is_series = isinstance(keys := given.get("key"), list | tuple) and len(keys) > 1 and call.is_python
    if PRESSES in parameters and (is_series or _numbers(given.get(PRESSES, 1)) != [1]):
        raise InvalidAction("Press one key at a time.")
    for argument in given.keys() & ("point", "to") if form.is_python else ():
        given[argument] = _as_share(given[argument], screen) or given[argument]
    if form.at_pointer and screen.pointer and given.keys().isdisjoint(("x", "point", *_SPELLINGS["point"])):
        given["point"] = _Pixels(*screen.pointer)
    return given


def _as_share(value: Any, screen: Screen) -> _Pixels | None:
    """The point that two fractions mean, as Aguvis writes them. Two whole numbers are in the model's frame."""
    numbers = _numbers(value)
    if len(numbers) == 2 and all(0 <= number <= 1 for number in numbers) and re.search(r"\.|\de-", str(value)):
        return _Pixels(numbers[0] * screen.size[0], numbers[1] * screen.size[1])
    return None


def _click(name: str, given: Mapping[str, Any]) -> str:
    """The click that a `button` and a number of `clicks` make of it."""
    usual, times = CLICKS[name]
    button = _choice("button", ("left", "right", "middle"), str(given.get("button") or usual))
    counts = [times] if given.get("clicks") is None else _numbers(given["clicks"])
    if found := [other for other, own in CLICKS.items() if own == (button, *counts)]:
        return found[0]
    raise InvalidAction("Click once, or up to three times with the left button.")


def _equivalent(
    name: str, given: Mapping[str, Any], actions: Actions, screen: Screen
) -> tuple[str, dict[str, Any]] | None:
    """For an action that the environment lacks, one of its own that does the same: a phone scrolls by a swipe."""
    match name:
        case "swipe" if is_built_in("scroll", actions):
            swipe = _checked(name, given, ALL_ACTIONS[name], screen)
            return "scroll", {"direction": scroll_direction(swipe), "point": _Pixels(*swipe["point"])}
        case "scroll" if is_built_in("swipe", actions):
            return "swipe", {**_swipe_for(_checked(name, given, ALL_ACTIONS[name], screen), screen.size)}
        case "drag" if is_built_in("swipe", actions):
            return "swipe", dict(given)
        case "button" if is_built_in("key", actions) and str(given.get("button")).strip().lower() == "enter":
            return "key", {"key": "enter"}
    return None


def _swipe_for(scroll: Command, size: tuple[int, int]) -> dict[str, _Pixels]:
    """A finger's path that begins as near to the scroll's point as lets it stay on the screen."""
    starts, ends = [], []
    middle = [side / 2 for side in size]
    for at, way, side in zip(scroll.arguments.get("point", middle), DIRECTIONS[scroll["direction"]], size, strict=True):
        travel = -way * _SWIPED * side
        ends.append(min(max(at + travel, 0), side - 1))
        starts.append(max(ends[-1] - travel, 0))
    return {"point": _Pixels(*starts), "to": _Pixels(*ends)}


# Arguments


def _checked(name: str, given: Mapping[str, Any], kinds: Mapping[str, str], screen: Screen) -> Command:
    given = {"point": [given["x"], given["y"]], **given} if {"x", "y"} <= given.keys() else given
    arguments = {}
    for argument, kind in kinds.items():
        values = (given.get(key) for key in (argument, *_SPELLINGS.get(argument, ())))
        is_optional, kind = kind.endswith("?"), kind.removesuffix("?")
        value = next((value for value in values if value is not None), None)
        if is_optional and kind != "text" and isinstance(value, str) and not value:  # as in UI-TARS's time=''
            continue
        if value is not None:
            arguments[argument] = _value(argument, kind, value, screen)
        elif not is_optional:
            raise InvalidAction(f"{name} needs {argument}.")
    return Command(name, arguments)


def _value(argument: str, kind: str, value: Any, screen: Screen) -> Any:
    if kind == "point":
        return _point(argument, _numbers(value), Screen(screen.size) if isinstance(value, _Pixels) else screen)
    if kind == "number":
        if len(numbers := _numbers(value)) != 1:
            raise InvalidAction(f"{argument} must be a number.")
        return numbers[0]
    if kind == "keys" and isinstance(value, list | tuple) and all(isinstance(key, str) for key in value):
        value = " ".join("space" if key == " " else key for key in value)
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise InvalidAction(f"{argument} must be text.")
    text = encodable(str(value))
    if kind == "text":
        return text
    if kind == "keys":
        return _keys(text)
    return _choice(argument, kind.split("|"), text)


def _choice(argument: str, choices: Sequence[str], text: str) -> str:
    by_name, said = {choice.lower(): choice for choice in choices}, text.strip().lower()
    if (said := said if said in by_name else _CHOICES.get(said, said)) not in by_name:
        raise InvalidAction(f"{argument} must be one of: {', '.join(choices)}.")
    return by_name[said]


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
    keys = [re.sub(r"^keycode_(?=.)|_[lr]$|(?<=\w)_|^arrow(?=.)", "", key) for key in keys]
    if not keys:
        raise InvalidAction("key must name a key, as in enter or ctrl+a.")
    return "+".join(_KEYS.get(key, key) for key in keys)


def split_keys(keys: str) -> list[str]:
    """The keys of a combination such as `ctrl++`."""
    return re.split(r"(?<=[^+])\+", keys)
