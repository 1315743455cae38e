"""Serves one engine to the ranks of a run."""

import hmac
from contextlib import closing, suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError

from mmrl.config.schema import Config
from mmrl.errors import InputError, RunError, explaining
from mmrl.hosts import LINK_TIMEOUT, keep_alive
from mmrl.log import log
from mmrl.loopback import is_loopback
from mmrl.models.device import choose_device, choose_dtype
from mmrl.models.loading import load_on_meta
from mmrl.ranks import Ranks
from mmrl.rollout.vllm.launch import check_engine, check_family, check_installed, start_engine
from mmrl.rollout.vllm.memory import Placement
from mmrl.rollout.vllm.messages import ANSWERS, CONTENT_TYPE, KEY_VARIABLE, PATH, authorization, unpack

if TYPE_CHECKING:
    from mmrl.rollout.vllm.engine import Engine


def serve(config: Config, host: str, port: int) -> None:
    """Serves until interrupted, or until the engine fails. It listens at once, so a run may start while vLLM does."""
    if not (authorization() or is_loopback(host)):
        raise InputError(
            f"Whoever reaches --host {host} could use the model and replace its weights, so the server needs a key. "
            f"Set {KEY_VARIABLE} to the same secret here and for the trainer."
        )
    check_installed()
    with explaining(f"Cannot listen on {host}:{port}", OSError, remedy="Choose another --host or --port."):
        server = Server((host, port), _Handler)
    with server:
        server.link_timeout = config.run.link_timeout
        family, device = load_on_meta(config), choose_device(config.model.device)
        dtype = choose_dtype(config.model.dtype, device, config.model.name)
        placement = Placement(device, dtype, Ranks(), alone=True)
        check_family(config, family)
        check_engine(config, family, placement)
        with closing(start_engine(config, family, placement)) as server.engine:
            log.info(f"Ready. Train with rollout.sampler=vllm vllm.url=http://{host}:{server.server_port}")
            server.serve_forever()
            if server.engine.failure:
                raise server.engine.failure


class Server(ThreadingHTTPServer):
    """The HTTP server of `mmrl serve`, which passes each call to its one engine."""

    request_queue_size = 1024  # all ranks call at once
    link_timeout = LINK_TIMEOUT
    engine: "Engine"

    def server_activate(self) -> None:
        self.authorization = authorization()
        super().server_activate()


class _Handler(BaseHTTPRequestHandler):
    server: Server

    def handle(self) -> None:
        """Handles a call with TCP keep-alive, so that a lost caller holds no thread. The caller reports the loss."""
        keep_alive(self.connection, self.server.link_timeout)
        with suppress(ConnectionError, TimeoutError):
            super().handle()

    def do_POST(self) -> None:
        # Browsers name an origin with every POST, so no web page can reach a server on loopback.
        if (self.path, self.headers["Content-Type"]) != (PATH, CONTENT_TYPE) or "Origin" in self.headers:
            self.send_error(HTTPStatus.NOT_FOUND)
            return
        given = self.headers.get("Authorization", "").encode()
        if self.server.authorization and not hmac.compare_digest(given, self.server.authorization.encode()):
            self._reply(HTTPStatus.UNAUTHORIZED, b"")
            return
        try:
            with explaining("The vLLM server could not read a call", TypeError, ValueError, SafetensorError):
                call = unpack(self.rfile.read(int(self.headers["Content-Length"])))
            self._reply(HTTPStatus.OK, ANSWERS.dump_json(self.server.engine.call(*call)))
        except InputError as error:
            self._reply(HTTPStatus.BAD_REQUEST, str(error).encode())
        except RunError as error:
            self._reply(HTTPStatus.CONFLICT, str(error).encode())
        finally:
            if self.server.engine.failure:
                self.server.shutdown()

    def _reply(self, status: HTTPStatus, body: bytes) -> None:
        self.send_response(status)
        self.send_header("Content-Type", CONTENT_TYPE)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_: Any) -> None:
        """Logs nothing, since the trainer reports what goes wrong."""
