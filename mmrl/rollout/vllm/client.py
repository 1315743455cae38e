"""The client of an engine that `mmrl serve` runs. It needs no vLLM."""

from mmrl.hosts import LINK_TIMEOUT
from mmrl.rollout.vllm.messages import ANSWERS, PATH, Answer, Message, Tensors, pack
from mmrl.serving.client import Link


class Client:
    """Sends an engine's calls to the server at `url`."""

    def __init__(self, url: str, timeout: float, link_timeout: int = LINK_TIMEOUT) -> None:
        self._link = Link(url, PATH, "vllm", "mmrl serve", timeout, link_timeout)

    def call(self, message: Message, tensors: Tensors) -> list[Answer]:
        return ANSWERS.validate_json(self._link.call(pack(message, tensors)))

    def close(self) -> None:
        """The server stays up for the next run."""
