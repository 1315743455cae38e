"""Fills the templates. Whatever goes into one is escaped, so text from rows and models stays text.

Pages are shared, so secrets and local paths are taken out of it too.
"""

import json
from pathlib import Path
from typing import Any

import jinja2

from mmrl.log import duration, printable
from mmrl.runs.changes import is_solved
from mmrl.runs.pictures import MOST_TEXT
from mmrl.runs.privacy import shareable_text

TEMPLATES = Path(__file__).with_name("templates")


def render(template: str, **values: Any) -> str:
    return _ENVIRONMENT.get_template(template).render(values)


def clip(value: Any, most: int = MOST_TEXT) -> str:
    """Any value as printable text. A long one loses its middle, since answers come last."""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    text = shareable_text(text)  # before a cut can make one unrecognisable
    if len(text) > most:
        text = f"{text[: most * 2 // 3]} … {text[-(most // 3) :]}"
    return printable(text.expandtabs(4))


def _shareable(value: Any) -> Any:
    """What a macro returns is markup, whose values have been through here already."""
    return shareable_text(value) if isinstance(value, str) and not hasattr(value, "__html__") else value


_ENVIRONMENT = jinja2.Environment(
    loader=jinja2.FileSystemLoader(TEMPLATES),
    autoescape=True,
    finalize=_shareable,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_ENVIRONMENT.tests["solved"] = is_solved
_ENVIRONMENT.filters |= {
    "clip": clip,
    "duration": duration,
    "score": "{:.3f}".format,
    "signed": "{:+.3f}".format,
    "short": "{:.3g}".format,
    "grouped": "{:,}".format,
}
