"""The shared-context path: a group costs P + GR tokens and one image encoding, not G(P + R) and G."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from itertools import accumulate

import torch
from torch import Tensor

from mmrl.config.schema import RolloutConfig
from mmrl.models.attention_patterns import attention_patterns, reused_keys
from mmrl.models.decoding.cpu_step import CpuStep
from mmrl.models.decoding.prefill import ContinuedLayout, EpisodeCache, FreshLayout, Prefix, Reading, read_prompts
from mmrl.models.decoding.shared import SharedDecoder
from mmrl.models.decoding.step import DecodingStep, EagerStep, FusedStep
from mmrl.models.families import Family
from mmrl.models.linear_attention import accept_layouts
from mmrl.models.memory import TokenBudget
from mmrl.models.packing import PrefixTree, Segment, TokenSequence, covering_sequences
from mmrl.models.shared_attention import AttentionLayout, PackedLayout
from mmrl.models.vision import ImageEncoder
from mmrl.types import Context, Step


class SharedPath:
    """Runs the language model on packed rows, in which a prefix that several sequences share appears once."""

    def __init__(
        self, family: Family, vision: ImageEncoder, prefill_tokens: TokenBudget, fused_in: torch.dtype | None
    ) -> None:
        """Decoding is fused in the dtype `fused_in`. Without one, it calls the model's own forward pass."""
        self._family, self._vision, self._device = family, vision, vision.device
        self._prefill_tokens, self._fused_in = prefill_tokens, fused_in if FusedStep.suits(family) else None
        text = family.config.get_text_config()
        self._patterns, self._reused = attention_patterns(text, family.image_attention), reused_keys(text)
        accept_layouts(family.language)

    def cost(self, steps: Sequence[Step]) -> int:
        covered = covering_sequences(seqs := list(map(_sequence, steps)))
        answers = sum(len(seq.answer) + 1 for seq in seqs if seq not in covered)
        return _distinct_tokens([step.context for step in steps]) + answers

    def hidden_states(self, steps: Sequence[Step]) -> Tensor:
        tree = PrefixTree.of(seqs := list(map(_sequence, steps)))
        wanted = self._tensor([place for seq in seqs for place in tree.places[seq][len(seq.context.tokens) - 1 :]])
        return self._run(tree.segments, self._packed(tree), _Positions(self._family)).index_select(0, wanted)

    def context_states(self, contexts: Sequence[Context]) -> Sequence[Tensor]:
        tree = PrefixTree.of(seqs := list(map(TokenSequence, contexts)))
        wanted = self._tensor([place for seq in seqs for place in tree.places[seq]])
        hidden = self._run(tree.segments, self._packed(tree), _Positions(self._family))
        return torch.split(hidden.index_select(0, wanted), [len(seq.tokens) for seq in seqs])

    def decoder(self, cache: EpisodeCache, settings: RolloutConfig) -> SharedDecoder:
        read, step = partial(read_prompts, cache=cache, read=self._read), self._step(settings)
        decoder = SharedDecoder(read, step, self._patterns, self._reused, self._device)
        if isinstance(step, CpuStep):
            decoder.output_layer = step.output_layer(self._family.model.get_output_embeddings())
        return decoder

    def _step(self, settings: RolloutConfig) -> DecodingStep:
        family, dtype = self._family, self._fused_in
        if dtype is None:
            return EagerStep(family)
        if self._device.type == "cpu" and settings.cpu_kernel and not settings.compile and CpuStep.suits(family, dtype):
            return CpuStep(family, dtype)
        return FusedStep(family, dtype, settings.compile)

    def _read(self, readings: Sequence[Reading]) -> Iterator[list[tuple[TokenSequence, Prefix]]]:
        """Reads prompts, and yields what the model remembers of them, one pass at a time."""
        yield [(own.seq, own.past) for own in readings if own.past and not own.segment.length]
        fresh = [own for own in readings if own.past is None]
        for batch in self._batches(fresh, lambda some: _fresh_tokens([own.seq for own in some])):
            tree = PrefixTree.of(seqs := [own.seq for own in batch], with_ends=True)
            layout = FreshLayout(tree, self._packed(tree), seqs, self._reused)
            yield self._prefill(seqs, tree.segments, layout, [tree.places[seq][-1] for seq in seqs])
        # Each pass takes its readings out of the queue, so that their pasts are freed as it ends.
        continued = [own for own in readings if own.past and own.segment.length]
        del readings
        for batch in self._batches(continued, lambda some: sum(own.segment.length for own in some)):
            segments = [own.segment for own in batch]
            lasts = [end - 1 for end in accumulate(segment.length for segment in segments)]
            later = ContinuedLayout(batch, self._patterns, self._reused, self._device)
            yield self._prefill([own.seq for own in batch], segments, later, lasts)

    def _prefill(
        self,
        seqs: Sequence[TokenSequence],
        segments: Sequence[Segment],
        layout: FreshLayout | ContinuedLayout,
        lasts: Sequence[int],
    ) -> list[tuple[TokenSequence, Prefix]]:
        positions, wanted = _Positions(self._family), self._tensor(lasts)
        hidden = self._run(segments, layout, positions).index_select(0, wanted)
        for seq, prefix, state in zip(seqs, layout.prefixes, hidden.split(1), strict=True):
            prefix.hidden, prefix.next_position = state, positions.after(seq)
        return list(zip(seqs, layout.prefixes, strict=True))

    def _batches(self, queue: list[Reading], tokens: Callable[[list[Reading]], int]) -> Iterator[list[Reading]]:
        while queue:
            batch = [queue.pop(0)]
            while queue and tokens([*batch, queue[0]]) <= self._prefill_tokens.size:
                batch.append(queue.pop(0))
            yield batch

    def _packed(self, tree: PrefixTree) -> PackedLayout:
        return PackedLayout(tree, self._patterns, self._device)

    def _run(self, segments: Sequence[Segment], layout: AttentionLayout, positions: "_Positions") -> Tensor:
        """The last hidden states [tokens, hidden] of the segments, laid end to end."""
        tokens = self._tensor([[token for seq, start, end in segments for token in seq.tokens[start:end]]])
        starts = accumulate((segment.length for segment in segments), initial=0)
        images = [(at - own.start, media) for own, at in zip(segments, starts, strict=False) for media in own.media]
        places = [shift + slot for shift, media in images for slot in media.slots]
        hidden: Tensor = self._family.language(
            **self._vision.language_inputs(tokens, [media for _, media in images], places),
            position_ids=positions.of(segments).unsqueeze(-2).to(self._device),
            use_cache=False,
            layout=layout,
        ).last_hidden_state
        return hidden[0]

    def _tensor(self, values: Sequence[int] | Sequence[Sequence[int]]) -> Tensor:
        """An index on the device. A copy to a GPU waits for all that is queued, so make these before the pass."""
        return torch.tensor(values, device=self._device)


