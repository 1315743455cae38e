"""The sizes of a model that decide its memory, read off an outline on the `meta` device."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import repeat
from typing import Any, Self

import torch
from torch import nn

from mmrl.config.schema import Config, ModelConfig
from mmrl.config.stages import needs_critic
from mmrl.models.architecture import open_architecture
from mmrl.models.attention_patterns import AttentionPattern, attention_patterns
from mmrl.models.experts import refuse_quantized_experts
from mmrl.models.families import Family
from mmrl.models.families.base import DEFAULT_MAX_PIXELS
from mmrl.models.lora import lora_targets, modules_by_part
from mmrl.models.sizes import CacheSize

_OUTPUTS = ("o_proj", "out_proj", "proj", "down_proj", "fc2", "linear_fc2")  # these read no other layer's input
_MERGED_SIDES = ("spatial_merge_size", "scale_factor", "pooling_kernel_size")
_TOKENS_A_TILE = ("mm_tokens_per_image", "image_seq_length")


def family_on_meta(settings: Config) -> Family:
    """A family that has no weights and no processor, so it can only name the model's parts."""
    architecture = open_architecture(settings)
    family = architecture.family_class.__new__(architecture.family_class)
    family.model = architecture.on_meta()
    if settings.model.tower_layers:
        family.shorten_tower(settings.model.tower_layers)
    return family


@dataclass(frozen=True)
class Weights:
    """Counts of a module's weights, by how they are held."""

    frozen: int = 0
    quantized: int = 0  # frozen too, and not among those
    trained: int = 0
    cast: int = 0  # of the trained ones, the matrices that autocast copies into the model's dtype
    largest: int = 0  # in one tensor

    @classmethod
    def total(cls, several: Iterable[Self]) -> Self:
        listed = list(several)
        sums = (sum(getattr(own, name) for own in listed) for name in ("frozen", "quantized", "trained", "cast"))
        return cls(*sums, max((own.largest for own in listed), default=0))  # type: ignore[call-arg]


@dataclass(frozen=True)
class DeltaNet:
    """The sizes of the heads of a layer of linear attention."""

    heads: int
    key_size: int
    value_size: int
    convolved: int  # the width of its queries, keys and values together


@dataclass(frozen=True)
class Layer:
    """The sizes of one transformer block. Widths are in values per token."""

    weights: Weights
    width: int
    heads: int
    queries: int
    keys: int  # and as many values
    mlp: int  # with a shared expert
    is_gated: bool
    norms: int  # those over the whole width
    head_norms: int  # the width of those within attention
    inputs: int  # of its trained linear layers
    distinct_inputs: int  # the same, where those that read one tensor count once
    outputs: int  # of its trained linear layers
    trains_mlp: bool
    experts: int = 0  # that a token meets
    expert_mlp: int = 0
    delta: DeltaNet | None = None


@dataclass(frozen=True)
class Stack:
    """The layers of one part of a model, such as its tower."""

    layers: tuple[Layer, ...]
    loose: Weights  # outside the layers
    is_full: bool  # every weight is trained, and not through LoRA

    @property
    def weights(self) -> Weights:
        return Weights.total([self.loose, *(layer.weights for layer in self.layers)])

    @property
    def is_trained(self) -> bool:
        return bool(self.weights.trained)

    @property
    def width(self) -> int:
        return self.layers[0].width if self.layers else 0


@dataclass(frozen=True)
class Images:
    """The sizes by which an image becomes tokens. All are 0 for a model that sees none."""

    tokens: int = 0  # of the largest that the recipe allows
    patches: int = 0  # that make one token
    patch_values: int = 0
    connectors: int = 0


