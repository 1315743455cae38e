"""The weights that an engine needs, as it names them."""

import re
from collections.abc import Iterator

from peft.utils.integrations import dequantize_bnb_weight
from torch import Tensor

from mmrl.models.policy import Policy

_BUCKET_BYTES = 256 << 20


class LanguageWeights:
    """Made while the policy is whole. Once it is sharded, all ranks must read these together, and none if frozen."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        own = {*policy.family.language.parameters(), *policy.model.get_output_embeddings().parameters()}
        first_names = {weight: name for name, weight in policy.model.named_parameters()}
        self._adapter: list[str] = []
        self._layers: dict[str, dict[str, str]] = {}  # in each, the engine's names to the policy's
        for name, weight in policy.model.named_parameters(remove_duplicate=False):
            if weight in own and ".lora_" in name:
                self._adapter.append(name)
            elif weight in own:
                layer = found[0] if (found := re.search(r"\.layers\.\d+\.", name)) else "ends"
                self._layers.setdefault(layer, {})[name.replace(".base_layer.", ".")] = first_names[weight]
        self.are_trained = all(weight.requires_grad for weight in own)

    def adapter(self) -> dict[str, Tensor]:
        """In PEFT's layout. It is not merged, as small updates would round away in bfloat16."""
        return {f"base_model.model.{name.replace('.default.', '.')}": self._read(name) for name in self._adapter}

    def buckets(self) -> Iterator[dict[str, Tensor]]:
        """All the others. A layer is never divided, since vLLM joins some of its matrices."""
        bucket: dict[str, Tensor] = {}
        for names in self._layers.values():
            bucket |= {there: self._read(here) for there, here in names.items()}
            if sum(weight.nbytes for weight in bucket.values()) >= _BUCKET_BYTES:
                yield bucket
                bucket = {}
        if bucket:
            yield bucket

    def _read(self, name: str) -> Tensor:
        policy, weight = self._policy, self._policy.trained.get(name)
        if weight is not None:
            values = policy.holder.whole(weight)
        else:
            frozen = policy.model.get_parameter(name)
            values = dequantize_bnb_weight(frozen) if hasattr(frozen, "quant_state") else frozen.data
        return values.to(policy.dtype).to("cpu", copy=True).contiguous()
