"""Observations to the exact tokens that the policy sees."""

import hashlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import islice
from typing import Any

import torch

from mmrl.config.schema import Config
from mmrl.errors import InputError
from mmrl.modalities.calls import TAGS
from mmrl.modalities.coordinates import Frame
from mmrl.modalities.image import image_digest, image_size
from mmrl.models.clips import Clips
from mmrl.models.loading import load_outline
from mmrl.models.tool_syntax import ToolSyntax
from mmrl.models.vision import Vision
from mmrl.types import Action, Clip, Context, Image, Media, Observation, Task, Text, Tool, Video

# Private-use characters that carry a note through the chat template.
_OPEN, _CLOSE = "\ue000", "\ue001"
_ESCAPED = re.compile(f"{_OPEN}([0-9a-f]+){_CLOSE}")
_REPLY, _VIDEO = f"{_OPEN}reply{_CLOSE}", f"{_OPEN}video{_CLOSE}"
# Control tokens that a policy writes.
_OWN_TAG = re.compile(r"(<\|(?:box|object_ref)_(?:start|end)\|>|</?(?:box|ref|tool_call)>)")
IN_PIXELS = ("in pixels", "in pixel coordinates", "in absolute pixels", "in absolute pixel coordinates")
_IN_PIXELS = re.compile(rf"\b(?:{'|'.join(IN_PIXELS)})\b")


