"""OpenAI's chat completions as observations and actions, for one episode."""

import base64
import json
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import AliasChoices, BaseModel, BeforeValidator, Field, Json, PositiveInt, ValidationError

from mmrl.errors import InputError, InvalidAction, explaining
from mmrl.modalities.image import image_size
from mmrl.syntax import thoughts
from mmrl.syntax.calls import read_calls
from mmrl.types import ChatReply, ChatRequest, Command, Image, Observation, Part, Text, Tool


class _TextPart(BaseModel):
    type: Literal["text"]
    text: str


class _Url(BaseModel):
    url: str


class _ImagePart(BaseModel):
    type: Literal["image_url"]
    image_url: _Url


class _Called(BaseModel):
    name: str
    arguments: Json[dict[str, Any]]


class _ToolCall(BaseModel):
    id: str | None = None
    function: _Called


def _as_parts(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content or []


class _Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[
        list[Annotated[_TextPart | _ImagePart, Field(discriminator="type")]], BeforeValidator(_as_parts)
    ] = []
    tool_calls: list[_ToolCall] | None = None
    tool_call_id: str | None = None
    reasoning: str | None = Field(None, validation_alias=AliasChoices("reasoning_content", "reasoning"))

    @property
    def thought(self) -> str:
        return (self.reasoning or "").strip()

    @property
    def text(self) -> str:
        return "".join(part.text for part in self.content if isinstance(part, _TextPart)).strip()

    @property
    def calls(self) -> tuple[Command, ...]:
        return tuple(Command(own.function.name, own.function.arguments) for own in self.tool_calls or ())

    def repeats(self, reply: "_Message") -> bool:
        """Whether it is an agent's copy of the reply, with or without its thought."""
        is_same = (self.role, self.text, self.calls) == (reply.role, reply.text, reply.calls)
        return is_same and self.thought in ("", reply.thought)


class _Parameters(BaseModel, extra="allow"):
    type: str = "object"
    properties: dict[str, dict[str, Any]] = {}


class _Function(BaseModel):
    name: str
    description: str | None = None
    parameters: _Parameters = _Parameters()


class _Tool(BaseModel):
    type: Literal["function"]
    function: _Function


class Call(BaseModel):
    """The fields of a request that mmrl reads. The recipe decides how to sample, so it ignores the others."""

    messages: Annotated[list[_Message], Field(min_length=1)]
    model: str = "policy"
    tools: list[_Tool] | None = None
    tool_choice: Any = None
    max_tokens: PositiveInt | None = None
    max_completion_tokens: PositiveInt | None = None
    stop: Annotated[list[str], BeforeValidator(lambda own: [own] if isinstance(own, str) else own or [])] = []
    n: Literal[1] | None = None
    stream: bool | None = None

    @classmethod
    def read(cls, body: bytes) -> "Call":
        try:
            call = cls.model_validate_json(body)
        except ValidationError as error:
            problem = error.errors()[0]
            raise InputError(f"{'.'.join(map(str, problem['loc'])) or 'The body'}: {problem['msg']}.") from None
        if call.messages[-1].role == "assistant":
            raise InputError("messages: the last is the assistant's, and mmrl does not continue a reply.")
        return call

    @property
    def offered(self) -> tuple[Tool, ...]:
        functions = (tool.function for tool in self.tools or ())
        return tuple(Tool(own.name, own.description or "", own.parameters.model_dump()) for own in functions)


class _Answered(NamedTuple):
    call: Call
    reply: _Message

    def is_continued_by(self, later: Call) -> bool:
        known = len(self.call.messages)
        is_same = later.tools == self.call.tools and later.messages[:known] == self.call.messages
        if not (is_same and (new := later.messages[known + 1 :]) and later.messages[known].repeats(self.reply)):
            return False
        # At a user's turn, a template may drop the thoughts of a whole run of calls. Extending drops only the last.
        since_user = takewhile(lambda message: message.role != "user", reversed(self.call.messages))
        return not (any(own.thought for own in since_user) and any(own.role == "user" for own in new))


@dataclass(frozen=True)
class Completion:
    """A reply in OpenAI's terms."""

    message: dict[str, Any]
    finish_reason: str
    usage: dict[str, int]


class Chat:
    """Remembers an episode's calls, so that one which goes on from an earlier reply can keep that reply's tokens."""

    def __init__(self) -> None:
        self._answered: dict[int, _Answered] = {}  # by step. Only the replies that the agent got whole
        self._steps = 0

    def request(self, call: Call) -> ChatRequest:
        for step, answered in reversed(self._answered.items()):
            if answered.is_continued_by(call):
                known = len(answered.call.messages)
                drops_thought = call.messages[known].thought != answered.reply.thought
                return replace(_request(call, known + 1), after=step, drops_thought=drops_thought)
        return _request(call, 0)

    def complete(self, call: Call, reply: ChatReply) -> Completion:
        said = thoughts.outside_thought(reply.text, thoughts.TAG).strip()
        stopped = min((said.partition(stop)[0] for stop in call.stop if stop), key=len, default=said)
        try:
            content, calls = read_calls(stopped, call.offered if call.tool_choice != "none" else ())
        except InvalidAction:  # as from any other server, the agent gets what was written
            content, calls = stopped, []
        message: dict[str, Any] = {"role": "assistant", "content": content or (None if calls else "")}
        if thought := thoughts.split_thought(reply.text)[0]:
            message["reasoning_content"] = thought.strip()
        if calls:
            message["tool_calls"] = [_written(own, f"call_{self._steps}_{n}") for n, own in enumerate(calls)]
        if stopped == said:
            self._answered[self._steps] = _Answered(call, _Message.model_validate(message))
        self._steps += 1
        usage = {"prompt_tokens": reply.prompt_tokens, "completion_tokens": len(reply.tokens)}
        reason = "tool_calls" if calls else "length" if reply.cut_off else "stop"
        return Completion(message, reason, usage | {"total_tokens": sum(usage.values())})


def _request(call: Call, start: int) -> ChatRequest:
    """The request for the call's messages from `start` on."""
    turns, names = list[Observation](), dict[str | None, str]()  # of the tools, by their calls' ids
    for place, message in enumerate(call.messages):
        names |= {own.id: own.function.name for own in message.tool_calls or ()}
        if place >= start:
            turns.append(_turn(message, names.get(message.tool_call_id, "")))
    limit = call.max_completion_tokens or call.max_tokens
    parts = tuple(part for turn in turns for part in turn.parts)
    return ChatRequest(parts, turns=tuple(turns), tools=call.offered, limit=limit, stop=tuple(filter(None, call.stop)))


def _written(call: Command, name: str) -> dict[str, Any]:
    function = {"name": call.name, "arguments": json.dumps(dict(call.arguments), ensure_ascii=False)}
    return {"id": name, "type": "function", "function": function}


def _turn(message: _Message, result_of: str) -> Observation:
    parts = tuple(map(_part, message.content)) or (Text(""),)
    if message.thought:
        parts = Text(f"{thoughts.OPEN}\n{message.thought}\n{thoughts.CLOSE}\n\n"), *parts
    role = "system" if message.role == "developer" else message.role
    return Observation(parts, role, calls=message.calls, result_of=result_of, verbatim=True)


def _part(part: _TextPart | _ImagePart) -> Part:
    if isinstance(part, _TextPart):
        return Text(part.text)
    head, _, data = part.image_url.url.partition(",")
    if not (head.startswith("data:") and head.endswith(";base64")):
        raise InputError("image_url: mmrl fetches nothing. Send the image as data:image/png;base64,...")
    with explaining("image_url: its base64 cannot be read", ValueError):
        content = base64.b64decode(data)
    image_size(content)  # which refuses what is no image
    return Image(content)
