"""The action head for language: the one definition of the token distribution, for sampling and training alike."""

import math
from collections.abc import Callable, Sequence
from copy import copy
from functools import partial
from itertools import accumulate, pairwise, starmap

import torch
from torch import Tensor
from torch.nn import functional

from mmrl.config.schema import RolloutConfig
from mmrl.models.families import Family
from mmrl.models.frozen_output import chosen_log_probs
from mmrl.models.lean_layers import recomputed
from mmrl.models.token_scores import Divergence, TokenScores
from mmrl.types import Action

LOGITS_AT_ONCE = 2**22  # 16 MB in float32
# For a frozen output layer, a CPU takes the vocabulary in slices too: many tokens then share each reading of the
# layer, and their logits still fit the cache.
TOKENS_AT_ONCE, SLICE = 256, 2048
LOGITS_ON_A_GPU = 2**26  # where launching so many small chunks would take longer than computing them
WRITTEN = -1  # stands for the place of a demonstration's token, to which no sampling setting applies
LEAST_LOG_PROB = -1e4  # in place of minus infinity, which times a probability of 0 would be NaN
_RESOLUTION = 2**40
_BLOCK = 128  # tokens. A draw finds its block first, so that no running sum is as long as the vocabulary


class TokenHead:
    """Turns hidden states into sampled tokens and log-probs."""

    def __init__(self, family: Family, settings: RolloutConfig, device: torch.device) -> None:
        self.settings = settings
        self._output_layer, self._finish = family.model.get_output_embeddings(), family.finish_logits
        self._is_linear = self._finish(probe := torch.zeros(1, device="cpu")) is probe
        ids = torch.arange(self._output_layer.out_features, device=device)
        self.is_stop = torch.isin(ids, torch.tensor(sorted(family.stop_token_ids()), device=device))
        # A sampled placeholder would claim image features, and padding rows of the output layer have no text.
        media = torch.tensor(sorted(family.media_token_ids()), device=device)
        self.banned = ids[torch.isin(ids, media) | (ids >= len(family.processor.tokenizer))]
        self._stops = ids[self.is_stop]

    def through(self, output_layer: Callable[[Tensor], Tensor] | None) -> "TokenHead":
        """A copy to sample with, which computes logits by this function if one is given."""
        head = copy(self)
        head._output_layer = output_layer or self._output_layer
        return head

    def distribution(self, hidden: Tensor, places: Tensor) -> Tensor:
        """Log-probs [T, vocabulary] from states [T, hidden] and each token's index in its response [T]."""
        logits = self._finish(self._output_layer(hidden).float())
        if self.settings.temperature != 1:
            logits /= self._temperatures(places)
        return self._ban(logits, self._is_early(places)).log_softmax(-1)

    def _ban(self, logits: Tensor, is_early: Tensor) -> Tensor:
        """Sets to minus infinity the logits [T, vocabulary] of tokens that may not come."""
        logits.index_fill_(1, self.banned, -math.inf)
        if self.settings.min_new_tokens:
            logits.index_add_(1, self._stops, torch.where(is_early, -math.inf, 0)[:, None].expand(-1, len(self._stops)))
        return logits

    def _is_early(self, places: Tensor) -> Tensor:
        return (places != WRITTEN) & (places < self.settings.min_new_tokens)

    def _temperatures(self, places: Tensor) -> Tensor:
        return torch.where(places == WRITTEN, 1.0, self.settings.temperature)[:, None]

    def sample(self, hidden: Tensor, places: Tensor, uniforms: Tensor | None) -> tuple[Tensor, Tensor]:
        """Tokens [T] and their log-probs, decided by `uniforms` [T] in [0, 1), or greedily without them.

        Top-p only narrows the choice. Log-probs are from before it, here and in `score` alike, because
        a token that later fell outside the nucleus would have no finite log-prob.
        """
        log_probs = self.distribution(hidden, places)
        if uniforms is None:
            tokens = log_probs.argmax(-1, keepdim=True)
        else:
            tokens = _drawn(_nucleus(log_probs.exp(), self.settings.top_p), uniforms[:, None])
        return tokens[:, 0], log_probs.gather(-1, tokens)[:, 0]

    def score(
        self, hidden: Tensor, places: Tensor, tokens: Tensor, entropies: bool, divergence: Divergence | None = None
    ) -> TokenScores:
        """Logits exist a chunk at a time, and none is kept for the backward pass."""
        is_frozen = self._is_linear and not (entropies or divergence or self._output_layer.weight.requires_grad)
        rows, width = chunk_shape(len(self.is_stop), hidden.is_cuda, is_frozen)
        count = math.ceil(len(hidden) / rows)
        chunks = list(zip(*(own.tensor_split(count) for own in (hidden, places, tokens)), strict=True))
        if is_frozen:
            return TokenScores(torch.cat([self._score_frozen(width, *chunk) for chunk in chunks]))
        spans = starmap(slice, pairwise(accumulate((len(chunk[0]) for chunk in chunks), initial=0)))
        score = partial(recomputed, self._score_chunk, entropies, divergence)
        return TokenScores.join([score(span, *chunk) for span, chunk in zip(spans, chunks, strict=True)])

    def _score_frozen(self, width: int, hidden: Tensor, places: Tensor, tokens: Tensor) -> Tensor:
        late_and_early = torch.arange(2, device=hidden.device).bool()
        bans = self._ban(torch.zeros(2, len(self.is_stop), device=hidden.device), late_and_early)
        kinds, temperatures = self._is_early(places).long(), self._temperatures(places)
        return chosen_log_probs(self._output_layer, hidden, tokens, temperatures, bans, kinds, width)

    def _score_chunk(
        self,
        entropies: bool,
        divergence: Divergence | None,
        span: slice,
        hidden: Tensor,
        places: Tensor,
        tokens: Tensor,
    ) -> TokenScores:
        log_probs = self.distribution(hidden, places)
        return TokenScores(
            log_probs.gather(-1, tokens[:, None])[:, 0],
            -(log_probs.exp() * log_probs.clamp(min=LEAST_LOG_PROB)).sum(-1) if entropies else None,
            divergences=divergence(log_probs, span) if divergence else None,
        )


