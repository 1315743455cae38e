"""Settings given from Python, which may hold what no YAML file can: functions and rows."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from mmrl.config.recipes import FROM_PYTHON, load_config
from mmrl.config.schema import Config, SourceConfig
from mmrl.config.secrets import with_secrets

Rewards = Sequence[Callable[..., Any] | str | Mapping[str, Any]]
Tools = Sequence[Callable[..., Any] | str]


@dataclass
class Given:
    """The reward functions, tools and rows passed from Python, which the recipe names with `FROM_PYTHON`."""

    functions: list[Callable[..., Any]] = field(default_factory=list)
    tools: list[Callable[..., Any]] = field(default_factory=list)
    rows: dict[str, Iterable[Mapping[str, Any]]] = field(default_factory=dict)


def read_call(
    recipe: str | os.PathLike[str],
    overrides: Mapping[str, Any] | None,
    rewards: Rewards | None,
    tools: Tools | None = None,
) -> tuple[Config, Given]:
    values, given = dict(overrides or {}), Given()
    if isinstance(values.get("data"), Mapping):
        values = {f"data.{key}": value for key, value in values.pop("data").items()} | values
    for key, chosen, functions in (("rewards", rewards, given.functions), ("tools", tools, given.tools)):
        if (chosen := values.get(key) if chosen is None else chosen) is not None and not _is_section(key, chosen):
            values[key] = [_named(own, functions) for own in (chosen if isinstance(chosen, list | tuple) else [chosen])]
    for split in ("train", "eval"):
        if f"data.{split}" in values:
            values[f"data.{split}"] = _source(values[f"data.{split}"], split, given)
    return with_secrets(load_config(recipe, values)), given


def _is_section(key: str, value: Any) -> bool:
    return key == "tools" and isinstance(value, Mapping)


def _named(entry: Any, functions: list[Callable[..., Any]]) -> Any:
    if isinstance(entry, Mapping) and "name" in entry:
        return {**entry, "name": _named(entry["name"], functions)}
    if not callable(entry):
        return entry
    functions.append(entry)
    return FROM_PYTHON + getattr(entry, "__name__", type(entry).__name__)


def _source(value: Any, split: str, given: Given) -> Any:
    if _names_a_source(value) or not isinstance(value, Iterable):
        return value
    if isinstance(value, list | tuple) and value and all(map(_names_a_source, value)):
        return value
    given.rows[FROM_PYTHON + split] = value
    return FROM_PYTHON + split


def _names_a_source(value: Any) -> bool:
    """Whether the value is a source and not a row, which may have a `path` too but also has other keys."""
    if isinstance(value, Mapping):
        return "path" in value and value.keys() <= SourceConfig.model_fields.keys()
    return isinstance(value, str | os.PathLike)
