"""The action head for language: the one definition of the token distribution, for sampling and training alike."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from mmrl.config.schema import RolloutConfig
from mmrl.models.families import Family
from mmrl.models.heap import LARGEST_REUSED
from mmrl.models.lean_layers import recomputed

LOGITS_AT_ONCE = 2**22  # 16 MB in float32
# Where no logit is saved, a CPU multiplies more at once, since each product reads the whole output layer. It then
# takes their softmax in pieces that stay in its cache.
PRODUCT_BYTES, LOGITS_IN_CACHE = LARGEST_REUSED - 2**20, 2**19
LOGITS_ON_A_GPU = 2**26  # where launching so many small chunks would take longer than computing them
WRITTEN = -1  # stands for the place of a demonstration's token, to which no sampling setting applies
_RESOLUTION = 2**40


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

    def distribution(self, hidden: Tensor, places: Tensor) -> Tensor:
        """Log-probs [T, vocabulary] from states [T, hidden] and each token's index in its response [T]."""
        return self._log_probs(self._output_layer(hidden), places)

    def _log_probs(self, raw_logits: Tensor, places: Tensor) -> Tensor:
        logits = self._finish(raw_logits.float())
        if self.settings.temperature != 1:
            logits /= self._temperatures(places)
        logits.index_fill_(1, self.banned, -math.inf)
        if self.settings.min_new_tokens:
            is_early = (places != WRITTEN) & (places < self.settings.min_new_tokens)
            logits.index_add_(1, self._stops, torch.where(is_early, -math.inf, 0)[:, None].expand(-1, len(self._stops)))
        return logits.log_softmax(-1)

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
            # Sums of integers are exact on every device, so a banned token is never reached.
            mass = log_probs.exp().nan_to_num_().mul_(_RESOLUTION).long()
            totals = _nucleus(mass, self.settings.top_p).cumsum_(-1)
            targets = torch.minimum((uniforms[:, None] * totals[:, -1:]).long(), totals[:, -1:] - 1)
            tokens = torch.searchsorted(totals, targets, right=True)
        return tokens[:, 0], log_probs.gather(-1, tokens)[:, 0]

    def score(self, hidden: Tensor, places: Tensor, tokens: Tensor, entropies: bool) -> tuple[Tensor, Tensor | None]:
        """Log-probs [T] and entropies [T]. Logits exist a chunk at a time, and none is kept for the backward pass."""
        if entropies or not self._is_linear or self._output_layer.weight.requires_grad:
            chunks = self._chunks(LOGITS_AT_ONCE, hidden, places, tokens)
            found = torch.cat([recomputed(self._score_chunk, *chunk, entropies) for chunk in chunks])
            return found[:, 0], found[:, 1] if entropies else None
        chunks = self._chunks(PRODUCT_BYTES // self._output_layer.weight.element_size(), hidden, places, tokens)
        scored = (self._score_frozen(*chunk, hidden.requires_grad) for chunk in chunks)
        log_probs, *slopes = map(torch.cat, zip(*scored, strict=True))
        return log_probs + ((hidden - hidden.detach()).float() * slopes[0]).sum(-1) if slopes else log_probs, None

    def _chunks(self, logits_on_a_cpu: int, *by_token: Tensor) -> Iterator[tuple[Tensor, ...]]:
        """Splits the tensors into equal chunks, whose tokens have at most so many logits."""
        rows = max(1, (LOGITS_ON_A_GPU if by_token[0].is_cuda else logits_on_a_cpu) // len(self.is_stop))
        return zip(*(own.tensor_split(math.ceil(len(own) / rows)) for own in by_token), strict=True)

    @torch.no_grad()
    def _score_frozen(self, hidden: Tensor, places: Tensor, tokens: Tensor, slopes: bool) -> tuple[Tensor, ...]:
        """Log-probs [T], and if asked the gradient [T, hidden] of each by its state, so that no logit is made twice."""
        logits, chosen = self._output_layer(hidden), []
        for own, own_places, own_tokens in self._chunks(LOGITS_IN_CACHE, logits, places, tokens[:, None]):
            log_probs = self._log_probs(own, own_places)
            chosen.append(log_probs.gather(-1, own_tokens))
            if slopes:  # the logits give way to the probabilities, less 1 for the token
                own.copy_(log_probs.softmax(-1).scatter_(-1, own_tokens, chosen[-1].expm1()))
        found = torch.cat(chosen)[:, 0]
        return (found, -(logits @ self._output_layer.weight) / self._temperatures(places)) if slopes else (found,)

    def _score_chunk(self, hidden: Tensor, places: Tensor, tokens: Tensor, entropies: bool) -> Tensor:
        log_probs = self.distribution(hidden, places)
        chosen = log_probs.gather(-1, tokens[:, None])
        if not entropies:
            return chosen
        return torch.cat([chosen, -(log_probs.exp() * log_probs.clamp(min=-1e4)).sum(-1, keepdim=True)], dim=-1)


def _nucleus(mass: Tensor, top_p: float) -> Tensor:
    if top_p == 1:
        return mass
    ranked, order = mass.sort(dim=-1, descending=True, stable=True)
    outside = ranked.cumsum(-1) - ranked >= top_p * _RESOLUTION
    return mass.scatter(-1, order, ranked.masked_fill(outside, 0))
