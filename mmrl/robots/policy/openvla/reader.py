"""Runs an OpenVLA-OFT on a robot's contexts."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from mmrl.config.robot import RobotConfig
from mmrl.models.policy import Policy
from mmrl.robots.embodiment import Embodiment
from mmrl.robots.policy.token_readers import ParallelReader
from mmrl.types import Context


class OftReader(ParallelReader):
    """OpenVLA-OFT's pass (Kim et al. 2025): the placeholders are zeros, and every token attends to every other."""

    def __init__(self, policy: Policy, robot: RobotConfig, embodiment: Embodiment) -> None:
        super().__init__(policy, robot, embodiment)
        config = policy.model.config
        self.shape = config.chunk_size, self.shape[1]
        self._ending = (policy.family.processor.tokenizer.eos_token_id,) * config.keep_stop_token

    def _chunk_states(self, contexts: Sequence[Context]) -> Tensor:
        policy, count, device = self._policy, math.prod(self.shape), self._policy.device
        rows = [context.tokens + (0,) * count + self._ending for context in contexts]
        width = max(map(len, rows))
        tokens = torch.tensor([row + (0,) * (width - len(row)) for row in rows], device=device)
        images = [media for context in contexts for media in context.media]
        slots = [width * row + slot for row, own in enumerate(contexts) for media in own.media for slot in media.slots]
        starts = torch.tensor([[len(context.tokens)] for context in contexts], device=device)
        places = torch.arange(width, device=device) - starts  # [N, width], from the first placeholder
        embeddings = policy.vision.language_inputs(tokens, images, slots)["inputs_embeds"]
        is_real = places < count + len(self._ending)
        hidden: Tensor = policy.family.language(
            inputs_embeds=embeddings.masked_fill(((places >= 0) & (places < count))[..., None], 0),
            attention_mask=is_real[:, None, None].expand(-1, 1, width, -1),  # transformers takes a 4D mask as it is
            use_cache=False,
        ).last_hidden_state
        wanted = starts - 1 + torch.arange(count, device=device)  # each state predicts the token after it
        return hidden.take_along_dim(wanted[..., None], dim=1).view(len(contexts), *self.shape, -1)
