"""Fills the templates. Whatever goes into one is escaped, so text from rows and models stays text."""

import json
from pathlib import Path
from typing import Any

import jinja2

from mmrl.log import duration, printable
from mmrl.runs.pictures import MOST_TEXT

TEMPLATES = Path(__file__).with_name("templates")


def render(template: str, **values: Any) -> str:
    return _ENVIRONMENT.get_template(template).render(values)


def clip(value: Any, most: int = MOST_TEXT) -> str:
    """Any value as text that can be read. Of a long one the end stays too, since answers come last."""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    if len(text) > most:
        text = f"{text[: most * 2 // 3]} … {text[-(most // 3) :]}"
    return printable(text.expandtabs(4))


_ENVIRONMENT = jinja2.Environment(
    loader=jinja2.FileSystemLoader(TEMPLATES),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_ENVIRONMENT.filters |= {
    "clip": clip,
    "duration": duration,
    "score": "{:.3f}".format,
    "signed": "{:+.3f}".format,
    "short": "{:.3g}".format,
    "grouped": "{:,}".format,
}
