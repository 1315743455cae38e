"""Tells a prefilled reply, which the model continues, from one that a row gives in full."""

import re
from typing import Any

from mmrl.data import chat
from mmrl.data.finder import MediaFinder
from mmrl.syntax.calls import looks_like_call
from mmrl.syntax.thoughts import ends_in_thought, outside_thought
from mmrl.values import as_text, listed, structured

_FINISHED = re.compile(r"</answer>|\\boxed\{[^}]*+\}|\d\s*+[\])]|\}\s*+\Z", re.I)


def take_begun_reply(value: Any, answer: Any, in_prompt: bool, finder: MediaFinder) -> tuple[Any, str]:
    """The chat without a begun reply, and that reply's text.

    A last assistant turn is only begun if it ends inside a thought. As in TRL, it also is if the chat is `in_prompt`
    and the row has its `answer` elsewhere, unless the turn gives an answer itself.
    """
    turns = listed(structured(value))
    if len(turns) < 2 or not (text := chat.reply_text(turns[-1], finder)):
        return value, ""
    is_begun = ends_in_thought(text) or (in_prompt and answer is not None and not _answers(text, as_text(answer)))
    return (turns[:-1], text) if is_begun else (value, "")


def _answers(text: str, answer: str) -> bool:
    said = outside_thought(text)
    states_it = re.search(rf"(?<!\w){re.escape(answer.strip())}(?!\w)", said, re.I)
    return bool(states_it or _FINISHED.search(said) or (looks_like_call(said) and said.rstrip().endswith((">", ")"))))
