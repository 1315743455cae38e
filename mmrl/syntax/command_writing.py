"""Writes actions on a screen in a dialect: one for a demonstration, and the list of them for the prompt."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from mmrl.config.tasks import Syntax
from mmrl.errors import InvalidAction
from mmrl.syntax.calls import TAGS, write_tagged
from mmrl.syntax.commands import ALL_ACTIONS, Actions, Screen, holds, is_built_in, split_keys
from mmrl.syntax.coordinates import Frame
from mmrl.syntax.dialects import AMOUNTS, DIALECTS, FORMS, Dialect, Form
from mmrl.syntax.thoughts import ANY_TAG
from mmrl.types import Command

Fields: TypeAlias = Mapping[str, Any]  # a command's arguments, with points as the model writes them
_DETAILS = ("seconds", "status", "hold")  # of built-in actions, which the prompt shows only where a dialect needs them
_SCROLLED = {"pixels": 300, "clicks": 5}  # the amount that is written, since a command has only a direction
_XML_MARKUP = re.compile(rf"</?parameter|</function>|{ANY_TAG.pattern}", re.I)
_JSON_TYPES: Mapping[type, str] = {list: "array", str: "string"}


class _Placeholder(str):
    """A name that stands for a number in the prompt's list, and so is written without quotes."""

    def __repr__(self) -> str:
        return str(self)


def write_command(command: Command, actions: Actions, syntax: Syntax, screen: Screen | None = None) -> str:
    """Writes a command as a model that speaks the dialect would. Without a `screen`, points stay in pixels."""
    dialect, fields = DIALECTS[syntax], dict(command.arguments)
    for argument, kind in actions.get(command.name, {}).items():
        if kind.startswith("point") and argument in fields:
            fields[argument] = _mark_at(fields[argument], command, screen) or _written_point(fields[argument], screen)
    form = _form_for(command.name, fields, actions, dialect)
    pointer = _written_point(screen.pointer, screen) if screen and screen.pointer else None
    call = "\n".join(_spell(*own, dialect) for own in _calls(command.name, form, fields, dialect, pointer))
    return dialect.reply.format(thought=command.thought, call=call) if command.thought else call


def describe_actions(actions: Actions, syntax: Syntax, unit: str, marks: bool) -> str:
    """Lists the actions for the prompt. `unit` says what coordinates count."""
    dialect = DIALECTS[syntax]
    shown = [(name, *own) for name in actions for own in _examples(name, actions, dialect, marks).items()]
    examples = [_calls(name, form, fields, dialect) for name, form, fields in shown]
    notes = ["A mark is the number on a control." if marks else f"x and y are {unit}."]
    if any(form and AMOUNTS.keys() & form.parameters.values() for _, form, _ in shown):
        notes.append("A positive amount scrolls up, or right.")
    if dialect.notation in ("tool_json", "tool_xml"):
        return _as_tool(examples, " ".join(notes), dialect)
    lines = ["; ".join(_spell(*call, dialect).replace("\n", "") for call in calls) for calls in examples]
    return "\n".join(["Reply with one action:", *lines, *notes]).replace('["x", "y"]', "[x, y]")


def _mark_at(point: Sequence[float], command: Command, screen: Screen | None) -> int | None:
    """The smallest mark that holds the point. It means its middle, which suits no drag and may miss a target."""
    found = []
    for number, box in enumerate(screen.marks if screen and command.name not in ("drag", "swipe") else (), start=1):
        x1, y1, x2, y2 = box
        if holds(box, point) and holds(command.target or box, ((x1 + x2) / 2, (y1 + y2) / 2)):
            found.append(((x2 - x1) * (y2 - y1), number))
    return min(found)[1] if found else None


def _written_point(point: Sequence[float], screen: Screen | None) -> list[float]:
    x, y = point
    frame = screen.frame if screen else Frame(decimals=2)
    return [_plain(round(x * frame.scale_x, frame.decimals)), _plain(round(y * frame.scale_y, frame.decimals))]


def _plain(value: float) -> float:
    return int(value) if value == int(value) else float(value)


# From an action to the dialect's calls


