"""Keeps a run folder from someone else from running code just by being opened.

A run's settings name the code of its rewards and tools. That code is loaded only if this user has trained with it,
or names it again on the command line.
"""

import hashlib
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from mmrl.config.recipes import FROM_PYTHON


def own_code(names: Iterable[str]) -> list[str]:
    """Those that would be imported."""
    return [name for name in names if ":" in name and not name.startswith(FROM_PYTHON)]


def trust(reward: str) -> None:
    with suppress(OSError):  # with a read-only home, the user is only asked to name the reward again
        _record(reward).parent.mkdir(parents=True, exist_ok=True)
        _record(reward).touch()


def is_trusted(reward: str) -> bool:
    return _record(reward).exists()


def _record(reward: str) -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return cache / "mmrl" / "trusted_rewards" / hashlib.sha256(reward.encode()).hexdigest()
