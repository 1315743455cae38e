"""An environment behind an OpenEnv server, reached by its WebSocket."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

import numpy as np

from mmrl.envs.base import Env, Transition
from mmrl.envs.observations import embedded_image
from mmrl.errors import InputError, InvalidAction, suggest
from mmrl.http_client import request
from mmrl.loopback import is_loopback
from mmrl.types import Action, Ending, Task

if TYPE_CHECKING:
    from websockets.sync.client import ClientConnection

CONNECTING_SECONDS = 30
MAX_MESSAGE_BYTES = 64 << 20
_METADATA = "metadata"  # a field of every action and observation, which is not meant for the policy


class OpenEnv(Env):
    """One session of an OpenEnv server. The policy writes an action's fields as JSON, or an only field bare."""

    def __init__(
        self,
        instance: str | None = None,
        url: str | None = None,
        show: Sequence[str] | None = None,
        reset_columns: Sequence[str] = (),
        success_key: str | None = None,
    ) -> None:
        """`instance` is a server of this worker's own, and `url` one that allows a session for every worker.

        `show` names the observation's fields that the policy sees, and `reset_columns` the row's that a reset is given
        beside the seed. `success_key` is the field, or the entry of its metadata, that is true on success.
        """
        if find_spec("websockets") is None:
            raise InputError("websockets is not installed. Run `pip install websockets`.")
        if (instance is None) == (url is None):
            raise InputError("list servers in env.instances, or name one that takes several sessions in its `url`.")
        self._url = urlsplit(str(instance or url))
        if self._url.scheme not in ("http", "https") or not self._url.hostname:
            raise InputError(f"{instance or url} is no address. Write it as http://host:port.")
        schemas = self._schemas()
        self._action = schemas["action"]
        self._fields = {name: own for name, own in self._action.get("properties", {}).items() if name != _METADATA}
        observed = {key for name in ("observation", "reset_observation") for key in _fields_of(schemas.get(name))}
        self._show, self._reset_columns = _listed(show), _listed(reset_columns) or []
        for name in (name for name in self._show or () if name not in observed):
            raise InputError(f"its observations have no field {name}. {suggest(name, observed)}")
        self._success_key = success_key
        self._socket: ClientConnection | None = None
        self._cleanup = ExitStack()

    def reset(self, task: Task) -> list[object]:
        for name in (name for name in self._reset_columns if name not in task.columns):
            raise InputError(f"the row has no `{name}`, which reset_columns names.")
        given = {"seed": task.seed, **{name: task.columns[name] for name in self._reset_columns}}
        return [*self._shown(self._ask("reset", given)["observation"]), self._instruction()]

    def step(self, action: Action) -> Transition:
        reply = self._ask("step", self._read(action.text))
        seen, ending = reply["observation"], Ending.FAILURE if reply["done"] else None
        if self._success_key:
            flags = {**(seen.get(_METADATA) or {}), **seen}
            if reply["done"] and self._success_key not in flags:
                raise InputError(f"its last observation has no {self._success_key}. Correct success_key.")
            ending = Ending.SUCCESS if flags.get(self._success_key) else ending
        return Transition([*self._shown(seen)] or "Go on.", float(reply["reward"] or 0), ending)

    def reports_success(self) -> bool:
        return self._success_key is not None

    def close(self) -> None:
        self._cleanup.close()

    # The server

    def _address(self, path: str, scheme: str | None = None) -> str:
        return self._url._replace(scheme=scheme or self._url.scheme, path=self._url.path.rstrip("/") + path).geturl()

    def _schemas(self) -> dict[str, Any]:
        address = self._address("/schema")
        try:
            reply = request(address, timeout=CONNECTING_SECONDS, max_bytes=MAX_MESSAGE_BYTES)
        except (OSError, ValueError) as error:
            raise InputError(f"{address} cannot be reached: {str(error) or 'no reply'}. Start the server.") from None
        with suppress(ValueError, LookupError, TypeError):
            if isinstance((schemas := json.loads(reply.body))["action"], dict):
                return dict(schemas)
        raise InputError(f"{address} gave no schema of actions (HTTP {reply.status}). Name an OpenEnv server.")

    def _connect(self) -> "ClientConnection":
        from websockets.sync.client import connect

        connection = connect(
            self._address("/ws", self._url.scheme.replace("http", "ws")),
            proxy=None if is_loopback(self._url.hostname or "") else True,
            open_timeout=CONNECTING_SECONDS,
            ping_interval=None,  # env.timeout decides how long a busy server may take
            max_size=MAX_MESSAGE_BYTES,
        )
        return self._cleanup.enter_context(connection)

    def _ask(self, kind: str, data: Mapping[str, Any]) -> dict[str, Any]:
        from websockets.exceptions import ConnectionClosed

        self._socket = self._socket or self._connect()  # only now, since a session is a scarce thing on a server
        with suppress(ConnectionClosed):  # a server that is full says so and closes, which `recv` still reads
            self._socket.send(json.dumps({"type": kind, "data": data}))
        reply = json.loads(self._socket.recv())
        if reply["type"] != "error":
            return dict(reply["data"])
        code, message = reply["data"].get("code"), reply["data"].get("message")
        if code == "VALIDATION_ERROR" and kind == "step":
            faults = (f"{'.'.join(map(str, own['loc']))}: {own['msg']}." for own in reply["data"].get("errors", ()))
            raise InvalidAction(f"{' '.join(faults) or message:.300}")
        if code == "CAPACITY_REACHED":
            message = f"{message} Lower env.workers, or raise the server's max_concurrent_envs."
        raise RuntimeError(f"the server answered {code}: {message}")

    # Text

    @property
    def _only_field(self) -> str | None:
        names = self._action.get("required") or list(self._fields)
        return str(names[0]) if len(names) == 1 else None

    def _instruction(self) -> str:
        definitions = {"$defs": self._action["$defs"]} if "$defs" in self._action else {}
        if len(self._fields) == 1 and not definitions:
            ((name, schema),) = self._fields.items()
            return f"Reply with only the {name}, which has this schema: {json.dumps(schema, ensure_ascii=False)}"
        schema = {"properties": self._fields, "required": self._action.get("required", []), **definitions}
        return f"Reply with one JSON object of this schema: {json.dumps(schema, ensure_ascii=False)}"

    def _read(self, text: str) -> dict[str, Any]:
        only, start = self._only_field, text.find("{")
        with suppress(ValueError, RecursionError):
            fields = _DECODER.raw_decode(text, start)[0] if start >= 0 else None
            if isinstance(fields, dict) and (only is None or only in fields):
                return {name: value for name, value in fields.items() if name != _METADATA}
        if only is None:
            raise InvalidAction(f"Reply with a JSON object that has: {', '.join(self._fields) or 'no fields'}.")
        schema = self._fields[only]
        if all(own.get("type") != "string" for own in (schema, *schema.get("anyOf", ()))):
            with suppress(ValueError, RecursionError):
                return {only: _DECODER.decode(text)}
        return {only: text}

    def _shown(self, seen: Mapping[str, Any]) -> Iterator[object]:
        for name in self._show or [name for name in seen if name not in (_METADATA, self._success_key)]:
            if (value := seen.get(name)) is None or value == "":
                continue
            if (picture := embedded_image(value) if isinstance(value, str) else _pixels(value)) is not None:
                yield picture
            else:
                yield f"{name}: {value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)}\n"


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is no JSON")


_DECODER = json.JSONDecoder(parse_constant=_refuse_constant)


def _fields_of(schema: Mapping[str, Any] | None) -> list[str]:
    return list((schema or {}).get("properties", ()))


def _listed(names: Sequence[str] | None) -> Sequence[str] | None:
    return [names] if isinstance(names, str) else names


def _pixels(value: Any) -> Any:
    """Nested lists of shape [height, width, 3] with values from 0 to 255, as an array."""
    with suppress(ValueError):  # lists of unequal lengths
        array = np.asarray(value)
        is_picture = array.ndim == 3 and array.shape[2] == 3 and min(array.shape[:2]) >= 16 and array.dtype.kind == "i"
        if is_picture and array.min() >= 0 and array.max() <= 255:
            return array.astype(np.uint8)
    return None
