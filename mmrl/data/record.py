"""What a reader yields."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True, slots=True)
class Record:
    """One row as it was written, before any layout is applied."""

    fields: Mapping[str, Any]  # embedded media may have been set aside, and stand here as `Stored`
    row: int  # counted from 1, among the rows of its source; blank lines and headers do not count
    origin: str  # for messages: "rows.jsonl line 14"
    folder: Path  # where its relative paths start, unless the recipe says otherwise
    decimal_comma: bool = False  # its table writes 1,5 for one and a half
    mark_is_guessed: bool = False  # no number in its table shows which mark is the decimal one
