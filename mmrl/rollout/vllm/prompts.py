"""Contexts to what an engine is given, by a copy of the policy's tower and connector."""

from collections.abc import Sequence
from copy import deepcopy

import torch
from torch import Tensor, nn

from mmrl.models.policy import Policy
from mmrl.rollout.vllm.messages import Prompt
from mmrl.types import Context


class Prompter:
    """It shares the policy's cache, so what frozen layers make of an image serves the update too."""

    def __init__(self, policy: Policy, standalone: bool) -> None:
        """Unless it must be `standalone`, it shares the frozen weights."""
        family, self._policy = policy.family, policy
        frozen = [] if standalone else [weight for weight in policy.model.parameters() if not weight.requires_grad]
        shared = {id(own): own for own in [policy.vision.cache, family.processor, *frozen]}
        left_out = {id(own): nn.Identity() for own in (family.language, policy.model.get_output_embeddings())}
        self._vision = deepcopy(policy.vision, shared | left_out)
        weights = self._vision.family.model.named_parameters()
        self._trained = {name: weight for name, weight in weights if name in policy.trained}

    def take_weights(self) -> None:
        """If they are sharded, all ranks must do so together."""
        for name, weight in self._trained.items():
            weight.data.copy_(self._policy.holder.whole(self._policy.trained[name]))

    def prompt(self, context: Context, seeds: list[int | None]) -> Prompt:
        positions = self._vision.family.positions(context)
        return Prompt(
            tokens=list(context.tokens),
            media=[(media.key, list(media.slots)) for media in context.media],
            positions=positions.tolist() if context.media and positions.ndim > 1 else None,
            seeds=seeds,
        )

    def features(self, contexts: Sequence[Context]) -> dict[str, Tensor]:
        """[tokens, connectors * hidden] for each distinct image."""
        distinct = {media.key: media for context in contexts for media in context.media}
        with torch.no_grad(), self._policy.autocast():
            return {
                key: torch.cat(self._vision.features(media).unbind(), dim=-1).to("cpu", self._policy.dtype)
                for key, media in distinct.items()
            }
