"""What a stage remembers, as JSON. Steps in it are written out whole, with each of their images as a file."""

import json
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image

from mmrl.errors import RunError
from mmrl.modalities.image import load_image, png_bytes
from mmrl.runs import files
from mmrl.types import Action, Context, Image, Media, Step

STATE, CONTEXTS, IMAGES = "state.json", "contexts.json", "images"
_STEP = "<step>"


def write_state(folder: Path, state: Mapping[str, Any]) -> None:
    contexts: dict[Context, int] = {}  # numbered, so that steps that shared one still do

    def step(value: Any) -> dict[str, Any]:
        if not isinstance(value, Step):
            raise RunError(f"A source's memory holds {value!r:.60}, which cannot be saved. Keep JSON values in it.")
        action, context = value.action, contexts.setdefault(value.context, len(contexts))
        sampled = {"tokens": action.tokens, "log_probs": action.log_probs, "version": action.version}
        facts = {name: getattr(value, name) for name in ("reward", "state", "invalid", "corrected", "move_rewards")}
        arrays = {"chunk": action.chunk, "controls": action.controls, **action.trace}
        sampled["arrays"] = {name: array.tolist() for name, array in arrays.items() if array is not None}
        return {_STEP: {"context": context, "action": {**sampled, "text": action.text}, **facts}}

    (folder / STATE).write_text(json.dumps(state, default=step), encoding="utf-8")
    if contexts:
        listed = [
            {"tokens": c.tokens, "state": c.proprioception, "media": [(m.key, m.slots, m.grid) for m in c.media]}
            for c in contexts
        ]
        (folder / CONTEXTS).write_text(json.dumps(listed), encoding="utf-8")
        (folder / IMAGES).mkdir()
        for key, source in {media.key: media.image.source for c in contexts for media in c.media}.items():
            source = png_bytes(load_image(source)) if isinstance(source, PIL.Image.Image) else source
            (folder / IMAGES / key).write_bytes(source if isinstance(source, bytes) else source.read_bytes())


def read_state(folder: Path) -> dict[str, Any]:
    @cache
    def image(key: str) -> Image:
        try:
            return Image((folder / IMAGES / Path(key).name).read_bytes())
        except OSError as error:
            raise RunError(f"{error}. Delete {folder} to use the checkpoint before it.") from None

    def context(saved: Mapping[str, Any]) -> Context:
        media = tuple(Media(image(key), key, tuple(slots), tuple(grid)) for key, slots, grid in saved["media"])
        return Context((), tuple(saved["tokens"]), media, tuple(saved["state"]))

    contexts = list(map(context, files.read_json(folder / CONTEXTS) if (folder / CONTEXTS).exists() else []))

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
