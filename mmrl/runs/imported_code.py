"""Finds the user's own modules that a reward, tool, environment or part imports. None of them is run."""

import ast
import inspect
import site
import sys
import sysconfig
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from importlib.machinery import PathFinder
from importlib.util import resolve_name
from pathlib import Path
from typing import Any

from mmrl.data.file_digests import sha256_of

# Libraries are upgraded under a run, which is no change to its user's code.
_LIBRARIES = [
    Path(folder).resolve()
    for folder in (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
] + [Path(__file__).resolve().parents[1]]


def imported_by_name(name: str) -> dict[str, str]:
    """A digest of each module behind `file.py:function` or `module:function`, by the module's name."""
    place = name.rpartition(":")[0]
    if not place.endswith(".py"):
        return _digests([place] if place else [], sys.path)
    return _digests(list(_imports(Path(place), "")), [str(Path(place).parent), *sys.path])


def imported_by_function(function: Callable[..., Any]) -> dict[str, str]:
    """A digest of each module that a function uses, except its own, which may also set `train.steps`."""
    if not inspect.isfunction(function):
        return {}
    captured = inspect.getclosurevars(function)
    used = [*captured.globals.values(), *captured.nonlocals.values()]
    modules = {inspect.getmodule(value) for value in used if inspect.ismodule(value) or callable(value)}
    return _digests(sorted({module.__name__ for module in modules if module} - {function.__module__}), sys.path)


def _digests(names: Sequence[str], search: Sequence[str]) -> dict[str, str]:
    digests, waiting, seen = {}, list(names), {"__main__"}
    while waiting:
        if (name := waiting.pop()) in seen:
            continue
        seen.add(name)
        package = name.rpartition(".")[0]
        waiting += [package] if package else []
        if (file := _find(name, search)) and not any(map(file.resolve().is_relative_to, _LIBRARIES)):
            digests[name] = sha256_of(file)
            waiting += _imports(file, name if file.name == "__init__.py" else package)
    return digests


def _find(name: str, search: Sequence[str]) -> Path | None:
    """The module's source file. `importlib.util.find_spec` would run the packages that hold it."""
    origin = None
    for part in name.split("."):
        if (spec := PathFinder.find_spec(part, search)) is None:
            return None
        origin, search = spec.origin, list(spec.submodule_search_locations or ())
    return Path(origin) if origin and origin.endswith(".py") else None


def _imports(file: Path, package: str) -> Iterator[str]:
    """The names that a file imports anywhere, even by `import_module("name")`. Some are not modules."""
    with suppress(OSError, SyntaxError, ValueError):  # whatever runs the file reports that
        for node in ast.walk(ast.parse(file.read_bytes())):
            match node:
                case ast.Import(names=names):
                    yield from (alias.name for alias in names)
                case ast.ImportFrom(module=module, names=names, level=level):
                    with suppress(ImportError):  # a relative import, in a file that is in no package
                        source = resolve_name("." * level + (module or ""), package)
                        yield from (source, *(f"{source}.{alias.name}" for alias in names))
                case ast.Call(
                    func=ast.Attribute(attr="import_module") | ast.Name(id="import_module" | "__import__"),
                    args=[ast.Constant(value=str(name)), *_],
                ):
                    yield name
