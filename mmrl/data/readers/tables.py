"""CSV and TSV, as spreadsheets export them. Cells stay text, so `007` and `NA` are what they say."""

import csv
import re
from collections import Counter
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from mmrl.data.layouts import PROMPT_KEYS
from mmrl.data.readers.records import MAX_ROW_SIZE, Record, Records, excess
from mmrl.errors import InputError, Problem
from mmrl.modalities import row_modalities
from mmrl.text_files import read_lines
from mmrl.values import may_mark_thousands

HEADER_LINES = 100  # the header is looked for in this many lines
MAX_COLUMNS = 4096
_SAMPLE_SIZE = 200_000  # characters, of each of them
_DELIMITERS = {",": "comma", ";": "semicolon", "\t": "tab", "|": "bar"}
_MEDIA_COLUMNS = {column for modality in row_modalities().values() for column in modality.columns}
_USUAL_NAMES = {*PROMPT_KEYS, *_MEDIA_COLUMNS, "id", "file_name", "answer", "label", "solution", "verifier"}
_DECLARED = re.compile(r'"?sep=([^\w\s"]|\t)"?[,;\t ]*', re.IGNORECASE)
_FENCE = re.compile(r"```\w*")
_DECIMAL = re.compile(r"[-+]?(?:\d+|\d{1,3}(?:[., \u00a0\u202f]\d{3})+)([.,])(?:\d{1,2}|\d{4,})|[-+]?0([.,])\d+")


@dataclass(frozen=True)
class _Header:
    """A candidate for a table's header row, under one delimiter."""

    delimiter: str
    names: list[str]  # up to the last that is not empty
    line: int  # its last line, counted from 1
    above: list[int]  # the widths of the rows above it
    usual: int  # how many of the names are ones that rows usually have
    fitting: int  # how many of the first rows have as many cells


def read_table(path: Path, encoding: str | None) -> Records:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_SIZE))
    header = _find_header(path, encoding)
    if header is None:
        return
    name, folder, width = path.name, path.parent, len(header.names)
    if width > MAX_COLUMNS:
        raise InputError(f"{name} line {header.line}: more than {MAX_COLUMNS:,} columns. Keep arrays in files.")
    if repeated := [key for key, count in Counter(header.names).items() if key and count > 1]:
        raise InputError(f"{name} line {header.line}: two columns are called `{repeated[0]:.60}`. Rename one.")
    if header.above and (header.usual < 2 or sum(cells >= width for cells in header.above) > 1):
        message = "this line is read as the header, and the text above it as a title. If that is wrong, remove it."
        yield Problem(f"{name} line {header.line}: {message}", "warning")
    decimal_comma, guessed = yield from _has_decimal_commas(path, encoding, header)
    for line, cells in _rows(path, encoding, header):
        origin = f"{name} line {line}"
        if isinstance(cells, str):
            yield Problem(f"{origin}: {cells}")
        elif len(cells) > width:
            remedy = f"Put quotes around a cell that holds a {_DELIMITERS.get(header.delimiter, 'separator')}"
            yield Problem(f"{origin}: {len(cells)} cells under {width} headings. {remedy}, or name the column.")
        else:
            named = enumerate(zip(header.names, cells + [""] * (width - len(cells)), strict=True), start=1)
            fields = {key or f"column {number}": cell or None for number, (key, cell) in named if key or cell}
            yield Record(fields, origin, folder, decimal_comma, guessed)


def _find_header(path: Path, encoding: str | None) -> _Header | None:
    lines = list(islice(read_lines(path, encoding, _SAMPLE_SIZE), HEADER_LINES))
    delimiters = ["," if path.suffix.lower() == ".csv" else "\t", *_DELIMITERS]  # the first wins a tie
    if lines and (declared := _DECLARED.fullmatch(lines[0].rstrip("\n"))):
        delimiters, lines[0] = [declared[1]], "\n"
    headers = filter(None, (_header_with(delimiter, lines) for delimiter in delimiters))
    return max(headers, key=lambda header: (header.usual, header.fitting), default=None)


