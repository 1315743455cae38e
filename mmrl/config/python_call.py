"""Settings given from Python, which may hold what no YAML file can: functions and rows."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from mmrl.config.recipes import FROM_PYTHON, load_config
from mmrl.config.schema import Config, SourceConfig

Rewards = Sequence[Callable[..., Any] | str | Mapping[str, Any]]


@dataclass
class Given:
    """The objects that names beginning with `FROM_PYTHON` stand for."""

    functions: list[Callable[..., Any]] = field(default_factory=list)
    rows: dict[str, Iterable[Mapping[str, Any]]] = field(default_factory=dict)


def read_call(
    recipe: str | os.PathLike[str], overrides: Mapping[str, Any] | None, rewards: Rewards | None
) -> tuple[Config, Given]:
    values, given = dict(overrides or {}), Given()
    if isinstance(values.get("data"), Mapping):
        values = {f"data.{key}": value for key, value in values.pop("data").items()} | values
    chosen = values.get("rewards") if rewards is None else rewards
    if chosen is not None:
        values["rewards"] = [_reward(r, given) for r in (chosen if isinstance(chosen, list | tuple) else [chosen])]
    for split in ("train", "eval"):
        if f"data.{split}" in values:
            values[f"data.{split}"] = _source(values[f"data.{split}"], split, given)
    # A run's own recipe holds what was worked out for that run, which may not suit this one.
    return load_config(recipe, values | {"robot.embodiment": None}), given


def _reward(reward: Any, given: Given) -> Any:
    if isinstance(reward, Mapping) and "name" in reward:
        return {**reward, "name": _reward(reward["name"], given)}
    if not callable(reward):
        return reward
    given.functions.append(reward)
    return FROM_PYTHON + getattr(reward, "__name__", type(reward).__name__)


def _source(value: Any, split: str, given: Given) -> Any:
    if _names_a_source(value) or not isinstance(value, Iterable):
        return value
    if isinstance(value, list | tuple) and value and all(map(_names_a_source, value)):
        return value
    given.rows[FROM_PYTHON + split] = value
    return FROM_PYTHON + split


def _names_a_source(value: Any) -> bool:
    """A row may have a `path` too, but not without a key that no source has."""
    if isinstance(value, Mapping):
        return "path" in value and value.keys() <= SourceConfig.model_fields.keys()
    return isinstance(value, str | os.PathLike)
