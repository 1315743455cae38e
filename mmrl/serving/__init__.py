"""The HTTP link between a trainer and what `mmrl serve` runs: a vLLM engine or a teacher. Calls are plain bytes."""

import os
from urllib.parse import quote

CONTENT_TYPE, KEY_VARIABLE = "application/x-mmrl", "MMRL_SERVE_KEY"


def authorization() -> str:
    """The header that carries the server's key. It is empty where no key is set."""
    key = os.environ.get(KEY_VARIABLE, "").strip()
    return key and f"Bearer {quote(key)}"
