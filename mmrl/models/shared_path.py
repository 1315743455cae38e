"""The shared-context path: a group costs P + GR tokens and one image encoding, not G(P + R) and G."""

from collections.abc import Iterator, Sequence
from functools import cache, partial

import torch
from torch import Tensor

from mmrl.models.attention_patterns import attention_patterns, reused_keys
from mmrl.models.decoding_step import FusedStep, eager_step
from mmrl.models.families import Family
from mmrl.models.linear_attention import accept_layouts
from mmrl.models.memory import TokenBudget
from mmrl.models.packing import PrefixTree, TokenSequence, covering_sequences
from mmrl.models.shared_attention import AttentionLayout, PackedLayout
from mmrl.models.shared_decoding import PrefillLayout, PromptCache, SharedDecoder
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
        return self._run(tree, self._packed(tree), self._positions(tree)).index_select(0, wanted)

    def context_states(self, contexts: Sequence[Context]) -> Sequence[Tensor]:
        tree = PrefixTree.of(seqs := list(map(TokenSequence, contexts)))
        wanted = self._tensor([place for seq in seqs for place in tree.places[seq]])
        hidden = self._run(tree, self._packed(tree), self._positions(tree))
        return torch.split(hidden.index_select(0, wanted), [len(seq.tokens) for seq in seqs])

    def prefill(self, contexts: Sequence[Context], owners: Tensor) -> SharedDecoder:
        cache = PromptCache([len(context.tokens) for context in contexts], self._reused)
        last_states: list[Tensor] = []
        last_positions: list[Tensor] = []
        for batch in self._batches(contexts):
            tree = PrefixTree.of(seqs := list(map(TokenSequence, batch)), with_ends=True)
            layout = PrefillLayout(tree, self._packed(tree), seqs, cache, sum(map(len, last_states)))
            positions = self._positions(tree)
            lasts = self._tensor([tree.places[seq][-1] for seq in seqs])
            last_states.append(self._run(tree, layout, positions).index_select(0, lasts))
            highest = torch.stack([positions[..., tree.places[seq]].max() for seq in seqs])
            last_positions.append(highest[:, None].expand(*positions.shape[:-1], -1, 1))
        hidden = torch.cat(last_states)[owners]
        last = torch.cat(last_positions, dim=-2).to(self._device).index_select(-2, owners)
        family, dtype = self._family, self._fused_in
        step = FusedStep(family, dtype) if dtype else partial(eager_step, family, family.language)
        return SharedDecoder(step, cache, owners, hidden, last)

    def _batches(self, contexts: Sequence[Context]) -> Iterator[list[Context]]:
        batch: list[Context] = []
        for context in contexts:
            if batch and _distinct_tokens([*batch, context]) > self._prefill_tokens.size:
                yield batch
                batch = []
            batch.append(context)
        yield batch

    def _packed(self, tree: PrefixTree) -> PackedLayout:
        return PackedLayout(tree, self._patterns, self._device)

    def _run(self, tree: PrefixTree, layout: AttentionLayout, positions: Tensor) -> Tensor:
        """The last hidden states [tokens, hidden]."""
        segments = tree.segments
        tokens = self._tensor([[token for seq, start, end in segments for token in seq.tokens[start:end]]])
        images = [(segment.seq, media) for segment in segments for media in segment.media]
        places = [tree.places[seq][slot] for seq, media in images for slot in media.slots]
        hidden: Tensor = self._family.language(
            **self._vision.language_inputs(tokens, [media for _, media in images], places),
            position_ids=positions.unsqueeze(-2).to(self._device),
            use_cache=False,
            layout=layout,
        ).last_hidden_state
        return hidden[0]

    def _positions(self, tree: PrefixTree) -> Tensor:
        """Position ids of the packed row. Every answer counts on from its context, as if it were the only one."""

        @cache
        def of_context(context: Context) -> tuple[list[list[int]], int, torch.Size]:
            own = self._family.positions(context)
            return own.reshape(-1, own.shape[-1]).tolist(), int(own.max()) + 1 - own.shape[-1], own.shape[:-1]

        segments = tree.segments
        first, _, shape = of_context(segments[0].seq.context)
        axes: list[list[int]] = [[] for _ in first]
        for seq, start, end in segments:
            known, shift, _ = of_context(seq.context)
            for axis, own in zip(axes, known, strict=True):
                axis += [*own[start:end], *range(max(start, len(own)) + shift, end + shift)]
        return torch.tensor(axes, device="cpu").view(*shape, -1)

    def _tensor(self, values: Sequence[int] | Sequence[Sequence[int]]) -> Tensor:
        """An index on the device. A copy to a GPU waits for all that is queued, so make these before the pass."""
        return torch.tensor(values, device=self._device)


def _sequence(step: Step) -> TokenSequence:
    """A step's input tokens. An action's last token predicts nothing, so it is left out."""
    return TokenSequence(step.context, step.action.tokens[:-1])


def _distinct_tokens(contexts: Sequence[Context]) -> int:
    whole = {own for context in set(contexts) for own in context.lineage}
    return sum(len(own.tokens) - len(own.earlier.tokens if own.earlier else ()) for own in whole)
