"""Reads labels in the forms in which tables hold them, and refuses those that a verifier cannot use."""

import ast
import json
import math
import pickle
import re
import reprlib
from collections.abc import Callable
from functools import wraps
from numbers import Number
from typing import Any, ParamSpec, TypeVar

from mmrl.rewards.parsing.documents import MAX_CHARACTERS
from mmrl.syntax.coordinates import LARGEST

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


def remember_last(read: Callable[Given, Read]) -> Callable[Given, Read]:
    """A group's responses are scored in a row, so their label need be read only once. Do not change the result."""
    last: tuple[bytes, Read] | None = None

    @wraps(read)
    def remembering(*args: Given.args, **kwargs: Given.kwargs) -> Read:
        nonlocal last
        try:
            key = pickle.dumps((args, kwargs))  # lists and dicts cannot be hashed, and may have changed since
        except (pickle.PicklingError, TypeError, AttributeError, RecursionError):
            return read(*args, **kwargs)
        if (known := last) is None or known[0] != key:
            known = last = key, read(*args, **kwargs)
        return known[1]

    return remembering


def decoded(answer: Any) -> Any:
    """A list or dict that was saved as text, by JSON or as Python prints it. Any other label stays as it is."""
    if not isinstance(answer, str):
        return answer.tolist() if hasattr(answer, "tolist") else answer
    text = answer.strip()
    if not text.startswith(("[", "{")) or len(text) > MAX_CHARACTERS:
        return answer
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        pass
    try:
        value = ast.literal_eval(text) if _PYTHON_STYLE.match(text) else None
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return answer
    return value if isinstance(value, list | dict) else answer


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
