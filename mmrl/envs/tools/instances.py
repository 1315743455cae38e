"""An instance of a tool's class, whose methods may be plain or async."""

import asyncio
import inspect
from collections.abc import Mapping
from typing import Any, Self

from mmrl.deadlines import in_background


class Instance:
    """Builds the class from its options. Its async methods share one event loop, as a connection needs them to."""

    def __init__(self, kind: type, options: Mapping[str, Any]) -> None:
        self._object = kind(**options)
        self._loop: asyncio.AbstractEventLoop | None = None

    def call(self, method: str, /, *arguments: Any, **keywords: Any) -> Any:
        if not inspect.iscoroutine(result := getattr(self._object, method)(*arguments, **keywords)):
            return result
        if self._loop is None:  # on a thread, since a notebook's own has a loop already
            self._loop = asyncio.new_event_loop()
            self._stopped = in_background(self._loop.run_forever)
        running = asyncio.run_coroutine_threadsafe(result, self._loop)
        try:
            return running.result()
        finally:
            running.cancel()

    def call_if_present(self, method: str) -> Any:
        """Calls one of the methods that a class need not have. One that is marked as a tool is the policy's."""
        found = getattr(self._object, method, None)
        return self.call(method) if found and not hasattr(found, "is_tool") else None

    def close(self) -> None:
        try:
            self.call_if_present("close")
        finally:
            if loop := self._loop:
                self._stopped.add_done_callback(lambda _: loop.close())
                loop.call_soon_threadsafe(loop.stop)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
