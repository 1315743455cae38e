"""The bytes of a model's KV cache and of mmrl's vLLM engine, worked out from a transformers config alone."""

import math
from copy import deepcopy
from dataclasses import dataclass
from typing import Any, Self

import torch
from transformers.cache_utils import get_layer_types_and_kwargs

from mmrl.config.schema import Config
from mmrl.config.stages import all_settings, plan_stages
from mmrl.config.tasks import Limits
from mmrl.models.architecture import auto_class_of

GIB = 1 << 30
BATCHED_TOKENS = 4096  # that the engine reads in one pass
LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # those that vLLM makes room for
_MOST_REQUESTS = 1024  # more would wait their turn: they decode no faster, and each has its own logits
_PROBE_TOKENS = 2048  # room for the prompt with which each sync is checked
_BLOCK_TOKENS = 16  # vLLM gives out its cache in blocks
_SPARE_TOKENS = 512  # for the blocks that it rounds up to or keeps empty, which some kernels make larger
_PADDING = 1.5  # the most that it adds to give layers of several kinds blocks of one size
_FEATURE_TOKENS = 16384  # of images, that it keeps on the GPU
_GRAPH_BYTES = GIB // 2  # an allowance for CUDA graphs and kernels' workspaces, which no sleep frees
_USABLE_SHARE = 0.9  # of a card. The rest is for fragmentation


@dataclass(frozen=True)
class DeltaNet:
    """The sizes of the heads of a gated delta net, which is a kind of linear attention."""

    heads: int
    key_size: int
    value_size: int
    convolved: int  # the width of its queries, keys and values together

    @classmethod
    def of(cls, config: Any) -> Self | None:
        if not hasattr(config, "linear_num_value_heads"):
            return None
        heads, key, value = config.linear_num_value_heads, config.linear_key_head_dim, config.linear_value_head_dim
        return cls(heads, key, value, 2 * config.linear_num_key_heads * key + heads * value)


@dataclass(frozen=True)
class LayerCache:
    """The size of one layer's cache for a sequence."""

    token_bytes: int = 0  # keys and values
    window: int | None = None  # how many of the latest tokens it attends to, if not all
    state_bytes: int = 0  # of linear attention, whatever the length


@dataclass(frozen=True)
class CacheSize:
    """The bytes of a language model's cache. Layers that reuse another's keys have none."""

    layers: tuple[LayerCache, ...]

    @classmethod
    def of(cls, model_config: Any, dtype: torch.dtype) -> Self:
        text = model_config.get_text_config()
        layers = zip(*get_layer_types_and_kwargs(text), text.per_layer_config, strict=False)
        return cls(tuple(_layer(kind, own, extra, dtype) for kind, extra, own in layers if kind != "dummy"))

    @property
    def token_bytes(self) -> int:
        """The bytes that each token adds while no window is full."""
        return sum(layer.token_bytes for layer in self.layers)

    @property
    def state_bytes(self) -> int:
        """The bytes that a sequence takes before its first token."""
        return sum(layer.state_bytes for layer in self.layers)

    def sequence_bytes(self, tokens: int, ahead: int = 0) -> int:
        """The bytes of one sequence. A sliding layer keeps its window, and the tokens that a pass reads `ahead`."""
        kept = (tokens if layer.window is None else min(tokens, layer.window + ahead) for layer in self.layers)
        return self.state_bytes + sum(layer.token_bytes * own for layer, own in zip(self.layers, kept, strict=True))


def _layer(kind: str, config: Any, extra: dict[str, Any], dtype: torch.dtype) -> LayerCache:
    if kind == "linear_attention" and (net := DeltaNet.of(config)):
        recurrent = net.heads * net.value_size * net.key_size * torch.float32.itemsize
        return LayerCache(state_bytes=recurrent + net.convolved * dtype.itemsize * (config.linear_conv_kernel_dim - 1))
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return LayerCache(2 * heads * width * dtype.itemsize, extra.get("sliding_window"))


@dataclass(frozen=True)
class EngineSize:
    """The bytes that a vLLM engine takes on its GPU, and the limits that they follow from."""

    weights: int
    working: int  # activations, logits and CUDA graphs
    cache: int
    least_cache: int  # for one sequence of `max_tokens`. With less, vLLM does not start
    requests: int  # that are decoded at once
    max_tokens: int  # of a prompt and its response
    sleep_level: int  # 1 moves the weights to the host during updates, 2 drops them, and 0 keeps everything

    @property
    def awake(self) -> int:
        return self.weights + self.working + self.cache

    @property
    def asleep(self) -> int:
        """The bytes that the engine holds on its GPU during an update."""
        return _GRAPH_BYTES if self.sleep_level else self.awake

    @property
    def on_host(self) -> int:
        """The bytes of host memory that the engine takes during an update."""
        return self.weights if self.sleep_level == 1 else 0


def sleep_level(config: Config) -> int:
    """vLLM's sleep level in updates. Sleep ends requests, so it is 0 for a server or if sampling overlaps updates."""
    if config.rollout.staleness or config.vllm.url or config.vllm.options.get("enable_sleep_mode") is False:
        return 0
    return 2 if config.model.language == "full" else 1


