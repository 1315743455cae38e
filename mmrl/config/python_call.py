"""Settings given from Python, which may hold what no YAML file can: functions and rows."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, count
from typing import Any

from mmrl.config.data import SourceConfig
from mmrl.config.recipes import FROM_PYTHON, load_config
from mmrl.config.schema import Config
from mmrl.config.secrets import with_secrets

Rewards = Sequence[Callable[..., Any] | str | Mapping[str, Any]]
Tools = Sequence[Callable[..., Any] | str]


@dataclass
class Given:
    """The reward functions, tools and rows passed from Python, which the recipe names with `FROM_PYTHON`."""

    functions: dict[str, Callable[..., Any]] = field(default_factory=dict)  # rewards and tools
    rows: dict[str, Iterable[Mapping[str, Any]]] = field(default_factory=dict)

    def name(self, function: Callable[..., Any]) -> str:
        """The name that stands for it. A second function of one name is numbered."""
        first = FROM_PYTHON + getattr(function, "__name__", type(function).__name__)
        names = chain([first], (f"{first}#{number}" for number in count(2)))
        return next(name for name in names if self.functions.setdefault(name, function) is function)


def read_call(
    recipe: str | os.PathLike[str],
    overrides: Mapping[str, Any] | None,
    rewards: Rewards | None,
    tools: Tools | None = None,
) -> tuple[Config, Given]:
    values, given = dict(overrides or {}), Given()
    if isinstance(values.get("data"), Mapping):
        values = {f"data.{key}": value for key, value in values.pop("data").items()} | values
    values |= {key: chosen for key, chosen in (("rewards", rewards), ("tools", tools)) if chosen is not None}
    for split in ("train", "eval"):
        if f"data.{split}" in values:
            values[f"data.{split}"] = _source(values[f"data.{split}"], split, given)
    return with_secrets(load_config(recipe, _with_names(values, given))), given


def _with_names(value: Any, given: Given, is_code: bool = False) -> Any:
    """Replaces each reward or tool function by its name, in the recipe, its sources and its stages."""
    if is_code and callable(value):
        return given.name(value)
    if isinstance(value, Mapping):
        code_keys = ("name", "use") if is_code else ("rewards", "tools", "tools.use")
        return {key: _with_names(item, given, key in code_keys) for key, item in value.items()}
    return [_with_names(item, given, is_code) for item in value] if isinstance(value, list | tuple) else value


def _source(value: Any, split: str, given: Given) -> Any:
    entries = value if isinstance(value, list | tuple) else [value]
    if not isinstance(value, Iterable) or _are_sources(entries):
        return value
    # A stage may read the rows again.
    given.rows[FROM_PYTHON + split] = list(value) if isinstance(value, Iterator) else value
    return FROM_PYTHON + split


def _are_sources(entries: Sequence[Any]) -> bool:
    """Whether they are sources and not rows, which may have a `path` too but also have other keys."""
    sources = [{"path": entry} if isinstance(entry, str | os.PathLike) else entry for entry in entries]
    fit = all(isinstance(own, Mapping) and own.keys() <= SourceConfig.model_fields.keys() for own in sources)
    return fit and any("path" in own or "env" in own for own in sources)
