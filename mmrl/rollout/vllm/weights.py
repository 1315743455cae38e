"""Reads the language model's weights for a sync, under vLLM's names."""

import re
from collections.abc import Iterator

import torch
from peft.utils.integrations import dequantize_bnb_weight
from torch import Tensor

from mmrl.models.lora import lora_layers
from mmrl.models.policy import Policy

_BUCKET_BYTES = 256 << 20
_SMALL = 1 << 20  # values. vLLM keeps some small weights in float32, such as a router's, so it rounds those itself


class LanguageWeights:
    """Reads a policy's language model for an engine. Once it is sharded, all ranks must read together."""

    def __init__(self, policy: Policy, on_host: bool) -> None:
        """A server needs them `on_host`. An engine in this process takes them from the device."""
        self._policy, self._on_host = policy, on_host
        model, language = policy.model, policy.family.language
        parameters = {*language.parameters(), *model.get_output_embeddings().parameters()}
        own, first_names = {*parameters, *language.buffers()}, dict[Tensor, str]()
        self._adapter: list[str] = []
        self._layers: dict[str, dict[str, str]] = {}  # in each, the engine's names to the policy's
        saved = model.state_dict(keep_vars=True)  # with the buffers that a checkpoint has, such as a router's bias
        for name in (name for name, tensor in saved.items() if tensor in own):
            if ".lora_" in name:
                self._adapter.append(name)
            else:
                layer = found[0] if (found := re.search(r"\.layers\.\d+\.", name)) else "ends"
                first = first_names.setdefault(saved[name], name)
                self._layers.setdefault(layer, {})[name.replace(".base_layer.", ".")] = first
        self._buffers = {name for name, _ in model.named_buffers()}
        self.are_trained = any(name in policy.trained for names in self._layers.values() for name in names.values())
        scales = (layer.scaling["default"] for layer in lora_layers(language).values())
        self.lora_scale: float = next(scales, 1.0)

    def adapter(self) -> dict[str, Tensor]:
        """The LoRA weights in PEFT's layout. They are not merged, as small updates would round away in bfloat16."""
        return {
            f"base_model.model.{name.replace('.default.', '.')}": _host_copy(self._read(name).to(self._policy.dtype))
            for name in self._adapter
        }

    def buckets(self) -> Iterator[dict[str, Tensor]]:
        """The base weights in buckets of whole layers, since vLLM joins some of a layer's matrices."""
        bucket: dict[str, Tensor] = {}
        for names in self._layers.values():
            bucket |= self._layer(names)
            if sum(weight.nbytes for weight in bucket.values()) >= _BUCKET_BYTES:
                yield bucket
                bucket = {}
        if bucket:
            yield bucket

    def _layer(self, names: dict[str, str]) -> dict[str, Tensor]:
        read = {here: self._read(here) for here in dict.fromkeys(names.values())}  # tied weights once
        return {there: _host_copy(read[here]) if self._on_host else read[here] for there, here in names.items()}

    def _read(self, name: str) -> Tensor:
        policy = self._policy
        if name in self._buffers:
            buffer: Tensor = policy.model.get_buffer(name)
            return buffer
        weight = policy.get_parameter(name)
        if hasattr(weight, "quant_state"):
            values: Tensor = dequantize_bnb_weight(weight)
            return values.to(policy.dtype)
        is_large = policy.shapes.get(name, weight.shape).numel() > _SMALL  # under ZeRO-3 its own shape is empty
        return policy.full_parameter(name, policy.dtype if is_large else None)


def _host_copy(weight: Tensor) -> Tensor:
    return weight.to("cpu", copy=True, memory_format=torch.contiguous_format)
