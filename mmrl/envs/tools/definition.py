"""Turns typed functions into tools, and gives each task those of its source."""

import inspect
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Annotated, Any, TypeVar, get_type_hints

import cloudpickle
import pydantic

from mmrl.config.tasks import TaskSettings, ToolsConfig
from mmrl.errors import InputError, suggest
from mmrl.types import Task, Tool
from mmrl.user_code import FROM_PYTHON, code_digest, import_function

Function = TypeVar("Function", bound=Callable[..., Any])
_NUMBERS = {"type": "array", "items": {"type": "number"}}
Box = Annotated[
    tuple[float, float, float, float],
    pydantic.WithJsonSchema(_NUMBERS | {"format": "box", "minItems": 4, "maxItems": 4}),
]
"""The model writes it in its own coordinates, and the tool is given pixels of the task's first image."""
Span = Annotated[
    tuple[float, float],
    pydantic.WithJsonSchema(
        _NUMBERS | {"format": "span", "minItems": 2, "maxItems": 2, "description": "[start, end] in seconds"}
    ),
]
BUILT_IN = {
    "zoom": "mmrl.envs.tools.media:zoom",
    "frames": "mmrl.envs.tools.media:frames",
    "calculator": "mmrl.envs.tools.calculator:calculator",
}
SUPPLIED = ("task", "image", "video")


def tool(function: Function) -> Function:
    """Mark a plain or async function as a tool, and check at once that a model could call it.

    Its docstring describes it, and its annotated parameters are the arguments. Parameters named `task`, `image`
    (the first, as a PIL image) and `video` come from the task. It returns text, a value that JSON can hold, images,
    a `Video`, or a list of text and those. To refuse a call, it raises `InvalidAction` with the reason.
    """
    describe(function, "", 1.0)
    return function


class Toolsets:
    """The tools of all of a run's sources."""

    def __init__(
        self, settings: Iterable[TaskSettings], functions: Mapping[str, Callable[..., Any] | str] | None = None
    ) -> None:
        """`functions` are those given from Python, by the names that stand for them."""
        configs = {repr(own.tools): own.tools for own in settings}
        self._loaded = {key: load_tools(config, functions) for key, config in configs.items()}

    @property
    def digests(self) -> list[tuple[str, str]]:
        """The name and a digest of the code of each tool that is not built in."""
        return [(tool.name, digest) for tools in self._loaded.values() for tool, digest in tools.items() if digest]

    def attach(self, task: Task) -> Task:
        """The task with those of its source's tools that it has the media for."""
        return task.with_tools(self._loaded[repr(task.settings.tools)]) if task.settings.tools.use else task

    def refuse_unused(self, tasks: Sequence[Task]) -> None:
        used = {tool for task in tasks for tool in task.tools}
        for key in {repr(task.settings.tools) for task in tasks if task.settings.tools.use}:
            for tool in self._loaded[key].keys() - used:
                raise InputError(f"tools: no row has the image or video that {tool.name} needs. Remove it.")


def load_tools(config: ToolsConfig, functions: Mapping[str, Callable[..., Any] | str] | None = None) -> dict[Tool, str]:
    """The tools, each with a digest of its code unless it is built in."""
    tools = {}
    for name in ((functions or {}).get(own, own) for own in config.use):
        if not isinstance(name, str):
            tools[describe(name, _pickled(name), config.timeout)] = code_digest(name)
        elif name.startswith(FROM_PYTHON):
            raise InputError(f"tools: {name.removeprefix(FROM_PYTHON)} was given from Python. Pass it again.")
        elif ":" in (code := BUILT_IN.get(name, name)):
            function, digest = import_function(code, "tools")
            tools[describe(function, code, config.timeout)] = "" if name in BUILT_IN else digest
        else:
            raise InputError(
                f"tools: there is no {name}. {suggest(name, BUILT_IN)} Write your own as file.py:function."
            )
    names = [own.name for own in tools]
    if twice := [name for name in names if names.count(name) > 1]:
        raise InputError(f"tools: two are named {twice[0]}. Keep one, or rename it.")
    return tools


def describe(function: Callable[..., Any], code: str | bytes, deadline: float) -> Tool:
    name = getattr(function, "__name__", "")
    if not inspect.isroutine(function) or not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
        raise InputError(f"The tool {function!r:.60} must be a function, named in letters, digits and underscores.")
    if not (description := inspect.getdoc(function)):
        raise InputError(f"The tool {name} has no docstring, which is all that tells the model what it does.")
    try:
        schema = _without_titles(argument_model(function).model_json_schema())
    except (pydantic.PydanticUserError, NameError) as error:
        cause = str(error).partition("\n")[0]
        raise InputError(f"The tool {name} has an argument that a model cannot write. {cause}") from None
    supplied = tuple(key for key in inspect.signature(function).parameters if key in SUPPLIED)
    parameters = {key: value for key, value in schema.items() if key != "additionalProperties"}
    return Tool(name, description, parameters, supplied, code, deadline)


def argument_model(function: Callable[..., Any]) -> type[pydantic.BaseModel]:
    """A pydantic model of a tool's arguments. It uses aliases, since pydantic reserves `schema` and `json`."""
    hints, fields = get_type_hints(function, include_extras=True), {}
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise InputError(f"The tool {function.__name__} takes {parameter}. Give each parameter a keyword.")
        if name not in SUPPLIED and name not in hints:
            raise InputError(f"The tool {function.__name__} needs a type for {name}, as in `{name}: str`.")
        if name not in SUPPLIED:
            default = ... if parameter.default is parameter.empty else parameter.default
            fields[f"argument_{name}"] = hints[name], pydantic.Field(default, alias=name)
    settings = pydantic.ConfigDict(extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)
    model: type[pydantic.BaseModel] = pydantic.create_model("Arguments", __config__=settings, **fields)  # type: ignore[call-overload]
    return model


def _pickled(function: Callable[..., Any]) -> bytes:
    try:
        return bytes(cloudpickle.dumps(function))
    except Exception as error:
        raise InputError(
            f"The tool {getattr(function, '__name__', function)} cannot be sent to a process of its own ({error}). "
            "Open connections inside it, or name it as file.py:function."
        ) from None


def _without_titles(schema: Any) -> Any:
    if not isinstance(schema, dict):
        return list(map(_without_titles, schema)) if isinstance(schema, list) else schema
    return {k: _without_titles(v) for k, v in schema.items() if not (k == "title" and isinstance(v, str))}
