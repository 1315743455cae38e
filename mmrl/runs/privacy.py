"""What of a run's settings may leave the machine, in a report or through a logger."""

from collections.abc import Mapping
from typing import Any

_PRIVATE = ("options", "instances", "ray", "ray_options")  # they may hold addresses and passwords


def shareable(key: str, value: Any) -> Any:
    if value and (key.rpartition(".")[2] in _PRIVATE or key.startswith("vllm.")):
        return "(not shown)"
    if isinstance(value, Mapping):
        return {inner: shareable(inner, item) for inner, item in value.items() if item not in (None, {})}
    return [shareable("", item) for item in value] if isinstance(value, list) else value
