"""Finds a part by its name in a recipe, whether it is built in or the user's own."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Generic, TypeVar, cast

from mmrl.errors import InputError, suggest
from mmrl.user_code import IMPORT_SECONDS, import_function

T = TypeVar("T")


@dataclass(frozen=True)
class Registry(Generic[T]):
    """The parts of one kind, such as advantages or environments.

    Built-in parts are listed as `module:name` and imported on first use, so listing one costs no import and a lower
    layer can name a part of a higher one. A user's `file.py:name` or `module:name` needs no entry.
    """

    key: str  # the recipe key that names such a part, for messages
    built_in: Mapping[str, str]

    def __iter__(self) -> Iterator[str]:
        return iter(self.built_in)

    def load(self, name: str, timeout: float = IMPORT_SECONDS) -> T:
        """Imports the function or class. A user's file may take `timeout` seconds to import."""
        if name in self.built_in:
            return cast("T", resolve_name(self.built_in[name]))
        if ":" not in name:
            hint = suggest(name, self.built_in)
            raise InputError(f"{self.key}: there is no {name}. {hint} Your own is written file.py:name.")
        return cast("T", import_function(name, self.key, timeout)[0])
