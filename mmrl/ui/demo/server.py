"""Serves the app to this machine alone. Its pictures are inside its page, so it serves no file at all."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from tempfile import TemporaryDirectory

import gradio as gr
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from mmrl.errors import InputError
from mmrl.ui.demo.uploads import MOST_BYTES
from mmrl.ui.pages import TEMPLATES

_FETCHING = ("/gradio_api/file", "/gradio_api/proxy")


@dataclass(frozen=True)
class _NoFiles:
    app: ASGIApp

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_refused = any(route in scope.get("path", "") for route in _FETCHING)
        await (PlainTextResponse("The demo serves no files.", 403) if is_refused else self.app)(scope, receive, send)


@contextmanager
def private_gradio() -> Iterator[None]:
    """No analytics, and a folder for uploads that no other app shares and that is deleted at the end."""
    with TemporaryDirectory(prefix="mmrl-demo-") as uploads:
        own = {"GRADIO_ANALYTICS_ENABLED": "False", "GRADIO_TEMP_DIR": uploads}
        before = {name: os.environ[name] for name in own if name in os.environ}
        os.environ.update(own)
        try:
            yield
        finally:
            for name in own:
                del os.environ[name]
            os.environ.update(before)


@contextmanager
def serving(app: gr.Blocks) -> Iterator[str]:
    """Each switch is given, so that no variable of Gradio's can turn it on."""
    # A page elsewhere could point its own host name at this machine, and so read the demo.
    guards = [Middleware(TrustedHostMiddleware, allowed_hosts=["127.0.0.1", "localhost"]), Middleware(_NoFiles)]
    try:
        _, address, _ = app.launch(
            server_name="127.0.0.1",
            share=False,
            ssr_mode=False,
            mcp_server=False,
            pwa=False,
            run_history=False,
            enable_monitoring=False,
            footer_links=[],
            max_file_size=MOST_BYTES,
            app_kwargs={"middleware": guards},
            theme=gr.themes.Base(font=["system-ui", "sans-serif"], font_mono=["ui-monospace", "monospace"]),
            css=_joined("drawing.css", "demo.css"),
            head=f"<script>{_joined('uploads.js', 'player.js')}</script>",
            quiet=True,
            prevent_thread_lock=True,
        )
    except OSError as error:
        raise InputError(f"The demo has no port to listen on. Set GRADIO_SERVER_PORT to a free one. {error}") from None
    try:
        yield address
    finally:
        app.close(verbose=False)


def _joined(*names: str) -> str:
    return "".join((TEMPLATES / name).read_text(encoding="utf-8") for name in names)
