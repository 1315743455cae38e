"""Tool calls as text. Four spellings are read, and none is ever executed:

<tool_call>{"name": "zoom", "arguments": {"box": [0, 0, 8, 8]}}</tool_call>
<tool_call><function=zoom><parameter=box>[0, 0, 8, 8]</parameter></function></tool_call>
<tool_call>zoom<arg_key>box</arg_key><arg_value>[0, 0, 8, 8]</arg_value></tool_call>
zoom([0, 0, 8, 8])
"""

import ast
import json
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice, zip_longest
from typing import Any

from mmrl.errors import InvalidAction, suggest
from mmrl.syntax.thoughts import outside_thought
from mmrl.types import Command, Tool
from mmrl.user_code import finite

TAGS = ("<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>")
MAX_CHARACTERS = 20_000  # of a call
_BEFORE_NAME = r"^[ \t`]*+"  # a plain call begins its line
_ANY_CALL = re.compile(rf"{TAGS[0]}|{_BEFORE_NAME}\w++\(", re.M)
_FUNCTION = re.compile(r"<function=([^<>]*+)>")
_PARAMETER = re.compile(r"<parameter=([^<>]*+)>\n?((?:(?!</?parameter).)*+)</parameter>", re.S)
_BARE_NAME = re.compile(r"\s*+([\w.-]++)\s*+(?=<arg_key>|\Z)")
_ARGUMENT = re.compile(r"<arg_key>([^<>]*+)</arg_key>\s*+<arg_value>((?:(?!</?arg_value>).)*+)</arg_value>", re.S)
_QUOTED_OR_CLOSING = re.compile(r"""("{3}|'{3}|["'])(?:\\.?|(?!\1).)*+(?:\1|\Z)|\)""", re.S)
_JSON_WORDS = {"true": True, "false": False, "null": None}


def looks_like_call(text: str) -> bool:
    """Whether the text seems to call any tool, for use before a task's tools are known."""
    return bool(_ANY_CALL.search(text))


def read_call(text: str, tools: Sequence[Tool]) -> Command | None:
    """Parses a tool call, or gives None for an answer. A bad call raises `InvalidAction`, with the remedy."""
    whole, text, by_name = text, outside_thought(text), {tool.name: tool for tool in tools}
    plain = list(re.finditer(rf"{_BEFORE_NAME}((?:{'|'.join(map(re.escape, by_name))})\()", text, re.M))
    if not (calls := text.count(TAGS[0]) or len(plain)):
        return None
    if calls > 1:
        raise InvalidAction("Make one call at a time.")
    if len(text) > MAX_CHARACTERS:
        raise InvalidAction(f"A call may have up to {MAX_CHARACTERS} characters.")
    call = text[text.index(TAGS[0]) if TAGS[0] in text else plain[0].start(1) :]
    try:
        name, arguments = (_tagged if TAGS[0] in text else _plain)(call, by_name)
        json.dumps(arguments, ensure_ascii=False, allow_nan=False).encode()  # so no set, bytes, NaN or half a pair
    except InvalidAction:
        raise
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError) as error:
        raise InvalidAction(f"The call cannot be read: {str(error).partition(': <')[0]:.100}.") from None
    return replace(_checked(name, arguments, by_name), thought=whole.removesuffix(call).strip("` \n"))


def read_calls(text: str, tools: Sequence[Tool]) -> tuple[str, list[Command]]:
    """What a reply with no thought says before its calls, and all of those."""
    pieces = re.split(f"(?={TAGS[0]})", text) if tools else []
    calls = [call for piece in pieces[1:] or pieces if (call := read_call(piece, tools))]
    said = text if not calls else pieces[0].strip() if pieces[1:] else calls[0].thought
    return said, [replace(call, thought="") for call in calls]


def write_tagged(call: Command) -> str:
    body = json.dumps({"name": call.name, "arguments": dict(call.arguments)}, ensure_ascii=False)
    return f"{TAGS[0]}\n{body}\n{TAGS[1]}"


def write_plain(call: Command, tool: Tool) -> str:
    """Writes a call as `name(value, key=value)`, with the first parameter unnamed."""
    first = next(iter(tool.parameters["properties"]), None)
    named = sorted(call.arguments.items(), key=lambda item: item[0] != first)
    written = (f"{name}=" * (name != first) + json.dumps(value, ensure_ascii=False) for name, value in named)
    return f"{call.name}({', '.join(written)})"


