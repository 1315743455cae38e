"""Calls tools in processes that can be killed. Whatever goes wrong, the policy is told and may try again."""

import asyncio
import inspect
import json
import pickle
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache
from queue import LifoQueue
from typing import Any

import numpy as np
import PIL.Image
import pydantic

from mmrl.envs.observations import as_observation
from mmrl.envs.tools.definition import argument_model
from mmrl.errors import InputError, InvalidAction, MendableError
from mmrl.log import log
from mmrl.modalities import modality_of, timed
from mmrl.modalities.image import load_image
from mmrl.types import Command, Image, Medium, Observation, Task, Text
from mmrl.user_code import import_function
from mmrl.workers import Worker, WorkerError, WorkerLost

MAX_CHARACTERS = 8000  # of each text in a result
_LOADING_SECONDS = 120.0
_HOPELESS = 16  # failures of a tool that has never worked
_PICTURES = (PIL.Image.Image, Medium)


class Toolbox:
    """Runs tools in worker processes. Up to `processes` threads may call it at once."""

    def __init__(self, processes: int) -> None:
        self._workers = [Worker("for tools", _Server) for _ in range(processes)]
        self._idle: LifoQueue[Worker] = LifoQueue()  # so that no more are started than are needed
        self._warned: set[str] = set()
        self._failures: Counter[str] = Counter()
        self._working: set[str] = set()
        for worker in self._workers:
            self._idle.put(worker)

    def call(self, call: Command, task: Task, image: Image | None) -> Observation:
        """The tool's result. `image` is the one that it is given, if it takes one."""
        tool = next(own for own in task.tools if own.name == call.name)
        # The worker decodes the image.
        known = {
            "task": task.without_settings(),
            "image": image and image.source,
            "video": next(iter(task.videos), None),
        }
        for name in (name for name in tool.supplied if known[name] is None):
            raise InvalidAction(f"No {name} has been shown.")
        supplied = {name: known[name] for name in tool.supplied}
        worker = self._idle.get()
        try:
            if not worker.calls:  # imports are no part of a call's time
                worker.call("load", [own.code for own in task.tools], deadline=_LOADING_SECONDS)
            result: Observation = worker.call("call", tool.code, call.arguments, supplied, deadline=tool.deadline)
        except WorkerError as error:
            if error.kind == InvalidAction.__name__:
                raise InvalidAction(error.message) from None
            raise self._failure(call, f"{error.kind}: {error.message:.300}") from None
        except WorkerLost as error:
            raise self._failure(call, str(error).replace(f"The worker {worker.name}", "It")) from None
        finally:
            self._idle.put(worker)
        self._working.add(call.name)
        for part in timed(result.media):
            try:
                modality_of(part).check(part)
            except InputError as error:  # its message names the file, and a name can give the answer away
                log.debug(error)
                raise InvalidAction(f"The {modality_of(part).name} has no frames there.") from None
        return result

    def interrupt(self) -> None:
        for worker in self._workers:
            worker.interrupt()

    def close(self) -> None:
        for worker in self._workers:
            worker.close()

    def _failure(self, call: Command, cause: str) -> InvalidAction | MendableError:
        self._failures[call.name] += 1
        if call.name not in self._working and self._failures[call.name] >= _HOPELESS:
            return MendableError(
                f"The tool {call.name} has failed {_HOPELESS} times, and never worked. The latest: {cause}\n"
                "Mend it. To refuse a call's arguments, raise mmrl.InvalidAction.",
                "tools.use",
            )
        if (kind := f"{call.name} {cause.partition(':')[0]}") not in self._warned:
            self._warned.add(kind)
            log.warning(
                f"The tool {call.name} failed on {dict(call.arguments)!r:.200}. {cause}\n"
                "The policy is told of this and of later failures, which count among `invalid_actions`."
            )
        return InvalidAction(f"{call.name} failed. {cause}")


class _Server:
    def __call__(self, method: str, *arguments: Any) -> Any:
        return getattr(self, method)(*arguments)

    def load(self, codes: list[str | bytes]) -> None:
        for code in codes:
            _loaded(code)

    def call(self, code: str | bytes, written: Mapping[str, Any], supplied: Mapping[str, Any]) -> Observation:
        function, model = _loaded(code)
        try:
            arguments = {name.removeprefix("argument_"): value for name, value in model.model_validate(written)}
        except pydantic.ValidationError as error:
            causes = (f"{'.'.join(map(str, own['loc'])):.60}: {own['msg']}." for own in error.errors()[:3])
            raise InvalidAction(" ".join(causes)) from None
        for name, value in supplied.items():
            arguments[name] = load_image(value) if name == "image" else value
        result = function(**arguments)
        return _observed(asyncio.run(result) if inspect.iscoroutine(result) else result)


@cache
def _loaded(code: str | bytes) -> tuple[Callable[..., Any], type[pydantic.BaseModel]]:
    function = pickle.loads(code) if isinstance(code, bytes) else import_function(code, "tools")[0]
    return function, argument_model(function)


def _observed(result: Any) -> Observation:
    def is_picture(part: Any) -> bool:
        return isinstance(part, _PICTURES) or (
            isinstance(part, np.ndarray) and part.dtype == np.uint8 and part.ndim > 1
        )

    def as_text(part: Any) -> str:
        text = part if isinstance(part, str) else json.dumps(part, ensure_ascii=False, default=_plain)
        return text[:MAX_CHARACTERS] + " (cut short)" * (len(text) > MAX_CHARACTERS) or "(empty)"

    parts = result if isinstance(result, list | tuple) and any(map(is_picture, result)) else [result]
    seen = as_observation([part if is_picture(part) else Text(as_text(part)) for part in parts])
    return replace(seen, role="tool")


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)
