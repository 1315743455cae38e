"""SmolVLA's network: the first layers of a SmolVLM2, and a narrower Llama that denoises moves from their keys."""

import math
from collections.abc import Sequence
from copy import deepcopy
from typing import Any, ClassVar, NamedTuple

import torch
import transformers as hf
from huggingface_hub.dataclasses import strict
from torch import Tensor, nn
from torch.nn import functional
from transformers.models.llama.modeling_llama import LlamaAttention, rotate_half

KeysValues = tuple[Tensor, Tensor]  # of one layer, each [N, heads, tokens, width]


@strict
class SmolVlaConfig(hf.PreTrainedConfig):  # type: ignore[misc]
    """The settings that decide a SmolVLA's actions, under the names and with the defaults that LeRobot gives them."""

    model_type = "smolvla"
    sub_configs: ClassVar[dict[str, Any]] = {"vlm_config": hf.SmolVLMConfig}

    vlm_config: Any = None  # of the layers that are kept
    vlm_model_name: str = "HuggingFaceTB/SmolVLM2-500M-Video-Instruct"
    image_side: int = 512
    tokenizer_max_length: int = 48
    chunk_size: int = 50
    num_steps: int = 10
    max_state_dim: int = 32
    max_action_dim: int = 32
    num_expert_layers: int = -1  # below 1, as many as the language model's
    expert_width_multiplier: float | int = 0.75
    attention_mode: str = "cross_attn"
    self_attn_every_n_layers: int = 2
    min_period: float | int = 4e-3
    max_period: float | int = 4.0
    cameras: dict[str, Any] | None = None  # the pictures among its `input_features`
    rename_map: dict[str, str] | None = None  # from the names that a robot gives its cameras to those features


class Prompt(NamedTuple):
    """N prompts, as the language model has read them."""

    layers: Sequence[KeysValues]
    mask: Tensor  # [N, tokens]: which are no padding

    def take(self, rows: Tensor) -> "Prompt":
        return Prompt([(keys[rows], values[rows]) for keys, values in self.layers], self.mask[rows])


class CrossAttention(LlamaAttention):  # type: ignore[misc]
    """Attention of the moves to the prompt alone. Only its queries are rotated, since the prompt's keys have been."""

    def __init__(self, config: Any, layer_idx: int) -> None:
        super().__init__(config, layer_idx)
        width = config.num_key_value_heads * self.head_dim
        self.k_proj = nn.Linear(width, width, bias=config.attention_bias)
        self.v_proj = nn.Linear(width, width, bias=config.attention_bias)

    def project(self, keys: Tensor, values: Tensor) -> KeysValues:
        """Turns the language model's keys and values into this layer's."""
        return self._split(self.k_proj(_joined(keys))), self._split(self.v_proj(_joined(values)))

    def forward(
        self, hidden_states: Tensor, position_embeddings: Any, attention_mask: Tensor, cache: Any, **_: Any
    ) -> tuple[Tensor, None]:
        queries, prompt = self._split(self.q_proj(hidden_states)), cache.layers[self.layer_idx]
        cos, sin = (own[:, None] for own in position_embeddings)
        queries = queries * cos + rotate_half(queries) * sin
        attended = functional.scaled_dot_product_attention(
            queries, prompt.keys, prompt.values, attention_mask, enable_gqa=True
        )
        return self.o_proj(_joined(attended)), None

    def _split(self, states: Tensor) -> Tensor:
        return torch.unflatten(states, -1, (-1, self.head_dim)).transpose(1, 2)


def _joined(heads: Tensor) -> Tensor:
    return heads.transpose(1, 2).flatten(2)