class _Positions:
    """Position ids. Every answer counts on from its context, as if it were the only one."""

    def __init__(self, family: Family) -> None:
        self._of_context = cache(family.positions)

    def of(self, segments: Sequence[Segment]) -> Tensor:
        """[..., tokens] on the CPU, for segments that are laid end to end."""
        listed = cache(lambda context: self._of_context(context).reshape(-1, len(context.tokens)).tolist())
        shift = cache(lambda context: self.after(TokenSequence(context)) - len(context.tokens))
        first = segments[0].seq.context
        axes: list[list[int]] = [[] for _ in listed(first)]
        for seq, start, end in segments:
            for axis, own in zip(axes, listed(seq.context), strict=True):
                axis += [*own[start:end], *range(max(start, len(own)) + shift(seq.context), end + shift(seq.context))]
        return torch.tensor(axes, device="cpu").view(*self._of_context(first).shape[:-1], -1)

    def after(self, seq: TokenSequence) -> int:
        """The position of the token that follows."""
        return int(self._of_context(seq.context).max()) + 1 + len(seq.answer)


def _sequence(step: Step) -> TokenSequence:
    """A step's input tokens. An action's last token predicts nothing, so it is left out."""
    return TokenSequence(step.context, step.action.tokens[:-1])


def _fresh_tokens(seqs: Sequence[TokenSequence]) -> int:
    return _distinct_tokens([seq.context for seq in seqs]) + sum(len(seq.answer) for seq in seqs)


def _distinct_tokens(contexts: Sequence[Context]) -> int:
    whole = {own for context in set(contexts) for own in context.lineage}
    return sum(len(own.tokens) - len(own.earlier.tokens if own.earlier else ()) for own in whole)
