"""Prompt templates: text with `{column}`s in it, or a Jinja file."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from mmrl.config.recipes import JINJA_SUFFIXES
from mmrl.data.columns import Columns, Row, fold
from mmrl.data.media import without_media
from mmrl.data.slots import with_slots
from mmrl.data.values import as_text, plain
from mmrl.errors import InputError, suggest
from mmrl.text_files import read_text

# The braces of a LaTeX command are matched first, so that \boxed{answer} does not give the answer away.
_FIELD = re.compile(r"\\[A-Za-z]++(?:\{[^{}]*+\})++|\{(\w[\w .-]*+)\}")


@dataclass(frozen=True)
class Template:
    names: frozenset[str]  # the columns that it shows, with `prompt` for the row's prompt
    fill: Callable[[dict[str, Any]], str]  # from the value of each name

    def render(self, prompt: str, prompt_key: str | None, row: Row) -> str:
        """`prompt` has its media's slots, so it also stands for the column that it came from."""
        return self.fill(
            {name: prompt if name in ("prompt", prompt_key) else without_media(row.get(name)) for name in self.names}
        )


def load_template(setting: str, columns: Columns) -> Template:
    return _jinja(Path(setting), columns) if setting.endswith(JINJA_SUFFIXES) else _braces(setting, columns)


def _braces(text: str, columns: Columns) -> Template:
    names = set()
    for name in map(fold, filter(None, _FIELD.findall(text))):
        if name == "prompt" or columns.has(name):
            names.add(name)
        elif near := get_close_matches(name, columns.choices() | {"prompt"}, n=1, cutoff=0.8):
            raise InputError(f"data.prompt_template has {{{name}}}, which is not a column. Did you mean {{{near[0]}}}?")
    text = with_slots(text)

    def fill(values: dict[str, Any]) -> str:
        return _FIELD.sub(lambda found: as_text(values.get(fold(found[1] or ""), found[0])), text)

    return Template(frozenset(names), fill)


def _jinja(path: Path, columns: Columns) -> Template:
    from jinja2 import StrictUndefined, TemplateSyntaxError, meta
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    sandbox = ImmutableSandboxedEnvironment(undefined=StrictUndefined)
    source = with_slots(read_text(path).strip())
    try:
        template, variables = sandbox.from_string(source), meta.find_undeclared_variables(sandbox.parse(source))
    except TemplateSyntaxError as error:
        raise InputError(f"{path} line {error.lineno}: not a valid Jinja template ({error.message}).") from None
    names = {variable: "prompt" if variable == "content" else fold(variable) for variable in variables}
    for variable, name in sorted(names.items()):
        if name != "prompt" and not columns.has(name):
            raise InputError(
                f"{path} uses {variable}, which is not a column. {suggest(name, {'content', *columns.names})}"
            )

    def fill(values: dict[str, Any]) -> str:
        given = {variable: "" if values[name] is None else plain(values[name]) for variable, name in names.items()}
        try:
            return template.render(given)
        except Exception as error:  # a template's expressions can raise anything
            raise InputError(f"{path.name} cannot be rendered ({type(error).__name__}: {error}).") from None

    return Template(frozenset(names.values()), fill)
