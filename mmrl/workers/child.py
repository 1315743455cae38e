"""What runs inside a worker. The first request builds the function, and each later one calls it."""

import os
import pickle
import resource
import socket
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from mmrl.redaction import redacting
from mmrl.workers.guard import kill_tree


def serve(descriptor: int) -> None:
    sys.stdout, sys.stderr = redacting(sys.stdout), redacting(sys.stderr)
    with socket.socket(fileno=descriptor) as channel, suppress(ConnectionError):
        # The parent learns of a death by the channel closing, so no descendant may hold it open.
        channel.set_inheritable(False)
        os.register_at_fork(after_in_child=channel.close)
        function: Callable[..., Any] | None = None
        while True:
            request = receive(channel)
            try:
                args, kwargs = pickle.loads(request)
                if function is None:
                    function, result = _build(*args), None
                else:
                    result = function(*args, **kwargs)
                reply = pickle.dumps((result, None))
            except Exception as error:
                reply = pickle.dumps((None, (type(error).__name__, str(error), traceback.format_exc())))
            channel.sendall(pickle.dumps(reply))
    kill_tree(os.getpid())  # the parent has gone; merely exiting would hide the descendants from the guard


def receive(channel: socket.socket) -> bytes:
    """The next message. It is pickled twice, so that a value which cannot be loaded leaves the stream in step."""
    try:
        with channel.makefile("rb") as stream:
            return bytes(pickle.load(stream))
    except (EOFError, pickle.UnpicklingError):
        raise ConnectionResetError("the other end has closed") from None


def _build(build: Callable[..., Callable[..., Any]], args: tuple[Any, ...], memory: int | None) -> Callable[..., Any]:
    if memory is not None and sys.platform == "linux":
        current, ceiling = resource.getrlimit(resource.RLIMIT_AS)
        if current == resource.RLIM_INFINITY or memory < current:
            resource.setrlimit(resource.RLIMIT_AS, (memory, ceiling))
    if not callable(function := build(*args)):
        raise TypeError(f"the builder returned {type(function).__name__}. Make it return the function to call.")
    return function
