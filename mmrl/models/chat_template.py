"""A model's chat template with the recipe's options, and how it renders reasoning (thoughts)."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from jinja2 import Environment, TemplateError, meta

from mmrl.errors import InputError, explaining, suggest
from mmrl.models.markup import Markup
from mmrl.syntax import thoughts
from mmrl.syntax.calls import write_tagged
from mmrl.types import Command

Message = dict[str, Any]
# Private-use characters, which carry a note through the template.
MARK_OPEN, MARK_CLOSE = "\ue000", "\ue001"
QUESTION, THOUGHT, REPLY = (f"{MARK_OPEN}{name}{MARK_CLOSE}" for name in ("question", "thought", "reply"))
_SUPPLIED = frozenset(("messages", "tools", "documents", "add_generation_prompt", "raise_exception", "strftime_now"))
_CHAT_WITH = {
    "system": ("system", "user"),
    "user": ("user",),
    "assistant": ("user", "assistant", "user"),
    "tool": ("user", "assistant", "tool"),
}
_GENERATION = re.compile(r"\{%[-+]?\s*(?:end)?generation\s*[-+]?%\}")  # transformers' own tag
_ASSIGNED = re.compile(r"\bset (\w+)")
_WITH_DEFAULT = re.compile(r"\b(\w+)(?: is (?:not )?(?:un)?defined| ?\| ?default\b)")
_TAGS_AT_END = re.compile(rf"(?:{thoughts.OPEN}\s*+(?:{thoughts.CLOSE}\s*+)?|{thoughts.CLOSE}\s*+)\Z")


class ChatTemplate:
    """Renders chats. What a template does is found by rendering marked messages, so none is known by name."""

    def __init__(self, processor: Any, options: Mapping[str, Any], markup: Markup) -> None:
        """Takes `model.chat_template_kwargs` as `options`, and refuses one that would change nothing.

        Rendered text is in the model's native `markup`. Replies and their starts go in and out in the standard one.
        """
        self._processor, self.options, self.markup = processor, dict(options), markup
        for name in options:
            if name not in self.variables:
                remedy = suggest(name, self.variables) if self.variables else "It has no options, so remove the key."
                raise InputError(f"model.chat_template_kwargs: {name} is no option of the chat template. {remedy}")
        if options:
            self.render([message("user", QUESTION)], fault="model.chat_template_kwargs: the chat template refuses them")

    @property
    def source(self) -> str:
        own = self._processor.chat_template or ""
        return str(own["default"] if isinstance(own, dict) else own)

    @property
    def with_defaults(self) -> str:
        """The template's Jinja source, with the options set as its defaults."""
        options = json.loads(json.dumps(self.options)).items()  # Jinja reads Python's literals
        return "".join(f"{{%- set {name} = {name} | default({value!r}) %}}" for name, value in options) + self.source

    @cached_property
    def variables(self) -> frozenset[str]:
        """The names that the template reads, less its own variables and those that every rendering supplies."""
        with explaining("model.name: its chat template cannot be read", TemplateError):
            parsed = Environment(extensions=["jinja2.ext.loopcontrols"]).parse(_GENERATION.sub("", self.source))
            read = frozenset(meta.find_undeclared_variables(parsed))
        local = set(_ASSIGNED.findall(self.source)) - set(_WITH_DEFAULT.findall(self.source))
        return read - local - _SUPPLIED - set(self._processor.tokenizer.special_tokens_map)

    def render(self, messages: list[Message], fault: str = "", **supplied: Any) -> str:
        """Renders the prompt for the next reply. `fault` begins the error if the template raises one."""
        fault = fault or f"the model's chat template refuses the turns {', '.join(m['role'] for m in messages):.200}"
        with explaining(fault, TemplateError, TypeError, remedy="Change them to suit it."):
            return self._apply([_as_string(m) if m["role"] in self._string_roles else m for m in messages], **supplied)

    def _apply(self, messages: list[Message], **supplied: Any) -> str:
        return str(self._processor.apply_chat_template(messages, add_generation_prompt=True, **self.options | supplied))

    @cached_property
    def _string_roles(self) -> frozenset[str]:
        """The roles whose content must be a string: GLM-4.1V's and 4.5V's templates would print a list's repr."""
        found, part = set(), message("user", "?")["content"][0]
        for role, roles in _CHAT_WITH.items():
            chat = [message(own, "?" if own == role else "!") for own in roles]
            with suppress(TemplateError, TypeError):
                if repr(part) in self._apply(chat):
                    found.add(role)
        return frozenset(found)

    def begun(self, prompt: str) -> str:
        """The start of the reply that a rendered prompt ends with: an open thought, a closed one or nothing."""
        prompt = self.markup.to_standard(prompt)
        return self.usual_start if self.usual_start and prompt.endswith(self.usual_start) else _tags_at_end(prompt)

    @cached_property
    def usual_start(self) -> str:
        """The start of the reply that the template writes after a plain question. See `begun`."""
        after = self.markup.to_standard(self.render([message("user", QUESTION)]).rpartition(QUESTION)[2])
        return after[tag.start() :] if (tag := thoughts.TAG.search(after)) else ""

    def reply(self, text: str) -> Message:
        """The message for an earlier reply, with its thought where the template looks for one."""
        thought, said = thoughts.split_thought(text)
        if thought is None or not self._takes_thought_apart:
            return message("assistant", self.markup.to_native(text))
        return message("assistant", self.markup.to_native(said.lstrip())) | {"reasoning_content": thought.strip()}

    def around_earlier_reply(
        self, following: Sequence[Message], begun: str, has_thought: bool, called: str | None = None
    ) -> tuple[str | None, str]:
        """The text that replaces a reply's thought once turns follow it, and the text after the reply.

        The first is None if the template leaves the reply as it was written after `begun`. `called` names the tool
        whose result follows.
        """
        thought = f"{thoughts.OPEN}\n{THOUGHT}\n{thoughts.CLOSE}\n\n" * has_thought
        if following[0]["role"] == "tool" and self._shows_results_with_calls:
            call = {"type": "function", "function": {"name": called or "unknown", "arguments": {}}}
            reply = message("assistant", "") | {"tool_calls": [call]} | {"reasoning_content": THOUGHT * has_thought}
            mark = self.markup.to_native(write_tagged(Command(called or "unknown", {})))
        else:
            reply, mark = self.reply(thought + REPLY), REPLY
        before, _, after = self.render([message("user", "?"), reply, *following]).partition(mark)
        left = _tags_at_end(self.markup.to_standard(before))
        is_kept = THOUGHT in before if has_thought else left == begun or not begun
        return None if is_kept else left, after

    @cached_property
    def _shows_results_with_calls(self) -> bool:
        """Whether the template renders a tool's result only after a reply that has `tool_calls`."""
        return QUESTION not in self.render(
            [message("user", "?"), message("assistant", REPLY), message("tool", QUESTION)]
        )

    @cached_property
    def reply_lead(self) -> tuple[str, str]:
        """The whitespace, and then any empty thought, between the prompt and a reply that has no thought."""
        question = message("user", "?")
        before = self.render([question, message("assistant", REPLY), question]).partition(REPLY)[0]
        lead = self.markup.to_standard(before.removeprefix(self.render([question])))
        space = lead.removesuffix(empty := "" if self.usual_start else _tags_at_end(lead))
        return ("", "") if space.strip() else (space, empty)

    @cached_property
    def _takes_thought_apart(self) -> bool:
        reply = message("assistant", REPLY) | {"reasoning_content": THOUGHT}
        return THOUGHT in self.render([message("user", "?"), reply])


def message(role: str, text: str) -> Message:
    return {"role": role, "content": [{"type": "text", "text": text}]}


def _as_string(turn: Message) -> Message:
    parts = turn["content"]
    return turn | {"content": "".join(p["text"] for p in parts)} if all("text" in p for p in parts) else turn


def _tags_at_end(text: str) -> str:
    return found[0] if (found := _TAGS_AT_END.search(text)) else ""
