"""A policy whose actions are text."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import GenerationConfig

from mmrl.config.schema import Config, RolloutConfig
from mmrl.models.decoding.batch import Row
from mmrl.models.decoding.graphs import CudaGraphs
from mmrl.models.decoding.loop import DecodingLoop, Response
from mmrl.models.decoding.prefill import EpisodeCache
from mmrl.models.packing import TokenSequence
from mmrl.models.policy import VALUE_HEAD, Policy
from mmrl.models.renderer import TooLong
from mmrl.models.request import Capacity, Pause, Request
from mmrl.models.token_head import TokenHead, places_and_tokens
from mmrl.models.token_scores import Divergence, TokenScores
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
        self._stops, self._graphs = self.family.stop_token_ids(), CudaGraphs(self.device)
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

    def _score(self, steps: Sequence[Step], entropies: bool, divergence: Divergence | None) -> TokenScores:
        actions = [step.action for step in steps]
        # Before the pass, since an upload waits for all that a GPU has queued.
        places, tokens = places_and_tokens(actions, self.device)
        lengths = torch.tensor([len(action.tokens) for action in actions], device=self.device)
        with self.autocast():
            hidden = self.path.hidden_states(steps)
            found = self.head.score(hidden, places, tokens, entropies, divergence)
        if self.value_head is None:
            return found
        firsts = (lengths.cumsum(0) - lengths).repeat_interleave(lengths, output_size=len(hidden))
        return found._replace(values=self.value_head(hidden.index_select(0, firsts)))

    def generate(
        self, requests: Sequence[Request], capacity: Capacity, cache: EpisodeCache, pause: Pause | None = None
    ) -> list[Action]:
        if (longest := max(len(request.context.tokens) for request in requests)) > (most := self.renderer.max_tokens):
            raise TooLong(f"The prompt is too long: {longest:,} tokens, where the model can hold {most:,}. Shorten it.")
        prompts: dict[TokenSequence, TokenSequence] = {}  # equal ones are made one object, which is quick to compare
        rows = []
        for number, request in enumerate(requests):
            prompt = TokenSequence(request.context, request.resumed.tokens if request.resumed else ())
            limit = max(1, (request.max_new_tokens or self.rollout.max_new_tokens) - len(prompt.answer))
            rows.append(Row(number, prompts.setdefault(prompt, prompt), limit, request.episode))
        seeds = [request.seed for request in requests if request.seed is not None]

        def report(finished: Mapping[int, Response]) -> bool:
            assert pause is not None
            with torch.autocast(self.device.type, enabled=False):  # the caller may process images meanwhile
                return pause({n: self.action(requests[n], own, self.version) for n, own in finished.items()})

        with torch.no_grad(), self.autocast(cache=True):
            decoder = self.path.decoder(cache, self.rollout)
            is_captured = decoder.is_static and self.device.type == "cuda" and self.rollout.cuda_graphs
            prepare = self._graphs.captured if is_captured else None
            responses = DecodingLoop(decoder, self.head, rows, seeds or None, capacity, prepare).run(pause and report)
        return [self.action(*pair, self.version) for pair in zip(requests, responses, strict=True)]

    def action(self, request: Request, response: Response, version: int) -> Action:
        """The whole response to a request, to which this `version` of the policy has added the given tokens."""
        before = request.resumed or Action()
        tokens, log_probs = [*before.tokens, *response.tokens], [*before.log_probs, *response.log_probs]
        versions = (before.versions or (before.version,) * len(before.tokens)) + (version,) * len(response.tokens)
        return replace(
            before,
            tokens=tuple(tokens),
            log_probs=tuple(log_probs),
            version=min(versions, default=version),
            versions=versions if len(set(versions)) > 1 else (),
            text=self.renderer.response(request.context, tokens) if response.is_finished else "",
            cut_off=response.is_finished and tokens[-1] not in self._stops,
            paused=not response.is_finished,
        )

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