def engine_size(
    config: Config, model_config: Any, dtype: torch.dtype, ranks: int = 1, card: int | None = None, taken: int = 0
) -> EngineSize:
    """The size of the engine that each of `ranks` starts beside its trainer.

    Its cache holds all of a rank's requests at their longest. On a `card` of so many bytes, of which `taken` are not
    the engine's while it samples, the cache shrinks to what is left, but never below `least_cache`.
    """
    options = config.vllm.options
    rollouts = [plan.config.rollout for plan in plan_stages(config)]
    groups, members = max(
        ((math.ceil(own.prompts_per_step / ranks), own.group_size) for own in rollouts), key=math.prod
    )
    requests = options.get("max_num_seqs") or min(groups * members, _MOST_REQUESTS)
    batched = options.get("max_num_batched_tokens") or BATCHED_TOKENS
    limits, longest = Limits.of(all_settings(config)), max_tokens(config, model_config)
    cache = CacheSize.of(model_config, dtype)
    # Two passes may be under way, and a state is held twice as it enters the prefix cache, beside a checkpoint.
    least = cache.sequence_bytes(longest + _SPARE_TOKENS, 2 * batched) + 2 * cache.state_bytes
    least = least if len(set(cache.layers)) == 1 else math.ceil(least * _PADDING)
    contexts = requests if limits.has_turns else math.ceil(requests / members)  # episodes part
    wanted = contexts * cache.sequence_bytes(limits.max_prompt_tokens)
    wanted += requests * (cache.sequence_bytes(limits.max_new_tokens + 2 * _BLOCK_TOKENS) + cache.state_bytes)
    weights = _engine_weights(config, model_config) * dtype.itemsize
    working = working_bytes(model_config, dtype, requests, batched)
    level = sleep_level(config)
    if options.get("kv_cache_memory_bytes"):
        wanted = options["kv_cache_memory_bytes"]
    elif card and (share := options.get("gpu_memory_utilization") or config.vllm.memory):
        wanted = int(share * card) - weights - working
    elif card:
        left = int(_USABLE_SHARE * card) - taken - weights - working
        wanted = min(wanted, left if level else left // 3)  # the update needs room beside an engine that is awake
    wanted = max(wanted, least)
    if cache.state_bytes:  # vLLM captures no CUDA graph unless each request can have a state
        requests = min(requests, wanted // cache.state_bytes)
    return EngineSize(weights, working, wanted, least, requests, longest, level)


def working_bytes(model_config: Any, dtype: torch.dtype, requests: int, batched: int = BATCHED_TOKENS) -> int:
    """The bytes of activations, logits and CUDA graphs of an engine that decodes so many `requests` at once."""
    logits = requests * model_config.get_text_config().vocab_size * 4 * torch.float32.itemsize
    return int(_GRAPH_BYTES + _pass_values(model_config, batched) * dtype.itemsize + logits)


def max_tokens(config: Config, model_config: Any) -> int:
    """The longest prompt and response that the engine has room for."""
    limits = Limits.of(all_settings(config))
    room = max(limits.max_prompt_tokens, _PROBE_TOKENS) + limits.max_new_tokens
    own = getattr(model_config.get_text_config(), "max_position_embeddings", None) or room
    return int(config.vllm.options.get("max_model_len") or min(room, own))


def builds_tower(model_config: Any) -> bool:
    """Whether vLLM must build the tower, though it never runs: without one it drops DeepStack's inputs too."""
    return _deeper_inputs(model_config) > 0


def _deeper_inputs(model_config: Any) -> int:
    return len(getattr(getattr(model_config, "vision_config", None), "deepstack_visual_indexes", None) or ())


def _engine_weights(config: Config, model_config: Any) -> int:
    """The number of the engine's weights, with the output layer and the room for LoRA."""
    with torch.device("meta"):
        trusted = config.model.trust_remote_code
        whole = auto_class_of(model_config).from_config(deepcopy(model_config), trust_remote_code=trusted)
    language = whole if builds_tower(model_config) else whole.get_decoder()
    count = sum(weight.numel() for weight in {*language.parameters(), *whole.get_output_embeddings().parameters()})
    if config.model.language == "lora":
        linear = (layer for layer in whole.get_decoder().modules() if isinstance(layer, torch.nn.Linear))
        rank = next((rank for rank in LORA_RANKS if rank >= config.model.lora_rank), config.model.lora_rank)
        count += rank * sum(layer.in_features + layer.out_features for layer in linear)
    return count


def _pass_values(model_config: Any, tokens: int) -> int:
    """The values at a pass's peak: an MLP's three wide tensors, a few of the model's width, and image features."""
    text = model_config.get_text_config()
    features = _FEATURE_TOKENS * (1 + _deeper_inputs(model_config)) if hasattr(model_config, "vision_config") else 0
    routed = (getattr(text, "num_experts_per_tok", None) or 0) * (getattr(text, "moe_intermediate_size", None) or 0)
    wide = max(getattr(text, "intermediate_size", None) or 4 * text.hidden_size, routed)
    return int(tokens * (3 * wide + 12 * text.hidden_size) + features * text.hidden_size)
