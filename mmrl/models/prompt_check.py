"""The start-up check of prompts, which needs no weights: mmrl must give a chat the tokens that its processor does."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import PIL.Image
import torch

from mmrl.errors import InputError
from mmrl.modalities.image import pad_to_ratio, png_bytes
from mmrl.models.families import Family
from mmrl.models.packing import matching_length
from mmrl.models.unsupported import refusing, unsupported
from mmrl.seeds import generator
from mmrl.types import Context, Image, Observation, Text

_CHATS = (("Name a colour, any colour at all.", ()), ("What is this?", ((340, 200),)))
_SEVERAL = ("And these?", ((120, 260), (700, 620)))
_TO_TENSORS = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}


@dataclass(frozen=True)
class ProbeChat:
    """A test chat, as mmrl renders it and as the model's own processor does."""

    context: Context
    inputs: dict[str, Any]

    @property
    def own_tokens(self) -> tuple[int, ...]:
        return tuple(self.inputs["input_ids"][0].tolist())


def checked_probes(
    family: Family, encode: Callable[[Observation], Context], options: Mapping[str, Any]
) -> list[ProbeChat]:
    """Checks and returns chats with no, one and two images. The last is left out if the processor differs on it."""
    kind = family.config.model_type

    def render(text: str, sizes: tuple[tuple[int, int], ...]) -> ProbeChat:
        with refusing(kind, "writing a prompt"):
            images = [pad_to_ratio(_picture(size), family.max_ratio, max_side=4096) for size in sizes]
            context = encode(Observation((*(Image(png_bytes(image)) for image in images), Text(text))))
            content = [*({"type": "image", "image": image} for image in images), {"type": "text", "text": text}]
            chat = [{"role": "user", "content": content}]
            with torch.device("cpu"):
                inputs = family.processor.apply_chat_template(chat, **{**options, **_TO_TENSORS})
        return ProbeChat(context, dict(inputs))

    probes = [render(*chat) for chat in _CHATS[: 1 + family.sees_images]]
    for probe in probes:
        if probe.context.tokens != probe.own_tokens:
            raise unsupported(kind, _first_difference(probe, family.processor.tokenizer))
        if any(not media.slots for media in probe.context.media):
            raise unsupported(kind, "its prompts have no tokens for an image's features")
    if not family.sees_images:
        return probes
    try:
        several = render(*_SEVERAL)
    except InputError:
        return probes
    return probes + [several] * (several.context.tokens == several.own_tokens)


def _picture(size: tuple[int, int]) -> PIL.Image.Image:
    """A test image of coloured blocks, so that no two tiles are alike."""
    colours = generator("probe", *size).integers(0, 256, (7, 7, 3), np.uint8)
    return PIL.Image.fromarray(colours).resize(size, PIL.Image.Resampling.NEAREST)


def _first_difference(probe: ProbeChat, tokenizer: Any) -> str:
    ours, own = probe.context.tokens, probe.own_tokens
    place = matching_length(ours, own)
    written, expected = (tokenizer.decode(tokens[max(place - 2, 0) : place + 4]) for tokens in (ours, own))
    return f"its processor writes {expected!r} at token {place} of a prompt, where mmrl would write {written!r}"
