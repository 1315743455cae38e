"""Reads a row's chat messages, in any trainer's spelling."""

import re
from collections.abc import Mapping
from typing import Any

from mmrl.columns import Row, fold
from mmrl.data.finder import MediaFinder
from mmrl.data.media import is_url, media_kind
from mmrl.data.slots import Message, Role
from mmrl.errors import InputError, suggest
from mmrl.modalities import row_modalities
from mmrl.syntax.calls import looks_like_call
from mmrl.syntax.thoughts import ends_in_thought, outside_thought
from mmrl.values import as_text, listed, structured, whole_text

_FINISHED = re.compile(r"</answer>|\\boxed\{[^}]*+\}|\d\s*+[\])]|\}\s*+\Z", re.I)
_ROLES: dict[str, Role] = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "bot", "function_call", "tool_call"), "assistant"),
    **dict.fromkeys(("tool", "observation", "tool_response", "function"), "tool"),
}
_ROLE_KEYS = ("role", "from", "human")
_INLINE_FILE = re.compile(r"<(\w++)>([^<>]++)</\1>")


def is_chat(value: Any) -> bool:
    """Whether the value is a list of messages. In text, which may be other JSON, the first needs a known role."""
    first = next(iter(listed(structured(value))), None)
    roles = [item for key, item in first.items() if fold(key) in _ROLE_KEYS] if isinstance(first, Mapping) else []
    return any(not isinstance(value, str) or fold(role) in _ROLES for role in roles)


def read_chat(value: Any, finder: MediaFinder) -> tuple[list[Message], Any]:
    """The messages up to the last assistant turn, if the chat ends in one, and that turn's content."""
    turns = [turn for item in listed(structured(value)) for turn in _turns(item)]
    reply = turns.pop()[1] if turns and turns[-1][0] == "assistant" else None
    if not turns or turns[-1][0] not in ("user", "tool"):
        raise InputError("the chat has no user turn for the model to answer. End it with one, or with its reply.")
    if _is_blocks(reply):
        last = message("assistant", reply, finder)
        if kind := next((kind for kind in row_modalities() if last.media[kind]), None):
            raise InputError(f"the model would never see the {kind} in the last assistant turn. Move it.")
        reply = last.text
    return [message(role, content, finder) for role, content in turns], reply


def take_begun_reply(value: Any, answer: Any, in_prompt: bool, finder: MediaFinder) -> tuple[Any, str]:
    """The chat without a begun reply, and that reply's text.

    A last assistant turn is only begun if it ends inside a thought. As in TRL, it also is if the chat is `in_prompt`
    and the row has its `answer` elsewhere, unless the turn gives an answer itself.
    """
    items = listed(structured(value))
    if len(items) < 2:
        return value, ""
    role, content = _turns(items[-1])[0]  # an item of two turns begins with the user's
    if role != "assistant" or not (isinstance(content, str) or _is_blocks(content)):
        return value, ""
    last = message(role, content, finder)
    is_unanswered = in_prompt and answer is not None and not _answers(last.text, as_text(answer))
    is_begun = last.text and not any(last.media.values()) and (ends_in_thought(last.text) or is_unanswered)
    return (items[:-1], last.text) if is_begun else (value, "")


def _answers(text: str, answer: str) -> bool:
    said = outside_thought(text)
    states_it = re.search(rf"(?<!\w){re.escape(answer.strip())}(?!\w)", said, re.I)
    return bool(states_it or _FINISHED.search(said) or (looks_like_call(said) and said.rstrip().endswith((">", ")"))))


def read_history(value: Any, finder: MediaFinder) -> list[Message]:
    """Earlier exchanges, as pairs of a question and its reply."""
    pairs = [listed(pair) for pair in listed(structured(value))]
    if any(len(pair) != 2 for pair in pairs):
        raise InputError("`history` must list pairs of a question and its reply.")
    roles: tuple[Role, Role] = ("user", "assistant")
    return [message(role, text, finder) for pair in pairs for role, text in zip(roles, pair, strict=True)]