def places_and_tokens(actions: Sequence[Action], device: torch.device) -> tuple[Tensor, Tensor]:
    """Each token's index in its response, or `WRITTEN`, and its id. Both are [T]."""
    places = [WRITTEN if action.written else place for action in actions for place in range(len(action.tokens))]
    tokens = [token for action in actions for token in action.tokens]
    return torch.tensor(places, device=device), torch.tensor(tokens, device=device)


def chunk_shape(vocabulary: int, on_gpu: bool, is_frozen: bool) -> tuple[int, int]:
    """The most tokens, and the most of the vocabulary, whose logits `score` makes at once."""
    if is_frozen and not on_gpu:
        return TOKENS_AT_ONCE, min(SLICE, vocabulary)
    return max(1, (LOGITS_ON_A_GPU if on_gpu else LOGITS_AT_ONCE) // vocabulary), vocabulary


def _nucleus(probabilities: Tensor, top_p: float) -> Tensor:
    if top_p == 1:
        return probabilities
    ranked, order = probabilities.sort(dim=-1, descending=True, stable=True)
    return probabilities.scatter_(-1, order, ranked.masked_fill_(ranked.cumsum(-1).sub_(ranked) >= top_p, 0))


def _drawn(probabilities: Tensor, uniforms: Tensor) -> Tensor:
    """The tokens [T, 1] at which the running sums of `probabilities` [T, vocabulary] pass the `uniforms` [T, 1]."""
    if padding := -probabilities.shape[1] % _BLOCK:
        probabilities = functional.pad(probabilities, (0, padding))
    blocks = probabilities.unflatten(1, (-1, _BLOCK))
    masses = _integers(blocks.sum(-1))
    totals = masses.cumsum(-1)
    targets = (uniforms * totals[:, -1:]).long()
    block = _first_past(totals, targets)
    inside = _integers(blocks.gather(1, block[:, :, None].expand(-1, -1, _BLOCK))[:, 0]).cumsum(-1)
    return block * _BLOCK + _first_past(inside, targets - (totals - masses).gather(1, block))


def _integers(probabilities: Tensor) -> Tensor:
    """Sums of integers are exact on every device, and only 0 becomes 0. So a banned token is never reached."""
    return (probabilities.nan_to_num() * _RESOLUTION).ceil_().long()


def _first_past(totals: Tensor, targets: Tensor) -> Tensor:
    return torch.searchsorted(totals, torch.minimum(targets, totals[:, -1:] - 1), right=True)