def _header_with(delimiter: str, lines: list[str]) -> _Header | None:
    """The row with the most usual names, or failing that the first that is as wide as the table."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    rows = [(reader.line_num, cells) for row in reader if (cells := _trimmed(row))]
    if not rows:
        return None
    usual = [len(_USUAL_NAMES.intersection(map(str.lower, cells))) for _, cells in rows]
    widths = Counter(len(cells) for _, cells in rows)
    width = max(widths, key=lambda width: (width > 1, widths[width], width))
    if max(usual) > 1 or usual[0] == len(rows[0][1]):
        index = usual.index(max(usual))
        # Cells may hold such words too, as `image` and `label` do. A title has none.
        index = next((i for i in range(index) if usual[i] and len(rows[i][1]) >= len(rows[index][1])), index)
    else:
        wide = (i for i, (_, cells) in enumerate(rows) if len(cells) >= width and sum(map(bool, cells)) > 1)
        index = next(wide, 0)
    line, names = rows[index]
    fitting = sum(1 < len(cells) <= len(names) for _, cells in rows[index:])
    return _Header(delimiter, names, line, [len(cells) for _, cells in rows[:index]], usual[index], fitting)


def _trimmed(row: list[str]) -> list[str]:
    cells = [cell.strip() for cell in row]
    while cells and not cells[-1]:
        cells.pop()
    return [] if len(cells) == 1 and _FENCE.fullmatch(cells[0]) else cells


def _has_decimal_commas(
    path: Path, encoding: str | None, header: _Header
) -> Generator[Problem, None, tuple[bool, bool]]:
    """Whether commas are decimal, and whether that is only a guess from the semicolons of such spreadsheets."""
    if header.delimiter == ",":
        return False, False
    marks, doubtful = set(), None
    for line, cells in _rows(path, encoding, header):
        for cell in cells if isinstance(cells, list) else ():
            if number := _DECIMAL.fullmatch(cell):
                marks.add(number[1] or number[2])
            elif doubtful is None and may_mark_thousands(cell):
                doubtful = f"{path.name} line {line}: {cell}"
    if len(marks) == 1:
        return marks == {","}, False
    semicolons = header.delimiter == ";"
    if doubtful and (semicolons or "," in doubtful[-4:]):
        mark = "comma" if semicolons else "point"
        message = f"could be a decimal or thousands. The file is read as having a decimal {mark}."
        yield Problem(f"{doubtful} {message} If that is wrong, save it as comma-separated CSV.", "warning")
    return semicolons, True


def _rows(path: Path, encoding: str | None, header: _Header) -> Iterator[tuple[int, list[str] | str]]:
    """The first line of each row below the header, with its cells or with what is wrong with it."""
    taken: list[str] = []  # the lines of the row that is being read

    def lines() -> Iterator[str]:
        for line in islice(read_lines(path, encoding, MAX_ROW_SIZE), header.line, None):
            taken.append(line)
            yield line if len(line) <= MAX_ROW_SIZE else "\n"

    reader = csv.reader(lines(), delimiter=header.delimiter, skipinitialspace=True, strict=True)
    while True:
        line = header.line + reader.line_num + 1
        taken.clear()
        try:
            cells: list[str] | str = _trimmed(next(reader))
        except StopIteration:
            return
        except csv.Error:
            cells = _with_stray_quotes(taken, header, line)
        if too_large := excess(sum(map(len, taken))):
            if len(taken) > 1:  # nothing says where the next row begins
                raise InputError(f"{path.name} line {line}: a quoted cell runs past the limit on a row. Close it.")
            yield line, too_large
        elif cells and [cells[0].lstrip("\ufeff"), *cells[1:]] != header.names:  # joined files repeat it
            yield line, cells


def _with_stray_quotes(lines: list[str], header: _Header, first: int) -> list[str] | str:
    """The cells of a row that `csv` refuses, if it is only padded or is unquoted TSV. Otherwise what is wrong."""
    if len(lines) > 1:
        last = first + len(lines) - 1
        return f'a quote is never closed, and takes in the lines up to {last}. Close it, or write it as "" in quotes.'
    unpadded = re.sub(rf'" +(?={re.escape(header.delimiter)}|$)', '"', lines[0])
    try:
        return _trimmed(next(csv.reader([unpadded], delimiter=header.delimiter, skipinitialspace=True, strict=True)))
    except csv.Error:
        if header.delimiter == "\t":  # TSV is often written with no quoting at all
            return _trimmed(lines[0].split("\t"))
        return 'a cell goes on after its closing quote, or has none. Quote the whole cell, and write " in it as "".'
