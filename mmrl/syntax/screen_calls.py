"""Finds the calls in a response to a screen, in JSON, XML or as functions. They are parsed, and never run."""

import ast
import json
import re
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

from mmrl.errors import InvalidAction
from mmrl.syntax.calls import xml_parameters
from mmrl.syntax.dialects import PYTHON_MODULES
from mmrl.syntax.thoughts import outside_thought

MAX_CHARACTERS = 10_000  # of a response, after its reasoning
_MAX_TRIES = 50  # places where a call might begin

_AFTER_THOUGHT = re.compile(r"^[ \t]*+Action:|(?=<tool_call>\s*+<function=)", re.M)
_START = re.compile(
    r"(?P<tag><tool_call>|<action>)|<function=(?P<xml>[^<>]*+)>|\{|\b(?P<name>(?:[A-Za-z_]\w*+\.)?[A-Za-z_]\w*+)\("
)
_KEYWORD = re.compile(
    r"""\s*+(\w++)\s*+=\s*+(?:'((?:[^'\\]|\\.)*+)'|"((?:[^"\\]|\\.)*+)"|([-\d.]++|[(\[][-\d., ]++[)\]]))\s*+,?""", re.S
)
_CLOSE = re.compile(r"\s*+\)")
_ESCAPE = re.compile(r"\\([nt'\"\\])")
_STRING = r"""'''(?:[^'\\]|\\.|'(?!''))*+'''|'(?:[^'\\]|\\.)*+'"""
_STRING += "|" + _STRING.replace("'", '"')
_PYTHON_ARGUMENTS = re.compile(rf"""(?:[^()'"]++|{_STRING}|\((?:[^()'"]++|{_STRING})*+\))*+\)""", re.S)
_BLOCK = re.compile(r"^[ \t]*+(?:for|while|if|def|with) [^\n]*:\s*+\Z", re.M)


class Call(NamedTuple):
    """A call as it was written, in any dialect. A function's name keeps its module."""

    name: str
    named: Mapping[str, Any]
    positional: tuple[Any, ...] = ()

    @property
    def is_python(self) -> bool:
        """Whether it names a module of actions, and so is no chance word before a bracket."""
        return self.name.rpartition(".")[0] in PYTHON_MODULES


def find_calls(response: str) -> list[Call]:
    """The calls that follow a response's reasoning. What comes before a call's opening tag is reasoning too."""
    text = outside_thought(response)
    if marker := _AFTER_THOUGHT.search(text):
        text = text[marker.end() :]
    if len(text) > MAX_CHARACTERS:
        raise InvalidAction(f"It is longer than {MAX_CHARACTERS} characters.")
    calls: list[Call] = []
    place, is_tagged = 0, False
    for _ in range(_MAX_TRIES):
        if not (start := _START.search(text, place)):
            break
        if start["tag"]:
            calls, place, is_tagged = calls if is_tagged else [], start.end(), True
            continue
        read = _function_call if start["name"] else _json_call if start[0] == "{" else _xml_call
        call, place = read(text, start) or (None, start.end())
        calls += [call] if call else []
    return calls


def _json_call(text: str, start: re.Match[str]) -> tuple[Call, int] | None:
    try:
        fields, end = json.JSONDecoder(strict=False).raw_decode(text, start.start())
    except (ValueError, RecursionError):
        return None
    fields = {**fields, **fields["arguments"]} if isinstance(fields.get("arguments"), dict) else fields
    name = fields.get("action", fields.get("name"))
    return (Call(name, fields), end) if isinstance(name, str) else None


def _xml_call(text: str, start: re.Match[str]) -> tuple[Call, int] | None:
    if (end := text.find("</function>", start.end())) < 0:
        return None
    fields: dict[str, Any] = xml_parameters(text[start.end() : end])
    if fields.get("keys", "").lstrip().startswith("["):  # points are read from text, and `text` stays text
        listed = _literals(f"{fields['keys']})")
        fields["keys"] = listed[0][0] if listed else fields["keys"]
    return Call(str(fields.get("action", start["xml"])).strip(), fields), end


def _function_call(text: str, start: re.Match[str]) -> tuple[Call, int] | None:
    call = Call(start["name"], {})
    if not call.is_python and (found := _keyword_call(text, start)):
        return found
    if call.is_python and _BLOCK.search(text, 0, start.start()):
        raise InvalidAction("Code is not run. Give one action, outside any loop or condition.")
    if (inside := _PYTHON_ARGUMENTS.match(text, start.end())) and (values := _literals(inside[0])):
        return Call(call.name, values[1], values[0]), inside.end()
    if call.is_python:
        raise InvalidAction(f"{call.name:.40} cannot be read. Give it plain numbers, and text in quotes.")
    return None


def _keyword_call(text: str, start: re.Match[str]) -> tuple[Call, int] | None:
    """UI-TARS's notation, which is not quite Python: text may hold line breaks and stray backslashes."""
    fields, place = {}, start.end()
    while found := _KEYWORD.match(text, place):
        value = next(group for group in found.groups()[1:] if group is not None)
        fields[found[1]] = _ESCAPE.sub(lambda escape: {"n": "\n", "t": "\t"}.get(escape[1], escape[1]), value)
        place = found.end()
    return (Call(start["name"], fields), end.end()) if (end := _CLOSE.match(text, place)) else None


def _literals(arguments: str) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    """The positional and named values of a Python call, from after its opening bracket, if all are plain values."""
    try:
        with warnings.catch_warnings(action="ignore"):  # of a stray backslash
            call = ast.parse(f"call({arguments}", mode="eval").body
        if not (isinstance(call, ast.Call) and isinstance(call.func, ast.Name)):
            return None
        named = {str(keyword.arg): ast.literal_eval(keyword.value) for keyword in call.keywords}
        values = tuple(map(ast.literal_eval, call.args)), named
        json.dumps(values)  # so no set, bytes, or number too long to print
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return None
    return values
