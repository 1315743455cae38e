"""Prompt templates: text with `{column}`s in it, or a Jinja file."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from mmrl.columns import Columns, Row, fold
from mmrl.config.prompt_files import JINJA_SUFFIXES, MAX_PROMPT_FILE
from mmrl.data import jinja_process
from mmrl.data.jinja_process import OverBudget, join_up_to
from mmrl.data.media import without_media
from mmrl.data.slots import with_slots
from mmrl.errors import InputError, suggest
from mmrl.text_files import read_text
from mmrl.values import as_text, plain

# The braces of a LaTeX command are matched first, so that \boxed{answer} does not give the answer away.
_FIELD = re.compile(r"(\\[A-Za-z]++(?:\{[^{}]*+\})++|\{\w[\w .-]*+\})")


@dataclass(frozen=True)
class Template:
    """A prompt template that has been checked against a source's columns."""

    title: str  # what messages call it
    names: frozenset[str]  # the columns that it shows, with `prompt` for the row's prompt
    fill: Callable[[dict[str, Any], int], str]  # from the value of each name. It may stop once past so many characters

    def render(self, prompt: str, prompt_key: str | None, row: Row) -> str:
        """Fills the template from a row. `prompt` holds the media's slots, and also stands for its own column."""
        keys = ("prompt", prompt_key)
        values = {name: prompt if name in keys else without_media(row.get(name)) for name in self.names}
        limit = MAX_PROMPT_FILE + sum(len(as_text(value)) for value in values.values())
        if len(text := self.fill(values, limit)) > limit:
            raise OverBudget(f"{self.title} adds more than {MAX_PROMPT_FILE:,} characters to the row. Shorten it.")
        return text


def load_template(setting: str, columns: Columns) -> Template:
    return _jinja(Path(setting), columns) if setting.endswith(JINJA_SUFFIXES) else _braces(setting, columns)


def _braces(text: str, columns: Columns) -> Template:
    pieces = _FIELD.split(with_slots(text))
    names = {}  # by the field as it is written
    for field in (piece for piece in pieces[1::2] if piece.startswith("{")):
        if (name := fold(field[1:-1])) == "prompt" or columns.has(name):
            names[field] = name
        elif near := get_close_matches(name, columns.choices() | {"prompt"}, n=1, cutoff=0.8):
            raise InputError(f"data.prompt_template has {{{name}}}, which is not a column. Did you mean {{{near[0]}}}?")

    def fill(values: dict[str, Any], limit: int) -> str:
        texts = {field: as_text(values[name]) for field, name in names.items()}
        return join_up_to((texts.get(piece, piece) for piece in pieces), limit)

    return Template("data.prompt_template", frozenset(names.values()), fill)


def _jinja(path: Path, columns: Columns) -> Template:
    source = with_slots(read_text(path, MAX_PROMPT_FILE).strip())
    variables = jinja_process.run(str(path), jinja_process.variables, source)
    names = {variable: "prompt" if variable == "content" else fold(variable) for variable in variables}
    for variable, name in sorted(names.items()):
        if name != "prompt" and not columns.has(name):
            nearest = suggest(name, {"content", *columns.names})
            raise InputError(f"{path} uses {variable}, which is not a column. {nearest}")

    def fill(values: dict[str, Any], limit: int) -> str:
        given = {variable: "" if values[name] is None else plain(values[name]) for variable, name in names.items()}
        return str(jinja_process.run(path.name, jinja_process.render, source, given, limit))

    return Template(path.name, frozenset(names.values()), fill)
