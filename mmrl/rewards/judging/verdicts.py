"""The tokens on which a local judge is scored, and a reward model is trained."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from itertools import takewhile

from mmrl.types import Action, Context

YES, NO = "Yes", "No"


def first_difference(verdicts: Sequence[Action]) -> list[Action]:
    """The verdicts up to the token that tells them apart, so that a long word is no less likely than a short one."""
    lengths = range(1, max(len(verdict.tokens) for verdict in verdicts) + 1)
    length = next(n for n in lengths if len({verdict.tokens[:n] for verdict in verdicts}) == len(verdicts))
    return [replace(verdict, tokens=verdict.tokens[:length]) for verdict in verdicts]


def with_shared_prefix(contexts: Sequence[Context]) -> list[Context]:
    """The contexts as extensions of what they all begin with, such as the images and the question, computed once."""
    columns = zip(*(_keyed(context)[:-1] for context in contexts), strict=False)
    length, first = sum(1 for _ in takewhile(lambda column: len(set(column)) == 1, columns)), contexts[0]
    prefix = Context((), first.tokens[:length], tuple(media for media in first.media if media.slots[-1] < length))
    return [replace(context, earlier=prefix) for context in contexts]


def _keyed(context: Context) -> list[Hashable]:
    keys = {media.slots[0]: (media.key, media.times) for media in context.media}
    return [keys.get(place, token) for place, token in enumerate(context.tokens)]
