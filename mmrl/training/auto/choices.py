"""Values that were derived for `auto` keys, and how they enter a recipe."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from mmrl.config.algorithm import without_defaults
from mmrl.config.recipes import AUTO_KEYS, DEFAULTS, build_config
from mmrl.config.schema import Config
from mmrl.log import log

WITH_DEMONSTRATIONS, RL_ALONE = "guided", "grpo"  # the presets that `algorithm: auto` chooses between
SMALL_HIDDEN_SIZE = 1024  # the largest that takes the settings which were chosen on SmolVLM2-256M
_FOLLOWING_THE_ROWS = ("train.steps", "eval.validate_every")


@dataclass(frozen=True)
class Choice:
    """The value of one `auto` key."""

    key: str
    value: Any
    reason: str

    def __str__(self) -> str:
        return f"Chose {self.key.removesuffix('.name')}={json.dumps(self.value, ensure_ascii=False)}: {self.reason}."


def with_choices(config: Config, choices: Iterable[Choice]) -> Config:
    if not (values := {choice.key: choice.value for choice in choices}):
        return config
    known = without_defaults(config.flat()) if "algorithm.name" in values else config.flat()
    return build_config(known | values | {"run.auto": [key for key in config.run.auto if key not in values]})


def announced(config: Config, choices: Sequence[Choice]) -> Config:
    for choice in (own for own in choices if own.key in AUTO_KEYS or own.value != DEFAULTS[own.key]):
        log.info(str(choice))
    return with_choices(config, choices)


def as_trained(config: Config, trained: Config) -> Config:
    """Gives the `auto` keys of a resumed run the values that it has trained with. Its length is derived again."""
    values = trained.flat()
    if trained.algorithm.name != WITH_DEMONSTRATIONS:  # any other was named, and must be so again
        values["algorithm.name"] = RL_ALONE
    kept = (key for key in config.run.auto if key not in _FOLLOWING_THE_ROWS)
    return with_choices(config, [Choice(key, values[key], "the run began with it") for key in kept])
