"""Serves one engine to the ranks of a run."""

from contextlib import closing
from dataclasses import dataclass
from typing import TYPE_CHECKING

from safetensors import SafetensorError

from mmrl.config.schema import Config
from mmrl.errors import RunError, explaining
from mmrl.log import log
from mmrl.models.device import choose_device, choose_dtype
from mmrl.models.loading import load_on_meta
from mmrl.ranks import Ranks
from mmrl.rollout.vllm.launch import check_engine, check_family, check_installed, start_engine
from mmrl.rollout.vllm.memory import Placement
from mmrl.rollout.vllm.messages import ANSWERS, PATH, unpack
from mmrl.serving.server import Server

if TYPE_CHECKING:
    from mmrl.rollout.vllm.engine import Engine


def serve(config: Config, host: str, port: int) -> None:
    """Serves until interrupted, or until the engine fails."""
    with Server(host, port, PATH, config.run.link_timeout) as server:
        check_installed()
        family, device = load_on_meta(config), choose_device(config.model.device)
        dtype = choose_dtype(config.model.dtype, device, config.model.name)
        placement = Placement(device, dtype, Ranks(), alone=True)
        check_family(config, family)
        check_engine(config, family, placement)
        with closing(start_engine(config, family, placement)) as engine:
            log.info(f"Ready. Train with rollout.sampler=vllm vllm.url=http://{host}:{server.server_port}")
            server.serve(EngineService(engine))


@dataclass(frozen=True)
class EngineService:
    """Reads a call for an engine, and writes its answers."""

    engine: "Engine"

    @property
    def failure(self) -> RunError | None:
        return self.engine.failure

    def answer(self, call: bytes) -> bytes:
        with explaining("The vLLM server could not read a call", TypeError, ValueError, SafetensorError):
            message, tensors = unpack(call)
        return ANSWERS.dump_json(self.engine.call(message, tensors))
