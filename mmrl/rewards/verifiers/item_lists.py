"""Tells a list of accepted spellings of one answer from a list that is itself the answer."""

import re
from collections.abc import Sequence
from itertools import combinations, product

from rapidfuzz.distance import Levenshtein

from mmrl.rewards.parsing.numerals import read_number

_COMPARED = 12  # items of one list
_LISTS_COMPARED = 200


def are_alike(items: Sequence[str]) -> bool:
    """Whether at least half of the items spell the same thing as another."""
    items = items[:_COMPARED]
    pairs = (pair for pair in combinations(range(len(items)), 2) if _same_thing(items[pair[0]], items[pair[1]]))
    return 2 * len({index for pair in pairs for index in pair}) > len(items)


def are_values(items: Sequence[str]) -> bool:
    """Whether all are option letters, or all are numbers. Those that differ cannot be spellings of one answer."""
    return any(all(re.fullmatch(form, item) for item in items) for form in (r"\(?[A-Ja-j]\)?", r"-?[\d.:]++"))


def are_recombined(lists: Sequence[Sequence[str]]) -> bool:
    """Whether most lists share an item with one that neither holds them nor lies within them.

    Tags and steps do. The spellings of one thing stay with each other.
    """
    sets = list(dict.fromkeys(frozenset(map(str.casefold, items)) for items in lists))[:_LISTS_COMPARED]
    mixed = {a for a, b in product(sets, sets) if a & b and not (a <= b or b <= a)}
    return len(mixed) > max(2, len(sets) / 2)


def _same_thing(first: str, second: str) -> bool:
    (a, b), numbers = sorted((_words(first), _words(second)), key=len), (read_number(first), read_number(second))
    if numbers[0] is not None and numbers[1] is not None:
        return numbers[0] == numbers[1]
    joined = "".join(a), "".join(b)
    if min(map(len, joined)) < 2:
        return joined[0] == joined[1]
    is_abbreviation = joined[0] == "".join(word[0] for word in b)
    return is_abbreviation or set(a) <= set(b) or Levenshtein.normalized_similarity(*joined) >= 0.75


def _words(text: str) -> list[str]:
    return re.findall(r"\w+", text[:200].casefold())
