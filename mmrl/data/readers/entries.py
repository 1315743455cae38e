"""What each format's reader yields, and the limits that hold for all of them."""

import datetime
import math
from collections.abc import Iterable, Iterator, Mapping
from decimal import Decimal
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from mmrl.data.record import Record
from mmrl.data.spool import set_aside
from mmrl.errors import InputError, Problem

MAX_ROW_SIZE = 64_000_000  # characters or bytes: a photo of 45 MB fits, in base64
MAX_ROW_VALUES = 1_000_000
MAX_DEPTH = 32
MAX_ROWS = 10_000_000  # of one source
MAX_BROKEN_ROWS = 100_000

TOO_LARGE = f"the row is over {MAX_ROW_SIZE // 10**6} MB. Keep its media in files and give their paths."
TOO_MANY_ROWS = f"has more than {MAX_ROWS:,} rows, and all would be held in memory. Take a sample of them."
TOO_MANY_VALUES = f"the row has over {MAX_ROW_VALUES:,} values. Keep masks and arrays in files."
TOO_DEEP = f"the row is nested more than {MAX_DEPTH} levels deep, or holds itself. Flatten it."
# These only tell a row from a wrapper around rows, and a header from a title.
PROMPT_KEYS = frozenset(
    ("prompt", "question", "problem", "query", "instruction", "input", "messages", "conversations", "conversation")
)


class Entry(NamedTuple):
    """A row that has been parsed, but neither checked nor counted."""

    value: Any
    origin: str
    folder: Path
    decimal_comma: bool = False
    mark_is_guessed: bool = False


# An error stands for a row that could not be parsed. A warning stands for no row.
Entries: TypeAlias = Iterator[Entry | Problem]


def to_records(entries: Iterable[Entry | Problem], source: str) -> Iterator[Record | Problem]:
    """Numbers a reader's rows and checks each against the limits."""
    row, broken, warned = 0, 0, False
    for entry in entries:
        if isinstance(entry, Problem) and entry.level == "warning":
            yield entry
            continue
        if (row := row + 1) > MAX_ROWS:
            raise InputError(f"{source} {TOO_MANY_ROWS}")
        if isinstance(entry, Problem):
            if (broken := broken + 1) > MAX_BROKEN_ROWS:
                raise InputError(f"{source} has over {MAX_BROKEN_ROWS:,} unreadable rows, such as {entry.message}")
            yield Problem(entry.message, row=row)
            continue
        copier = _Copier(entry.origin)
        try:
            fields = copier.fields(entry.value)
        except InputError as error:
            yield Problem(f"{entry.origin}: {error}", row=row)
            continue
        if copier.not_finite is not None and not warned:
            warned = True
            message = f"`{copier.not_finite:.60}` holds NaN or Infinity. Those are read as null, in every row."
            yield Problem(f"{entry.origin}: {message}", "warning", row)
        yield Record(fields, row, entry.origin, entry.folder, entry.decimal_comma, entry.mark_is_guessed)
    if not row:
        raise InputError(f"{source} has no rows.")


class _Copier:
    """Copies one row into plain dicts and lists, within the limits, and sets its bytes aside."""

    def __init__(self, origin: str) -> None:
        self.not_finite: str | None = None  # a key under which NaN or Infinity was found
        self._origin = origin
        self._size = self._values = self._files = 0

    def fields(self, row: Any) -> dict[str, Any]:
        if not isinstance(row, Mapping):
            found = "null" if row is None else type(row).__name__
            raise InputError(f"expected an object, found {found}. Write each row as keys and values.")
        self._count(values=len(row))
        return {str(key): self._copy(value, str(key), 1) for key, value in row.items()}

    def _copy(self, value: Any, key: str, depth: int) -> Any:
        if isinstance(value, str):
            self._count(size=len(value))
            return value
        if value is None or isinstance(value, int):
            return value
        if isinstance(value, list | tuple | Mapping):
            if depth == MAX_DEPTH:
                raise InputError(TOO_DEEP)
            self._count(values=len(value))
            if isinstance(value, Mapping):
                return {inner: self._copy(item, key, depth + 1) for inner, item in value.items()}
            return [self._copy(item, key, depth + 1) for item in value]
        if isinstance(value, InputError):  # a reader left it in the place of a value
            raise value
        if isinstance(value, bytes | bytearray | memoryview):
            self._count(size=len(value))
            self._files += 1
            return set_aside(bytes(value), f"Embedded file {self._files} of {self._origin}")
        if isinstance(value, float) and not math.isfinite(value):  # pandas writes NaN for an empty cell
            self.not_finite = key
            return None
        if isinstance(value, Decimal | datetime.date | datetime.time):
            return format(value, "f") if isinstance(value, Decimal) else value.isoformat()
        if getattr(value, "ndim", None) in (0, 1) and hasattr(value, "tolist"):  # NumPy's numbers and vectors
            return self._copy(value.tolist(), key, depth)
        return value

    def _count(self, size: int = 0, values: int = 0) -> None:
        self._size += size
        self._values += values
        if self._size > MAX_ROW_SIZE:
            raise InputError(TOO_LARGE)
        if self._values > MAX_ROW_VALUES:
            raise InputError(TOO_MANY_VALUES)
