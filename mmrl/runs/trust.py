"""Keeps a run folder from someone else from running code just by being opened.

A run's settings name the code of its rewards, tools and environment, and hosts to contact. Each such risk is taken
only if this user has trained with it, or names it again on the command line.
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


def trust(risk: str) -> None:
    with suppress(OSError):  # with a read-only home, the user is only asked to name it again
        _record(risk).parent.mkdir(parents=True, exist_ok=True)
        _record(risk).touch()


def is_trusted(risk: str) -> bool:
    return _record(risk).exists()


def _record(risk: str) -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return cache / "mmrl" / "trusted" / hashlib.sha256(risk.encode()).hexdigest()
