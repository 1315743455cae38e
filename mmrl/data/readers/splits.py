"""Chooses among a source's splits, and says so whenever the user did not."""

import os
import re
from collections.abc import Collection, Generator
from dataclasses import dataclass
from typing import Literal

from mmrl.errors import InputError, Problem, suggest

Purpose = Literal["train", "eval"]  # the key under `data` that names a source

_SPELLINGS = {
    "train": ("train", "training"),
    "test": ("test", "testing", "eval", "evaluation"),
    "validation": ("validation", "valid", "val", "dev"),
}
_KINDS = {spelling: kind for kind, spellings in _SPELLINGS.items() for spelling in spellings}
_SUITED = {"train": ("train",), "eval": ("test", "validation")}


def name_and_split(source: str) -> tuple[str, str | None]:
    """The two sides of `name@split`. An @ may also be part of a file's name."""
    name, _, split = source.rpartition("@")
    return (source, None) if not (name and split) or "/" in split or os.path.lexists(source) else (name, split)


def split_kind(name: str) -> str | None:
    """`train`, `test` or `validation`, for names such as `Train`, `val2017` and `charts_test`."""
    return next((_KINDS[word] for word in re.findall(r"[a-z]+", name.lower()) if word in _KINDS), None)


def is_split_name(name: str) -> bool:
    return name.lower().rstrip("0123456789") in _KINDS


@dataclass(frozen=True)
class Split:
    """The split to read from a source: the one that the user named, or else the one that suits the purpose."""

    name: str | None = None  # what followed the @
    purpose: Purpose = "train"

    def choose(self, names: Collection[str], source: str) -> Generator[Problem, None, str]:
        """Returns one of `names`, after yielding a warning if the choice might surprise."""
        if not names:
            raise InputError(f"{source} has no rows.")
        if self.name is not None:
            named = self.name if self.name in names else _only(_KINDS.get(self.name.lower(), ""), names)
            if named is None:
                raise InputError(f"{source} has no split {self.name}. {suggest(self.name, names)}")
            return named
        suited = [_only(kind, names) for kind in _SUITED[self.purpose]]
        chosen = next(filter(None, suited), None)
        if len(names) == 1:
            (only,) = names
            if not chosen and split_kind(only):
                use = "training" if self.purpose == "train" else "evaluation"
                message = f"its only split, {only}, is used for {use}. Add @{only} if that is meant."
                yield Problem(f"{source}: {message}", "warning")
            return only
        listed = ", ".join(sorted(names))
        if chosen is None:
            raise InputError(f"{source} has several splits ({listed}). Name one, as in {source}@{min(names)}.")
        yield Problem(f"{source}: of its splits ({listed}), {chosen} is read. Add @SPLIT to choose.", "warning")
        return chosen

    def within(self, chosen: str) -> "Split":
        """The split to read inside the chosen file or folder, in case that is divided again."""
        kind = split_kind(chosen)
        return Split(None, self.purpose if kind is None else "train" if kind == "train" else "eval")

    def check_unsplit(self, source: str, own_name: str) -> None:
        """Refuses a named split for a source that has none. As in `datasets`, its rows count as `train`."""
        if self.name not in (None, "train", own_name, split_kind(own_name)):
            raise InputError(f"{source} is not divided into splits. Remove @{self.name}.")


def _only(kind: str, names: Collection[str]) -> str | None:
    """The only split name of that kind, or None. `train` wins over `extra_train`."""
    found = [name for name in names if split_kind(name) == kind]
    found = [name for name in found if name == kind] or list(filter(is_split_name, found)) or found
    return found[0] if len(found) == 1 else None
