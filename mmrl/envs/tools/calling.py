"""What runs in a tool's worker: it validates a call's arguments, and makes an observation of its result."""

import asyncio
import inspect
import json
import pickle
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import PIL.Image
import pydantic

from mmrl.envs.observations import as_observation
from mmrl.envs.tools.definition import argument_model
from mmrl.errors import InvalidAction
from mmrl.modalities.image import load_image
from mmrl.types import Medium, Observation, Text
from mmrl.user_code import import_function

MAX_CHARACTERS = 8000  # of each text in a result


def open_tools(codes: Sequence[str | bytes]) -> Callable[..., Observation]:
    """Imports the tools, which is no part of a call's time, and returns a function that calls one."""
    tools = {own: pickle.loads(own) if isinstance(own, bytes) else import_function(own, "tools")[0] for own in codes}
    models = {code: argument_model(function) for code, function in tools.items()}

    def call(code: str | bytes, written: Mapping[str, Any], supplied: Mapping[str, Any]) -> Observation:
        try:
            arguments = {name.removeprefix("argument_"): value for name, value in models[code].model_validate(written)}
        except pydantic.ValidationError as error:
            causes = (f"{'.'.join(map(str, own['loc'])):.60}: {own['msg']}." for own in error.errors()[:3])
            raise InvalidAction(" ".join(causes)) from None
        for name, value in supplied.items():
            arguments[name] = load_image(value) if name == "image" else value
        result = tools[code](**arguments)
        return _observed(asyncio.run(result) if inspect.iscoroutine(result) else result)

    return call


def _observed(result: Any) -> Observation:
    def is_picture(part: Any) -> bool:
        is_pixels = isinstance(part, np.ndarray) and part.dtype == np.uint8 and part.ndim > 1
        return is_pixels or isinstance(part, PIL.Image.Image | Medium)

    def as_text(part: Any) -> str:
        text = part if isinstance(part, str) else json.dumps(part, ensure_ascii=False, default=_plain)
        return text[:MAX_CHARACTERS] + " (cut short)" * (len(text) > MAX_CHARACTERS) or "(empty)"

    parts = result if isinstance(result, list | tuple) and any(map(is_picture, result)) else [result]
    seen = as_observation([part if is_picture(part) else Text(as_text(part)) for part in parts])
    return replace(seen, role="tool")


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)
