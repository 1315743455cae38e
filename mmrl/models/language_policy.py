"""A policy whose actions are text."""

from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import GenerationConfig

from mmrl.config.schema import Config, RolloutConfig
from mmrl.models.policy import VALUE_HEAD, Policy
from mmrl.models.renderer import TooLong
from mmrl.models.token_head import WRITTEN, TokenHead
from mmrl.models.token_scores import TokenScores
from mmrl.seeds import generator
from mmrl.types import Action, Context, Step

_TRIAL_LENGTHS = (20, 32)


class ValueHead(nn.Linear):
    """A linear critic on the state that predicts an action's first token, detached so as not to train the backbone."""

    def __init__(self, hidden_size: int) -> None:
        super().__init__(hidden_size, 1, device="cpu")

    def reset_parameters(self) -> None:
        for parameter in self.parameters():
            nn.init.zeros_(parameter)

    def forward(self, hidden: Tensor) -> Tensor:
        # States have unit length here, so that one learning rate suits every model.
        return (functional.normalize(hidden.detach().float(), dim=-1) * self.weight).sum(-1) + self.bias


class LanguagePolicy(Policy):
    """Samples and scores tokens with a language or vision-language model, with a value head if one is needed."""

    def __init__(self, config: Config, **options: Any) -> None:
        super().__init__(config, **options)
        self.head = TokenHead(self.family, config.rollout, self.device)
        self._longest_response = config.limits.max_new_tokens  # of any source
        self.value_head = ValueHead(self.family.config.get_text_config().hidden_size) if self.has_critic else None
        if self.value_head is not None:
            self._adopt(VALUE_HEAD, self.value_head, VALUE_HEAD)

    def sample_with(self, settings: RolloutConfig) -> None:
        self.rollout = self.head.settings = settings

    @property
    def layers(self) -> list[nn.Module]:
        return list(getattr(self.family.language, "layers", ()))

    @property
    def sampling_description(self) -> str:
        own = self.head.settings
        return f"at temperature {own.temperature:g} and top-p {own.top_p:g}"

    def cost(self, steps: Sequence[Step]) -> int:
        return self.path.cost(steps)

    def _score(self, steps: Sequence[Step], entropies: bool) -> TokenScores:
        actions = [step.action for step in steps]
        tokens = torch.tensor([token for action in actions for token in action.tokens], device=self.device)
        places = torch.tensor([place for action in actions for place in range(len(action.tokens))], device=self.device)
        written = torch.tensor([action.written for action in actions for _ in action.tokens], device=self.device)
        with self.autocast():
            hidden = self.path.hidden_states(steps)
            log_probs, found = self.head.score(hidden, places.masked_fill(written, WRITTEN), tokens, entropies)
        if self.value_head is None:
            return TokenScores(log_probs, found)
        firsts = torch.arange(len(places), device=self.device) - places
        return TokenScores(log_probs, found, self.value_head(hidden.index_select(0, firsts)))

    def act(self, contexts: Sequence[Context], seeds: Sequence[int] | None, limit: int | None = None) -> list[Action]:
        if (longest := max(len(context.tokens) for context in contexts)) > (most := self.renderer.max_tokens):
            raise TooLong(f"The prompt is too long: {longest:,} tokens, where the model can hold {most:,}. Shorten it.")
        with torch.no_grad(), self.autocast(cache=True):
            return self._decode(contexts, seeds, limit)

    def _decode(self, contexts: Sequence[Context], seeds: Sequence[int] | None, limit: int | None) -> list[Action]:
        device, runs = self.device, [(context, len(list(run))) for context, run in groupby(contexts)]
        owners = [owner for owner, (_, count) in enumerate(runs) for _ in range(count)]
        decoder = self.path.prefill([context for context, _ in runs], torch.tensor(owners, device=device))

        limit, uniforms = limit or self.head.settings.max_new_tokens, None
        if seeds is not None:  # drawn on the host, so that no device or batch changes them
            drawn = np.stack([np.random.default_rng(seed).random(limit, np.float32) for seed in seeds])
            uniforms = torch.from_numpy(drawn).to(device)
        live = torch.arange(len(contexts), device=device)
        tokens, lengths = live.new_zeros(len(live), limit), live.new_zeros(len(live))
        log_probs = torch.zeros_like(tokens, dtype=torch.float32)
        for place in range(limit):
            draws = None if uniforms is None else uniforms[live, place]
            chosen, log_probs[live, place] = self.head.sample(decoder.hidden, lengths[live], draws)
            tokens[live, place], lengths[live] = chosen, place + 1
            going = (~self.head.is_stop[chosen]).nonzero()[:, 0]
            if len(going) == 0 or place + 1 == limit:
                break
            if len(going) < len(live):
                decoder.keep(going)
                live, chosen = live[going], chosen[going]
            decoder.advance(chosen)

        stopped = self.head.is_stop[tokens.gather(1, lengths[:, None] - 1)[:, 0]]
        rows = zip(tokens.tolist(), log_probs.tolist(), lengths.tolist(), stopped.tolist(), strict=True)
        return [
            self.action(context, ids[:length], scores[:length], stop, self.version)
            for context, (ids, scores, length, stop) in zip(contexts, rows, strict=True)
        ]

    def action(
        self, context: Context, tokens: list[int], log_probs: list[float], stopped: bool, version: int
    ) -> Action:
        text = self.renderer.response(context, tokens)
        return Action(tuple(tokens), log_probs=tuple(log_probs), version=version, text=text, cut_off=not stopped)

    def dummy_action(self, context: Context, length: int, seed: int) -> Action:
        allowed = (~self.head.is_stop).index_fill(0, self.head.banned, False).nonzero()[:, 0].cpu().numpy()
        return Action(tuple(generator("arbitrary", seed).choice(allowed, length).tolist()), log_probs=(0.0,) * length)

    def probe_path(self, context: Context, together: bool) -> Tensor:
        steps = [Step(context, self.dummy_action(context, length, seed=length)) for length in _TRIAL_LENGTHS]
        return self.log_probs(steps) if together else torch.cat([self.log_probs([step]) for step in steps])

    def save(self, folder: Path) -> None:
        # The base model's sampling defaults were not used in training, so they are left behind.
        self.model.generation_config = GenerationConfig(
            eos_token_id=sorted(self.family.stop_token_ids()),
            pad_token_id=self.family.processor.tokenizer.pad_token_id,
            suppress_tokens=sorted(self.family.media_token_ids()),
            max_new_tokens=self._longest_response,
            use_cache=True,
        )
        super().save(folder)
