"""Verifiers for answers in words: a phrase, an option, or a list of items."""

import re
from collections.abc import Mapping
from typing import Any

from rapidfuzz.distance import Indel, Levenshtein

from mmrl.errors import suggest
from mmrl.grouping import grouped
from mmrl.rewards.parsing.commitment import answer_span
from mmrl.rewards.parsing.items import Items, read_items, split_items
from mmrl.rewards.parsing.letters import parse_option, read_option
from mmrl.rewards.parsing.phrases import normalise, read_phrase
from mmrl.rewards.parsing.yes_no import read_yes_no
from mmrl.rewards.verifiers.details import read_weights, with_details
from mmrl.rewards.verifiers.labels import accepted_texts, decoded, unusable

_THOUSANDS_SPACE = re.compile(r"(?<=\d)[\u00a0\u202f](?=\d{3}(?!\d))")  # the no-break space of a spreadsheet's 1 250
_ORDER_DETAILS = {"first": 1.0, "last": 1.0, "items": 1.0, "length": 1.0}  # and their usual weights
_VERDICTS = {"yes": True, "true": True, "是": True, "no": False, "false": False, "否": False}


def label_spans(verifier: str, answer: Any) -> dict[str, str]:
    """Each accepted label with its answer span. Labels are read as responses are, so each one matches itself."""
    spans = {label: answer_span(label) or "" for label in dict.fromkeys(accepted_texts(verifier, answer))}
    if not all(spans.values()):
        raise unusable(verifier, answer, "text that states one answer")
    return spans


def write_text(verifier: str, answer: Any) -> str:
    return next(iter(label_spans(verifier, answer)))


def match(response: str, answer: Any) -> float | None:
    """Whether the phrase that the response commits to is the label, or any label of a list, once normalised."""
    spans = label_spans("match", answer).values()
    labels = {normalise(_THOUSANDS_SPACE.sub(mark, span)) for span in spans for mark in (" ", "", ",")}
    if isinstance(answer, float | list | tuple):  # a table turns the whole number 7 into 7.0
        floats = [item for item in ([answer] if isinstance(answer, float) else answer) if isinstance(item, float)]
        labels |= {str(item).removesuffix(".0") for item in floats}
    span = answer_span(response)
    if span is not None and normalise(span) in labels:  # a label may itself be a sentence, or "not sure"
        return 1.0
    if verdicts := {_VERDICTS[label] for label in labels if label in _VERDICTS}:
        verdict = read_yes_no(response)
        if verdict is not None or labels <= _VERDICTS.keys():
            return None if verdict is None else float(verdict in verdicts)
    phrase = read_phrase(response)
    return None if phrase is None else float(not labels.isdisjoint(phrase))


def choice(response: str, answer: Any) -> float | None:
    """Whether the option that the response commits to is the label's. A label such as "C. blue" accepts "blue"."""
    label = write_choice(answer)
    if (letter := read_option(response)) is not None:
        return float(letter == label)
    words = answer.strip().partition(" ")[2].lstrip("- ")
    return 1.0 if words and normalise(words) in (read_phrase(response) or ()) else None


def write_choice(answer: Any) -> str:
    if not isinstance(answer, str) or (letter := parse_option(answer)) is None:
        raise unusable("choice", answer, "one option letter, such as 'B' or 'B. blue'")
    return letter


def same_set(response: str, answer: Any) -> float | None:
    """Whether the response lists every item of the label and no other, in any order."""
    label = _label_items("set", answer)
    return float(set(label) in map(set, said)) if (said := _lists(response, label)) else None


def same_order(
    response: str,
    answer: Any,
    *,
    progress: float | None = None,
    detail: float | None = None,
    weights: Mapping[str, float] | None = None,
) -> float | None:
    """Whether the response lists every item of the label and no other, in the label's order.

    In training, `detail` or `weights` gives RewardMap's part credit for its first and last item, the items that are
    in order, and its length.
    """
    label, named = _label_items("order", answer), read_weights(detail, weights)
    for name in (named or {}).keys() - _ORDER_DETAILS.keys():
        raise ValueError(f"The order verifier has no detail {name} to weigh. {suggest(name, _ORDER_DETAILS)}")
    if not (said := _lists(response, label)):
        return None
    if progress is None or named is None:
        return float(label in said)
    return with_details(label in said, _right_details(said[0], label, _ORDER_DETAILS | named), detail)


