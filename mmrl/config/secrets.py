"""Redacts the secrets of URLs from a run's stored settings, and restores them when the run needs them."""

import os
from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from itertools import cycle
from typing import Any

from mmrl.config.recipes import derive
from mmrl.config.schema import Config
from mmrl.errors import InputError
from mmrl.redaction import is_redacted, map_texts, map_urls, redact_urls, remember_secrets

URLS_VARIABLE = "MMRL_URLS"
_CONTACTED = ("env", "rewards", "tools")
_PROMPTS_AND_PATHS = ("data", "model", "run", "system_prompt", "prompt_template")


def without_secrets(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Settings, nested or by dotted key, as a run stores and compares them."""
    return {key: _map_texts(_stored, key, value) for key, value in settings.items()}


def with_secrets(config: Config, unused: tuple[str, ...] = ()) -> Config:
    """The settings with each redacted URL taken from `MMRL_URLS`. The `unused` keys need none, in a source too."""
    values, restored = config.flat(), {}
    for key, value in values.items():
        if key.startswith(unused) or not any(_redacted(key, value, unused)):
            continue
        restored[key] = _restored(key, value)
        for name, text in _redacted(key, restored[key], unused):
            raise InputError(
                f"{name} holds {text:.200}, since a run stores no login or query value of a URL. "
                f"Give it again, as in {name}=..., or put the whole URL in the variable {URLS_VARIABLE}."
            )
    map_texts(remember_secrets, values | restored)
    return derive(config, restored)


def _map_texts(change: Callable[[bool, str], str], key: str, value: Any) -> Any:
    """Applies `change` to each text, and tells it if its URLs may be contacted, unlike a prompt's or a path's."""
    names = set(key.split("."))
    is_contacted = not names.isdisjoint(_CONTACTED) or names.isdisjoint(_PROMPTS_AND_PATHS)
    if isinstance(value, Mapping) and names.isdisjoint(_CONTACTED):
        return {name: _map_texts(change, f"{key}.{name}", item) for name, item in value.items()}
    if isinstance(value, list):
        return [_map_texts(change, key, item) for item in value]
    return map_texts(partial(change, is_contacted), value)


def _stored(is_contacted: bool, text: str) -> str:
    return redact_urls(text, only_credentials=not is_contacted)


def _restored(key: str, value: Any) -> Any:
    """Restores a value's URLs. Those that differ only in their secrets, as an app's instances may, go in order."""
    urls = os.environ.get(URLS_VARIABLE, "").split()

    @cache
    def candidates(is_contacted: bool, stored: str) -> Iterator[str]:
        return cycle([url for url in urls if _stored(is_contacted, url) == stored] or [stored])

    return _map_texts(lambda contacted, text: map_urls(lambda url: next(candidates(contacted, url)), text), key, value)


def _redacted(key: str, value: Any, unused: tuple[str, ...]) -> Iterator[tuple[str, str]]:
    """Each text that has lost a secret, with the key by which an override gives it."""
    if isinstance(value, Mapping):
        for name, item in value.items():
            if key == "env.options" or name not in unused:
                yield from _redacted(f"{key}.{name}" if key == "env.options" else key, item, unused)
    elif isinstance(value, list):
        for item in value:
            yield from _redacted(key, item, unused)
    elif isinstance(value, str) and is_redacted(value):
        yield key, value
