"""Starts the engine that a recipe describes."""

import os
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import torch

from mmrl.config.schema import Config
from mmrl.errors import InputError, explaining
from mmrl.log import log
from mmrl.models.families import Family
from mmrl.ranks import ranks
from mmrl.rollout.vllm.messages import Shape

if TYPE_CHECKING:
    from mmrl.rollout.vllm.engine import Engine

_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # those that vLLM makes room for
_SHARE_ALONE, _SHARE_BESIDE_TRAINER = 0.9, 0.3
_ROOM_FOR_PROBE = 2048
_SPREADING = ("tensor_parallel_size", "pipeline_parallel_size")
_UNSUPPORTED = ("quantization", "speculative_config", "data_parallel_size", "enable_batch_sharded_sampling")


def check_installed() -> None:
    if find_spec("vllm") is None:
        raise InputError(
            "vLLM is not installed. Run `scripts/setup.sh gpu`, or start `mmrl serve` where it is and set vllm.url."
        )


def start_engine(config: Config, family: Family, dtype: torch.dtype, alone: bool = False) -> "Engine":
    """`alone` says that no trainer shares its device. Under a launcher, all ranks must start theirs together."""
    check_installed()
    shape = Shape.of(family, config.model, dtype)
    arguments = engine_arguments(config, family, shape, alone)
    _set_variables()
    log.info("Starting vLLM.")
    torch.cuda.empty_cache()  # or what the trainer has freed would count as taken
    remedy = "It needs a GPU with vllm.memory free. Set VLLM_LOGGING_LEVEL=INFO for its own account."
    with explaining("vLLM could not start", Exception, remedy=remedy):
        from mmrl.rollout.vllm.engine import Engine

        return Engine(arguments, shape)


def engine_arguments(config: Config, family: Family, shape: Shape, alone: bool) -> dict[str, Any]:
    room = max(config.data.max_prompt_tokens, _ROOM_FOR_PROBE) + config.rollout.max_new_tokens
    defaults = {
        "gpu_memory_utilization": config.vllm.memory or (_SHARE_ALONE if alone else _SHARE_BESIDE_TRAINER),
        "max_model_len": min(room, family.config.get_text_config().max_position_embeddings),
        "enable_prefix_caching": True,
        "disable_log_stats": True,
    }
    if not alone:
        defaults["max_num_seqs"] = config.rollout.batch_size
    fixed = {
        "model": config.model.name,
        "dtype": shape.dtype,
        "load_format": "dummy",
        "trust_remote_code": False,
        "generation_config": "vllm",
        "logprobs_mode": "raw_logprobs",
        # Without a tower, vLLM would also drop the inputs of deeper layers. It is built for those, and never run.
        "limit_mm_per_prompt": {"image": int(len(family.connectors) > 1), "video": 0},
        "enable_mm_embeds": True,
        "skip_mm_profiling": True,
        "mm_processor_cache_gb": 0,
        **_lora_arguments(shape),
    }
    if ranks.count > 1:
        fixed |= {"distributed_executor_backend": "external_launcher"}
    options = config.vllm.options
    if taken := [name for name in options if name in fixed or name in _UNSUPPORTED]:
        raise InputError(f"vllm.options: with {taken[0]}, vLLM could not follow the trainer's model. Remove it.")
    if not alone and (spread := [name for name in _SPREADING if options.get(name, 1) != 1]):
        raise InputError(f"vllm.options: {spread[0]} is for a server. Start `mmrl serve` with it, and set vllm.url.")
    return defaults | options | fixed


def _lora_arguments(shape: Shape) -> dict[str, Any]:
    if not shape.lora_rank:
        return {"enable_lora": False}
    if shape.lora_rank > _LORA_RANKS[-1]:
        raise InputError(f"model.lora_rank is {shape.lora_rank}, and vLLM takes at most {_LORA_RANKS[-1]}. Lower it.")
    if shape.dtype == "float32" and torch.cuda.is_available():
        raise InputError("On a GPU, vLLM has no LoRA in float32. Set model.dtype=bfloat16, or model.language=full.")
    return {"enable_lora": True, "max_lora_rank": next(rank for rank in _LORA_RANKS if rank >= shape.lora_rank)}


def _set_variables() -> None:
    os.environ["VLLM_NO_USAGE_STATS"] = "1"
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")  # or it finds its address by connecting to a public one
    os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
    os.environ.setdefault("VLLM_LOGGING_STREAM", "ext://sys.stderr")
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")  # each bucket of weights brings a warning that lists the rest