def with_boxes(call: Command, tools: Sequence[Tool], convert: Callable[[Sequence[float]], Sequence[float]]) -> Command:
    boxes = next(tool for tool in tools if tool.name == call.name).arguments_of("box")
    return replace(call, arguments={k: list(convert(v)) if k in boxes else v for k, v in call.arguments.items()})


def xml_parameters(body: str) -> dict[str, str]:
    """The values of a call in XML, each without the one line break that may stand at either end of it."""
    return {key.strip(): value.removesuffix("\n") for key, value in _PARAMETER.findall(body)}


def _tagged(text: str, tools: Mapping[str, Tool]) -> tuple[Any, Any]:
    body = text.removeprefix(TAGS[0]).partition(TAGS[1])[0]
    if function := _FUNCTION.match(body.strip()):
        return _typed(function[1].strip(), xml_parameters(body), tools)
    if named := _BARE_NAME.match(body):
        return _typed(named[1], dict(_ARGUMENT.findall(body)), tools)
    if not isinstance(call := json.loads(body, strict=False), dict):  # code often comes with bare line breaks
        raise InvalidAction('A call is {"name": ..., "arguments": {...}}.')
    arguments = call.get("arguments", call.get("parameters", {}))
    return call.get("name"), json.loads(arguments) if isinstance(arguments, str) else arguments


def _typed(name: str, texts: Mapping[str, str], tools: Mapping[str, Tool]) -> tuple[str, dict[str, Any]]:
    """A call whose values were all written as bare text."""
    known = tools[name].parameters["properties"] if name in tools else {}
    values = {key.strip(): text for key, text in texts.items()}
    return name, {k: v if known.get(k, {}).get("type") == "string" else _loosely(v) for k, v in values.items()}


def _loosely(text: str) -> Any:
    with suppress(ValueError, SyntaxError):
        return _literal(_parsed(text.strip()))
    with suppress(ValueError):  # a list or an object with true, false or null in it
        return json.loads(text) if text.lstrip().startswith(("[", "{")) else text
    return text


def _plain(text: str, tools: Mapping[str, Tool]) -> tuple[str, dict[str, Any]]:
    call = _first_call(text)
    tool = tools[text.partition("(")[0]]
    names = list(tool.parameters["properties"])

    def value(name: str | None, node: ast.expr) -> Any:
        is_text = tool.parameters["properties"].get(name, {}).get("type") == "string"
        return ast.get_source_segment(text, node) if is_text and not isinstance(node, ast.Constant) else _literal(node)

    values = [value(name, node) for name, node in zip_longest(names[: len(call.args)], call.args)]
    length = tool.parameters["properties"][names[0]].get("maxItems", 0) if names else 0
    if length > 1 and _numbers(values[:length], length):  # a box or a span without its brackets
        values[:length] = [values[:length]]
    if len(values) > len(names):
        raise InvalidAction(f"Too many arguments. {tool.name} takes: {', '.join(names) or 'none'}.")
    return tool.name, dict(zip(names, values, strict=False)) | {
        str(k.arg): value(k.arg, k.value) for k in call.keywords
    }


def _first_call(text: str) -> ast.Call:
    closings = (found for found in _QUOTED_OR_CLOSING.finditer(text) if found[0] == ")")  # code in quotes has many
    for closing in islice(closings, 50):
        with suppress(SyntaxError):
            if isinstance(call := _parsed(text[: closing.end()]), ast.Call):
                return call
    raise SyntaxError("write name(arguments), with text in quotes")


def _parsed(text: str) -> ast.expr:
    with warnings.catch_warnings(action="ignore"):  # of a stray backslash
        return ast.parse(text, mode="eval").body


def _literal(node: ast.expr) -> Any:
    return _JSON_WORDS[node.id] if isinstance(node, ast.Name) and node.id in _JSON_WORDS else ast.literal_eval(node)


def _checked(name: Any, arguments: Any, tools: Mapping[str, Tool]) -> Command:
    """Checks the tool's name and its boxes. Other types are checked beside the tool itself."""
    if not isinstance(name, str) or name not in tools:
        raise InvalidAction(f"There is no tool {name!r:.40}. {suggest(f'{name!s:.40}', tools)}")
    if not isinstance(arguments, dict):
        raise InvalidAction('The arguments must be named, as in {"name": value}.')
    for key in arguments.keys() & tools[name].arguments_of("box"):
        if not _numbers(arguments[key], 4):
            raise InvalidAction(f"{key} must be four numbers, [x1, y1, x2, y2].")
    return Command(name, arguments)


def _numbers(values: Any, length: int) -> bool:
    listed = isinstance(values, list | tuple) and len(values) == length
    return listed and all(finite(value) is not None and abs(value) < 1e9 for value in values)
