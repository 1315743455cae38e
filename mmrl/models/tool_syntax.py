"""How tools, calls and results are written for a model: by its chat template, if that supports tools."""

import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from copy import deepcopy
from typing import Any

from mmrl.errors import InputError, InvalidAction
from mmrl.models.chat_template import ChatTemplate, Message, message
from mmrl.syntax.calls import read_call, write_plain, write_tagged
from mmrl.types import Command, Tool

_CALL = re.compile(r"<tool_call>.*</tool_call>", re.S)
_PROBE = Command("probe", {"size": [1, 2]})
_PROBED = Tool("probe", "", {"type": "object", "properties": {"size": {"type": "array"}}})


class ToolSyntax:
    """Renders tool descriptions, calls and results for one model."""

    def __init__(self, template: ChatTemplate, tagged: bool) -> None:
        """For a template without tools, `tagged` chooses `<tool_call>` over a plain `name(arguments)`."""
        self._render, self._markup, self._tagged, self.is_native = template.render, template.markup, tagged, False
        with suppress(InputError, InvalidAction):
            self.is_native = read_call(self._templated(_PROBE), [_PROBED]) == _PROBE

    def render(
        self, messages: list[Message], tools: Sequence[Tool], unit: str, escape: Callable[[str], str], asking: int
    ) -> str:
        """The chat with the tools' descriptions. `unit` is what the model's coordinates count.

        A description in words ends the message at the index `asking`.
        """
        functions = [_function(tool, unit) for tool in tools]
        if self.is_native:
            escaped = json.loads(escape(json.dumps(functions, ensure_ascii=False)))
            return self._render(messages, tools=[{"type": "function", "function": own} for own in escaped])
        if self._tagged:
            listed = [json.dumps(own, ensure_ascii=False) for own in functions]
            form = write_tagged(Command("NAME", {"ARGUMENT": "VALUE"}))
        else:
            listed, form = list(map(_signature, functions)), "NAME(ARGUMENTS)"
        note = "\n".join(
            ["\nBefore you answer, you may use these tools:", *map(escape, listed), "To use one, reply only:", form]
        )
        noted = list(messages)
        noted[asking] = noted[asking] | {"content": [*noted[asking]["content"], _text(note)]}
        return self._render(noted)

    def write(self, call: Command, tool: Tool) -> str:
        if self.is_native:
            return self._templated(call)
        return write_tagged(call) if self._tagged else write_plain(call, tool)

    def result(self, content: list[Any], name: str) -> Message:
        """A tool's result. Without its `name`, a template that shows one takes that of the last call."""
        if self.is_native:  # no call has an id, so Gemma 4's template goes by the name
            return {"role": "tool", "content": content} | ({"name": name, "tool_call_id": name} if name else {})
        wrapped = [_text("<tool_response>\n"), *content, _text("\n</tool_response>")]
        return {"role": "user", "content": wrapped if self._tagged else content}

    def with_calls(self, reply: Message, calls: Sequence[Command], escape: Callable[[str], str]) -> Message:
        """An earlier reply that ends in these calls."""
        plain = ([own.name, dict(own.arguments)] for own in calls)
        named = [json.loads(escape(json.dumps(own, ensure_ascii=False))) for own in plain]
        if self.is_native:
            said = [part for part in reply["content"] if part["text"]]  # a line break would follow an empty one
            return _with_native_calls(reply | {"content": said}, named)
        written = (self.write(Command(name, own), Tool(name, "", {"properties": own})) for name, own in named)
        return reply | {"content": [_text("\n".join([reply["content"][0]["text"], *written]).lstrip())]}

    def _templated(self, call: Command) -> str:
        arguments = json.loads(json.dumps(dict(call.arguments)))
        reply = _with_native_calls(message("assistant", ""), [(call.name, arguments)])
        found = _CALL.search(self._markup.to_standard(self._render([message("user", "?"), reply])))
        return found[0] if found else ""


def _with_native_calls(reply: Message, calls: Sequence[Sequence[Any]]) -> Message:
    functions = ({"name": name, "arguments": arguments} for name, arguments in calls)
    return reply | {"tool_calls": [{"type": "function", "function": own} for own in functions]}


def _text(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}


def _function(tool: Tool, unit: str) -> dict[str, Any]:
    parameters = deepcopy(dict(tool.parameters))
    for name in tool.arguments_of("box"):
        parameters["properties"][name]["description"] = f"[x1, y1, x2, y2] {unit}"
    return {"name": tool.name, "description": tool.description, "parameters": parameters}


def _signature(function: dict[str, Any]) -> str:
    def parameter(name: str, schema: dict[str, Any]) -> str:
        kind = schema.get("description") or " or ".join(map(json.dumps, schema.get("enum", ()))) or schema.get("type")
        return name + (f": {kind}" if kind else "") + (f" = {schema['default']!r}" if "default" in schema else "")

    listed = ", ".join(parameter(*item) for item in function["parameters"]["properties"].items())
    return f"{function['name']}({listed}): {function['description']}"
