"""The `vllm` section."""

from typing import Any
from urllib.parse import urlsplit

from pydantic import field_validator

from mmrl.config.section import Rate, Section, Share


class VllmConfig(Section):
    """Where vLLM runs, and how much memory it takes."""

    url: str | None = None
    """A server that `mmrl serve` runs. Without one, each rank starts an engine of its own."""
    memory: Share | None = None
    """The engine's share of its GPU's memory. By default it is sized from the recipe, and a server takes 0.9."""
    timeout: Rate = 1800.0
    """Seconds to wait for one answer of a server."""
    options: dict[str, Any] = {}
    """More of vLLM's engine arguments, such as `enforce_eager`, or a server's `tensor_parallel_size`."""

    @field_validator("url")
    @classmethod
    def _is_an_address(cls, url: str | None) -> str | None:
        if url is not None:
            parts = urlsplit(url)
            if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0 or parts.username:
                raise ValueError("give an address such as http://127.0.0.1:8000")
        return url


# Overrides that make any recipe sample from its own model, in step with training.
LOCAL_SAMPLING = {"rollout.sampler": "local", "rollout.staleness": 0} | {f"vllm.{k}": v for k, v in VllmConfig()}
