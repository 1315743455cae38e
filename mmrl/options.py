"""Reads a part's options from its signature, and builds and calls the part with them.

A part is a function, whose options are its parameters with defaults, or a dataclass, whose options are its fields.
"""

import dataclasses
import inspect
import json
from collections.abc import Callable, Container, Mapping
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple, get_type_hints

from pydantic import ConfigDict, JsonValue, TypeAdapter
from pydantic_core import to_jsonable_python

from mmrl.errors import InputError

REQUIRED = inspect.Parameter.empty
_VALIDATION = ConfigDict(allow_inf_nan=False, arbitrary_types_allowed=True)
_UNANNOTATED = {bool: bool, int: int | float, float: float, str: str}


class Option(NamedTuple):
    """One option of a part: its annotation, with any constraints, and its default or `REQUIRED`."""

    kind: Any
    default: Any

    @property
    def written_default(self) -> Any:
        """The default as a recipe holds it, where a tuple is a list."""
        return self.default if self.default is REQUIRED else to_jsonable_python(self.default)


def options_of(part: Callable[..., Any], positional: int = 1, supplied: Container[str] = ()) -> dict[str, Option]:
    """A part's options by name. A parameter whose default no recipe could hold, such as a function, is none.

    A function's caller passes its first `positional` parameters, and those that `supplied` names.
    """
    found = {}
    fields = dataclasses.fields(part) if dataclasses.is_dataclass(part) else ()
    made = {field.name: field.default_factory() for field in fields if callable(field.default_factory)}
    for place, (name, parameter) in enumerate(inspect.signature(part).parameters.items()):
        default = made.get(name, parameter.default)
        is_passed = place == 0 or name in supplied or (place < positional and default is REQUIRED)
        is_named = parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
        if is_named and (inspect.isclass(part) or not is_passed) and (default is REQUIRED or _is_json(default)):
            found[name] = Option(_annotation(part, parameter), default)
    return found


def _is_json(value: Any) -> bool:
    try:
        return bool(json.dumps(value, allow_nan=False))
    except (TypeError, ValueError):
        return False


def _annotation(part: Callable[..., Any], parameter: inspect.Parameter) -> Any:
    """Resolves this annotation alone, since the others may name what is imported only for type checkers."""
    if parameter.annotation is parameter.empty:
        return _UNANNOTATED.get(type(parameter.default), JsonValue)
    holder = SimpleNamespace(__annotations__={parameter.name: parameter.annotation})
    owners = (own for own in getattr(part, "__mro__", ()) if parameter.name in inspect.get_annotations(own))
    module = inspect.getmodule(next(owners, part))
    return get_type_hints(holder, vars(module) if module else {}, include_extras=True)[parameter.name]


def validated(options: Mapping[str, Option], written: Mapping[str, Any], key: str) -> dict[str, Any]:
    """Each option's value: the written one, or else its default. Raises pydantic's error for one of the wrong type.

    `key` is the recipe key under which they are written, for messages.
    """
    values = {}
    for name, option in options.items():
        if option.default is REQUIRED and name not in written:
            hint = "A part's further parameters are its options, and a loss reads all its tensors from one TokenBatch."
            raise InputError(f"{key}.{name} has no default. Set it. {hint}")
        if name not in written or repr(written[name]) == repr(option.written_default):
            values[name] = option.default
        else:  # in a dict, so that the error names the option
            adapter = TypeAdapter(dict[str, option.kind], config=_VALIDATION)  # type: ignore[name-defined]
            values |= adapter.validate_python({name: written[name]})
    return values


def build(part: Callable[..., Any], values: Mapping[str, Any]) -> Any:
    """An instance of the class, or the function with its options bound."""
    return part(**values) if inspect.isclass(part) else partial(part, **values)


def call(function: Callable[..., Any], /, *arguments: Any, **supplied: Any) -> Any:
    """Passes as many of `arguments` as the function takes, and each of `supplied` that it has a parameter for."""
    parameters, passed = dict(inspect.signature(function).parameters), []
    for parameter, argument in zip(list(parameters.values()), arguments, strict=False):
        if parameter.kind is parameter.VAR_POSITIONAL:
            passed = list(arguments)
        is_given_by_name = supplied.get(parameter.name, argument) is not argument
        if is_given_by_name or parameter.kind not in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD):
            break
        passed.append(argument)
        del parameters[parameter.name]
    return function(*passed, **{name: value for name, value in supplied.items() if name in parameters})
