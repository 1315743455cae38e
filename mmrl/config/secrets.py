"""Redacts the secrets of URLs from a run's stored settings, and restores them when the run needs them."""

import os
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import cycle
from typing import Any

from mmrl.config.recipes import derive
from mmrl.config.schema import Config
from mmrl.errors import InputError
from mmrl.redaction import is_redacted, map_texts, map_urls, redact_urls, remember_secrets

URLS_VARIABLE = "MMRL_URLS"
_PROMPTS_AND_PATHS = ("data", "model", "run")  # sections whose URLs are never contacted


def without_secrets(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Settings, nested or by dotted key, as a run stores and compares them."""
    return {key: map_texts(partial(_stored, key), value) for key, value in settings.items()}


def with_secrets(config: Config, unused: tuple[str, ...] = ()) -> Config:
    """The settings with each redacted URL taken from `MMRL_URLS`. Keys that start with one of `unused` need none."""
    values, restored = config.flat(), {}
    for key, value in values.items():
        if key.startswith(unused) or not any(_redacted(key, value)):
            continue
        restored[key] = _restored(key, value)
        for name, text in _redacted(key, restored[key]):
            raise InputError(
                f"{name} holds {text:.200}, since a run stores no login or query value of a URL. "
                f"Give it again, as in {name}=..., or put the whole URL in the variable {URLS_VARIABLE}."
            )
    map_texts(remember_secrets, values | restored)
    return derive(config, restored)


def _stored(key: str, text: str) -> str:
    return redact_urls(text, only_credentials=key.partition(".")[0] in _PROMPTS_AND_PATHS)


def _restored(key: str, value: Any) -> Any:
    """Restores a value's URLs. Those that differ only in their secrets, as an app's instances may, go in order."""
    urls = os.environ.get(URLS_VARIABLE, "").split()
    by_stored = {
        own: cycle([url for url in urls if _stored(key, url) == own]) for own in {_stored(key, u) for u in urls}
    }
    return map_texts(partial(map_urls, lambda url: next(by_stored[url]) if url in by_stored else url), value)


def _redacted(key: str, value: Any) -> Iterator[tuple[str, str]]:
    """Each text that has lost a secret, with the key by which an override gives it."""
    if isinstance(value, Mapping):
        for name, item in value.items():
            yield from _redacted(f"{key}.{name}" if key == "env.options" else key, item)
    elif isinstance(value, list):
        for item in value:
            yield from _redacted(key, item)
    elif isinstance(value, str) and is_redacted(value):
        yield key, value
