"""The servers' protocols: HTTP between a trainer and its vLLM engine or teacher, and openpi's for a robot."""

import os
from urllib.parse import quote

CONTENT_TYPE, KEY_VARIABLE = "application/x-mmrl", "MMRL_SERVE_KEY"


def server_key() -> str:
    return os.environ.get(KEY_VARIABLE, "").strip()


def authorization() -> str:
    """The header that carries the server's key. It is empty where no key is set."""
    key = server_key()
    return key and f"Bearer {quote(key)}"
