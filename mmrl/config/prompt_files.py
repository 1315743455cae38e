"""Replaces a system prompt or a template that names a text file by the file's text."""

import os
import re
from pathlib import Path
from typing import Any

from mmrl.errors import InputError
from mmrl.text_files import read_text

JINJA_SUFFIXES = (".jinja", ".jinja2", ".j2")
TEXT_KEYS = ("data.system_prompt", "data.prompt_template")
MAX_PROMPT_FILE = 100_000  # characters

# One word, since a sentence may end in a file's name. `/no_think` and `yes/no` are prompts.
_LIKE_A_PATH = re.compile(r"[\w@~:./\\-]+\.[A-Za-z][A-Za-z0-9]{1,7}|(?:\.{1,2}|~|/[\w.-]+)/[\w./-]*")
_JINJA_MARKUP = re.compile(r"\{%|\{\{\s*\w+\s*(?:\}\}|\|)")


def read_prompt_file(key: str, value: Any, base: Path) -> Any:
    """A setting's value, or the text of the file that it names if it is a prompt. Relative paths start at `base`."""
    if key not in TEXT_KEYS or not isinstance(value, str):
        return value
    is_template, is_jinja = key == "data.prompt_template", value.endswith(JINJA_SUFFIXES)
    if is_template and is_jinja:  # it is rendered for each row
        return value
    path = base / os.path.expanduser(value.strip())  # noqa: PTH111 - Path's raises for an unknown user
    if not os.path.isfile(path):  # noqa: PTH113 - Path's raises for a name that is too long
        if _LIKE_A_PATH.fullmatch(value.strip()):
            raise InputError(f"{key} names a file, and {path} is not one. Correct the path, or give the text itself.")
        return value
    if not (text := read_text(path, MAX_PROMPT_FILE).strip()):
        raise InputError(f"{key} names {path}, which is empty. Write the text in it, or unset the key.")
    if (is_template or is_jinja) and _JINJA_MARKUP.search(text):
        remedy = "End its name in .jinja" if is_template else "Write plain text, or use it as data.prompt_template"
        raise InputError(f"{key} names {path}, whose Jinja would not be rendered. {remedy}.")
    return text