class Encoder:
    def __init__(self, vision: Vision, config: Config) -> None:
        family = self._family = vision.family
        self._vision = vision
        self._processor, self._tokenizer = family.processor, family.processor.tokenizer
        self.max_tokens: int = family.config.get_text_config().max_position_embeddings
        self.horizon: int | None = getattr(family.model.config, "chunk_size", None) if family.expert else None
        self.shape_syntax = family.shape_syntax
        self.clips = Clips(vision, config.video)
        self._describes_tools = config.tools.describe
        media = family.media_token_ids()
        added = self._tokenizer.added_tokens_decoder.items()
        control = [token.content for index, token in added if token.special or index in media]
        self._control = re.compile("|".join(map(re.escape, [*control, _OPEN])))
        self._control_in_results = re.compile("|".join([self._control.pattern, *TAGS]))

    @classmethod
    def without_weights(cls, config: Config) -> "Encoder":
        return cls(Vision(load_outline(config), torch.device("cpu"), 0, config.video.max_pixels), config)

    @cached_property
    def tool_syntax(self) -> ToolSyntax:
        return ToolSyntax(self._render, self._family.tags_calls)

    def start(self, *turns: Observation, spatial: bool = False, tools: Sequence[Tool] = ()) -> Context:
        """`spatial` says that the turns ask for coordinates, so that they must speak of the model's frame."""
        images = [image for turn in turns for image in turn.images]
        shown = [self._in_model_frame(turn, images[0], spatial) for turn in turns] if images else turns
        messages = [self._message(turn) for turn in shown]
        if tools and self._describes_tools:
            text = self.tool_syntax.render(messages, tools, self.unit, self._escape)
        else:
            text = self._render(messages)
        bos = self._tokenizer.bos_token
        return Context(turns, *self._encode(text, turns, add_special_tokens=not (bos and text.startswith(bos))))

    @property
    def adds_bos(self) -> bool:
        """Whether a context begins with a token that the chat template does not write."""
        text = self._render(self._exchange()[:1])
        return self.start(Observation((Text("?"),))).tokens[0] != self._tokenize(text, add_special_tokens=False)[0]

    def task_context(self, task: Task) -> Context:
        return self.start(*task.turns, spatial=task.spatial, tools=task.tools)

    def observe(self, observation: Observation, state: Sequence[float]) -> Context:
        """A robot's context: its cameras and its instruction, with the normalised state beside them."""
        images, state = observation.images, tuple(state)
        if (prompt := self._family.robot_prompt(self._escape(observation.text), state)) is None:
            return replace(self.start(observation), proprioception=state)
        text = self._processor.image_token * len(images) + prompt
        return Context((observation,), *self._encode(text, [observation], add_special_tokens=False), state)

    def extend(self, context: Context, action: Action, observation: Observation) -> Context:
        """Append only: the template supplies what follows the reply, and never sees the reply itself."""
        text = self._render([*self._exchange(), self._message(observation)]).partition(_REPLY)[2]
        tokens, media = self._encode(text, [observation], add_special_tokens=False)
        closed = tokens[:1] == action.tokens[-1:] and not action.cut_off  # the policy closed its turn itself
        before = context.tokens + action.tokens[: -1 if closed else None]
        moved = tuple(replace(own, slots=tuple(len(before) + slot for slot in own.slots)) for own in media)
        return Context((*context.turns, action, observation), before + tokens, context.media + moved, earlier=context)

    def write(self, text: str) -> Action:
        """The action of a policy that gave this response, with the space before it and the stop token after."""
        before, after = self._around_reply
        pieces = _OWN_TAG.split(text)
        pieces[::2] = map(self._escape, pieces[::2])
        return Action((*self._tokenize(before + "".join(pieces), add_special_tokens=False), after), text=text)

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
        return self.frame(image).to_pixels(text) if (image := context.first_image) else text

    def to_model(self, context: Context, text: str, spatial: bool) -> str:
        """A demonstration, with its boxes and points in the model's frame."""
        return self.frame(image).to_model(text, tagged_only=not spatial) if (image := context.first_image) else text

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
        content, is_result = [], observation.role == "tool"
        for part in observation.parts:
            if isinstance(part, Text):
                content.append({"type": "text", "text": self._escape(part.text, is_result)})
            elif isinstance(part, Image):
                content.append({"type": "image"})
            elif isinstance(part, Video):  # few templates know videos, so the family spells them
                content.append({"type": "text", "text": _VIDEO})
            else:
                raise InputError(f"The model cannot be shown a {type(part).__name__}. Give text, images and videos.")
        return self.tool_syntax.result(content) if is_result else {"role": observation.role, "content": content}

    def _escape(self, text: str, is_result: bool = False) -> str:
        control = self._control_in_results if is_result else self._control
        return control.sub(lambda found: f"{_OPEN}{found[0].encode().hex()}{_CLOSE}", text)

    def _render(self, messages: list[dict[str, Any]], **options: Any) -> str:
        return str(self._processor.apply_chat_template(messages, add_generation_prompt=True, tokenize=False, **options))

    def _encode(
        self, text: str, turns: Sequence[Observation], add_special_tokens: bool
    ) -> tuple[tuple[int, ...], tuple[Media, ...]]:
        """The tokens of a rendered chat, and the places of the turns' images and videos among them."""
        images, videos = [i for turn in turns for i in turn.images], [v for turn in turns for v in turn.videos]
        image_token = self._processor.image_token
        if (text.count(image_token), text.count(_VIDEO)) != (len(images), len(videos)):
            shown, given = text.count(image_token) + text.count(_VIDEO), len(images) + len(videos)
            raise InputError(f"The model's chat template shows {shown} of a turn's {given} images and videos.")
        pieces = re.split(f"({re.escape(image_token)}|{_VIDEO})", text)
        visuals = [self.clips.of(videos.pop(0)) if mark == _VIDEO else images.pop(0) for mark in pieces[1::2]]
        pieces[1::2] = map(self._placeholder, visuals)
        tokens = self._tokenize("".join(pieces), add_special_tokens)
        wanted = {self._family.image_token_id, self._family.frame_token_id}
        slots = (index for index, token in enumerate(tokens) if token in wanted)
        return tuple(tokens), tuple(media for visual in visuals for media in self._place(visual, slots))

    def _placeholder(self, visual: Image | Clip) -> str:
        if isinstance(visual, Image):
            return self._vision.layout(visual).placeholder
        return self._family.video_prompt(visual, self._vision.layout(visual.frames[0], is_frame=True).placeholder)

    def _place(self, visual: Image | Clip, slots: Iterator[int]) -> Iterator[Media]:
        if isinstance(visual, Image):
            layout = self._vision.layout(visual)
            yield Media(visual, image_digest(visual.source), tuple(islice(slots, layout.tokens)), layout.grid)
            return
        layout, at_once = self._vision.layout(visual.frames[0], is_frame=True), self._family.frames_at_once
        for first in range(0, len(visual.frames), at_once):
            frames, times = visual.frames[first : first + at_once], visual.times[first : first + at_once]
            key = hashlib.sha256(repr([image_digest(frame.source) for frame in frames]).encode()).hexdigest()
            yield Media(frames[0], key, tuple(islice(slots, layout.tokens)), layout.grid, times, frames[1:])

    def _tokenize(self, text: str, add_special_tokens: bool) -> list[int]:
        first, *rest = _ESCAPED.split(text)
        tokens: list[int] = self._tokenizer.encode(first, add_special_tokens=add_special_tokens)
        for escaped, piece in zip(rest[::2], rest[1::2], strict=True):
            # Cut in two, a control token in the user's text is ordinary text.
            spelling = bytes.fromhex(escaped).decode()
            for plain in (spelling[0], spelling[1:], piece):
                tokens += self._tokenizer.encode(plain, add_special_tokens=False)
        return tokens
