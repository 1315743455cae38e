"""Which tokens each layer of a language model attends to, read from its configuration."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from torch import Tensor

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"


@dataclass(frozen=True)
class AttentionPattern:
    """How a layer's attention differs from plain causal attention."""

    window: int | None = None  # a token sees so many, counting itself
    whole_images: bool = False  # an image's tokens also see the later ones of the same image

    def allows(self, distances: Tensor, same_image: Tensor | None = None) -> Tensor:
        """Whether a query sees a key, given how many tokens before it the key lies."""
        allowed = distances >= 0
        if self.whole_images and same_image is not None:
            allowed = allowed | same_image
        return allowed if self.window is None else allowed & (distances < self.window)


def layer_types(text_config: Any) -> list[str]:
    """Each layer's attention type, in transformers' names. A model that lists none has one type."""
    usual = SLIDING if getattr(text_config, "sliding_window", None) else FULL
    return list(getattr(text_config, "layer_types", None) or [usual] * text_config.num_hidden_layers)


def attention_patterns(text_config: Any, image_attention: Collection[str]) -> list[AttentionPattern]:
    """Each layer's pattern. In the layer types of `image_attention`, image tokens attend bidirectionally."""
    return [
        AttentionPattern(text_config.sliding_window if kind == SLIDING else None, kind in image_attention)
        for kind in layer_types(text_config)
    ]


def reused_keys(text_config: Any) -> dict[int, int]:
    """Maps each layer that has no keys and values of its own to the earlier layer whose it reads."""
    kinds = layer_types(text_config)
    first = len(kinds) - (getattr(text_config, "num_kv_shared_layers", None) or 0)
    latest = {kind: layer for layer, kind in enumerate(kinds[:first])}
    return {layer: latest[kinds[layer]] for layer in range(first, len(kinds))}
