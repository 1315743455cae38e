"""The server's end of openpi's websocket protocol (Physical Intelligence): msgpack messages that hold NumPy arrays.

The server opens with its metadata, and then answers each observation. An error is text, and ends the connection.
"""

import hmac
import re
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from http import HTTPStatus
from typing import Any

import msgpack
import numpy as np
from websockets import CloseCode, ConnectionClosed, Request, Response
from websockets.sync.server import ServerConnection, serve

from mmrl.errors import InputError, explaining
from mmrl.log import log
from mmrl.redaction import redact

Infer = Callable[[Mapping[str, Any]], dict[str, Any]]
_LARGEST_MESSAGE = 256 << 20  # bytes
_DTYPE = re.compile(r"[<>|][a-zA-Z]\d*(\[\w+\])?")  # as `dtype.str` writes it. NumPy would parse more


def pack(message: Any) -> bytes:
    return bytes(msgpack.packb(message, default=_packed_array))


def unpack(data: bytes | str) -> Any:
    remedy = "Send it with openpi's WebsocketClientPolicy."
    with explaining(
        "The message is not in openpi's format", ValueError, TypeError, KeyError, OverflowError, remedy=remedy
    ):
        return msgpack.unpackb(data, object_hook=_unpacked_array)


def _packed_array(array: Any) -> dict[bytes, Any]:
    return {b"__ndarray__": True, b"data": array.tobytes(), b"dtype": array.dtype.str, b"shape": array.shape}


def _unpacked_array(entries: dict[Any, Any]) -> Any:
    if b"__ndarray__" in entries:  # `frombuffer` refuses a dtype that holds Python objects
        return np.frombuffer(entries[b"data"], _dtype(entries)).reshape(entries[b"shape"])
    return entries[b"data"] if b"__npgeneric__" in entries else entries


def _dtype(entries: Mapping[Any, Any]) -> np.dtype[Any]:
    name = entries[b"dtype"]
    if not (isinstance(name, str) and _DTYPE.fullmatch(name)):
        raise ValueError(f"an array has the dtype {name!r:.40}")
    return np.dtype(name)


@contextmanager
def serving(infer: Infer, metadata: Mapping[str, Any], host: str, port: int, key: str) -> Iterator[str]:
    """Serves within the block, which is given the address. `infer` is called for one observation at a time."""
    with explaining(
        f"Cannot listen on {host}:{port}", OSError, OverflowError, remedy="Choose another --host or --port."
    ):
        server = serve(
            partial(_converse, infer, threading.Lock(), pack(metadata)),
            host,
            port,
            origins=[None],  # browsers name one, so no web page can reach a server on loopback
            compression=None,
            max_size=_LARGEST_MESSAGE,
            process_request=partial(_screen, key),
        )
    thread = threading.Thread(target=server.serve_forever, name="mmrl-robot-server", daemon=True)
    thread.start()
    try:
        yield f"ws://{host}:{server.socket.getsockname()[1]}"
    finally:
        server.shutdown()
        thread.join()


def _screen(key: str, connection: ServerConnection, request: Request) -> Response | None:
    """Answers the health check, and refuses a client that lacks the key."""
    if request.path == "/healthz":
        return connection.respond(HTTPStatus.OK, "OK\n")
    given = ",".join(request.headers.get_all("Authorization")).encode(errors="replace")
    if key and not hmac.compare_digest(given, f"Api-Key {key}".encode()):
        log.warning("A client was refused. Give it the server's key, as api_key.")
        return connection.respond(HTTPStatus.UNAUTHORIZED, "Give the server's key, as api_key.\n")
    return None


def _converse(infer: Infer, lock: threading.Lock, metadata: bytes, connection: ServerConnection) -> None:
    previous: dict[str, float] = {}
    with suppress(ConnectionClosed):
        connection.send(metadata)
        for data in connection:
            started = time.perf_counter()
            try:
                with lock:
                    reply = infer(_observation(data))
            except Exception as error:  # the robot is told, and other connections go on
                _end_with(connection, error)
                return
            connection.send(pack(reply | {"server_timing": {"infer_ms": _since(started), **previous}}))
            previous = {"prev_total_ms": _since(started)}


def _observation(data: bytes | str) -> Mapping[str, Any]:
    if not isinstance(message := unpack(data), dict):
        raise InputError(f"An observation must be a dictionary, not {type(message).__name__}.")
    return message


def _end_with(connection: ServerConnection, error: Exception) -> None:
    """Sends the cause. Unlike openpi's server, it keeps the traceback, with its local paths, for its own log."""
    is_expected = isinstance(error, InputError)
    cause = str(error) if is_expected else redact(f"The policy raised {type(error).__name__}: {error}")
    log.warning(f"A client's connection is closed. {cause if is_expected else traceback.format_exc()}")
    connection.send(cause)
    connection.close(CloseCode.INTERNAL_ERROR, "The previous message gives the cause.")


def _since(started: float) -> float:
    return 1000 * (time.perf_counter() - started)
