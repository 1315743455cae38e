"""Partial credit for open answers, after ARMed: shared words plus the similarity of sentence embeddings."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from mmrl.errors import InputError
from mmrl.rewards.parsing.commitment import answer_span
from mmrl.rewards.verifiers.labels import accepted_texts, unusable
from mmrl.rewards.verifiers.text import match

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
MAX_CHARACTERS = 2000  # of an answer span or a label
_MAX_TOKENS = 256

_WORD = re.compile(r"[\u3040-\u9fff]|-?\d+(?:\.\d+)?|[^\W\d_\u3040-\u9fff]+")  # Chinese and Japanese have no spaces
_CLAUSE_END = re.compile(r"[,;:]|\.(?!\d)|\b(?:but|with)\b|(?=\bwithout\b)")
_DENIAL = re.compile(
    r"\b(?:no|not|non|none|never|neither|nor|cannot|without|absent|absence|negative|unlikely|free of|ruled out)\b"
    r"|\b\w+n['\u2019]t\b"
)
_HEDGE = re.compile(r"\b(?:or|versus|vs|maybe|perhaps|possibly|might|unsure|not sure|cannot tell)\b|\?$")
_FILLERS = frozenset(re.findall(r"\w+", "a an the is are was were be it its this that there of in on and has have s"))
_OPPOSITES = re.findall(
    r"(\w+)/(\w+)",
    "left/right upper/lower top/bottom above/below front/back inside/outside anterior/posterior superior/inferior "
    "medial/lateral proximal/distal benign/malignant acute/chronic male/female man/woman open/closed up/down "
    "increase/decrease increased/decreased increasing/decreasing higher/lower high/low larger/smaller large/small "
    "more/less before/after day/night indoors/outdoors full/empty north/south east/west",
)
_NEGATING_PREFIXES = ("ab", "a", "un", "non", "in", "im", "ir", "dis")


@dataclass(frozen=True)
class _Phrase:
    text: str
    words: tuple[str, ...]  # without fillers
    affirmed: frozenset[str]
    denied: frozenset[str]


def semantic(
    responses: Sequence[str],
    answers: Sequence[Any],
    *,
    progress: float | None = None,
    model: str = ENCODER,
    text_weight: float = 0.5,
) -> list[float | None]:
    """A score in [0, 1] for each response, against its label or the best of its list of labels.

    `text_weight` goes to the F1 of shared words and the rest to cosine similarity. In training, similarities are
    stretched over this batch's own range: there is no memory of earlier ones, so a resumed run is exact.
    """
    _check_share(text_weight)
    if len(responses) != len(answers):
        raise ValueError(f"There are {len(responses)} responses and {len(answers)} answers. Give one answer for each.")
    scores: list[float | None] = []
    pairs: list[tuple[int, _Phrase, _Phrase]] = []  # those that only the encoder can decide
    for row, (response, answer) in enumerate(zip(responses, answers, strict=True)):
        score, open_pairs = _by_rule(response, answer)
        scores.append(score)
        pairs += [(row, said, label) for said, label in open_pairs]
    if not pairs:
        return scores
    similarities = _cosines([(said.text, label.text) for _, said, label in pairs], model)
    if progress is not None:  # an exact match tops the range, so that the best of the wrong answers does not
        similarities = stretch(similarities + [1.0] * (1.0 in scores))[: len(pairs)]
    for (row, said, label), similarity in zip(pairs, similarities, strict=True):
        blend = text_weight * _word_f1(said.words, label.words) + (1 - text_weight) * similarity
        # A list of k guesses scores at most 1/k, which is no more than guessing once.
        scores[row] = max(scores[row] or 0.0, blend * min(1.0, len(label.words) / len(said.words)))
    return scores


def similarities_of(pairs: Sequence[tuple[str, str]], model: str, text_weight: float) -> list[float]:
    """Word F1 and cosine similarity, blended, for texts of any length, each with its reference.

    A text that is longer than its reference is discounted, since the encoder reads only its start.
    """
    _check_share(text_weight)
    cosines = _cosines(pairs, model) if pairs and text_weight < 1 else [0.0] * len(pairs)
    words = ([_content(text.casefold()) for text in pair] for pair in pairs)
    return [
        text_weight * _word_f1(own, other) + (1 - text_weight) * cosine * min(1, len(other) / len(own)) if own else 0.0
        for (own, other), cosine in zip(words, cosines, strict=True)
    ]


def _check_share(text_weight: float) -> None:
    if not 0 <= text_weight <= 1:
        raise ValueError(f"text_weight is {text_weight}. Give a share from 0 to 1.")


def stretch(scores: Sequence[float]) -> list[float]:
    """Spread scores over [0, 1], since raw similarities bunch together. Equal scores stay as they are."""
    low, high = min(scores, default=0.0), max(scores, default=0.0)
    return list(scores) if high - low < 1e-6 else [(score - low) / (high - low) for score in scores]


def _by_rule(response: str, answer: Any) -> tuple[float | None, list[tuple[_Phrase, _Phrase]]]:
    """The score that needs no encoder, and the pairs of response and label that could raise it."""
    labels = _labels(answer)
    exact = match(response, answer)
    if exact == 1 or all(label.words in [("yes",), ("no",), ("true",), ("false",)] for label in labels):
        return exact, []
    said = _phrase(response)
    if said is None or (_HEDGE.search(said.text) and not any(_HEDGE.search(label.text) for label in labels)):
        return None, []
    return 0.0, [(said, label) for label in labels if not _contradicts(said, label)]


def _labels(answer: Any) -> list[_Phrase]:
    texts = accepted_texts("semantic", answer)
    labels = [phrase for text in texts if (phrase := _phrase(text))]
    if len(labels) < len(texts):
        raise unusable("semantic", answer, f"words, within {MAX_CHARACTERS} characters")
    return labels


def _phrase(text: str) -> _Phrase | None:
    span = answer_span(text)
    if span is None or len(span) > MAX_CHARACTERS:
        return None
    text = " ".join(unicodedata.normalize("NFKC", span).casefold().split()).rstrip(".")
    affirmed: set[str] = set()
    denied: set[str] = set()
    for clause in _CLAUSE_END.split(text):
        (denied if _DENIAL.search(clause) else affirmed).update(_content(_DENIAL.sub(" ", clause)))
    words = _content(text) or _WORD.findall(text)
    return _Phrase(text, tuple(words), frozenset(affirmed), frozenset(denied)) if words else None


def _content(text: str) -> list[str]:
    return [word for word in _WORD.findall(text) if word not in _FILLERS]


def _contradicts(said: _Phrase, label: _Phrase) -> bool:
    """Whether the phrases conflict, which embeddings miss: "no fracture", "abnormal", "left" for "right"."""
    only_said, only_label = said.affirmed - label.affirmed, label.affirmed - said.affirmed
    if any(only_said.intersection(pair) and only_label.intersection(pair) for pair in _OPPOSITES):
        return True
    if bool(said.affirmed) != bool(label.affirmed):
        return True
    for one, other in ((said, label), (label, said)):
        negated = {prefix + word for word in one.affirmed if len(word) > 3 for prefix in _NEGATING_PREFIXES}
        if (one.affirmed - one.denied) & (other.denied - other.affirmed) or (negated - one.affirmed) & other.affirmed:
            return True
    return False


def _word_f1(said: Sequence[str], label: Sequence[str]) -> float:
    return 2 * (Counter(said) & Counter(label)).total() / (len(said) + len(label))


def _cosines(pairs: Sequence[tuple[str, str]], model: str) -> list[float]:
    import torch

    tokenizer, encoder = _load(model)
    vectors = {}
    with torch.device("cpu"), torch.inference_mode(), torch.autocast("cpu", enabled=False):
        for text in {text for pair in pairs for text in pair}:  # one at a time, since padding changes the rounding
            tokens = tokenizer(text, truncation=True, max_length=_MAX_TOKENS, return_tensors="pt")
            vectors[text] = encoder(**tokens).last_hidden_state[0].mean(dim=0)
        return [float(torch.cosine_similarity(vectors[a], vectors[b], dim=0).clamp(0, 1)) for a, b in pairs]


@cache
def _load(model: str) -> tuple[Any, Any]:
    import torch
    from transformers import AutoModel, AutoTokenizer

    try:
        with torch.device("cpu"), torch.random.fork_rng(devices=[]):  # loading must not shift the run's random numbers
            encoder = AutoModel.from_pretrained(model, dtype=torch.float32, trust_remote_code=False, use_kernels=False)
            return AutoTokenizer.from_pretrained(model, trust_remote_code=False), encoder.eval()
    except (OSError, ValueError) as error:
        raise InputError(
            f"A semantic comparison cannot load {model}. Set its option `model` to a sentence encoder's name or "
            f"folder. The cause: {error}"
        ) from error
