"""The tool `mcp`: the tools of a Model Context Protocol server, over a connection for each episode."""

import base64
import io
import json
import math
import os
import re
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from importlib.util import find_spec
from typing import TYPE_CHECKING, Annotated, Any, TextIO

import PIL.Image
from pydantic import Field

from mmrl.envs.tools.definition import MAX_CHARACTERS
from mmrl.errors import InputError, InvalidAction, suggest
from mmrl.redaction import MASK, redact

if TYPE_CHECKING:
    import mcp

_CONNECTING_SECONDS = 60.0


@dataclass
class McpServer:
    """Connects to a server at a `url`, or starts one with a `command`, and offers its tools."""

    command: Annotated[list[str], Field(min_length=1)] | None = None
    """The program and its arguments. It is spoken to over its standard input and output."""
    url: str | None = None
    """Or the address of a server that speaks streamable HTTP."""
    variables: tuple[str, ...] = ()
    """The names of the environment variables that the command is given, beside PATH, HOME and the like."""
    token_variable: str | None = None
    """The name of the environment variable that holds a bearer token for the URL."""
    only: tuple[str, ...] = ()
    """The server's tools that are offered. By default, all."""
    prefix: Annotated[str, Field(pattern=r"^\w*$")] = ""
    """Put before their names, where two servers use the same."""

    def __post_init__(self) -> None:
        if (self.command is None) == (self.url is None):
            raise InputError("Give it either a `command` or a `url`.")
        if self.variables if self.url else self.token_variable:
            raise InputError("`variables` are for a command, and `token_variable` is for a URL.")
        if find_spec("mcp") is None:
            raise InputError("The package mcp is not installed. Run: pip install mcp")
        self._values = {name: _variable(name) for name in (*self.variables, *filter(None, [self.token_variable]))}
        with ExitStack() as stack:
            complaints = stack.enter_context(tempfile.TemporaryFile("w+", errors="replace"))
            try:
                self._connect(stack, complaints)
            except Exception as error:
                complaints.seek(0)
                said = complaints.read().strip().rpartition("\n")[2]
                cause = f"The server {self.url or ' '.join(self.command or ())} cannot be reached: {_cause(error)}"
                raise InputError(self._masked(cause + f"\nIt printed: {said:.300}" * bool(said))) from None
            self._opened = stack.pop_all()

    def list_tools(self) -> list[dict[str, Any]]:
        for name in set(self.only) - (known := {own.name for own in self._listed}):
            raise InputError(f"The server has no tool {name}. {suggest(name, known)}")
        return [
            {"name": self._name(own), "description": own.description or own.name, "parameters": own.input_schema}
            for own in self._listed
            if own.name in self.only or not self.only
        ]

    def check(self) -> str:
        """What the model is told of the tools, which a resumed run compares."""
        return json.dumps(self.list_tools())

    def call_tool(self, name: str, arguments: Mapping[str, Any]) -> Any:
        import mcp

        called = next(own.name for own in self._listed if self._name(own) == name)
        try:
            result = self._portal.call(self._client.call_tool, called, dict(arguments), math.inf)  # tools.timeout holds
        except mcp.MCPError as error:
            is_refusal = error.code == mcp.types.INVALID_PARAMS
            raise (InvalidAction if is_refusal else ConnectionError)(self._masked(error.message)) from None
        parts = list(map(self._part, result.content)) or [self._masked(json.dumps(result.structured_content or ""))]
        text = "\n".join(part for part in parts if isinstance(part, str))
        if result.is_error:
            raise InvalidAction(text[:MAX_CHARACTERS])
        return text if all(isinstance(part, str) for part in parts) else parts

    def close(self) -> None:
        self._opened.close()

    def _connect(self, stack: ExitStack, complaints: TextIO) -> None:
        """The client lives on a thread of its own, so that it answers the server between calls too."""
        import mcp
        from anyio.from_thread import start_blocking_portal

        if self.command:
            server = mcp.StdioServerParameters(command=self.command[0], args=self.command[1:], env=self._values)
            client = mcp.Client(mcp.stdio_client(server, complaints), read_timeout_seconds=_CONNECTING_SECONDS)
        else:
            from mcp.client.oauth import BearerAuth

            token = BearerAuth(self._values[self.token_variable]) if self.token_variable else None
            client = mcp.Client(str(self.url), auth=token, read_timeout_seconds=_CONNECTING_SECONDS)
        self._portal = stack.enter_context(start_blocking_portal())
        self._client = stack.enter_context(self._portal.wrap_async_context_manager(client))
        self._listed = self._portal.call(self._all_tools)

    async def _all_tools(self) -> list["mcp.Tool"]:
        pages = [await self._client.list_tools()]
        while pages[-1].next_cursor:
            pages.append(await self._client.list_tools(cursor=pages[-1].next_cursor))
        return [own for page in pages for own in page.tools]

    def _name(self, listed: "mcp.Tool") -> str:
        """A name that every spelling of a call can hold."""
        return re.sub(r"\W|^(?=\d)", "_", self.prefix + listed.name, flags=re.ASCII)

    def _part(self, content: Any) -> str | PIL.Image.Image:
        content = getattr(content, "resource", content)
        if isinstance(text := getattr(content, "text", None), str):
            return self._masked(text)
        encoded, kind = getattr(content, "data", None) or getattr(content, "blob", None), content.mime_type or ""
        if encoded and kind.startswith("image/"):
            return PIL.Image.open(io.BytesIO(base64.b64decode(encoded)))
        return self._masked(f"({kind or 'a resource'} {getattr(content, 'uri', 'that cannot be shown')})")

    def _masked(self, text: str) -> str:
        """A server may quote its secret, and results are logged and trained on."""
        for value in (own for own in self._values.values() if len(own) >= 8):  # a shorter one could be any word
            text = text.replace(value, MASK)
        return text


def _variable(name: str) -> str:
    if not name.isidentifier():
        raise InputError("Give the name of each environment variable, and not its value, which a run would store.")
    if name not in os.environ:
        raise InputError(f"The environment variable {name} is not set.")
    return os.environ[name]


def _cause(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return redact(f"{type(error).__name__}: {error}")
