"""The tool `search`: BM25 over a local collection, by SQLite's full-text index. All workers read one index on disk."""

import hashlib
import json
import re
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Annotated

from filelock import FileLock
from pydantic import Field

from mmrl.caches import cache_file
from mmrl.envs.tools.definition import tool
from mmrl.errors import InputError, InvalidAction, explaining, explaining_access
from mmrl.log import log
from mmrl.text_files import MAX_TEXT_SIZE, read_lines, read_text

_SUFFIXES = (".jsonl", ".txt", ".md")
_TEXT_COLUMNS = ("text", "contents")
_MOST_QUERY_WORDS = 64
_UNSPACED_SCRIPTS = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"  # Thai, kana and Han: each character is a word
_UNSPACED = re.compile(f"[{_UNSPACED_SCRIPTS}]")
_WRITTEN_WORD = re.compile(rf"\S[^\s{_UNSPACED_SCRIPTS}]*+ ?")  # with any space after it
_WORD = re.compile(r"[^\W_]+")
_TABLES = """
    PRAGMA journal_mode = OFF;
    CREATE TABLE about (stamp, digest);
    CREATE TABLE passages (text);
    CREATE VIRTUAL TABLE words USING fts5(text, content='', tokenize='porter unicode61 remove_diacritics 2');
"""
_BEST = """
    SELECT text FROM passages JOIN (
        SELECT rowid AS id, bm25(words) AS rank FROM words WHERE words MATCH ? ORDER BY rank, id LIMIT ?
    ) ON passages.rowid = id ORDER BY rank, id
"""


@dataclass(frozen=True)
class Search:
    """Finds the passages of a local collection that best match a query (Robertson and Zaragoza 2009)."""

    path: str
    """A `.jsonl` file with a passage on each line, a `.txt` or `.md` file, or a folder of such files."""
    results: Annotated[int, Field(ge=1, le=50)] = 3
    """The passages that a call returns."""
    passage_words: Annotated[int, Field(ge=1)] = 100
    """The most words of a passage from a `.txt` or `.md` file."""

    def check(self) -> str:
        """Indexes the collection, unless that is done, and returns a digest of its passages."""
        with closing(_open_index(Path(self.path), self.passage_words)) as index:
            return str(index.execute("SELECT digest FROM about").fetchone()[0])

    @tool
    def search(self, query: str) -> str:
        """Find the passages that best match some words."""
        if not (words := list(dict.fromkeys(_WORD.findall(_spaced(query).lower())))):
            raise InvalidAction("The query has no words.")
        any_word = " OR ".join(f'"{word}"' for word in words[:_MOST_QUERY_WORDS])
        found = _shared_index(Path(self.path), self.passage_words).execute(_BEST, (any_word, self.results))
        return "\n".join(f"[{number}] {text}" for number, (text,) in enumerate(found, 1)) or "Nothing was found."


def _open_index(path: Path, passage_words: int) -> sqlite3.Connection:
    """The collection's index in the cache folder, which is built anew if a file's size or time has changed."""
    with explaining_access(f"The collection {path}"):
        path.stat()
        files = [own for own in (_files_in(path) if path.is_dir() else [path]) if own.suffix.lower() in _SUFFIXES]
        states = [(str(own), own.stat().st_size, own.stat().st_mtime_ns) for own in files]
    stamp, index = _digest(repr(states)), cache_file("search", f"{path.resolve()} {passage_words}")
    with explaining(f"The index of {path} cannot be written", OSError, sqlite3.Error, remedy="Set XDG_CACHE_HOME."):
        index.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with FileLock(index.with_suffix(".lock")):
            if _stamp_of(index) != stamp:
                log.info(f"Indexing {path} for the tool search.")
                _build(index, stamp, path, files, passage_words)
            return sqlite3.connect(index)


_shared_index = cache(_open_index)  # among the episodes of a worker


def _files_in(folder: Path) -> list[Path]:
    """Not hidden ones, which are copies and metadata, as in .ipynb_checkpoints or macOS's `._` files."""
    files = (own for own in sorted(folder.rglob("*")) if own.is_file())
    return [own for own in files if not any(name.startswith(".") for name in own.relative_to(folder).parts)]


def _stamp_of(index: Path) -> str | None:
    with suppress(sqlite3.Error), closing(sqlite3.connect(index)) as connection:
        return str(connection.execute("SELECT stamp FROM about").fetchone()[0])
    return None


def _build(index: Path, stamp: str, path: Path, files: Sequence[Path], passage_words: int) -> None:
    draft, digest, count = index.with_suffix(".draft"), hashlib.sha256(), 0
    draft.unlink(missing_ok=True)
    with closing(sqlite3.connect(draft)) as connection, connection:
        connection.executescript(_TABLES)
        for count, text in enumerate((text for file in files for text in _passages(file, passage_words)), 1):
            digest.update(json.dumps(text).encode())
            connection.execute("INSERT INTO passages (rowid, text) VALUES (?, ?)", (count, text))
            connection.execute("INSERT INTO words (rowid, text) VALUES (?, ?)", (count, _spaced(text)))
        connection.execute("INSERT INTO about VALUES (?, ?)", (stamp, digest.hexdigest()))
    if not count:
        raise InputError(f"The collection {path} has no passages. Give files that end in {', '.join(_SUFFIXES)}.")
    draft.replace(index)


def _passages(file: Path, passage_words: int) -> Iterator[str]:
    if file.suffix.lower() != ".jsonl":
        yield from _packed(re.split(r"\n\s*\n", read_text(file)), passage_words)
        return
    for number, line in enumerate(read_lines(file, None, MAX_TEXT_SIZE, "Save it as UTF-8."), 1):
        if line.strip():
            with explaining(f"{file} line {number}", ValueError, remedy='Write each as {"title": ..., "text": ...}.'):
                yield _passage(json.loads(line))


def _passage(row: object) -> str:
    texts = [row[name] for name in _TEXT_COLUMNS if name in row] if isinstance(row, dict) else []
    if not (isinstance(row, dict) and texts and isinstance(texts[0], str)):
        raise ValueError("it has no `text`")
    return " ".join((f"{row['title']}: {texts[0]}" if row.get("title") else texts[0]).split()).encode().decode()


def _packed(paragraphs: Sequence[str], most: int) -> Iterator[str]:
    """Joins short paragraphs and splits long ones, into passages of up to `most` words."""
    passage: list[str] = []
    for words in (_WRITTEN_WORD.findall(" ".join(own.split()) + " ") for own in paragraphs):
        for piece in (words[start : start + most] for start in range(0, len(words), most)):
            if len(passage) + len(piece) > most:
                yield "".join(passage).rstrip()
                passage = []
            passage += piece
    yield from ["".join(passage).rstrip()] if passage else []


def _spaced(text: str) -> str:
    return _UNSPACED.sub(r" \g<0> ", text)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
