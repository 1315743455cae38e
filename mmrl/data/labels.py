"""A row's answer and demonstration, and its columns as rewards are given them."""

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NoReturn

from mmrl.columns import fold
from mmrl.data.layouts import KNOWN_KEYS
from mmrl.data.media import without_media
from mmrl.data.readers.records import Record
from mmrl.errors import InputError
from mmrl.modalities import timed
from mmrl.rewards.parsing.commitment import answer_span
from mmrl.syntax.calls import looks_like_call
from mmrl.types import Medium, Task
from mmrl.values import as_text, may_mark_thousands, number_list, plain, structured, whole_text, with_decimal_point

_ANSWER_TAGS = re.compile(r"<answer>((?:(?!</?answer>).)*+)</answer>", re.I | re.S)
_WORKING = re.compile(r"</think>|\\boxed|\banswer(?: is\b|:)", re.I)


def read_answer(label: Any, label_key: str | None, reply: Any) -> tuple[Any, str | None]:
    """The answer and the demonstration: the reply beside a label, or else whichever of them shows its working."""
    given = plain(reply if label is None else label, _no_answer)
    whole_text(as_text(given))
    demonstration = None if label is None else whole_text(as_text(reply)).strip() or None
    if not isinstance(given, str):
        return given, demonstration
    answer = text = given.strip()
    if tagged := _ANSWER_TAGS.findall(text):
        answer = tagged[-1].strip()
    elif label is None or label_key == "solution":
        answer = text.rpartition("\n#### ")[2]  # as GSM8K ends its solutions
        answer = (answer_span(answer) or answer) if _WORKING.search(answer) else answer
    worked = answer != text and not _ANSWER_TAGS.fullmatch(text)
    return answer or None, demonstration or (text if worked else None)


def demonstrated_turns(task: Task) -> list[str]:
    """A question's demonstration as turns: one response, or a list of its tool calls and then the answer."""
    match listed := structured(task.demonstration):
        case [first, _, *_] if looks_like_call(str(first)):
            return list(map(as_text, listed))
        case [str() | int() | float()] if task.settings.tools.use and not isinstance(structured(task.answer), list):
            return [as_text(listed[0])]  # after no call
    return [task.demonstration or ""]


def _no_answer(value: Any) -> NoReturn:
    kind = "binary data" if hasattr(value, "read_bytes") else type(value).__name__
    found = value if isinstance(value, float) else kind
    raise InputError(f"the answer holds {found}. Give text, finite numbers, or lists and mappings of them.")


def read_decimals(label: Any, reply: Any, record: Record, warnings: list[str]) -> tuple[Any, Any]:
    """Both cells of a table with decimal commas. An answer of `1,234` needs other numbers to show what it means."""
    answer = reply if label is None else label
    if may_mark_thousands(answer) and (record.mark_is_guessed or "." in answer):
        whole, part = re.split("[.,]", answer.strip())
        raise InputError(
            f"the answer {answer.strip()} may be a decimal or thousands. Write {whole}{part} or {whole},{part}0, "
            "or save the table as comma-separated CSV with decimal points."
        )
    for cell in filter(may_mark_thousands, (label, reply)):
        warnings.append(
            f"the table has decimal commas, and {cell.strip()} is read as {with_decimal_point(cell).strip()}. "
            "If its mark separates thousands, remove the mark."
        )
    return with_decimal_point(label), with_decimal_point(reply)


def kept_columns(record: Record, commas_are_decimal: bool, shown: Sequence[Medium]) -> dict[str, Any]:
    """The row for rewards. Keys that a layout knows are in lower case, as rewards ask for them."""
    columns: dict[str, Any] = {}
    for key, value in record.fields.items():
        name = fold(key) if fold(key) in KNOWN_KEYS else str(key).strip()
        if columns.get(name) is None:
            converted = record.decimal_comma and commas_are_decimal
            columns[name] = with_decimal_point(without_media(value)) if converted else without_media(value)
            if name == "evidence" and shown:
                columns[name] = _evidence(value, record.decimal_comma, bool(timed(shown))) or columns[name]
    return columns


def _evidence(value: Any, decimal_comma: bool, may_be_span: bool) -> list[float] | None:
    """The box or the span that text spells. Other data sets keep a quotation under this key."""
    for commas_are_decimal in (decimal_comma, False):  # a box may be written [10,20, 30,40] in any table
        items = number_list(value, commas_are_decimal)
        if len(items) in ((2, 4) if may_be_span else (4,)) and any(isinstance(item, str) for item in items):
            with suppress(ValueError):
                numbers = [float(with_decimal_point(as_text(item))) for item in items]
                return numbers if all(map(math.isfinite, numbers)) else None
    return None