def _right_details(items: Items, label: Items, weights: Mapping[str, float]) -> float:
    """The weighted share of a list's details that are right."""
    right = {
        "first": items[0] == label[0],
        "last": items[-1] == label[-1],
        "items": Indel.normalized_similarity(items, label),  # F1 of the longest common subsequence
        "length": len(items) == len(label),
    }
    return sum(weight * right[name] for name, weight in weights.items()) / (sum(weights.values()) or 1)


def write_list(verifier: str, answer: Any) -> str:
    _label_items(verifier, answer)
    return ", ".join(accepted_texts(verifier, answer))


def _label_items(verifier: str, answer: Any) -> Items:
    if not (items := split_items(answer_span(", ".join(accepted_texts(verifier, answer))) or "")):
        raise unusable(verifier, answer, "a list of items, such as ['A', 'C']")
    return items


def _lists(response: str, label: Items) -> list[Items]:
    """The list that the response commits to. Its whole answer is tried too, since an item may read like a clause."""
    lists = read_items(response), split_items(answer_span(response) or "")
    return [_spaced(items, label) for items in lists if items]


def _spaced(items: Items, label: Items) -> Items:
    """Splits a single item further where it may be several: letters need no commas ("AC"), and words only spaces."""
    if len(items) == 1 and all(len(item) == 1 and item.isalpha() for item in label):
        return tuple(items[0].replace(" ", "").replace("-", ""))
    return tuple(items[0].split()) if len(items) == 1 and not any(" " in item for item in label) else items


def anls(response: str, answer: Any) -> float | None:
    """DocVQA's similarity to the nearest accepted label: 1 - edits / length, or 0 if that is below a half."""
    labels = [label if label.strip() == span else span for label, span in label_spans("anls", answer).items()]
    if (span := answer_span(response)) is None:
        return None
    said = " ".join(span.lower().split())
    # The benchmark measures the lengths before it trims and collapses whitespace.
    best = max(
        1 - Levenshtein.distance(said, " ".join(label.lower().split())) / max(len(label), len(span)) for label in labels
    )
    return best if best >= 0.5 else 0.0


_VQA_DROPPED = re.compile(r"[,?'\u2019]|\.(?!\d)")  # without its apostrophe, "don't" equals "dont"
_VQA_SPACED = re.compile(r"[-;/\[\]\"{}()=+\\_><@`!]")
_VQA_NUMBERS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten")
_VQA_WORDS = {"a": "", "an": "", "the": "", "none": "0"} | {word: str(n) for n, word in enumerate(_VQA_NUMBERS)}


def vqa(response: str, answer: Any) -> float | None:
    """VQA accuracy: min(1, agreeing annotators / 3), averaged over the ways of leaving one annotator out.

    Fewer than four answers are no panel of annotators, so any one of them gets full marks.
    """
    votes = _votes(answer)
    if (span := answer_span(response)) is None:
        return None
    agreeing, total = len(votes.get(_vqa_normalise(span), [])), sum(map(len, votes.values()))
    if total < 4:
        return float(agreeing > 0)
    return (agreeing * min(3, agreeing - 1) + (total - agreeing) * min(3, agreeing)) / (3 * total)


def write_vqa(answer: Any) -> str:
    """The commonest answer. It has the highest possible score, which is below 1 if fewer than four gave it."""
    return max(_votes(answer).values(), key=len)[0]


def _votes(answer: Any) -> dict[str, list[str]]:
    """The annotators' answers, by their normal form. VQAv2's own files hold each in an object."""
    value = decoded(answer)
    if isinstance(value, list) and value and all(isinstance(item, dict) and "answer" in item for item in value):
        answer = [item["answer"] for item in value]
    labels = accepted_texts("vqa", answer)
    forms = {label: _vqa_normalise(span) for label, span in label_spans("vqa", list(dict.fromkeys(labels))).items()}
    return grouped(labels, forms.__getitem__)


def _vqa_normalise(text: str) -> str:
    words = _VQA_SPACED.sub(" ", _VQA_DROPPED.sub("", text.lower())).split()
    return " ".join(filter(None, (_VQA_WORDS.get(word, word) for word in words))) or text.lower()