def _form_for(name: str, fields: Fields, actions: Actions, dialect: Dialect) -> Form | None:
    """The dialect's first form that can say these arguments, and whose name the environment has no other use for."""

    def suits(form: Form) -> bool:
        said = {*form.parameters.values(), *form.implies, *_DETAILS, *["point"] * form.at_pointer}
        said |= {"direction" for axis, ways in AMOUNTS.items() if axis in said and fields.get("direction") in ways}
        return (
            fields.keys() & ALL_ACTIONS[name].keys() <= said
            and all(fields.get(argument) == value for argument, value in form.implies.items())
            and all(re.fullmatch(pattern, fields[argument]) for argument, pattern in form.only.items())
            and (form.name not in actions or is_built_in(form.name, actions))
        )

    return next(filter(suits, FORMS[name].get(dialect.vocabulary, [])), None) if is_built_in(name, actions) else None


def _calls(
    name: str, form: Form | None, fields: Fields, dialect: Dialect, pointer: Sequence[float] | None = None
) -> list[tuple[str, Fields]]:
    """The name and parameters of each call. A drag that starts at the pointer may need a move before it."""
    if form is None:
        return [(f"computer.{name}" if dialect.notation == "python" else name, _own_parameters(fields, dialect))]
    given, written, before = {**fields}, {}, []
    given |= {argument: value for argument, value in form.defaults.items() if argument not in given}
    for parameter, argument in form.parameters.items():
        if argument in AMOUNTS:
            written[parameter] = _SCROLLED[parameter] * (1 if given["direction"] == AMOUNTS[argument][0] else -1)
        elif argument in given:
            written |= _parameter(parameter, argument, given[argument], form, dialect)
    if "point" in given and "point" not in form.parameters.values() and given["point"] != pointer:
        before = _calls("move", FORMS["move"][dialect.vocabulary][0], {"point": given["point"]}, dialect)
    left_out = (ALL_ACTIONS[name].keys() - {"hold"}) | set(form.parameters.values())
    others = {argument: value for argument, value in given.items() if argument not in left_out}
    return [*before, (form.name, written | _own_parameters(others, dialect))]


def _own_parameters(fields: Fields, dialect: Dialect) -> dict[str, Any]:
    """Parameters for arguments that the dialect has no form for."""
    return {
        "mark" if argument == "point" and isinstance(value, int) else dialect.parameters.get(argument, argument): value
        for argument, value in fields.items()
    }


def _parameter(parameter: str, argument: str, value: Any, form: Form, dialect: Dialect) -> dict[str, Any]:
    if argument in ("point", "to"):
        if isinstance(value, int) and (argument == "point" or "point" not in form.parameters.values()):
            return {"mark": value}
        return {parameter: value["xy".index(parameter)] if parameter in ("x", "y") else value}
    if argument == "key" and form.only:
        return {f"*{parameter}": [value]}
    if argument == "key" and parameter.endswith("keys"):
        return {parameter: split_keys(value)}
    if argument == "key" and dialect.vocabulary == "mobile_use":  # as adb names them
        return {parameter: re.sub(r"^(volume|page)(?=up|down|mute)", r"\1_", value)}
    if argument == "key":
        return {parameter: " ".join(split_keys(value))}
    if argument == "seconds":
        return {parameter: _plain(value)}
    return {parameter: value.title() if argument == "button" else value}


# Notations


def _spell(name: str, parameters: Fields, dialect: Dialect) -> str:
    arguments = {"action": name, **parameters}
    match dialect.notation:
        case "json":
            return json.dumps(arguments, ensure_ascii=False)
        case "action_tags":
            return f"<action>\n{json.dumps(arguments, ensure_ascii=False)}\n</action>"
        case "tool_json":
            return write_tagged(Command(dialect.vocabulary, arguments))
        case "tool_xml":
            listed = "".join(f"<parameter={key}>\n{_as_xml(own)}\n</parameter>\n" for key, own in arguments.items())
            return f"{TAGS[0]}\n<function={dialect.vocabulary}>\n{listed}</function>\n{TAGS[1]}"
        case "keywords":
            return f"{name}({', '.join(f'{key}={_as_keyword(value)}' for key, value in parameters.items())})"
        case "python":
            return f"{name}({', '.join(_as_python(key, value) for key, value in parameters.items())})"


