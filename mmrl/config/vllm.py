"""The `vllm` section."""

from typing import Any

from mmrl.config.section import Address, Rate, Section, Share


class VllmConfig(Section):
    """Where vLLM runs, and how much memory it takes."""

    url: Address = None
    """A server that `mmrl serve` runs. Without one, each rank starts an engine of its own."""
    memory: Share | None = None
    """The engine's share of its GPU's memory. By default it is sized from the recipe, and a server takes 0.9."""
    timeout: Rate = 1800.0
    """Seconds to wait for one answer of a server."""
    options: dict[str, Any] = {}
    """More of vLLM's engine arguments, such as `enforce_eager`, or a server's `tensor_parallel_size`."""


# Overrides that make any recipe sample from its own model, in step with training.
LOCAL_SAMPLING = {"rollout.sampler": "local", "rollout.staleness": 0} | {f"vllm.{k}": v for k, v in VllmConfig()}
