"""The command that starts a server."""

import signal
from collections.abc import Callable
from contextlib import suppress
from typing import Annotated

import typer

from mmrl.cli.options import Overrides, Recipe


def serve(
    recipe: Recipe,
    overrides: Overrides = None,
    host: Annotated[str, typer.Option(help="It asks for no password, so keep it off open networks.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free one.")] = 8000,
) -> None:
    """Start a vLLM server for a recipe's rollouts. Train with rollout.sampler=vllm and its address as vllm.url."""
    from mmrl.config.recipes import load_config, parse_overrides

    config = load_config(recipe, parse_overrides(overrides or []) | {"rollout.sampler": "vllm"})

    from mmrl.rollout.vllm import server

    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with suppress(KeyboardInterrupt):
            server.serve(config, host, port)
    finally:
        signal.signal(signal.SIGTERM, previous)


COMMANDS: tuple[Callable[..., None], ...] = (serve,)
