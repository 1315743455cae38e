"""Sampling on the shared-context path: each prompt's keys and values are held once, and each answer's beside them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from mmrl.models.decoding_step import DecodingStep
from mmrl.models.shared_attention import PackedRow

_ROOM = 16  # tokens by which the answers' cache grows


class PromptCache:
    """By layer, [2, key heads, prompts, longest, head size]."""

    def __init__(self, lengths: Sequence[int]) -> None:
        self.lengths = lengths
        self.layers: dict[int, Tensor] = {}


@dataclass(frozen=True)
class Prefill:
    """A row that holds the cache's prompts from the `first` on, and fills the cache in as it is run."""

    row: PackedRow
    cache: PromptCache
    first: int
    places: Tensor  # [prompts, longest]: where their tokens lie in the row. Padding may point anywhere

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        cache, (prompts, longest) = self.cache, self.places.shape
        if layer not in cache.layers:
            cache.layers[layer] = key.new_zeros(2, key.shape[1], len(cache.lengths), max(cache.lengths), key.shape[3])
        states = torch.cat([key, value])[:, :, self.places]
        cache.layers[layer][:, :, self.first : self.first + prompts, :longest] = states
        return self.row.attend(layer, query, key, value, scale)


class Decoding:
    """One new token a row, which sees its prompt and its own answer so far. A lane is one key head of one row."""

    def __init__(self, prompts: PromptCache, owners: Tensor) -> None:
        self._prompts = {layer: states.flatten(1, 2) for layer, states in prompts.layers.items()}
        _, self._heads, self._prompt_count, self._longest, _ = next(iter(prompts.layers.values())).shape
        self._lengths, self._owners = owners.new_tensor(prompts.lengths), owners
        self._answers = {  # [2, lanes, room, head size]
            layer: states.new_zeros(2, self._heads * len(owners), 1, states.shape[-1])
            for layer, states in self._prompts.items()
        }
        self._place = owners.new_full((1,), -1)  # of the newest token in its answer
        self._seating: tuple[Tensor, Tensor] | None = None

    def rearrange(self, rows: Tensor, room: int) -> None:
        """Keep these rows, with room for answers of so many tokens."""
        heads = torch.arange(self._heads, device=rows.device)[:, None]
        lanes = (heads * len(self._owners) + rows).flatten()
        for layer, states in self._answers.items():
            self._answers[layer] = functional.pad(states.index_select(1, lanes), (0, 0, 0, room - states.shape[2]))
        owners = self._owners = self._owners[rows]

        # To meet their prompt in one product, the lanes take seats in a grid [key heads, prompts, largest group].
        members = torch.arange(len(rows), device=rows.device) - torch.searchsorted(owners, owners)
        largest = int(members.max()) + 1
        seats = ((heads * self._prompt_count + owners) * largest + members).flatten()
        seated = rows.new_zeros(self._heads * self._prompt_count * largest)  # lane 0 fills the empty ones
        seated[seats] = torch.arange(len(lanes), device=rows.device)
        self._seating = (seated, seats) if len(seated) > len(seats) else None

        places = torch.arange(self._longest + room, device=rows.device)
        lengths = self._lengths[owners].repeat(self._heads)[:, None, None]
        self._is_unseen = (places >= lengths) & ((places < self._longest) | (places > self._longest + self._place))

    def next_token(self) -> None:
        self._place += 1
        self._is_unseen.index_fill_(2, self._longest + self._place, False)

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        rows, heads, _, size = key.shape
        newest = torch.cat([key.transpose(0, 1), value.transpose(0, 1)]).view(2, -1, 1, size)
        keys, values = self._answers[layer].index_copy_(2, self._place, newest).float().unbind()
        # Scores need float32, as they have inside a fused kernel: some models' reach the thousands.
        with torch.autocast(query.device.type, enabled=False):
            prompt_keys, prompt_values = self._prompts[layer].float().unbind()
            queries = query.reshape(rows, heads, -1).transpose(0, 1).reshape(heads * rows, -1, size).float() * scale
            scores = torch.cat([self._times_prompt(queries, prompt_keys.mT), queries.bmm(keys.mT)], dim=-1)
            weights = scores.masked_fill_(self._is_unseen, -math.inf).softmax(-1)
            on_prompt, on_answer = weights.tensor_split([self._longest], dim=-1)
            output = self._times_prompt(on_prompt, prompt_values).baddbmm_(on_answer, values)
        return output.to(query.dtype).view(heads, rows, -1).transpose(0, 1).reshape(query.shape)

    def _times_prompt(self, lanes: Tensor, prompts: Tensor) -> Tensor:
        """Each lane [queries, a] times its own head's and prompt's matrix [a, b]."""
        seated = lanes.index_select(0, self._seating[0]) if self._seating else lanes
        products = seated.reshape(prompts.shape[0], -1, prompts.shape[1]).bmm(prompts)
        products = products.view(-1, lanes.shape[1], prompts.shape[2])
        return products.index_select(0, self._seating[1]) if self._seating else products


class SharedDecoder:
    def __init__(self, step: DecodingStep, layout: Decoding, hidden: Tensor, positions: Tensor) -> None:
        self.hidden, self._step, self._layout = hidden, step, layout
        self._positions = positions  # [..., rows, 1]: of each row's latest token
        self._length, self._room = 0, 1

    def advance(self, tokens: Tensor) -> None:
        if self._length % _ROOM == 0:
            self._room = self._length + _ROOM
            self._layout.rearrange(torch.arange(len(tokens), device=tokens.device), self._room)
        self._length += 1
        self._positions = self._positions + 1
        self._layout.next_token()
        self.hidden = self._step(tokens, self._positions, self._layout)

    def keep(self, rows: Tensor) -> None:
        self._layout.rearrange(rows, self._room)
        self.hidden, self._positions = self.hidden[rows], self._positions.index_select(-2, rows)
