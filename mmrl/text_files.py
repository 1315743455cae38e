"""Reads text files: as their byte-order mark says, or else in a given encoding, or else as UTF-8."""

import codecs
import io
from collections.abc import Iterator
from pathlib import Path

from mmrl.errors import InputError

MAX_TEXT_SIZE = 256_000_000  # characters, of a file that is held whole

_MARKS = {  # UTF-32 comes first: its little-endian mark begins with UTF-16's
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_SAVE = "Save it as UTF-8."
_SAVE_OR_SET = "Save it as UTF-8, or set data.encoding to its encoding, such as cp1252, cp1251, gbk or utf-16-le."
# Half a surrogate pair is no text, so it can stand for bytes that do not decode, and show which line they are on.
_MARK_INVALID, _INVALID = "mmrl.mark", "\udfff"
codecs.register_error(_MARK_INVALID, lambda error: (_INVALID, getattr(error, "end")))  # noqa: B009


def known_encoding(name: str) -> str:
    """Returns `name`, or raises `ValueError` if files cannot be decoded with it."""
    try:
        io.TextIOWrapper(io.BytesIO(b"text"), name, _MARK_INVALID).read()
    except LookupError:
        raise ValueError("no text encoding has that name. Give one such as cp1252, cp1251 or gbk") from None
    except UnicodeError:  # as from utf-16, which needs a mark to tell the byte order
        raise ValueError("that does not say how to decode a file. Give one such as cp1252 or utf-16-le") from None
    return name


def read_text(path: Path, limit: int = MAX_TEXT_SIZE) -> str:
    """The whole text of a file that is not rows, with Unix line ends. It may have `limit` characters."""
    lines, size = [], 0
    for line in read_lines(path, None, limit, _SAVE):
        lines.append(line)
        if (size := size + len(line)) > limit:
            raise InputError(f"{path} has more than {limit:,} characters. Shorten it, or name the right file.")
    return "".join(lines)


def read_lines(path: Path, encoding: str | None, limit: int, remedy: str = _SAVE_OR_SET) -> Iterator[str]:
    """Lines with their ends, each cut after `limit` + 1 characters. `encoding` is the recipe's `data.encoding`."""
    try:
        with path.open("rb") as file:
            marked = next((name for mark, name in _MARKS.items() if file.peek(4).startswith(mark)), None)
            encoding = marked or encoding or "utf-8"
            with io.TextIOWrapper(file, encoding, _MARK_INVALID) as text:
                for number, line in enumerate(iter(lambda: text.readline(limit + 1), ""), start=1):
                    if "\0" in line or _INVALID in line:
                        cause = f"not valid {encoding.removesuffix('-sig')} text"
                        nul = " It holds NUL: remove that, unless the file is UTF-16." if "\0" in line else ""
                        raise InputError(f"{path} line {number}: {cause}.{nul} {_SAVE if marked else remedy}")
                    yield line
                    while line and not line.endswith("\n"):
                        line = text.readline(limit + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
