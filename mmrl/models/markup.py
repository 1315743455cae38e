"""Translates between a model's own marks for thoughts and calls, and those that the rest of mmrl reads."""

from typing import ClassVar


class Markup:
    """The marks of a model that writes <think> and <tool_call> itself, so that nothing needs translating."""

    tokens: ClassVar[tuple[str, ...]] = ()  # special tokens that `to_standard` needs to see

    def to_standard(self, text: str) -> str:
        """What the model or its chat template wrote, with <think> and <tool_call>."""
        return text

    def to_native(self, text: str) -> str:
        """A reply that has <think> and <tool_call>, as the model writes it."""
        return text
