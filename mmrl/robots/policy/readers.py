"""Runs the model on a robot's contexts, to give the features that an action head reads."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import PIL.Image
import torch
from torch import Tensor
from torch.nn import functional
from transformers import DynamicCache

from mmrl.config.robot import RobotConfig
from mmrl.errors import InputError
from mmrl.modalities.image import png_bytes
from mmrl.models.device import autocast
from mmrl.models.policy import Policy
from mmrl.robots.embodiment import Embodiment
from mmrl.types import Context, Image, Media, Observation, Text

Velocity = Callable[[Tensor, Tensor], Tensor]
"""Noisy chunks [N, moves, values] and their times [N], to a velocity of the same shape."""


@dataclass(frozen=True)
class EncodedObs:
    """A batch of N observations, as an action head takes them."""

    features: Tensor  # [N, all of the reader's sizes]
    state: Tensor  # [N, values]
    rows: Tensor  # [N]: which of the contexts that were read
    expert: Callable[[Tensor], Velocity] | None = None  # a pretrained one, for such rows

    def take(self, index: Tensor) -> "EncodedObs":
        return replace(self, features=self.features[index], state=self.state[index], rows=self.rows[index])

    def detached(self) -> "EncodedObs":
        return replace(self, features=self.features.detach())


class Reader(Protocol):
    """Encodes contexts with the policy's model."""

    sizes: list[int]  # of the blocks of features, each of which has a scale of its own
    shape: tuple[int, int]  # the moves and values that the policy writes, of which the first are used
    is_cached: bool

    def read(self, contexts: Sequence[Context]) -> EncodedObs: ...


class StateReader:
    """Reads any vision-language model's hidden states: each camera's pooled to a grid, and the last token's."""

    def __init__(self, policy: Policy, robot: RobotConfig, embodiment: Embodiment) -> None:
        self._policy, self._robot = policy, robot
        self.shape = robot.chunk, len(embodiment.low)
        self.is_cached = not policy.trained
        blanks = [Image(png_bytes(PIL.Image.new("RGB", (64, 64))))] * len(embodiment.cameras)
        with torch.no_grad(), policy.autocast():
            (blocks,) = self._blocks([policy.renderer.start(Observation((*blanks, Text("?"))))])
        self.sizes = [len(block) for block in blocks]

    def read(self, contexts: Sequence[Context]) -> EncodedObs:
        """Encodes the contexts. A frozen model reads each alone, so that a cache hit cannot change a number."""
        policy = self._policy
        found = list(map(self._cached, contexts)) if self.is_cached else self._blocks(contexts)
        empty = torch.zeros(0, device=policy.device)
        features = torch.stack([torch.cat([empty, *(block.to(policy.device) for block in own)]) for own in found])
        return EncodedObs(features, _states(contexts, policy.device), torch.arange(len(contexts), device=policy.device))

    def _cached(self, context: Context) -> list[Tensor]:
        key = "read", context.tokens, tuple(media.key for media in context.media)
        return self._policy.vision.cached(key, lambda: self._blocks([context])[0])

    def _blocks(self, contexts: Sequence[Context]) -> list[list[Tensor]]:
        policy = self._policy
        blocks: list[list[Tensor]] = [[] for _ in contexts]
        if "tower" in self._robot.reads:
            for own, context in zip(blocks, contexts, strict=True):
                own += [self._pooled(policy.vision.patches(m, not self.is_cached), m) for m in context.media]
        if "language" in self._robot.reads:
            for own, context, states in zip(blocks, contexts, policy.path.context_states(contexts), strict=True):
                own += [*(self._pooled(states[list(m.slots)], m) for m in context.media), states[-1].float()]
        return blocks

    def _pooled(self, states: Tensor, media: Media) -> Tensor:
        grid = self._policy.family.on_grid(states.float(), media).permute(2, 0, 1)
        return functional.adaptive_avg_pool2d(grid, self._robot.grid).flatten()


class PiReader:
    """Runs a π0's prompt once, and hands its keys and values to the action expert at each denoising step."""

    is_cached = False

    def __init__(self, policy: Policy, robot: RobotConfig, embodiment: Embodiment) -> None:
        self._policy, config = policy, policy.model.config
        self.sizes = [policy.family.config.text_config.hidden_size]
        self.shape = config.chunk_size, config.max_action_dim
        self._state_size = getattr(config, "max_state_dim", 0) if config.model_type == "pi0" else None
        needs = {
            "robot.chunk": (robot.chunk, config.chunk_size),
            "the number of values in a move": (len(embodiment.low), config.max_action_dim),
            "the number of values in the state": (len(embodiment.state.centre), self._state_size or torch.inf),
        }
        for what, (wanted, most) in needs.items():
            if wanted > most:
                raise InputError(f"This {config.model_type} takes at most {most} as {what}, which is {wanted}.")

    def read(self, contexts: Sequence[Context]) -> EncodedObs:
        policy, device = self._policy, self._policy.device
        features = policy.vision.features_of(media for context in contexts for media in context.media)
        embeddings = torch.nn.utils.rnn.pad_sequence(
            [self._embedded(own, features) for own in contexts], batch_first=True
        )
        lengths = torch.tensor([[len(context.tokens)] for context in contexts], device=device)
        mask, state = (torch.arange(embeddings.shape[1], device=device) < lengths).long(), _states(contexts, device)
        prompt = policy.family.backbone(
            inputs_embeds=embeddings,
            attention_mask=mask,
            position_ids=mask.cumsum(-1) - 1,
            token_type_ids=torch.zeros_like(mask),  # all of it attends in both directions
            use_cache=True,
        )

        # An expert that is trained whole runs in float32: rounding would use up much of a chunk's clip range.
        dtype = policy.model.model.dit.layers[0].mlp.up_proj.weight.dtype

        def expert(rows: Tensor) -> Velocity:
            layers = [(own.keys[rows].to(dtype), own.values[rows].to(dtype)) for own in prompt.cache.layers]
            inputs = {"attention_mask": mask[rows]}
            if self._state_size:
                inputs["state"] = functional.pad(state[rows], (0, self._state_size - state.shape[1]))

            def velocity(noisy: Tensor, times: Tensor) -> Tensor:
                # The expert appends to its cache, so each call gets a new one.
                with autocast(device, dtype):
                    found: Tensor = policy.model(
                        noise=noisy, timestep=times, cache=DynamicCache(layers), **inputs
                    ).logits
                return found.float()

            return velocity

        mean = (prompt.last_hidden_state.detach().float() * mask[..., None]).sum(1) / lengths
        return EncodedObs(mean, state, torch.arange(len(contexts), device=device), expert)

    def _embedded(self, context: Context, features: dict[str, Tensor]) -> Tensor:
        policy = self._policy
        tokens = torch.tensor(context.tokens, device=policy.device)
        # The image token lies past the end of the embeddings.
        embeddings: Tensor = policy.model.get_input_embeddings()(tokens * (tokens != policy.family.image_token_id))
        for media in context.media:
            slots = torch.tensor(media.slots, device=policy.device)
            embeddings = embeddings.index_copy(0, slots, features[media.key][0].to(embeddings.dtype))
        return embeddings


def _states(contexts: Sequence[Context], device: torch.device) -> Tensor:
    return torch.tensor([context.proprioception for context in contexts], dtype=torch.float32, device=device)