def message(role: Role, content: Any, finder: MediaFinder) -> Message:
    """Makes a message from text, or from a list of content blocks."""
    if not _is_blocks(content):
        is_value = role in ("assistant", "tool") and not media_kind(content)  # such as a box, or a tool's result
        if not (isinstance(content, str | int | float | None) or is_value):
            raise InputError(f"a {role} turn must be text or a list of content blocks, not {content!r:.60}.")
        return Message(role, whole_text(as_text(content)))
    result = Message(role, "")
    for block in content:
        # Qwen's examples leave the type out beside a medium's settings.
        kind = _block_type(block) or Row(block).first(row_modalities()) or ""
        if kind == "text":
            result.text += whole_text(as_text(block.get("text") or block.get("value")))
        elif kind in row_modalities():
            result.text += _slots_of_block(result, kind, Row(block), finder)
        elif kind == "audio":
            raise unreadable(f"a block of {kind}")
        else:
            known = ", ".join(("text", *row_modalities()))
            raise InputError(f"a content block has the unknown type {kind!r:.40}. Give one of: {known}.")
    return result


def read_inline_files(turn: Message, finder: MediaFinder) -> None:
    """Reads ms-swift's older `<img>a.jpg</img>` tags. Around anything but a file, they stay text."""
    in_blocks = {kind for kind in row_modalities() if turn.media[kind]}

    def take(tag: re.Match[str]) -> str:
        kind = {"img": "image", "image": ""}.get(tag[1], tag[1])  # <image> is a marker
        if kind not in ("audio", *row_modalities()) or not (is_url(tag[2]) or media_kind(tag[2])):
            return tag[0]
        if kind == "audio":
            raise unreadable(f"the audio {tag[2]:.200}")
        return tag[0] if kind in in_blocks else turn.slots_for(kind, finder.find(kind, tag[2]))

    turn.text = _INLINE_FILE.sub(take, turn.text)


def unreadable(what: str) -> InputError:
    return InputError(f"{what} cannot be read, and the model would never hear it. Give what it can read or see.")


def _slots_of_block(turn: Message, kind: str, block: Row, finder: MediaFinder) -> str:
    if row_modalities()[kind].held(block) is not None:
        return turn.slots_for(kind, finder.find(kind, block.fields))
    if block.get("value") is not None:
        return turn.slots_for(kind, finder.find(kind, {**block.fields, kind: block.get("value")}))
    return turn.slots_for(kind, [block])


def _turns(item: Any) -> list[tuple[Role, Any]]:
    row = Row(item if isinstance(item, Mapping) else {})
    if row.get("human") is not None:  # ms-swift's own form of ShareGPT holds a whole exchange
        return [("user", row.get("human")), ("assistant", row.get("assistant"))]
    if (key := row.first(("role", "from"))) is None:
        raise InputError(f"a message must have a `role` and its `content`, not {item!r:.60}.")
    if (role := fold(row.get(key))) not in _ROLES:
        raise InputError(f"a message has the unknown role {role!r:.40}. {suggest(role[:40], _ROLES)}")
    if not any(name in row for name in ("content", "value", "text")):
        raise InputError(f"a message of the {role} has no `content`. Its keys are: {', '.join(map(str, item))}.")
    return [(_ROLES[role], row.get(row.first(("content", "value", "text"))))]


def _is_blocks(content: Any) -> bool:
    """Whether it is a list of content blocks. Other lists, such as detections, can be a reply's value."""
    if not isinstance(content, list) or not all(isinstance(block, Mapping) for block in content):
        return False
    return any(_block_type(block) in ("text", "audio", *row_modalities()) for block in content)


def _block_type(block: Mapping[str, Any]) -> str:
    kind = block.get("type")
    if kind is None:  # as in {"text": "Which?"}, but not {"text": "Total", "box": [...]}
        filled = [key for key, value in block.items() if value is not None]
        kind = filled[0] if len(filled) == 1 else ""
    return fold(kind).removeprefix("input_").removeprefix("output_").removesuffix("_url")
