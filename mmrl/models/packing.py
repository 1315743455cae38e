"""Packs sequences into one row, in which a prefix that several share appears once.

A group of answers to a question is its prompt and then each answer. An episode that only appends to its context is
one sequence, and episodes that took the same first steps share those too. So the row is a tree, written block by block.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import takewhile
from typing import NamedTuple

from mmrl.types import Context, Media

Tokens = tuple[int, ...]
# What different prompts go on with, such as tools or an image, is shared if it is this much of the longest.
# Less would not make up for the slower attention of the rest.
_WORTH_SHARING = 0.25


@dataclass(frozen=True)
class TokenSequence:
    """A context, and the tokens that follow it."""

    context: Context
    answer: Tokens = ()

    @cached_property
    def tokens(self) -> Tokens:
        return self.context.tokens + self.answer

    @cached_property
    def keyed(self) -> list[Hashable]:
        """The tokens, with each image's first replaced by its key, so that different images compare unequal."""
        keyed: list[Hashable] = list(self.tokens)
        for media in self.context.media:
            keyed[media.slots[0]] = media.key, media.times
        return keyed


def covering_sequences(seqs: Sequence[TokenSequence]) -> dict[TokenSequence, TokenSequence]:
    """Maps each sequence that is a prefix of a later step of its episode to that step's sequence."""
    later: dict[Context | None, dict[Context, TokenSequence]] = {}
    for seq in seqs:
        for context in seq.context.lineage[1:]:
            later.setdefault(context.earlier, {})[context] = seq
    return {
        seq: cover
        for seq in seqs
        for context, cover in later.get(seq.context, {}).items()
        if context.tokens[len(seq.context.tokens) : len(seq.tokens)] == seq.answer
        and len(context.tokens) > len(seq.tokens)
    }


class Segment(NamedTuple):
    """The tokens `start:end` of a sequence, which lie together in the packed row."""

    seq: TokenSequence
    start: int
    end: int

    @property
    def length(self) -> int:
        return self.end - self.start

    @property
    def media(self) -> list[Media]:
        return [media for media in self.seq.context.media if self.start <= media.slots[0] < self.end]

    def image_numbers(self) -> list[int]:
        """For each token, 0 if it is text, and else a number that only its unbroken run of image tokens has."""
        numbers = [0] * self.length
        for place in (slot - self.start for media in self.media for slot in media.slots):
            numbers[place] = (place and numbers[place - 1]) or place + 1
        return numbers


class Block(NamedTuple):
    """Sibling segments: they follow the same prefix, and do not attend to each other."""

    segments: Sequence[Segment]
    parent: tuple[int, int] | None = None  # the block, and the segment in it, that they follow


@dataclass
class PrefixTree:
    """The layout of a packed row: a tree of blocks, and where each sequence's tokens lie in it."""

    blocks: list[Block] = field(default_factory=list)
    places: dict[TokenSequence, list[int]] = field(default_factory=dict)  # each one's tokens' indices in the row
    ends: dict[TokenSequence, tuple[int, int]] = field(default_factory=dict)  # each one's last block and segment
    length: int = 0

    @classmethod
    def of(cls, seqs: Sequence[TokenSequence], with_ends: bool = False) -> "PrefixTree":
        """Packs the sequences. Unless `with_ends`, one may end inside a later step's segment."""
        tree, covered = cls(), {} if with_ends else covering_sequences(seqs)
        own = [seq for seq in dict.fromkeys(seqs) if seq not in covered]
        for bundle in _bundles(own, 0):
            tree._add([bundle], [], None)
        for seq in sorted(covered, key=lambda seq: -len(seq.tokens)):  # a cover may itself be covered
            tree.places[seq] = tree.places[covered[seq]][: len(seq.tokens)]
        return tree

    @property
    def segments(self) -> list[Segment]:
        return [segment for block in self.blocks for segment in block.segments]

    def _add(
        self, bundles: Sequence[Sequence[TokenSequence]], before: list[int], parent: tuple[int, int] | None
    ) -> None:
        """Adds a block of each bundle's next common tokens, and then the blocks that follow it."""
        block, start = len(self.blocks), len(before)
        segments = [Segment(bundle[0], start, _common_length(bundle, start)) for bundle in bundles]
        self.blocks.append(Block(segments, parent))
        paths = []
        for segment in segments:
            paths.append([*before, *range(self.length, self.length + segment.length)])
            self.length += segment.length
        for number, (bundle, path) in enumerate(zip(bundles, paths, strict=True)):
            ending = [seq for seq in bundle if len(seq.tokens) == len(path)]
            self.places |= dict.fromkeys(ending, path)
            self.ends |= dict.fromkeys(ending, (block, number))
            if longer := [seq for seq in bundle if len(seq.tokens) > len(path)]:
                self._add(_bundles(longer, len(path)), path, (block, number))


def _bundles(seqs: Sequence[TokenSequence], start: int) -> list[list[TokenSequence]]:
    """Groups sequences by their next context, and joins neighbours whose prompts go on alike.

    Answers never branch, so blocks are about as few as contexts.
    """
    bundles: dict[Context | TokenSequence, list[TokenSequence]] = {}
    for seq in seqs:
        ahead = (context for context in seq.context.lineage if len(context.tokens) > start)
        bundles.setdefault(next(ahead, None) or seq, []).append(seq)
    joined: list[list[TokenSequence]] = []
    for bundle in bundles.values():
        if joined and _is_worth_sharing([*joined[-1], *bundle], start):
            joined[-1] += bundle
        else:
            joined.append(bundle)
    return joined


def _is_worth_sharing(seqs: Sequence[TokenSequence], start: int) -> bool:
    """Whether the first prompts of these sequences go on alike for long enough."""
    prompts = {seq.context.lineage[0]: seq for seq in seqs}
    left = [len(prompt.tokens) - start for prompt in prompts]
    if len(left) < 2 or min(left) <= 0:
        return False
    return _common_length(seqs, start) - start >= _WORTH_SHARING * max(left)


def _common_length(seqs: Sequence[TokenSequence], start: int) -> int:
    if len(seqs) == 1:
        return len(seqs[0].tokens)
    if len({seq.context for seq in seqs}) == 1:
        start = max(start, len(seqs[0].context.tokens))
    return start + matching_length(*(seq.keyed[start:] for seq in seqs))


def matching_length(*rows: Sequence[Hashable]) -> int:
    """How many tokens all the rows begin with."""
    return sum(1 for _ in takewhile(lambda column: len(set(column)) == 1, zip(*rows, strict=False)))
