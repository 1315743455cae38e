"""Separates a response's thoughts from the rest, which alone can answer or act."""

import re
from collections.abc import Iterator
from typing import Literal

Mode = Literal["open", "closed", "none"]  # how a prompt leaves the reply's thought
OPEN, CLOSE = "<think>", "</think>"
EMPTY = f"{OPEN}\n\n{CLOSE}\n\n"  # as Qwen's templates write it
TAG = re.compile("</?think>", re.I)  # of chat templates
ENOUGH_TO_THINK = 1024  # tokens
ANY_TAG = re.compile(  # and those that other models, or a prompt, may use
    r"</?(?:(?:seed:)?think|thinking|thoughts?|reasoning|analysis|scratchpad|reflection)>|\u25c1/?think\u25b7"
    r"|\[/?think\]|<\|(?:begin|end)_of_thought\|>|<\|channel\|>(?:analysis|final)<\|message\|>",
    re.I,
)
_CLOSES = re.compile(r"/|end_of|final", re.I)
_NOT_OF_THE_KIND = re.compile(r"/|begin|end|analysis(?=<)|final")
_QUOTED_VALUE = r"""[=:(\[,]\s*+(?:"(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+')(?=\s*+[,)}\]])"""
_MARKUP = re.compile(r"<\w+>|\\boxed|[{\[]")


def outside_thought(text: str, tags: re.Pattern[str] = ANY_TAG) -> str:
    """The text without its thoughts, and nothing if it ends inside one, since its writer had not decided.

    A closing tag with no opening one ends a thought that began in the prompt.
    """
    kept: list[str] = []
    start, thinking = 0, False
    for tag in _tags(text, tags):
        if not thinking and _opens(tag):
            kept.append(text[start : tag.start()])
        elif not thinking:
            kept.clear()
        start, thinking = tag.end(), _opens(tag)
    # The blank line keeps what stood on either side of a thought from being read as one phrase.
    return "" if thinking else "\n\n".join([*kept, text[start:]])


def ends_in_thought(text: str) -> bool:
    """Whether the text's last <think> is never closed."""
    tags = list(_tags(text, TAG))
    return bool(tags) and _opens(tags[-1])


def split_thought(text: str) -> tuple[str | None, str]:
    """The thought that a text begins with, without its tags, and what follows. None if it begins with none."""
    tags = _tags(text, TAG)
    if (first := next(tags, None)) is None or (_opens(first) and text[: first.start()].strip()):
        return None, text
    if not _opens(first):
        return text[: first.start()], text[first.end() :]
    closing = next((tag for tag in tags if not _opens(tag)), None)
    return (text[first.end() : closing.start()], text[closing.end() :]) if closing else (text[first.end() :], "")


def mode_of(begun: str) -> Mode:
    """Whether a prefilled reply leaves its thought open or closed, or has none."""
    return "open" if ends_in_thought(begun) else "closed" if TAG.search(begun) else "none"


def whole_response(begun: str, continuation: str) -> str:
    """The response for parsers, rewards and records: with the tags and brackets that the prompt opened for it."""
    start = restored(begun)
    is_repeated = start.strip() == OPEN and continuation.lstrip().startswith(OPEN)
    return continuation if is_repeated else start + continuation


def restored(begun: str) -> str:
    """The part of a prefill that belongs to the response: from its first tag or bracket, but no empty thought."""
    thought, said = split_thought(begun)
    begun = said if mode_of(begun) == "closed" and not (thought or "").strip() else begun
    return begun[markup.start() :] if (markup := _MARKUP.search(begun)) else ""


def continuation_of(begun: str, response: str) -> str:
    """What a policy writes after `begun` to give a response, which may have a thought or not.

    An open thought is closed and never opened again, and no second one follows a closed one.
    """
    whole = response.lstrip()
    for repeated in (begun.strip(), split_thought(begun)[1].strip(), restored(begun).strip()):
        if repeated and whole.startswith(repeated):
            rest = whole.removeprefix(repeated)
            return rest.lstrip() if begun[-1].isspace() else rest
    (thought, said), mode = split_thought(response), mode_of(begun)
    if mode == "open":
        if thought is None:
            return EMPTY.removeprefix(f"{OPEN}\n") + response
        return _gap(begun) + thought.lstrip() + (CLOSE + said) * (bool(said) or not ends_in_thought(response))
    if thought is not None and mode == "closed":
        response = said.lstrip()
    elif thought is not None and not whole.lower().startswith(OPEN):
        response = OPEN + response
    return _gap(begun) + response


def _gap(begun: str) -> str:
    return " " if re.search(r"[\w.,:;!?]\Z", begun) else ""


def _tags(text: str, tags: re.Pattern[str]) -> Iterator[re.Match[str]]:
    """The tags that open or close a thought. One in a quoted value, as in type(content='</think>'), is only text."""
    place, opened = 0, None
    while tag := tags.search(text, place):
        if opened is None and text[place : tag.start()].strip():
            tag_or_value = re.compile(f"({tags.pattern})|{_QUOTED_VALUE}", re.I | re.S)
            if (tag := next((found for found in tag_or_value.finditer(text, place) if found[1]), None)) is None:
                return
        place, kind = tag.end(), _NOT_OF_THE_KIND.sub("", tag[0].lower())
        if opened in (None, kind):  # a thought may quote another kind's tags
            opened = kind if _opens(tag) else None
            yield tag


def _opens(tag: re.Match[str]) -> bool:
    return not _CLOSES.search(tag[0])