@dataclass(frozen=True)
class Shape:
    """The sizes of a model, with the parts that one recipe would train."""

    language: Stack
    tower: Stack
    connector: Stack
    expert: Stack
    images: Images
    vocabulary: int
    is_tied: bool  # its output layer is its embeddings
    has_critic: bool
    is_shared: bool  # it takes the shared-context path
    is_llama_like: bool  # it has lean MLPs and the fused step of decoding
    reuses_features: bool
    patterns: frozenset[AttentionPattern]  # of the language model's layers
    chunk: int  # the tokens of a pretrained action expert
    dtype: torch.dtype  # of frozen weights, caches and matrix products
    cache: CacheSize
    config: Any  # transformers', of the model without such an expert

    @classmethod
    def of(cls, family: Family, settings: Config, dtype: torch.dtype) -> Self:
        reader, config = _Reader(family, settings.model), family.config
        text, vision = config.get_text_config(), getattr(config, "vision_config", None)
        wish, output = settings.train.shared_context, family.model.get_output_embeddings()
        return cls(
            language=reader.stack("language", [family.language], text),
            tower=reader.stack("tower", [family.tower] if vision else [], vision),
            connector=reader.stack("connector", [], None),
            expert=reader.stack("expert", family.expert, getattr(family.model.config, "dit_config", None)),
            images=_images(family, settings.data.max_pixels) if vision else Images(),
            vocabulary=text.vocab_size,
            is_tied=output is not None and output.weight is family.model.get_input_embeddings().weight,
            has_critic=needs_critic(settings),
            is_shared=not family.expert and (wish == "force" or (wish is True and not family.sharing_obstacle())),
            is_llama_like=family.has_llama_decoder,
            reuses_features=family.reuses_features,
            patterns=frozenset(attention_patterns(text, family.image_attention)),
            chunk=family.model.config.chunk_size if family.expert else 0,
            dtype=dtype,
            cache=CacheSize.of(config, dtype),
            config=config,
        )

    @property
    def trained_table(self) -> int:
        """The number of the embeddings' weights, if they are trained. The output layer has as many."""
        return self.vocabulary * self.language.width * self.language.is_full

    @property
    def stacks(self) -> tuple[Stack, ...]:
        return self.language, self.tower, self.connector, self.expert

    @property
    def weights(self) -> Weights:
        return Weights.total(stack.weights for stack in self.stacks)


