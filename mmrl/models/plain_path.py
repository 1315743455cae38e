"""The plain path: the model's own attention and cache, with one padded row for each rollout.

It suits every model. Given pixels, it is the model's whole forward pass, which the other ways are checked against.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from mmrl.config.schema import RolloutConfig
from mmrl.models.decoding.batch import Row, Shape, sources, upload
from mmrl.models.decoding.prefill import EpisodeCache
from mmrl.models.families import Family
from mmrl.models.vision import ImageEncoder
from mmrl.types import Context, Media, Step

Rows = Sequence[tuple[Context, tuple[int, ...]]]  # each a context and the tokens that follow it


class PlainPath:
    """Runs the model on rows that are padded on the left."""

    def __init__(
        self, family: Family, vision: ImageEncoder, reuses_features: bool = False, first_position: int = 0
    ) -> None:
        """With `reuses_features` it reads cached image features. Otherwise the tower runs on every row's images.

        Rotary attention depends on distances alone, so `first_position` changes only the rounding.
        """
        self._family, self._vision, self._device = family, vision, vision.device
        self.reuses_features, self._first_position = reuses_features, first_position

    def cost(self, steps: Sequence[Step]) -> int:
        return len(steps) * max(len(step.context.tokens) + len(step.action.tokens) for step in steps)

    def hidden_states(self, steps: Sequence[Step]) -> Tensor:
        rows = [(step.context, step.action.tokens[:-1]) for step in steps]
        inputs = self._inputs(rows)
        width = inputs["input_ids"].shape[1]
        ends = [width * (row + 1) for row in range(len(steps))]
        wanted = [i for end, step in zip(ends, steps, strict=True) for i in range(end - len(step.action.tokens), end)]
        places = torch.tensor(wanted, device=self._device)  # after the pass, this copy would wait for it
        hidden: Tensor = self._run(rows, inputs, use_cache=False).last_hidden_state
        return hidden.flatten(0, 1).index_select(0, places)

    def context_states(self, contexts: Sequence[Context]) -> Sequence[Tensor]:
        rows: Rows = [(context, ()) for context in contexts]
        hidden = self._run(rows, self._inputs(rows), use_cache=False).last_hidden_state
        return [row[-len(context.tokens) :] for row, context in zip(hidden, contexts, strict=True)]

    def decoder(self, cache: EpisodeCache, settings: RolloutConfig) -> "PlainDecoder":
        return PlainDecoder(self._family.backbone, self._prefill, self._device)

    def _prefill(self, rows: Rows) -> tuple[dict[str, Tensor], Any]:
        inputs = self._inputs(rows)
        return inputs, self._run(rows, inputs, use_cache=True)

    def _run(self, rows: Rows, inputs: dict[str, Tensor], use_cache: bool) -> Any:
        family, tokens = self._family, inputs["input_ids"]
        images = [media for context, _ in rows for media in context.media]
        image_places = family.backbone_arguments((tokens == family.image_token_id) | (tokens == family.frame_token_id))
        if not (self.reuses_features and images):
            self._vision.images_encoded += len(images)
            return family.run_on_pixels(**inputs, **image_places, **self._pixels(images), use_cache=use_cache)
        width = tokens.shape[1]
        starts = [width * (row + 1) - len(context.tokens) - len(answer) for row, (context, answer) in enumerate(rows)]
        places = [
            start + slot
            for start, (context, _) in zip(starts, rows, strict=True)
            for media in context.media
            for slot in media.slots
        ]
        arguments = {name: inputs[name] for name in ("attention_mask", "position_ids")}
        arguments |= self._vision.language_inputs(tokens, images, places)
        if family.image_attention:  # whose masks the backbone makes
            return family.backbone(**arguments, **image_places, use_cache=use_cache)
        return family.language(**arguments, use_cache=use_cache)

    def _pixels(self, images: Sequence[Media]) -> dict[str, Tensor]:
        family = self._family
        pixels: dict[str, list[Tensor]] = {}
        for media in images:
            own = self._vision.pixels(media)
            for name, tensor in (family.frame_arguments(own) if media.times else own).items():
                pixels.setdefault(name, []).append(tensor)
        return {name: family.join_images(tensors).to(self._device) for name, tensors in pixels.items()}

    def _inputs(self, rows: Rows) -> dict[str, Tensor]:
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
        inputs = {
            "input_ids": torch.tensor(tokens, device="cpu"),
            "attention_mask": (torch.arange(width, device="cpu") >= torch.tensor(starts, device="cpu")).long(),
            "position_ids": torch.stack(positions, dim=-2),
        }
        return {name: tensor.to(self._device) for name, tensor in inputs.items()}


class PlainDecoder:
    """Decodes with transformers' own cache, which holds a copy of the prompt for each row. Rows start together."""

    is_static = False
    output_layer: Callable[[Tensor], Tensor] | None = None

    def __init__(
        self, backbone: Any, prefill: Callable[[Rows], tuple[dict[str, Tensor], Any]], device: torch.device
    ) -> None:
        self._backbone, self._prefill, self._device = backbone, prefill, device
        self._rows: Sequence[Row | None] = []
        self._cache: Any = None

    def arrange(self, rows: Sequence[Row | None], shape: Shape) -> Tensor | None:
        before, self._rows = self._rows, rows
        if not (new := [row for row in rows if row and row not in before]):
            if len(rows) != len(before):
                self._keep(sources(before, rows))
            return None
        prompts, self._cache = list(dict.fromkeys(row.prompt for row in new)), None
        inputs, output = self._prefill([(prompt.context, prompt.answer) for prompt in prompts])
        self._cache, self._mask, positions = output.cache, inputs["attention_mask"], inputs["position_ids"]
        last = positions.transpose(0, -2).flatten(1).amax(1, keepdim=True)
        self._positions = last.expand(*positions.shape[:-1], 1)
        self._keep(sources(prompts, [row.prompt if row else None for row in rows]))
        (owners,) = upload(self._device, sources(prompts, [row.prompt for row in new]))
        return output.last_hidden_state[owners, -1]  # type: ignore[no-any-return]

    def advance(self, tokens: Tensor, places: Tensor) -> Tensor:
        self._mask = functional.pad(self._mask, (0, 1), value=1)
        hidden: Tensor = self._backbone(
            input_ids=tokens[:, None],
            attention_mask=self._mask,
            position_ids=self._positions + 1 + places[:, None],
            cache=self._cache,
            use_cache=True,
        ).last_hidden_state
        return hidden[:, -1]

    def _keep(self, places: Sequence[int]) -> None:
        (rows,) = upload(self._device, places)
        self._cache.reorder_cache(rows)
        self._mask, self._positions = self._mask[rows], self._positions.index_select(-2, rows)
