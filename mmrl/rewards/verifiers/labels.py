"""Reads labels in the forms in which tables hold them, and refuses those that a verifier cannot use."""

import math
import pickle
import re
import reprlib
import threading
from collections.abc import Callable, Hashable
from numbers import Number
from typing import Any, ParamSpec, TypeVar

from cachetools import LRUCache, cached

from mmrl.rewards.parsing.documents import MAX_CHARACTERS
from mmrl.syntax.coordinates import LARGEST
from mmrl.types import Task
from mmrl.values import structured

Given = ParamSpec("Given")
Read = TypeVar("Read")

_SEPARATOR = re.compile(r"[,\s]++")
_PYTHON_STYLE = re.compile(r"[\[{(\s]++'")


def unusable(verifier: str, answer: Any, needs: str) -> ValueError:
    return ValueError(
        f"The {verifier} verifier cannot use the label {reprlib.repr(answer)}: it needs {needs}. "
        "Correct the label or choose another verifier."
    )


def check_flags(**options: Any) -> None:
    for name, value in options.items():
        if not isinstance(value, bool):
            raise ValueError(f"The option {name} is {value!r}. Give true or false.")


def check_amounts(**options: Any) -> None:
    for name, value in options.items():
        if type(value) not in (int, float) or not 0 <= value < math.inf:
            raise ValueError(f"The option {name} is {value!r}. Give a number from 0 up.")


def remember_last(read: Callable[Given, Read]) -> Callable[Given, Read]:
    """Caches a function's latest result, since a group's responses share one label. Do not change the result."""
    return cached(LRUCache(1), key=_pickled, lock=threading.Lock())(read)


def _pickled(*args: Any, **kwargs: Any) -> Hashable:
    """A cache key. Lists and dicts cannot be hashed, and may have changed since the last call."""
    try:
        return pickle.dumps((args, kwargs))
    except (pickle.PicklingError, TypeError, AttributeError, RecursionError):
        return object()


def column_of(task: Task, name: str) -> Any:
    """The row's value in a column of this name in any letter case, or None if its cell is empty."""
    value = next((value for key, value in task.columns.items() if key.lower() == name), None)
    return None if isinstance(value, str | float) and (value == "" or value != value) else value


def decoded(answer: Any) -> Any:
    """Parses a list or dict that was saved as text, in JSON or as Python prints it. Other labels stay as they are."""
    if not isinstance(answer, str):
        return answer.tolist() if hasattr(answer, "tolist") else answer
    return structured(answer, bool(_PYTHON_STYLE.match(answer))) if len(answer) <= MAX_CHARACTERS else answer


def accepted_texts(verifier: str, answer: Any) -> list[str]:
    """A label, or each of a list of accepted ones. Text such as "[2014, 2016]" is one answer, not two."""
    value = decoded(answer)
    if isinstance(answer, str) and not (isinstance(value, list) and all(isinstance(item, str) for item in value)):
        value = answer
    labels = value if isinstance(value, list | tuple) and value else [value]
    for label in labels:
        if not (label.strip() if isinstance(label, str) else isinstance(label, Number) and label == label):
            raise unusable(verifier, answer, "text, a number, true or false, or a list of these, none empty")
    return [str(label) for label in labels]


def numbers_in(answer: Any) -> tuple[float, ...]:
    """The coordinates in [1, 2], "(1, 2)", "1 2" or, with decimal commas, "1,5;2,5". Empty for anything else."""
    if isinstance(answer, str):
        text = answer.strip("[]() \t\r\n")
        answer = text.replace(",", ".").split(";") if ";" in text else _SEPARATOR.split(text)
    if not isinstance(answer, list | tuple) or bool in map(type, answer):
        return ()
    try:
        values = tuple(map(float, answer))
    except (TypeError, ValueError, OverflowError):
        return ()
    return values if values and math.isfinite(sum(values)) and max(map(abs, values)) <= LARGEST else ()