class _Reader:
    """Counts weights by how each would be held, without giving the model its LoRA layers."""

    def __init__(self, family: Family, settings: ModelConfig) -> None:
        self._settings, modules = settings, list(modules_by_part(family))
        modules += [("unused", name, module) for root in family.unused for name, module in root.named_modules()]
        self._parts = {module: part for part, _, module in modules}
        self._adapted = {family.model.get_submodule(name) for name in lora_targets(family, settings)}
        if settings.quantization:
            refuse_quantized_experts(family.language)
        self._shrunk = set(family.language.modules()) if settings.quantization else set()
        self._experts = {module for _, name, module in modules if _last(name) == "experts"}
        self._owners = {weight: module for _, _, module in modules for weight in module.parameters(recurse=False)}

    def stack(self, part: str, roots: list[nn.Module], config: Any) -> Stack:
        lists = [own for root in roots for own in root.modules() if isinstance(own, nn.ModuleList)]
        blocks = list(max(lists, key=self._size, default=[]))
        layered = {module for block in blocks for module in block.modules()}
        is_own = {part, "unused"} if part == "language" else {part}
        loose = (module for module, own in self._parts.items() if own in is_own and module not in layered)
        if part == "language":
            layers = map(self._layer, blocks, config.per_layer_config)
        else:
            layers = map(self._layer, blocks, repeat(config))
        return Stack(tuple(layers), Weights.total(map(self._weights, loose)), getattr(self._settings, part) == "full")

    def _size(self, blocks: Iterable[nn.Module]) -> int:
        """The number of weights in the blocks, without connectors, which may lie in a list inside the tower."""
        return sum(w.numel() for block in blocks if self._parts[block] != "connector" for w in block.parameters())

    def _is_full(self, module: nn.Module) -> bool:
        return bool(getattr(self._settings, self._parts[module], None) == "full")

    def _weights(self, module: nn.Module) -> Weights:
        """Counts a module's own weights. Tied ones count with their last owner, which is the output layer."""
        sizes = [own.numel() for own in module.parameters(recurse=False) if self._owners[own] is module]
        count, largest = sum(sizes), max(sizes, default=0)
        is_linear, is_experts = isinstance(module, nn.Linear), module in self._experts
        if self._is_full(module):
            return Weights(trained=count, cast=count * (is_linear or is_experts), largest=largest)
        if not isinstance(module, nn.Linear):
            return Weights(frozen=count, largest=largest)
        low_rank = self._settings.lora_rank * (module.in_features + module.out_features) * (module in self._adapted)
        lengths = module.out_features * (module in self._adapted and self._settings.lora_variant == "dora")
        quantized = largest * (module in self._shrunk)
        return Weights(count - quantized, quantized, low_rank + lengths, low_rank, largest)

    def _layer(self, block: nn.Module, config: Any) -> Layer:
        linear = {name: own for name, own in block.named_modules() if isinstance(own, nn.Linear)}
        trained = {name: own for name, own in linear.items() if own in self._adapted or self._is_full(own)}
        read = {
            (name if _last(name) in _OUTPUTS else name.rpartition(".")[0], own.in_features)
            for name, own in trained.items()
        }
        width = _first(config, "embed_dim", "hidden_size")
        heads = _first(config, "num_attention_heads", "num_heads") or 1
        size = _first(config, "head_dim") or width // heads
        queries, keys = heads * size, (_first(config, "num_key_value_heads") or heads) * size
        names = {_last(name) for name, _ in block.named_modules()}
        routed = [own for name, own in block.named_parameters() if own.dim() == 3 and "experts" in name]
        mlp = sum(own.in_features for name, own in linear.items() if _last(name) == "down_proj")
        if not (mlp or routed):
            mlp = max((max(own.weight.shape) for own in linear.values()), default=4 * width)
        return Layer(
            weights=Weights.total(map(self._weights, block.modules())),
            width=width,
            heads=heads,
            queries=queries,
            keys=keys,
            mlp=mlp,
            is_gated="down_proj" in names,
            norms=sum("Norm" in type(own).__name__ for own in block.children()),
            head_norms=queries * ("q_norm" in names) + keys * (("k_norm" in names) + ("v_norm" in names)),
            inputs=sum(own.in_features for own in trained.values()),
            distinct_inputs=sum(width for _, width in read),
            outputs=sum(own.out_features for own in trained.values()),
            trains_mlp=any(_last(name) == "down_proj" for name in trained),
            experts=_first(config, "num_experts_per_tok", "top_k_experts") if routed else 0,
            expert_mlp=sum(own[0].numel() for own in routed) // (3 * width),
            delta=_delta_net(config) if "linear_attn" in names and hasattr(config, "linear_num_value_heads") else None,
        )


def _delta_net(config: Any) -> DeltaNet:
    heads, key, value = config.linear_num_value_heads, config.linear_key_head_dim, config.linear_value_head_dim
    return DeltaNet(heads, key, value, 2 * config.linear_num_key_heads * key + heads * value)


def _images(family: Family, max_pixels: int | None) -> Images:
    config, vision = family.config, family.config.vision_config
    side, tile = _first(vision, "patch_size") or 14, _first(vision, "image_size")
    merged = max(_first(own, *_MERGED_SIDES) for own in (config, vision)) ** 2
    usual = _first(config, "vision_soft_tokens_per_image") * merged * side**2
    pixels = max_pixels or usual or max(DEFAULT_MAX_PIXELS, tile**2)
    if not merged and tile:  # a tower of one size, which gives a fixed number of tokens
        patches = (tile // side) ** 2
        merged = max(1, patches // (_first(config, *_TOKENS_A_TILE) or patches))
        pixels = tile**2 * (max(1, pixels // tile**2) if family.untiled else 1)
    merged = merged or 1
    values = 3 * side**2 * (_first(vision, "temporal_patch_size") or 1)
    return Images(math.ceil(pixels / side**2 / merged), merged, values, max(1, len(family.connectors)))


def _first(config: Any, *names: str) -> int:
    """The first of these settings that it has, or 0. Of a height and a width, the height."""
    value = next(filter(None, (getattr(config, name, None) for name in names)), 0)
    return int(value[0] if isinstance(value, list | tuple) else value)


def _last(name: str) -> str:
    return name.rpartition(".")[2]