class ActionExpert(nn.Module):
    """Gives the velocity of noisy moves. Each of its layers reads one layer of the language model."""

    def __init__(self, config: SmolVlaConfig) -> None:
        super().__init__()
        text = config.vlm_config.text_config
        own, self._periods = _decoder_config(config), (config.min_period, config.max_period)
        self.decoder = hf.LlamaModel(own)
        self.decoder.embed_tokens = None
        self._sources = range(0, text.num_hidden_layers, text.num_hidden_layers // own.num_hidden_layers)
        every = config.self_attn_every_n_layers
        for index, source in enumerate(self._sources):
            if "cross" in config.attention_mode and (every <= 0 or source % every):
                self.decoder.layers[index].self_attn = CrossAttention(own, index)
        self.state_proj = nn.Linear(config.max_state_dim, text.hidden_size)
        self.action_in_proj = nn.Linear(config.max_action_dim, own.hidden_size)
        self.action_time_mlp_in = nn.Linear(2 * own.hidden_size, own.hidden_size)
        self.action_time_mlp_out = nn.Linear(own.hidden_size, own.hidden_size)
        self.action_out_proj = nn.Linear(own.hidden_size, config.max_action_dim)

    @property
    def dtype(self) -> torch.dtype:
        return self.action_out_proj.weight.dtype

    def project(self, prompt: Prompt) -> Prompt:
        """The keys and values that the expert's layers attend to. They are the same at every denoising step."""
        layers = []
        for layer, source in zip(self.decoder.layers, self._sources, strict=True):
            keys, values = (own.to(self.dtype) for own in prompt.layers[source])
            crosses = isinstance(layer.self_attn, CrossAttention)
            layers.append(layer.self_attn.project(keys, values) if crosses else (keys, values))
        return Prompt(layers, prompt.mask)

    def forward(self, prompt: Prompt, noisy: Tensor, times: Tensor) -> Tensor:
        """The velocity [N, moves, values] of `noisy` at `times` [N], given what `project` made of their prompts."""
        moves = self.action_in_proj(noisy)
        timed = torch.cat([moves, self._embed_times(times).to(moves.dtype)[:, None].expand_as(moves)], dim=-1)
        states = self.action_time_mlp_out(functional.silu(self.action_time_mlp_in(timed)))

        places = torch.arange(noisy.shape[1], device=noisy.device)
        to_prompt = prompt.mask[:, None, None].expand(-1, 1, len(places), -1)
        to_earlier = (places <= places[:, None]).expand(len(noisy), 1, -1, -1)
        crossing = to_prompt, self.decoder.rotary_emb(states, places[None])
        following = (
            torch.cat([to_prompt, to_earlier], dim=-1),
            self.decoder.rotary_emb(states, prompt.mask.sum(1, keepdim=True) + places),
        )
        cache = hf.DynamicCache(prompt.layers)  # a new one for each call, since self-attention appends to it
        for layer in self.decoder.layers:
            mask, rotation = crossing if isinstance(layer.self_attn, CrossAttention) else following
            states = layer(states, attention_mask=mask, position_embeddings=rotation, cache=cache)
        velocity: Tensor = self.action_out_proj(self.decoder.norm(states))
        return velocity

    def _embed_times(self, times: Tensor) -> Tensor:
        """Sines and then cosines [N, width]. The angles pass 1,000, so they are in float64 on a device that has it."""
        (shortest, longest), count = self._periods, self.decoder.config.hidden_size // 2
        dtype = torch.float32 if times.is_mps else torch.float64
        periods = torch.logspace(math.log10(shortest), math.log10(longest), count, dtype=dtype, device=times.device)
        angles = 2 * math.pi * times[:, None].to(dtype) / periods
        return torch.cat([angles.sin(), angles.cos()], dim=-1)


def _decoder_config(config: SmolVlaConfig) -> Any:
    """The language model's config with a smaller width. The heads stay, so that they can share keys."""
    own = deepcopy(config.vlm_config.text_config)
    own.hidden_size = int(own.hidden_size * config.expert_width_multiplier)
    own.intermediate_size = 256 * math.ceil(4 * (2 * own.hidden_size // 3) / 256)  # Llama's rule
    if config.num_expert_layers > 0:
        if own.num_hidden_layers % config.num_expert_layers:
            raise ValueError(f"num_expert_layers must divide the language model's {own.num_hidden_layers} layers.")
        own.num_hidden_layers = config.num_expert_layers
    own._attn_implementation = "sdpa"  # which takes the boolean masks that `forward` makes
    return own


class SmolVlaModel(hf.PreTrainedModel):  # type: ignore[misc]
    """A SmolVLM2 and its action expert."""

    config_class = SmolVlaConfig
    _supports_sdpa = True

    def __init__(self, config: SmolVlaConfig) -> None:
        super().__init__(config)
        self.vlm = hf.SmolVLMForConditionalGeneration(config.vlm_config)
        self.expert = ActionExpert(config)
        self.post_init()

    def get_input_embeddings(self) -> Any:
        return self.vlm.get_input_embeddings()

    def read(self, embeddings: Tensor, mask: Tensor, state: Tensor) -> tuple[Prompt, Tensor]:
        """Runs the language model on the cameras and text [N, tokens, width], and then on the state [N, values].

        The first attend to each other both ways, and not to the state. So in two passes, a frozen language model
        takes a gradient through one token alone. Also gives the last states of the first pass.
        """
        language, cache = self.vlm.model.text_model, hf.DynamicCache()
        states = language(
            inputs_embeds=embeddings * embeddings.shape[-1] ** 0.5,
            attention_mask=mask[:, None, None].expand(-1, 1, mask.shape[1], -1),
            cache=cache,
        ).last_hidden_state
        padded = functional.pad(state, (0, self.config.max_state_dim - state.shape[1]))
        with_state = functional.pad(mask, (0, 1), value=True)
        language(
            inputs_embeds=self.expert.state_proj(padded)[:, None].to(embeddings.dtype),
            attention_mask=with_state[:, None, None],
            position_ids=mask.sum(1, keepdim=True),
            cache=cache,
        )
        return Prompt([(layer.keys, layer.values) for layer in cache.layers], with_state), states
