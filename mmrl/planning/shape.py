"""The sizes of a model that decide its memory, read off an outline on the `meta` device."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import repeat
from typing import Any, Self

import torch
from torch import nn

from mmrl.config.schema import Config, ModelConfig
from mmrl.config.stages import critics_of
from mmrl.models.architecture import open_architecture
from mmrl.models.attention_patterns import attention_patterns
from mmrl.models.families import Family
from mmrl.models.families.base import DEFAULT_MAX_PIXELS
from mmrl.models.fused_layer import fuses_layers
from mmrl.models.lora import lora_targets, modules_by_part
from mmrl.models.quantization import refuse_quantized_experts
from mmrl.models.sizes import CacheSize, DeltaNet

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


class Layer:
    """The sizes of one transformer block. Widths are in values per token."""

    def __init__(self, block: nn.Module, config: Any, counter: "_Counter") -> None:
        names = {_last(name) for name, _ in block.named_modules()}
        linear = {name: own for name, own in block.named_modules() if isinstance(own, nn.Linear)}
        self.weights = counter.count(block.modules())
        self.width = _first(config, "embed_dim", "hidden_size")
        self.norms = sum("Norm" in type(own).__name__ for own in block.children())  # those over the whole width

        self.heads = _first(config, "num_attention_heads", "num_heads") or 1
        head_size = _first(config, "head_dim") or self.width // self.heads
        self.queries = self.heads * head_size
        self.keys = (_first(config, "num_key_value_heads") or self.heads) * head_size  # and as many values
        self.head_norms = self.queries * ("q_norm" in names) + self.keys * len(names & {"k_norm", "v_norm"})
        self.delta = DeltaNet.of(config) if "linear_attn" in names else None

        routed = [own for name, own in block.named_parameters() if own.dim() == 3 and "experts" in name]
        self.experts = _first(config, "num_experts_per_tok", "top_k_experts") if routed else 0  # that a token meets
        self.expert_mlp = sum(own[0].numel() for own in routed) // (3 * self.width)
        self.is_gated = "down_proj" in names
        self.mlp = sum(own.in_features for name, own in linear.items() if _last(name) == "down_proj")
        if not (self.mlp or routed):
            self.mlp = max((max(own.weight.shape) for own in linear.values()), default=4 * self.width)

        trained = {name: own for name, own in linear.items() if counter.is_trained(own)}
        self.trains_mlp = any(_last(name) == "down_proj" for name in trained)
        self.inputs = sum(own.in_features for own in trained.values())
        self.outputs = sum(own.out_features for own in trained.values())
        read = {(_input_of(name), own.in_features) for name, own in trained.items()}
        self.distinct_inputs = sum(width for _, width in read)  # layers that read one tensor count once


@dataclass(frozen=True)
class Stack:
    """The layers of one part of a model, such as its tower."""

    layers: tuple[Layer, ...]
    weights: Weights  # with those outside the layers
    is_full: bool  # every weight is trained, and not through LoRA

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


class Shape:
    """The sizes of a model, with the parts that one recipe would train."""

    def __init__(self, family: Family, settings: Config, dtype: torch.dtype) -> None:
        self.config = family.config  # transformers', of the model without an action expert
        self.dtype = dtype  # of frozen weights, caches and matrix products
        counter = _Counter(family, settings.model)
        text, vision = self.config.get_text_config(), getattr(self.config, "vision_config", None)
        self.language = counter.stack("language", [family.language], text)
        self.tower = counter.stack("tower", [family.tower] if vision else [], vision)
        self.connector = counter.stack("connector", [], None)
        self.expert = counter.stack("expert", family.expert, family.expert_config)
        self.stacks = self.language, self.tower, self.connector, self.expert
        self.weights = Weights.total(stack.weights for stack in self.stacks)
        self.images = _images(family, settings.data.max_pixels) if vision else Images()
        self.cache = CacheSize.of(self.config, dtype)
        self.patterns = frozenset(attention_patterns(text, family.image_attention))
        self.chunk: int = family.model.config.chunk_size if family.expert else 0  # the action expert's tokens
        self.critics = critics_of(settings)
        self.has_critic = "critic" in self.critics

        self.vocabulary: int = text.vocab_size
        self.trained_table: int = self.vocabulary * self.language.width * self.language.is_full  # embeddings' weights
        output = family.model.get_output_embeddings()
        self.is_tied: bool = output is not None and output.weight is family.model.get_input_embeddings().weight

        wish = settings.train.shared_context
        self.is_shared = not family.expert and (wish == "force" or (wish is True and not family.sharing_obstacle()))
        self.is_llama_like = family.has_llama_decoder  # it has lean MLPs and the fused step of decoding
        self.is_fused = self.is_shared and fuses_layers(family, settings.model)
        self.reuses_features = family.reuses_features
        self.batches_images = bool(vision) and family.splits_at_connector


class _Counter:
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
        kinds = set(map(type, max(lists, key=self._size, default=[])))  # a fused tower has two lists of such blocks
        blocks = [block for own in lists for block in own if type(block) in kinds and self._parts[block] != "unused"]
        layered = {module for block in blocks for module in block.modules()}
        is_own = {part, "unused"} if part == "language" else {part}
        loose = (module for module, own in self._parts.items() if own in is_own and module not in layered)
        configs = config.per_layer_config if part == "language" else repeat(config)
        layers = tuple(Layer(block, own, self) for block, own in zip(blocks, configs, strict=False))
        return Stack(layers, self.count([*loose, *layered]), getattr(self._settings, part) == "full")

    def count(self, modules: Iterable[nn.Module]) -> Weights:
        return Weights.total(map(self._weights, modules))

    def is_trained(self, module: nn.Module) -> bool:
        return module in self._adapted or self._is_full(module)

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


def _input_of(name: str) -> str:
    """A key that is equal for the linear layers which read one tensor, such as a block's queries and keys."""
    return name if _last(name) in _OUTPUTS else name.rpartition(".")[0]


def _last(name: str) -> str:
    return name.rpartition(".")[2]
