"""Saves and reads a stage's state as JSON. Steps in it are written whole, with each image as a file."""

import json
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image

from mmrl.errors import RunError
from mmrl.modalities.image import load_image, png_bytes
from mmrl.redaction import redact
from mmrl.runs import files
from mmrl.types import Action, Context, Image, Media, Step

STATE, CONTEXTS, IMAGES = "state.json", "contexts.json", "images"
_STEP = "<step>"


def write_state(folder: Path, state: Mapping[str, Any]) -> None:
    contexts: dict[Context, int] = {}  # numbered, so that steps that shared one still do

    def step(value: Any) -> dict[str, Any]:
        if not isinstance(value, Step):
            raise RunError(f"A source's memory holds {value!r:.60}, which cannot be saved. Keep JSON values in it.")
        *_, context = (contexts.setdefault(own, len(contexts)) for own in value.context.lineage)
        action = value.action
        sampled = {"tokens": action.tokens, "log_probs": action.log_probs, "version": action.version}
        facts = {name: getattr(value, name) for name in ("reward", "state", "invalid", "corrected", "move_rewards")}
        arrays = {"chunk": action.chunk, "controls": action.controls, **action.trace}
        sampled["arrays"] = {name: array.tolist() for name, array in arrays.items() if array is not None}
        sampled["text"] = redact(action.text)  # it is only shown: the tokens are what is trained on
        return {_STEP: {"context": context, "action": sampled, **facts}}

    (folder / STATE).write_text(json.dumps(state, default=step), encoding="utf-8")
    if contexts:
        listed = [
            {"tokens": c.tokens, "state": c.proprioception, "media": list(map(_describe_media, c.media))}
            | {"earlier": contexts.get(c.earlier) if c.earlier else None}
            for c in contexts
        ]
        (folder / CONTEXTS).write_text(json.dumps(listed), encoding="utf-8")
        (folder / IMAGES).mkdir()
        for media in {media.key: media for context in contexts for media in context.media}.values():
            for number, image in enumerate(media.images):
                source = (
                    png_bytes(load_image(image.source)) if isinstance(image.source, PIL.Image.Image) else image.source
                )
                data = source if isinstance(source, bytes) else source.read_bytes()
                (folder / IMAGES / f"{media.key}-{number}").write_bytes(data)


def _describe_media(media: Media) -> list[Any]:
    return [media.key, media.slots, media.grid, media.times, media.max_pixels]


def read_state(folder: Path) -> dict[str, Any]:
    @cache
    def image(key: str) -> Image:
        return Image((folder / IMAGES / Path(key).name).read_bytes())

    def media(key: str, slots: list[int], grid: list[int], times: list[float], max_pixels: int | None = None) -> Media:
        first, *later = (image(f"{key}-{number}") for number in range(len(times) or 1))
        return Media(first, key, tuple(slots), tuple(grid), tuple(times), tuple(later), max_pixels=max_pixels)

    contexts: list[Context] = []
    for saved in files.read_json(folder / CONTEXTS) if (folder / CONTEXTS).exists() else []:
        shown = tuple(media(*own) for own in saved["media"])
        earlier = None if saved["earlier"] is None else contexts[saved["earlier"]]
        contexts.append(Context((), tuple(saved["tokens"]), shown, tuple(saved["state"]), earlier))

    def revived(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(revived, value))
        if not isinstance(value, dict):
            return value
        if not isinstance(saved := value.get(_STEP), dict):
            return {key: revived(item) for key, item in value.items()}
        sampled = saved.pop("action")
        trace = {name: np.array(values, np.float32) for name, values in sampled.pop("arrays").items()}
        sampled |= {name: tuple(sampled[name]) for name in ("tokens", "log_probs")}
        action = Action(chunk=trace.pop("chunk", None), controls=trace.pop("controls", None), trace=trace, **sampled)
        return Step(contexts[saved.pop("context")], action, move_rewards=tuple(saved.pop("move_rewards")), **saved)

    return {key: revived(value) for key, value in files.read_json(folder / STATE).items()}
