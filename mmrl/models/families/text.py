"""Causal language models, which see no images."""

from collections.abc import Hashable
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

import PIL.Image
from torch import nn

from mmrl.errors import InputError
from mmrl.models.families.base import Family

# Tokens that end a turn, which some checkpoints leave out of their stop tokens.
USUAL_ENDS = ("<|im_end|>", "<end_of_turn>", "<end_of_utterance>", "<|eot_id|>", "<|END_OF_TURN_TOKEN|>")
# Those on which the shared-context path is tested.
SHARING_DECODERS = (
    *("llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "qwen3_5_text"),
    *("gemma3_text", "granite", "olmo2", "phi3", "smollm3"),
)


class TextProcessor:
    """A tokenizer in the place of a processor. It hands the chat template each turn's content as one string."""

    image_token = "\ue000image\ue001"

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer, self.chat_template = tokenizer, tokenizer.chat_template

    def apply_chat_template(self, messages: list[dict[str, Any]], tokenize: bool = False, **options: Any) -> Any:
        plain = [message | {"content": _as_string(message.get("content") or "")} for message in messages]
        return self.tokenizer.apply_chat_template(plain, tokenize=tokenize, **options)

    def save_pretrained(self, folder: Path) -> None:
        self.tokenizer.save_pretrained(folder)


def _as_string(content: str | list[dict[str, str]]) -> str:
    if isinstance(content, str):
        return content
    return "".join(part["text"] if part["type"] == "text" else refuse_images() for part in content)


def refuse_images() -> NoReturn:
    raise InputError("the model reads only text. Leave out images and videos, or set model.name to one that sees them.")


class TextFamily(Family):
    """Any causal language model of transformers."""

    sees_images = False
    needs_check = True
    adds_special_tokens = False
    end_of_turn = USUAL_ENDS
    image_token_id = -1

    @property
    def backbone(self) -> Any:
        return self.model.base_model

    @property
    def language(self) -> nn.Module:
        module: nn.Module = self.backbone
        return module

    @cached_property
    def tower(self) -> nn.Module:
        return nn.Identity()

    @property
    def connectors(self) -> list[nn.Module]:
        return []

    def sharing_obstacle(self) -> str | None:
        if (kind := self.config.get_text_config().model_type) not in SHARING_DECODERS:
            return f"sharing is untested on {kind} (train.shared_context=force tries it)"
        return super().sharing_obstacle()

    def least_pixels(self) -> int:
        return 1

    def layout_key(self, size: tuple[int, int]) -> Hashable:
        refuse_images()

    def prepare(self, image: PIL.Image.Image, **options: Any) -> NoReturn:
        refuse_images()
