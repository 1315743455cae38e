"""The shared-context path: a group costs P + GR tokens and one image encoding, not G(P + R) and G."""

from collections.abc import Sequence
from itertools import accumulate, takewhile
from typing import NamedTuple

import torch
from torch import Tensor

from mmrl.models.families import Family
from mmrl.models.shared_attention import (
    AttentionLayout,
    Decoding,
    PackedGroup,
    PackedRow,
    Prefill,
    PromptCache,
)
from mmrl.models.vision import Vision
from mmrl.types import Context, Step

Answer = tuple[int, ...]


class _Group(NamedTuple):
    """What one context takes up in a row."""

    context: Context
    opening: Answer = ()  # the tokens that all its answers begin with, which join the prompt
    rests: Sequence[Answer] = ()

    @classmethod
    def of(cls, context: Context, answers: Sequence[Answer]) -> "_Group":
        opening = tuple(same[0] for same in takewhile(lambda same: len(set(same)) == 1, zip(*answers, strict=False)))
        return cls(context, opening, [answer[len(opening) :] for answer in answers if answer != opening])

    @property
    def shared(self) -> int:
        return len(self.context.tokens) + len(self.opening)


class SharedPath:
    def __init__(self, family: Family, vision: Vision, prefill_tokens: int) -> None:
        self._family, self._vision, self._device = family, vision, vision.device
        self._prefill_tokens = prefill_tokens

    def cost(self, steps: Sequence[Step]) -> int:
        prompts = sum(len(context.tokens) for context in {step.context for step in steps})
        return prompts + sum(len(step.action.tokens) for step in steps)

    def hidden_states(self, steps: Sequence[Step]) -> Tensor:
        # An action's last token predicts nothing, so it is no input. Equal answers are computed once.
        answers: dict[Context, list[Answer]] = {step.context: [] for step in steps}
        for context, answer in dict.fromkeys((step.context, step.action.tokens[:-1]) for step in steps):
            answers[context].append(answer)
        groups = [_Group.of(context, own) for context, own in answers.items()]

        predictors: dict[tuple[Context, Answer], list[int]] = {}
        end = 0
        for group in groups:
            end += group.shared
            shared = range(end - len(group.opening) - 1, end)
            for rest in [(), *group.rests]:
                predictors[group.context, group.opening + rest] = [*shared, *range(end, end + len(rest))]
                end += len(rest)

        layout = PackedRow([PackedGroup.of(g.shared, [len(rest) for rest in g.rests], self._device) for g in groups])
        hidden = self._run_row(groups, layout)
        wanted = [index for step in steps for index in predictors[step.context, step.action.tokens[:-1]]]
        return hidden.index_select(0, self._tensor(wanted))

    def context_states(self, contexts: Sequence[Context]) -> Sequence[Tensor]:
        lengths = [len(context.tokens) for context in contexts]
        layout = PackedRow([PackedGroup.of(length, [], self._device) for length in lengths])
        return torch.split(self._run_row(list(map(_Group, contexts)), layout), lengths)

    def prefill(self, contexts: Sequence[Context], owners: Tensor) -> "SharedDecoder":
        cache = PromptCache([len(context.tokens) for context in contexts])
        at_once = max(1, self._prefill_tokens // max(cache.lengths))
        last_states = []
        for first in range(0, len(contexts), at_once):
            prompts = range(first, min(first + at_once, len(contexts)))
            hidden = self._run_row([_Group(contexts[prompt]) for prompt in prompts], Prefill(cache, prompts))
            last_states.append(hidden[self._tensor(list(accumulate(cache.lengths[p] for p in prompts))) - 1])
        positions = [self._family.positions(context) for context in contexts]
        last = torch.stack([p.max().expand(*p.shape[:-1], 1) for p in positions], dim=-2).to(self._device)
        hidden, layout = torch.cat(last_states)[owners], Decoding(cache, owners)
        return SharedDecoder(self._family, layout, hidden, last.index_select(-2, owners))

    def _run_row(self, groups: Sequence[_Group], layout: AttentionLayout) -> Tensor:
        """The last hidden states [tokens, hidden] of one row that holds each prompt and then its answers."""
        family = self._family
        tokens: list[int] = []
        slots: list[int] = []
        positions = []
        for group in groups:
            slots += [len(tokens) + slot for media in group.context.media for slot in media.slots]
            tokens += [*group.context.tokens, *group.opening, *(token for rest in group.rests for token in rest)]
            positions.append(self._positions(group))

        embeddings = family.model.get_input_embeddings()(self._tensor([tokens]))
        arguments = {}
        if slots:
            images = [media for group in groups for media in group.context.media]
            distinct = {key: self._vision.features(media) for key, media in {m.key: m for m in images}.items()}
            features = torch.cat([distinct[media.key] for media in images], dim=1).to(embeddings.dtype)
            places = self._tensor(slots)
            embeddings = embeddings.index_copy(1, places, features[:1])
            is_image = places.new_zeros(1, len(tokens), dtype=torch.bool).index_fill_(1, places, True)
            arguments = family.language_arguments(features, is_image)
        hidden: Tensor = family.language(
            inputs_embeds=embeddings,
            position_ids=torch.cat(positions, dim=-1).unsqueeze(-2).to(self._device),
            use_cache=False,
            layout=layout,
            **arguments,
        ).last_hidden_state
        return hidden[0]

    def _positions(self, group: _Group) -> Tensor:
        """Every answer counts on from the prompt, as if it were the only one."""
        prompt, opened = self._family.positions(group.context), len(group.opening)
        places = prompt.new_tensor([*range(opened), *(opened + i for rest in group.rests for i in range(len(rest)))])
        return torch.cat([prompt, (prompt.max() + 1 + places).expand(*prompt.shape[:-1], -1)], dim=-1)

    def _tensor(self, values: Sequence[int] | Sequence[Sequence[int]]) -> Tensor:
        return torch.tensor(values, device=self._device)


class SharedDecoder:
    def __init__(self, family: Family, layout: Decoding, hidden: Tensor, positions: Tensor) -> None:
        self.hidden = hidden
        self._language, self._embed = family.language, family.model.get_input_embeddings()
        self._layout = layout
        self._positions = positions  # [..., rows, 1]: of each row's latest token

    def advance(self, tokens: Tensor) -> None:
        self._positions = self._positions + 1
        self.hidden = self._language(
            inputs_embeds=self._embed(tokens[:, None]),
            position_ids=self._positions,
            use_cache=False,
            layout=self._layout,
        ).last_hidden_state[:, 0]

    def keep(self, rows: Tensor) -> None:
        self._layout.keep(rows)
        self.hidden, self._positions = self.hidden[rows], self._positions.index_select(-2, rows)
