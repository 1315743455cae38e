"""JSON and JSONL. The content decides, not the suffix: objects one after another, an array, or a wrapped array."""

from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from mmrl.columns import fold
from mmrl.data.readers.entries import MAX_ROW_VALUES, PROMPT_KEYS, Entries, Entry
from mmrl.data.readers.json_scanner import BadJSON, Scanner
from mmrl.data.readers.splits import Split, split_kind
from mmrl.errors import InputError, Problem

LINES_SUFFIXES = (".jsonl", ".ndjson")


def read_json(path: Path, split: Split, encoding: str | None) -> Entries:
    scanner = Scanner(path, encoding)
    try:
        if lists := _wrapped_lists(path, encoding):
            if {"images", "annotations"} <= set(lists):
                raise InputError(f"{path.name} is in COCO's layout. Convert it with data/coco.py in mmrl's repository.")
            if len(lists) == 1 and not split_kind(lists[0]):
                split.check_unsplit(path.name, path.stem)
                split = Split(lists[0])
            yield from _wrapped_array(scanner, path, (yield from split.choose(lists, path.name)))
            return
        split.check_unsplit(path.name, path.stem)
        if _is_array(path, encoding):
            while scanner.peek():  # appending to a file leaves several
                yield from _array(scanner, path)
        else:
            yield from _objects(scanner, path)
    except BadJSON as error:  # past a mistake in an array, nothing says where the next row begins
        raise InputError(f"{path.name} line {scanner.line}: {error}") from None


def _objects(scanner: Scanner, path: Path) -> Entries:
    folder, name = path.parent, path.name
    while scanner.peek():
        line, column = scanner.line, scanner.column
        origin = f"{name} line {line}"
        try:
            value = scanner.value()
            if scanner.next_on_line() == ",":
                scanner.take(",")
            if scanner.next_on_line() not in ("", "{"):
                raise BadJSON(f"not valid JSON (Extra data at column {scanner.column}). Write one object a line.")
        except BadJSON as error:
            last = scanner.skip_row(column)
            yield Problem(f"{origin}: {error}" + (f" The row runs to line {last}." if last > line else ""))
        else:
            yield _entry(value, scanner.conflict, origin, folder)


def _array(scanner: Scanner, path: Path) -> Entries:
    folder, name = path.parent, path.name
    for row, _ in enumerate(scanner.items("[]"), start=1):
        origin = f"{name} row {row}" + (f" (line {scanner.line})" if scanner.line > 1 else "")
        yield _entry(scanner.value(), scanner.conflict, origin, folder)


def _wrapped_array(scanner: Scanner, path: Path, chosen: str) -> Entries:
    for _ in scanner.items("{}"):
        if _key(scanner) == chosen:
            yield from _array(scanner, path)
        else:
            deque(_pieces(scanner), maxlen=0)


def _entry(value: Any, conflict: str | None, origin: str, folder: Path) -> Entry | Problem:
    if conflict is not None:
        return Problem(f"{origin}: the key `{conflict:.60}` is given twice, with different values. Keep one.")
    return Entry(value, origin, folder)


def _is_array(path: Path, encoding: str | None) -> bool:
    """In JSONL, a first line such as `[1, 2]` is only a bad row."""
    scanner = Scanner(path, encoding)
    return scanner.take("[") and (path.suffix.lower() not in LINES_SUFFIXES or scanner.peek() in ("{", "]"))


def _wrapped_lists(path: Path, encoding: str | None) -> list[str]:
    """If the file is one object that is not itself a row, the keys of its lists of rows."""
    scanner = Scanner(path, encoding)
    lists: dict[str, bool] = {}  # of objects, and whether the first of them has a prompt
    try:
        for _ in scanner.items("{}"):
            if _has_prompt([key := _key(scanner)]):
                if scanner.peek() == "{" and "0" in scanner.value():
                    raise InputError(f'{path.name} holds columns, not rows. Save it with orient="records".')
                return []
            for count, item in enumerate(_pieces(scanner)):
                if count > MAX_ROW_VALUES and key not in lists:  # reading it as a row says what is wrong
                    return []
                if key not in lists and isinstance(item, dict):
                    lists[key] = _has_prompt(item)
        if scanner.peek():
            return []
    except BadJSON:
        if not any(lists.values()):
            return []
    with_prompts = [key for key, has_prompt in lists.items() if has_prompt]
    return with_prompts if with_prompts or path.suffix.lower() in LINES_SUFFIXES else list(lists)


def _key(scanner: Scanner) -> str:
    key = str(scanner.value())
    scanner.expect(":")
    return key


def _pieces(scanner: Scanner) -> Iterator[Any]:
    """Passes over the next value. An array may be of any size, and its items are yielded."""
    if scanner.peek() == "[":
        yield from (scanner.value() for _ in scanner.items("[]"))
    else:
        scanner.value()


def _has_prompt(keys: Iterable[str]) -> bool:
    return any(fold(key) in PROMPT_KEYS for key in keys)
