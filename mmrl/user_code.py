"""Loads the code that a recipe names, and tells when it has changed."""

import hashlib
import inspect
import math
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from mmrl.deadlines import Deadline, DeadlinePassed
from mmrl.errors import InputError, suggest

FROM_PYTHON = "<python>:"  # in a run's settings, stands for rows or code that were passed as objects
IMPORT_SECONDS = 300.0  # a file may load a model as it is imported
LARGEST_REWARD = 1e12  # its square, summed over a step, still fits in float32

_provided: list[Mapping[str, Any]] = [{}]


@contextmanager
def providing(objects: Mapping[str, Any]) -> Iterator[None]:
    """Lets `import_function` find these objects, by their names with `FROM_PYTHON`, on any thread."""
    _provided.append(objects)
    try:
        yield
    finally:
        _provided.pop()


def import_function(name: str, key: str, timeout: float = IMPORT_SECONDS) -> tuple[Callable[..., Any], str]:
    """The function named `file.py:function` or `module:function`, and a digest of its whole file.

    `key` is the recipe key that names it, and `timeout` the seconds that importing it may take.
    """
    place, _, attribute = name.rpartition(":")
    if name.startswith(FROM_PYTHON):
        if name not in _provided[-1]:
            raise InputError(f"{key}: {attribute} was given from Python, and is not stored. Pass it again.")
        return _provided[-1][name], code_digest(_provided[-1][name])
    if place.endswith(".py") and not Path(place).is_file():
        raise InputError(f"{key}: the file {place} does not exist.")
    remedy = "Download what it needs beforehand, and keep its own work under `if __name__ == '__main__'`."
    deadline = Deadline(f"the import of {place}", timeout, remedy)
    try:
        module = deadline.call(_run_file, Path(place)) if place.endswith(".py") else deadline.call(import_module, place)
    except DeadlinePassed as error:
        raise InputError(f"{key}: {error}") from None
    except (Exception, SystemExit) as error:
        raise InputError(f"{key}: importing {place} failed with {type(error).__name__}: {error}") from error
    if not hasattr(module, attribute):
        functions = [key for key, value in vars(module).items() if inspect.isfunction(value) or inspect.isclass(value)]
        kind = "class" if attribute[:1].isupper() else "function"
        raise InputError(f"{key}: {place} has no {kind} {attribute}. {suggest(attribute, functions)}")
    file = getattr(module, "__file__", None)
    return getattr(module, attribute), hashlib.sha256(Path(file).read_bytes() if file else b"").hexdigest()


def file_digest(name: str) -> str:
    """A digest of the file in `file.py:name`, without running it. Empty for any other name."""
    path = Path(name.rpartition(":")[0])
    return hashlib.sha256(path.read_bytes()).hexdigest() if path.suffix == ".py" and path.is_file() else ""


def _run_file(path: Path) -> ModuleType:
    """Compiles the source itself: cached bytecode can miss an edit that the digest would record."""
    module = ModuleType(f"mmrl_user_{hashlib.sha256(bytes(path)).hexdigest()[:12]}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module  # dataclasses and pickle look a module up by its name
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # the file may import its neighbours
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
    return module


def code_digest(function: Callable[..., Any]) -> str:
    """A digest of a function given from Python: its own code, defaults, and plain values that it captured or holds.

    The rest of its file is left out, since that is usually the script that also sets `train.steps`.
    """
    described: Any = function
    if inspect.isclass(function) or not callable(function):  # by its class, since an environment's state changes
        kind = function if inspect.isclass(function) else type(function)
        described = tuple(item for item in vars(kind).items() if _counts(*item))
    return hashlib.sha256(repr(_describe(described, depth=3)).encode()).hexdigest()


def _counts(name: str, value: Any) -> bool:
    return inspect.isfunction(value) or not name.startswith("_")


def _describe(value: Any, depth: int) -> Any:
    if isinstance(value, str | bytes | int | float | None):
        return value
    if isinstance(value, tuple):
        return [_describe(item, depth) for item in value]
    if isinstance(value, frozenset):
        return sorted(map(repr, value))
    if inspect.iscode(value):
        return [value.co_code, value.co_names, _describe(value.co_consts, depth)]
    if depth == 0 or not callable(value) or inspect.isclass(value):
        return type(value).__name__  # lists and dicts are as often a function's notes as its settings
    if inspect.isfunction(value):
        captured = inspect.getclosurevars(value)
        used = tuple(sorted({**captured.globals, **captured.nonlocals}.items()))
        defaults = (value.__defaults__, tuple((value.__kwdefaults__ or {}).items()))
        return _describe((value.__code__, defaults, used), depth - 1)
    if hasattr(value, "func"):  # functools.partial
        return _describe((value.func, value.args, tuple(value.keywords.items())), depth - 1)
    attributes = getattr(getattr(value, "__self__", value), "__dict__", {})  # an object's, or a method's owner's
    method = getattr(value, "__func__", type(value).__call__)
    return _describe((method, tuple(sorted(attributes.items()))), depth - 1)


def finite(value: Any) -> float | None:
    """What a user's code returned, if it is one finite number."""
    try:
        return float(value) if hasattr(value, "__float__") and math.isfinite(value) else None
    except (TypeError, ValueError, OverflowError, RuntimeError):  # an array of several, or a huge integer
        return None


def reward_value(value: Any) -> float | None:
    """What a user's code gave as a reward, if it is one number that training can use."""
    number = finite(value)
    return number if number is not None and abs(number) <= LARGEST_REWARD else None
