"""Verifiers for answers that are several items: all of them in any order, or all of them in order."""

from typing import Any

from mmrl.rewards.parsing.commitment import answer_span
from mmrl.rewards.parsing.items import read_items, split_items
from mmrl.rewards.verifiers.labels import accepted_texts, unusable


def same_set(response: str, answer: Any) -> float | None:
    """Whether the response lists every item of the label and no other, in any order."""
    label, said = _label("set", answer), _lists(response)
    return float(any(set(_spaced(items, label)) == set(label) for items in said)) if said else None


def same_order(response: str, answer: Any) -> float | None:
    """Whether the response lists every item of the label and no other, in the label's order."""
    label, said = _label("order", answer), _lists(response)
    return float(any(_spaced(items, label) == label for items in said)) if said else None


def write_list(verifier: str, answer: Any) -> str:
    _label(verifier, answer)
    return ", ".join(accepted_texts(verifier, answer))


def _label(verifier: str, answer: Any) -> tuple[str, ...]:
    if not (items := split_items(answer_span(", ".join(accepted_texts(verifier, answer))) or "")):
        raise unusable(verifier, answer, "a list of items, such as ['A', 'C']")
    return items


def _lists(response: str) -> list[tuple[str, ...]]:
    """The list that the response commits to. Its whole answer is tried too, since an item may read like a clause."""
    return [items for items in (read_items(response), split_items(answer_span(response) or "")) if items]


def _spaced(items: tuple[str, ...], label: tuple[str, ...]) -> tuple[str, ...]:
    """Splits a single item further where it may be several: letters need no commas ("AC"), and words only spaces."""
    if len(items) == 1 and all(len(item) == 1 and item.isalpha() for item in label):
        return tuple(items[0].replace(" ", "").replace("-", ""))
    return tuple(items[0].split()) if len(items) == 1 and not any(" " in item for item in label) else items
