"""Builds the language model's input embeddings from tokens and image features."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mmrl.models.families import Family
from mmrl.models.vision import ImageEncoder
from mmrl.types import Media


def text_inputs(family: Family, tokens: Tensor) -> dict[str, Any]:
    """The language model's arguments for tokens [rows, tokens] that hold no image."""
    further = family.language_arguments(None, torch.zeros_like(tokens, dtype=torch.bool), tokens)
    return {"inputs_embeds": family.embed(tokens), **further}


def language_inputs(
    vision: ImageEncoder, tokens: Tensor, images: Sequence[Media], places: Sequence[int]
) -> dict[str, Any]:
    """The language model's arguments, with the features of `images` at rising `places` of the flattened tokens."""
    family = vision.family
    if not images:
        return text_inputs(family, tokens)
    distinct = {key: vision.features(media) for key, media in {media.key: media for media in images}.items()}
    index = torch.tensor(places, device=tokens.device)
    is_image = index.new_zeros(tokens.numel(), dtype=torch.bool).index_fill_(0, index, True).view_as(tokens)
    embeddings = family.embed(tokens.masked_fill(is_image, 0))  # a placeholder's id may have no embedding
    features = torch.cat([distinct[media.key] for media in images], dim=1).to(embeddings.dtype)
    embeddings = embeddings.flatten(0, 1).index_copy(0, index, features[0]).view_as(embeddings)
    return {"inputs_embeds": embeddings, **family.language_arguments(features, is_image, tokens)}
