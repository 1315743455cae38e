"""The `vllm` section."""

from mmrl.config.section import Section


class VllmConfig(Section):
    url: str | None = None
    """A running server. Without one, each rank starts an engine of its own."""
