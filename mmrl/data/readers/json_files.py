"""JSON and JSON lines. JSON lines are streamed, and a bad line costs one row. Any other JSON is parsed whole."""

import json
import re
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import psutil

from mmrl.columns import fold
from mmrl.data.layouts import PROMPT_KEYS
from mmrl.data.readers.records import MAX_ROW_SIZE, TOO_DEEP, Record, Records, excess
from mmrl.data.readers.splits import Split, split_kind
from mmrl.errors import InputError, Problem
from mmrl.text_files import read_lines

LINES_SUFFIXES = (".jsonl", ".ndjson")
_MEMORY_FACTOR = 5  # bytes in memory for each byte of a file that is parsed whole
_NO_DATA = re.compile(r"[\s\ufeff]*+(?:#|//|```|\Z)")  # a blank line, a comment or a Markdown fence
_BETWEEN_VALUES = re.compile(r"[\s,\ufeff]*")  # joining files leaves their byte-order marks between rows
_OPENS_DOCUMENT = re.compile(r"\s*(?:\{\s*\Z|\[\s*(?:\{|\Z))")


def read_json(path: Path, split: Split, encoding: str | None) -> Records:
    """The rows of objects one after another, of arrays, or of an object that wraps arrays."""
    if _is_json_lines(path, encoding):
        split.check_unsplit(path.name, path.stem)
        yield from _lines(path, encoding)
        return
    values = _document(path, encoding)
    keys = _wrapped_lists(values[0][1], path) if len(values) == 1 else []
    if len(keys) > 1 or any(map(split_kind, keys)):
        keys = [(yield from split.choose(keys, path.name))]
    else:
        split.check_unsplit(path.name, path.stem)
    if keys:
        values = [(1, values[0][1][keys[0]])]
    for line, value in values:
        if isinstance(value, list):
            yield from (Record(row, f"{path.name} row {number}", path.parent) for number, row in enumerate(value, 1))
        else:
            yield Record(value, f"{path.name} line {line}", path.parent)


def _is_json_lines(path: Path, encoding: str | None) -> bool:
    """The first line decides, since people save either form under either suffix."""
    lines = list(islice((line for line in read_lines(path, encoding, MAX_ROW_SIZE) if not _NO_DATA.match(line)), 2))
    if len(lines) < 2 or _OPENS_DOCUMENT.match(lines[0]):
        return False
    try:
        return bool(_line_values(lines[0], 1))
    except InputError:  # a bad first row, unless it goes on in an indented line
        return path.suffix.lower() in LINES_SUFFIXES and not lines[1][0].isspace()


def _lines(path: Path, encoding: str | None) -> Records:
    folder = path.parent
    for number, text in _unwrapped(read_lines(path, encoding, MAX_ROW_SIZE)):
        try:
            rows = _line_values(text, number)
        except InputError as error:
            yield Problem(f"{path.name} {error}")
        else:
            yield from (Record(row, f"{path.name} line {number}", folder) for row in rows)


def _unwrapped(lines: Iterable[str]) -> Iterator[tuple[int, str]]:
    """Each line with its number. One that leaves a brace open is joined with the indented lines that follow it."""
    held: list[str] = []
    first, is_open = 1, False
    for number, line in enumerate(("\n" if _NO_DATA.match(line) else line for line in lines), start=1):
        if not (is_open and line[0] in " \t\n]}"):
            yield first, "".join(held)
            held, first, is_open = [], number, line.count("{") > line.count("}")
        held.append(line)
    yield first, "".join(held)


def _line_values(line: str, number: int) -> list[Any]:
    # A list or an object takes dozens of times its text in memory, so they are counted before they are parsed.
    if message := excess(len(line), line.count("[") + line.count("{")):
        raise InputError(f"line {number}: {message}")
    return [value for _, value in _values(line.rstrip("\n"), number)]


def _document(path: Path, encoding: str | None) -> list[tuple[int, Any]]:
    if _MEMORY_FACTOR * (size := path.stat().st_size) > psutil.virtual_memory().available:
        raise InputError(f"{path.name} is too large to parse in the free memory. Write one row a line, as JSON lines.")
    text = "".join("\n" if _NO_DATA.match(line) else line for line in read_lines(path, encoding, size))
    try:
        return list(_values(re.sub(r",(?=\s*+]\s*+\Z)", "", text), 1))  # the last row may have its comma too
    except InputError as error:
        raise InputError(f"{path.name} {error}") from None


def _values(text: str, first_line: int) -> Iterator[tuple[int, Any]]:
    line, start, end = first_line, 0, 0
    while (gap := _BETWEEN_VALUES.match(text, end)) and gap.end() < len(text):
        line, start = line + text.count("\n", start, gap.end()), gap.end()
        try:
            value, end = _DECODER.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise InputError(f"line {first_line + error.lineno - 1}: {_explain(error)}") from None
        except RecursionError:
            raise InputError(f"line {line}: {TOO_DEEP}") from None
        except ValueError:  # Python's limit on the digits of an integer
            raise InputError(f"line {line}: a number has thousands of digits. Write it as text.") from None
        yield line, value


def _explain(error: json.JSONDecodeError) -> str:
    remedy = "Write a backslash as \\\\, or use / in paths." if "escape" in error.msg else "Correct it."
    if re.search(r",\s*[]}]\Z", error.doc[max(error.pos - 200, 0) : error.pos + 1]) or "trailing comma" in error.msg:
        remedy = "Remove the comma before the closing bracket."
    return f"not valid JSON ({error.msg.removesuffix(' at')} at column {error.colno}). {remedy}"


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A key with two different values gets an error as its value, which costs only the row that holds it."""
    members = dict(pairs)
    for key, value in pairs if len(members) < len(pairs) else ():
        if members[key] is not value and members[key] != value:
            members[key] = InputError(f"the key `{key:.60}` is given twice, with different values. Keep one.")
    return members


def _wrapped_lists(value: Any, path: Path) -> list[str]:
    """The keys of the lists of rows in an object that is not itself a row."""
    if not isinstance(value, dict):
        return []
    if prompts := [value[key] for key in value if _has_prompt([key])]:
        if isinstance(prompts[0], dict) and "0" in prompts[0]:
            raise InputError(f'{path.name} holds columns, not rows. Save it with orient="records".')
        return []
    lists = {key: items for key, items in value.items() if isinstance(items, list)}
    firsts = {key: next((item for item in items if isinstance(item, dict)), None) for key, items in lists.items()}
    keys = [key for key, row in firsts.items() if row and _has_prompt(row)]
    if not keys and path.suffix.lower() not in LINES_SUFFIXES:
        keys = [key for key, row in firsts.items() if row is not None]
    if {"images", "annotations"} <= set(keys):
        raise InputError(f"{path.name} is in COCO's layout. Convert it with data/coco.py in mmrl's repository.")
    return keys


def _has_prompt(keys: Iterable[str]) -> bool:
    return any(fold(key) in PROMPT_KEYS for key in keys)


_DECODER = json.JSONDecoder(object_pairs_hook=_object)
