"""The plain path: the model's own forward pass, with one padded row for each rollout.

It suits every model, and it is the reference that the shared-context path is checked against.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from mmrl.models.families import Family
from mmrl.models.vision import Vision
from mmrl.types import Context, Step


class PlainPath:
    def __init__(self, family: Family, vision: Vision, first_position: int = 0) -> None:
        """Rotary attention depends on distances alone, so `first_position` changes only the rounding."""
        self._family, self._vision, self._device = family, vision, vision.device
        self._first_position = first_position

    def cost(self, steps: Sequence[Step]) -> int:
        return len(steps) * max(len(step.context.tokens) + len(step.action.tokens) for step in steps)

    def hidden_states(self, steps: Sequence[Step]) -> Tensor:
        inputs = self._inputs([(step.context, step.action.tokens[:-1]) for step in steps])
        hidden: Tensor = self._family.backbone(**inputs, use_cache=False).last_hidden_state
        self._vision.images_encoded += sum(len(step.context.media) for step in steps)
        width = hidden.shape[1]
        ends = [width * (row + 1) for row in range(len(steps))]
        wanted = [i for end, step in zip(ends, steps, strict=True) for i in range(end - len(step.action.tokens), end)]
        return hidden.flatten(0, 1).index_select(0, torch.tensor(wanted, device=self._device))

    def context_states(self, contexts: Sequence[Context]) -> Sequence[Tensor]:
        inputs = self._inputs([(context, ()) for context in contexts])
        hidden = self._family.backbone(**inputs, use_cache=False).last_hidden_state
        self._vision.images_encoded += sum(len(context.media) for context in contexts)
        return [row[-len(context.tokens) :] for row, context in zip(hidden, contexts, strict=True)]

    def prefill(self, contexts: Sequence[Context], owners: Tensor) -> "PlainDecoder":
        decoder = PlainDecoder(self._family.backbone, self._inputs([(context, ()) for context in contexts]))
        self._vision.images_encoded += sum(len(context.media) for context in contexts)
        decoder.keep(owners)
        return decoder

    def _inputs(self, rows: Sequence[tuple[Context, tuple[int, ...]]]) -> dict[str, Any]:
        """Rows of a context and the tokens that follow it, padded on the left."""
        family = self._family
        width = max(len(context.tokens) + len(answer) for context, answer in rows)
        padding = min(family.stop_token_ids())  # any ordinary id: the mask comes from the lengths
        tokens, starts, positions = [], [], []
        for context, answer in rows:
            start = width - len(context.tokens) - len(answer)
            tokens.append((padding,) * start + context.tokens + answer)
            starts.append([start])
            prompt = family.positions(context)
            following = prompt.max() + 1 + torch.arange(len(answer), device="cpu")
            row = torch.cat([prompt, following.expand(*prompt.shape[:-1], -1)], dim=-1)
            positions.append(functional.pad(row + self._first_position, (start, 0)))
        input_ids = torch.tensor(tokens, device="cpu")
        inputs = {
            "input_ids": input_ids,
            "attention_mask": (torch.arange(width, device="cpu") >= torch.tensor(starts, device="cpu")).long(),
            "position_ids": torch.stack(positions, dim=-2),
            **family.backbone_arguments(input_ids == family.image_token_id),
        }
        pixels: dict[str, list[Tensor]] = {}
        for media in (media for context, _ in rows for media in context.media):
            own = self._vision.pixels(media)
            for name, tensor in (family.frame_arguments(own) if media.times else own).items():
                pixels.setdefault(name, []).append(tensor)
        inputs |= {name: torch.cat(tensors, dim=family.image_axis) for name, tensors in pixels.items()}
        return {name: tensor.to(self._device) for name, tensor in inputs.items()}


class PlainDecoder:
    """Decodes with transformers' own cache, which holds a copy of the prompt for each row."""

    def __init__(self, backbone: Any, inputs: dict[str, Any]) -> None:
        self._backbone = backbone
        output = backbone(**inputs, use_cache=True)
        self.hidden: Tensor = output.last_hidden_state[:, -1]
        self._cache, self._mask = output.cache, inputs["attention_mask"]
        positions = inputs["position_ids"]
        last = positions.transpose(0, -2).flatten(1).amax(1, keepdim=True)
        self._positions = last.expand(*positions.shape[:-1], 1)

    def advance(self, tokens: Tensor) -> None:
        self._mask = functional.pad(self._mask, (0, 1), value=1)
        self._positions = self._positions + 1
        self.hidden = self._backbone(
            input_ids=tokens[:, None],
            attention_mask=self._mask,
            position_ids=self._positions,
            cache=self._cache,
            use_cache=True,
        ).last_hidden_state[:, -1]

    def keep(self, rows: Tensor) -> None:
        self._cache.reorder_cache(rows)
        self.hidden, self._mask = self.hidden[rows], self._mask[rows]
        self._positions = self._positions.index_select(-2, rows)