def _as_xml(value: Any) -> str:
    if markup := _XML_MARKUP.search(text := value if isinstance(value, str) else json.dumps(value)):
        raise InvalidAction(f"A call in XML has no way to hold {markup[0]}. Choose another env.syntax.")
    return text


def _as_keyword(value: Any) -> str:
    value = f"({value[0]},{value[1]})" if isinstance(value, list) else value
    if not isinstance(value, str):
        return str(value)
    return "'{}'".format(re.sub(r"['\\]", r"\\\g<0>", value).replace("\n", "\\n"))


def _as_python(parameter: str, value: Any) -> str:
    return ", ".join(map(repr, value)) if parameter.startswith("*") else f"{parameter}={value!r}"


# The prompt


def _examples(name: str, actions: Actions, dialect: Dialect, marks: bool) -> dict[Form | None, dict[str, Any]]:
    """Arguments with placeholders, for each form that the action takes. Choices that share a form are joined by |."""
    kinds = {k: kind for k, kind in actions[name].items() if not (k in _DETAILS and k in ALL_ACTIONS.get(name, {}))}
    choices = {argument for argument, kind in kinds.items() if "|" in kind}
    found: dict[Form | None, dict[str, Any]] = {}
    for fields in _variants(kinds, marks):
        shown = found.setdefault(form := _form_for(name, fields, actions, dialect), dict(fields))
        if not (form and AMOUNTS.keys() & form.parameters.values()):
            for argument in shown.keys() & fields.keys() & choices:
                shown[argument] = "|".join(dict.fromkeys([*shown[argument].split("|"), fields[argument]]))
    for form, shown in found.items():
        shown |= {"status": "success|failure"} if form and "status" in form.defaults else {}
    return found


def _variants(kinds: Mapping[str, str], marks: bool) -> Iterator[dict[str, Any]]:
    """An action's arguments, and then with each changed in the ways that a dialect may have another form for."""
    point = 1 if marks else [_Placeholder("x"), _Placeholder("y")]
    samples: dict[str, list[Any]] = {"point": [point], "text": ["..."], "keys": ["ctrl+a", "enter"], "number": [1]}
    bare = {argument: kind.removesuffix("?") for argument, kind in kinds.items()}
    values = {argument: samples.get(kind, kind.split("|")) for argument, kind in bare.items()}
    usual = {argument: own[0] for argument, own in values.items()}
    yield usual
    yield from (usual | {argument: value} for argument, own in values.items() for value in own[1:])
    yield {argument: value for argument, value in usual.items() if not kinds[argument].endswith("?")}


def _as_tool(examples: Sequence[Sequence[tuple[str, Fields]]], notes: str, dialect: Dialect) -> str:
    """The actions as one function with its JSON schema, which is how Qwen's models were shown them."""
    calls = dict(call for own in examples for call in own)
    usage = [" then ".join(f"{name}({', '.join(parameters)})" for name, parameters in own) for own in examples]
    properties: dict[str, Any] = {"action": {"type": "string", "enum": list(calls), "description": ", ".join(usage)}}
    for parameter, value in (item for parameters in calls.values() for item in parameters.items()):
        schema = properties.setdefault(parameter, {"type": _JSON_TYPES.get(type(value), "number")})
        if isinstance(value, str) and "|" in value:
            schema["enum"] = value.split("|")
        elif isinstance(value, list) and isinstance(value[0], _Placeholder):
            schema["description"] = "[x, y]"
    parameters = {"type": "object", "properties": properties, "required": ["action"]}
    function = {"name": dialect.vocabulary, "description": f"Acts on the screen. {notes}", "parameters": parameters}
    described = json.dumps({"type": "function", "function": function}, ensure_ascii=False)
    call = _spell("ACTION", {"PARAMETER": "VALUE"}, dialect)
    return f"You have this function:\n<tools>\n{described}\n</tools>\nReply with one call of it:\n{call}"
