"""Translates between a model's native tags for thoughts and tool calls, and the standard ones that mmrl reads."""

from typing import ClassVar


class Markup:
    """The translation for a model that writes <think> and <tool_call> itself, which changes nothing."""

    tokens: ClassVar[tuple[str, ...]] = ()  # special tokens that `to_standard` needs to see

    def to_standard(self, text: str) -> str:
        """Rewrites the model's or its chat template's text with <think> and <tool_call>."""
        return text

    def to_native(self, text: str) -> str:
        """Rewrites a reply that has <think> and <tool_call> as the model writes it."""
        return text
