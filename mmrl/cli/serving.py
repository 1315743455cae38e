"""The command that starts a server."""

from collections.abc import Callable

COMMANDS: tuple[Callable[..., None], ...] = ()
