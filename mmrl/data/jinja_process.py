"""Runs a user's Jinja template in a process of its own, since Jinja's sandbox bounds neither time nor memory."""

import operator
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from typing import Any

from jinja2 import StrictUndefined, TemplateSyntaxError, meta
from jinja2.sandbox import ImmutableSandboxedEnvironment

from mmrl.errors import InputError
from mmrl.workers import Worker, WorkerError, WorkerLost

DEADLINE = 5.0  # seconds, for one row
MEMORY = 2**30
_SANDBOX = ImmutableSandboxedEnvironment(undefined=StrictUndefined)
_compiled = lru_cache(maxsize=16)(_SANDBOX.from_string)


class OverBudget(InputError):
    """A template passed a limit. It would do so on other rows too, so reading stops at the first."""


def run(name: str, job: Callable[..., Any], *arguments: Any) -> Any:
    """Calls `variables` or `render` in that process. `name` is what messages call the template."""
    try:
        return _WORKER.call(job, *arguments, deadline=DEADLINE)
    except WorkerLost as error:
        cause = f"takes more than {DEADLINE:g} seconds" if "deadline" in str(error) else "ended its process"
        raise OverBudget(f"{name} {cause}. Shorten its loops and its arithmetic.") from None
    except WorkerError as error:
        if error.kind == "MemoryError":
            raise OverBudget(f"{name} takes more than {MEMORY >> 30} GiB of memory. Make it build less.") from None
        if error.kind == InputError.__name__:
            raise InputError(f"{name} {error.message}") from None
        raise InputError(f"{name} cannot be rendered ({error.kind}: {error.message:.200}).") from None


def variables(source: str) -> set[str]:
    """A job for `run`: the names that the template takes from a row."""
    try:
        _compiled(source)  # which already works out constants, such as 9 ** 9 ** 9
        return meta.find_undeclared_variables(_SANDBOX.parse(source))
    except TemplateSyntaxError as error:
        raise InputError(f"line {error.lineno}: not a valid Jinja template ({error.message}).") from None


def render(source: str, values: Mapping[str, Any], limit: int) -> str:
    """A job for `run`: the template's text for these values."""
    return join_up_to(_compiled(source).generate(values), limit)


def join_up_to(pieces: Iterable[str], limit: int) -> str:
    """Joins the pieces of a text, and stops soon after `limit` characters."""
    taken, size = [], 0
    for piece in pieces:
        taken.append(piece[: limit + 1])
        if (size := size + len(piece)) > limit:
            break
    return "".join(taken)


def _build() -> Callable[..., Any]:
    return operator.call


_WORKER = Worker("template", _build, memory=MEMORY)
