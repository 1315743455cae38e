"""Which GPU an engine takes and how much of it, as vLLM's arguments. An engine that cannot fit is refused."""

import math
from dataclasses import dataclass
from typing import Any

import torch

from mmrl.config.schema import Config
from mmrl.errors import InputError
from mmrl.models.sizes import BATCHED_TOKENS, GIB, EngineSize, engine_size
from mmrl.ranks import Ranks

SPREADING = ("tensor_parallel_size", "pipeline_parallel_size")
_SERVER_SHARE = 0.9


@dataclass(frozen=True)
class Placement:
    """Where an engine runs, in what precision, and what shares its device."""

    device: torch.device
    dtype: torch.dtype
    ranks: Ranks  # which start their engines together
    alone: bool = False  # on its device, as a server is
    trainer_bytes: int = 0  # of the trainer's tensors that stay on the device while the engine samples


def memory_arguments(config: Config, model_config: Any, placement: Placement) -> dict[str, Any]:
    """vLLM's memory arguments. A server, or an engine with a share, sizes its own cache; others get it in bytes."""
    device, ranks, alone = placement.device, placement.ranks, placement.alone
    options, gpus = config.vllm.options, math.prod(config.vllm.options.get(name, 1) for name in SPREADING)
    share = options.get("gpu_memory_utilization") or config.vllm.memory or (_SERVER_SHARE if alone else None)
    card, taken = _card(device, placement.trainer_bytes, ranks) if device.type == "cuda" else (None, 0)
    size = engine_size(config, model_config, placement.dtype, ranks.count, card, taken)
    if card:
        _check_room(size, card, taken, share, gpus)

    arguments: dict[str, Any] = {"enable_extensible_kv_cache": False}  # which would cap the whole process's memory
    if share:
        arguments |= {"gpu_memory_utilization": share}
    else:
        arguments |= {"kv_cache_memory_bytes": size.cache}
        # With a cache in bytes, the share is only what vLLM demands to be free as it starts.
        arguments |= {"gpu_memory_utilization": size.awake / card} if card else {}
    if not alone:
        arguments |= {"max_num_seqs": size.requests, "max_num_batched_tokens": max(BATCHED_TOKENS, size.requests)}
        arguments |= {"enable_sleep_mode": True} if card and size.sleep_level else {}
    if device.index and ranks.count == 1:
        arguments |= {"device_ids": list(range(device.index, device.index + gpus))}
    return arguments


def _card(device: torch.device, trainer_bytes: int, ranks: Ranks) -> tuple[int, int]:
    """A GPU's bytes, and those that are not the engine's while it samples. All ranks go by the tightest."""
    torch.cuda.empty_cache()  # or what the trainer has freed would count as taken
    free, total = torch.cuda.mem_get_info(device)
    still_to_come = max(0, trainer_bytes - torch.cuda.memory_reserved(device))
    return min(ranks.gather((total, total - free + still_to_come)), key=lambda own: own[0] - own[1])


def _check_room(size: EngineSize, card: int, taken: int, share: float | None, gpus: int) -> None:
    left = card - taken
    has = f"The GPU has {card / GIB:.1f} GiB, of which the trainer and other programs leave {max(0, left) / GIB:.1f}."
    if share is None:
        if size.awake > left:
            raise InputError(
                f"vLLM needs {size.awake / GIB:.1f} GiB: {size.weights / GIB:.1f} for its weights, "
                f"{size.working / GIB:.1f} for its passes and {size.cache / GIB:.1f} for its cache. {has} "
                "Set rollout.sampler=local, or run `mmrl serve` on another GPU and set vllm.url."
            )
        return
    given = f"vllm.memory gives vLLM {share:g} of its GPU, which is {share * card / GIB:.1f} GiB."
    if share * card > left:
        raise InputError(f"{given} {has} Lower vllm.memory, or free the GPU.")
    if share * card < (least := (size.weights + size.least_cache) / gpus):
        raise InputError(
            f"{given} Its weights and the cache for one sequence of {size.max_tokens:,} tokens take "
            f"{least / GIB:.1f} there. Raise or unset vllm.memory, or give a server more GPUs with "
            "tensor_parallel_size in vllm.options."
        )
