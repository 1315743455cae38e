"""Observations to the exact tokens that the policy sees."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import islice
from typing import Any

import torch

from mmrl.config.schema import Config
from mmrl.errors import InputError
from mmrl.modalities.coordinates import Frame
from mmrl.modalities.image import image_digest, image_size
from mmrl.models.families import Family
from mmrl.models.loading import load_outline
from mmrl.models.vision import Vision
from mmrl.types import Action, Context, Image, Media, Observation, Task, Text

# Private-use characters that carry a note through the chat template.
_OPEN, _CLOSE = "\ue000", "\ue001"
_ESCAPED = re.compile(f"{_OPEN}([0-9a-f]+){_CLOSE}")
_REPLY = f"{_OPEN}reply{_CLOSE}"
_SHAPE_TAG = re.compile(
    r"(<\|(?:box|object_ref)_(?:start|end)\|>|</?(?:box|ref)>)"
)  # control tokens that a policy writes
_IN_PIXELS = re.compile(r"\bin (?:absolute )?(?:pixels|pixel coordinates)\b")


class Encoder:
    def __init__(self, family: Family, vision: Vision) -> None:
        self._family, self._vision = family, vision
        self._processor, self._tokenizer = family.processor, family.processor.tokenizer
        self.max_tokens: int = family.config.get_text_config().max_position_embeddings
        self.horizon: int | None = getattr(family.model.config, "chunk_size", None) if family.expert else None
        self.shape_syntax = family.shape_syntax
        media = family.media_token_ids()
        added = self._tokenizer.added_tokens_decoder.items()
        control = [token.content for index, token in added if token.special or index in media]
        self._control = re.compile("|".join(map(re.escape, [*control, _OPEN])))

    @classmethod
    def without_weights(cls, config: Config) -> "Encoder":
        family = load_outline(config)
        return cls(family, Vision(family, torch.device("cpu"), cache_bytes=0))

    def start(self, *turns: Observation, spatial: bool = False) -> Context:
        """`spatial` says that the turns ask for coordinates, so that they must speak of the model's frame."""
        images = [image for turn in turns for image in turn.images]
        shown = [self._in_model_frame(turn, images[0], spatial) for turn in turns] if images else turns
        text = self._render([self._message(turn) for turn in shown])
        bos = self._tokenizer.bos_token
        tokens = self._tokenize(text, images, add_special_tokens=not (bos and text.startswith(bos)))
        return Context(turns, tuple(tokens), self._place(images, tokens, offset=0))

    def task_context(self, task: Task) -> Context:
        return self.start(*task.turns, spatial=task.spatial)

    def observe(self, observation: Observation, state: Sequence[float]) -> Context:
        """A robot's context: its cameras and its instruction, with the normalised state beside them."""
        images, state = observation.images, tuple(state)
        if (prompt := self._family.robot_prompt(self._escape(observation.text), state)) is None:
            return replace(self.start(observation), proprioception=state)
        tokens = self._tokenize(self._processor.image_token * len(images) + prompt, images, add_special_tokens=False)
        return Context((observation,), tuple(tokens), self._place(images, tokens, offset=0), state)

    def extend(self, context: Context, action: Action, observation: Observation) -> Context:
        """Append only: the template supplies what follows the reply, and never sees the reply itself."""
        text = self._render([*self._exchange(), self._message(observation)]).partition(_REPLY)[2]
        tokens = self._tokenize(text, observation.images, add_special_tokens=False)
        if tuple(tokens[:1]) == action.tokens[-1:] and not action.cut_off:
            del tokens[0]  # the policy closed its turn itself
        before = context.tokens + action.tokens
        media = self._place(observation.images, tokens, offset=len(before))
        return Context((*context.turns, action, observation), (*before, *tokens), context.media + media)

    def write(self, text: str) -> Action:
        """The action of a policy that gave this response, with the space before it and the stop token after."""
        before, after = self._around_reply
        pieces = _SHAPE_TAG.split(text)
        pieces[::2] = map(self._escape, pieces[::2])
        return Action((*self._tokenize(before + "".join(pieces), (), add_special_tokens=False), after), text=text)

    @cached_property
    def _around_reply(self) -> tuple[str, int]:
        question, reply = self._exchange()
        before, _, after = self._render([question, reply, question]).partition(_REPLY)
        asked = self._render([question])
        stops, closing = self._family.stop_token_ids(), self._tokenizer.encode(after, add_special_tokens=False)
        stop = next((token for token in closing[:2] if token in stops), self._tokenizer.eos_token_id)
        return (before.removeprefix(asked) if before.startswith(asked) else ""), stop

    def _exchange(self) -> list[dict[str, Any]]:
        reply = {"role": "assistant", "content": [{"type": "text", "text": _REPLY}]}
        return [self._message(Observation((Text("?"),))), reply]

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=True)).strip()

    def to_pixels(self, context: Context, text: str) -> str:
        """A response, with its boxes and points in pixels of the first image."""
        return self.frame(context.media[0].image).to_pixels(text) if context.media else text

    def to_model(self, context: Context, text: str, spatial: bool) -> str:
        """A demonstration, with its boxes and points in the model's frame."""
        return self.frame(context.media[0].image).to_model(text, tagged_only=not spatial) if context.media else text

    @property
    def unit(self) -> str:
        """What the model's coordinates count, in words."""
        return f"on a scale of 0 to {scale}" if isinstance(scale := self._family.coordinates, int) else "in pixels"

    def frame(self, image: Image) -> Frame:
        return self._family.frame(image_size(image.source), self._vision.layout(image).grid)

    def _in_model_frame(self, turn: Observation, image: Image, spatial: bool) -> Observation:
        """A prompt's numbers may mean anything, so only those tagged as a box or a point are converted."""

        def convert(text: str) -> str:
            if spatial and isinstance(self._family.coordinates, int):
                text = _IN_PIXELS.sub(self.unit, text)
            return self.frame(image).to_model(text, tagged_only=not (spatial and turn.role == "assistant"))

        return replace(turn, parts=tuple(Text(convert(p.text)) if isinstance(p, Text) else p for p in turn.parts))

    def _message(self, observation: Observation) -> dict[str, Any]:
        content = []
        for part in observation.parts:
            if isinstance(part, Text):
                content.append({"type": "text", "text": self._escape(part.text)})
            elif isinstance(part, Image):
                content.append({"type": "image"})
            else:
                raise InputError(f"The model cannot be shown a {type(part).__name__}. Give text and images.")
        return {"role": observation.role, "content": content}

    def _escape(self, text: str) -> str:
        return self._control.sub(lambda found: f"{_OPEN}{found[0].encode().hex()}{_CLOSE}", text)

    def _render(self, messages: list[dict[str, Any]]) -> str:
        return str(self._processor.apply_chat_template(messages, add_generation_prompt=True, tokenize=False))

    def _tokenize(self, text: str, images: Sequence[Image], add_special_tokens: bool) -> list[int]:
        first, *rest = text.split(self._processor.image_token)
        if len(rest) != len(images):
            raise InputError(f"The model's chat template shows {len(rest)} of a turn's {len(images)} images.")
        placeholders = (self._vision.layout(image).placeholder for image in images)
        text = first + "".join(placeholder + piece for placeholder, piece in zip(placeholders, rest, strict=True))
        first, *rest = _ESCAPED.split(text)
        tokens: list[int] = self._tokenizer.encode(first, add_special_tokens=add_special_tokens)
        for escaped, piece in zip(rest[::2], rest[1::2], strict=True):
            # Cut in two, a control token in the user's text is ordinary text.
            spelling = bytes.fromhex(escaped).decode()
            for plain in (spelling[0], spelling[1:], piece):
                tokens += self._tokenizer.encode(plain, add_special_tokens=False)
        return tokens

    def _place(self, images: Sequence[Image], tokens: Sequence[int], offset: int) -> tuple[Media, ...]:
        image_token = self._family.image_token_id
        slots = (offset + index for index, token in enumerate(tokens) if token == image_token)
        layouts = ((image, self._vision.layout(image)) for image in images)
        return tuple(
            Media(image, image_digest(image.source), tuple(islice(slots, layout.tokens)), layout.grid)
            for image, layout in layouts
        )
