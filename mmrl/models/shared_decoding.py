"""Sampling on the shared-context path: each prompt's keys and values are held once, and each answer's beside them."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from mmrl.models.attention_patterns import AttentionPattern
from mmrl.models.decoding_step import DecodingStep
from mmrl.models.packing import PrefixTree, TokenSequence
from mmrl.models.shared_attention import PackedLayout, Recurrence, State, state_after

_ROOM = 16  # tokens by which the answers' cache grows


class PromptCache:
    """The prompts' KV cache, and their states in layers of linear attention."""

    def __init__(self, lengths: Sequence[int], reused: Mapping[int, int]) -> None:
        """The layers that are keys of `reused` read another layer's keys and values, and store none."""
        self.lengths, self.reused = lengths, reused
        # By window and layer, [2, key heads, prompts, longest, head size]. A sliding layer has the last window only.
        self.attended: dict[int | None, dict[int, Tensor]] = {}
        self.recurrent: dict[int, list[State]] = {}  # by layer and prompt

    def kept(self, window: int | None) -> list[int]:
        return [min(length, window or length) for length in self.lengths]


class PrefillLayout:
    """The `AttentionLayout` of a prefill pass. It caches `seqs` as the prompts from number `first` on."""

    def __init__(
        self, tree: PrefixTree, packed: PackedLayout, seqs: Sequence[TokenSequence], cache: PromptCache, first: int
    ) -> None:
        self._packed, self._cache, self._first = packed, cache, first
        self._ends = [tree.ends[seq] for seq in seqs]
        self._places: dict[int | None, Tensor] = {}  # [prompts, longest]: of the tokens to keep. Padding is arbitrary
        for window in {pattern.window for pattern in packed.patterns}:
            places = [tree.places[seq][-(window or 0) :] for seq in seqs]
            longest = max(map(len, places))
            padded = [own + own[-1:] * (longest - len(own)) for own in places]
            self._places[window] = torch.tensor(padded, device=packed.device)

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        if layer not in self._cache.reused:
            window = self._packed.patterns[layer].window
            stored, places = self._cache.attended.setdefault(window, {}), self._places[window]
            if layer not in stored:
                lengths = self._cache.kept(window)
                stored[layer] = key.new_zeros(2, key.shape[1], len(lengths), max(lengths), key.shape[3])
            prompts = slice(self._first, self._first + len(places))
            stored[layer][:, :, prompts, : places.shape[1]] = torch.cat([key, value])[:, :, places]
        return self._packed.attend(layer, query, key, value, scale)

    def recur(self, layer: int, recurrence: Recurrence, inputs: Sequence[Tensor]) -> Tensor:
        output, states = self._packed.recur_with_states(recurrence, inputs)
        self._cache.recurrent.setdefault(layer, []).extend(state_after(states, *end) for end in self._ends)
        return output


class SharedDecoder:
    """The shared-context path's `Decoder`, and its `AttentionLayout`: a new token sees its prompt and its answer."""

    def __init__(
        self, step: DecodingStep, prompts: PromptCache, owners: Tensor, hidden: Tensor, positions: Tensor
    ) -> None:
        self.hidden, self._step = hidden, step
        self._positions = positions  # [..., rows, 1]: of each row's latest token
        self._length, self._room = 0, 1  # of each answer, in tokens
        self._reused, self._lanes = prompts.reused, []
        for window, layers in prompts.attended.items():
            for heads in {states.shape[1] for states in layers.values()}:
                alike = {layer: states for layer, states in layers.items() if states.shape[1] == heads}
                self._lanes.append(_Lanes(alike, prompts.kept(window), window, owners))
        self._lanes_of = {layer: lanes for lanes in self._lanes for layer in lanes.layers}
        self._states = {
            layer: tuple(torch.cat(parts).index_select(0, owners) for parts in zip(*states, strict=True))
            for layer, states in prompts.recurrent.items()
        }

    def advance(self, tokens: Tensor) -> None:
        if self._length % _ROOM == 0:
            self._room = self._length + _ROOM
            self.keep(torch.arange(len(tokens), device=tokens.device))
        self._length += 1
        self._positions = self._positions + 1
        for lanes in self._lanes:
            lanes.next_token()
        self.hidden = self._step(tokens, self._positions, self)

    def keep(self, rows: Tensor) -> None:
        """Drops all but these rows, and gives their answers the present room."""
        self.hidden, self._positions = self.hidden[rows], self._positions.index_select(-2, rows)
        for lanes in self._lanes:
            lanes.rearrange(rows, self._room)
        for layer, state in self._states.items():
            self._states[layer] = tuple(own.index_select(0, rows) for own in state)

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        storing = self._reused.get(layer, layer)
        return self._lanes_of[storing].attend(storing, query, key, value, scale)

    def recur(self, layer: int, recurrence: Recurrence, inputs: Sequence[Tensor]) -> Tensor:
        output, self._states[layer] = recurrence(self._states[layer], None, *inputs)
        return output


class _Lanes:
    """The cache of the layers that have one window and one number of key heads. A lane is one key head of one row."""

    def __init__(self, prompts: Mapping[int, Tensor], lengths: list[int], window: int | None, owners: Tensor) -> None:
        self.layers, self._window = list(prompts), window
        self._prompts = {layer: states.flatten(1, 2) for layer, states in prompts.items()}
        _, self._heads, self._prompt_count, self._longest, _ = prompts[self.layers[0]].shape
        self._lengths, self._owners = owners.new_tensor(lengths), owners
        self._answers = {  # [2, lanes, room, head size]
            layer: states.new_zeros(2, self._heads * len(owners), 1, states.shape[-1])
            for layer, states in self._prompts.items()
        }
        self._place = owners.new_full((1,), -1)  # of the newest token in its answer
        self._grid: tuple[Tensor, Tensor] | None = None

    def rearrange(self, rows: Tensor, room: int) -> None:
        heads = torch.arange(self._heads, device=rows.device)[:, None]
        lanes = (heads * len(self._owners) + rows).flatten()
        for layer, states in self._answers.items():
            self._answers[layer] = functional.pad(states.index_select(1, lanes), (0, 0, 0, room - states.shape[2]))
        owners = self._owners = self._owners[rows]

        # To meet their prompt in one product, the lanes take slots in a grid [key heads, prompts, largest group].
        members = torch.arange(len(rows), device=rows.device) - torch.searchsorted(owners, owners)
        largest = int(members.max()) + 1
        slots = ((heads * self._prompt_count + owners) * largest + members).flatten()
        in_grid = rows.new_zeros(self._heads * self._prompt_count * largest)  # lane 0 fills the empty ones
        in_grid[slots] = torch.arange(len(lanes), device=rows.device)
        self._grid = (in_grid, slots) if len(in_grid) > len(slots) else None

        places = torch.arange(self._longest + room, device=rows.device)
        lengths = self._lengths[owners].repeat(self._heads)[:, None, None]
        is_prompt = places < self._longest
        self._is_padding = is_prompt & (places >= lengths)
        self._offsets = places - torch.where(is_prompt, lengths, self._longest)  # from the answer's first token

    def next_token(self) -> None:
        self._place += 1
        self._is_unseen = self._is_padding | ~AttentionPattern(self._window).allows(self._place - self._offsets)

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
        in_grid = lanes.index_select(0, self._grid[0]) if self._grid else lanes
        products = in_grid.reshape(prompts.shape[0], -1, prompts.shape[1]).bmm(prompts)
        products = products.view(-1, lanes.shape[1], prompts.shape[2])
        return products.index_select(0, self._grid[1]) if self._grid else products
