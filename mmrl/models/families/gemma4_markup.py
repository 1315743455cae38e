"""Gemma 4's thoughts and calls, which have tokens of their own:

<|channel>thought
The sign is small.<channel|><|tool_call>call:zoom{box:[0,0,8,8],why:<|"|>to read it<|"|>}<tool_call|>
"""

import json
import re
from typing import Any

from mmrl.models.markup import Markup
from mmrl.syntax import thoughts
from mmrl.syntax.calls import TAGS

_OPEN, _CLOSE, _CALL, _END_CALL, _QUOTE = "<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>'
_OWN_OPENING = re.compile(r"<\|channel>(?:thought)?")
_OWN_CALL = re.compile(r"<\|tool_call>(?:call:([^{<]*+))?(.*?)(<tool_call\|>|\Z)", re.S)
_BARE_KEY = re.compile(r'(?<=[{,])\s*+([^\s"{}\[\],:][^"{}\[\],:]*+):')
_COMMON_TAG = re.compile(rf"({thoughts.OPEN}|{thoughts.CLOSE})\s*+")
_COMMON_CALL = re.compile(rf"\s?{TAGS[0]}(.*?){TAGS[1]}", re.S)


class Gemma4Markup(Markup):
    """Reads the thought channel as <think>, and a call as <tool_call> around JSON."""

    tokens = (_OPEN, _CLOSE, _CALL, _END_CALL, _QUOTE)

    def to_standard(self, text: str) -> str:
        text = _OWN_OPENING.sub(thoughts.OPEN, text).replace(_CLOSE, thoughts.CLOSE)
        return _OWN_CALL.sub(_common_call, text)

    def to_native(self, text: str) -> str:
        """Writes Gemma 4's own tags. A call comes last, and a tag among its arguments is only text."""
        start = len(text) if (call := _COMMON_CALL.search(text)) is None else call.start()
        said = _COMMON_TAG.sub(lambda tag: f"{_OPEN}thought\n" if tag[1] == thoughts.OPEN else _CLOSE, text[:start])
        return said + _COMMON_CALL.sub(_own_call, text[start:])


def _common_call(call: re.Match[str]) -> str:
    """Rewrites a call as JSON. A malformed call gives malformed JSON, which its reader then reports."""
    name, pieces = json.dumps((call[1] or "").strip(), ensure_ascii=False), call[2].split(_QUOTE)
    pieces[::2] = (_BARE_KEY.sub(lambda key: f'"{key[1].strip()}":', piece) for piece in pieces[::2])
    pieces[1::2] = (json.dumps(piece, ensure_ascii=False) for piece in pieces[1::2])
    return f'{TAGS[0]}{{"name": {name}, "arguments": {"".join(pieces)}}}' + TAGS[1] * bool(call[3])


def _own_call(call: re.Match[str]) -> str:
    try:
        read = json.loads(call[1])
        return f"{_CALL}call:{read['name']}{_own_value(read['arguments'])}{_END_CALL}"
    except (ValueError, KeyError, TypeError):
        return call[0]


def _own_value(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_own_value(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(_own_value, value))}]"
    return _QUOTE + value + _QUOTE if isinstance(value, str) else json.dumps(value)
