"""The `json` verifier, for extraction from forms and receipts."""

import json
import re
from collections import Counter
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

from mmrl.rewards.parsing.documents import MAX_CHARACTERS, read_document, read_field, read_json
from mmrl.rewards.verifiers.details import read_weights, with_details
from mmrl.rewards.verifiers.labels import check_flags, decoded, remember_last, unusable
from mmrl.rewards.verifiers.spatial import best_matching

MAX_DEPTH = 16
MAX_VALUES = 2000
_TAG = re.compile(r"[<\u25c1](?=[/|a-z])|\[(?=/?(?:think|answer)\])", re.I)
_NESTED = {dict, list}


def json_fields(
    response: str,
    answer: Any,
    *,
    progress: float | None = None,
    day_first: bool | None = None,
    decimal_comma: bool = False,
    detail: float | None = None,
    weights: Mapping[str, float] | None = None,
) -> float | None:
    """F1 over the leaf fields of the response's one JSON document, each compared as text, a number or a date.

    Null, empty and absent fields are all alike: they neither gain nor cost, and a value in their place is invented.
    The order of a list and the letter case of a key do not matter. `day_first` says how to read 03/04/2024, and
    `decimal_comma` that 1.234 is above a thousand. In training, `detail` or `weights` gives RewardMap's reward, in
    whose F1 a leaf counts by the product of the weights of the keys above it.
    """
    check_flags(day_first=False if day_first is None else day_first, decimal_comma=decimal_comma)
    by_key = read_weights(detail, weights)
    label, wanted = _label(answer, day_first, decimal_comma)
    said = _Reader(day_first, decimal_comma)
    if (document := read_document(response)) is None:
        return None
    try:
        fields = said.read(document)
    except ValueError:
        return None
    total = wanted + said.leaves
    score = 2 * _agreeing(label, fields, {}) / total if total else 1.0
    if progress is None or by_key is None:
        return score
    weight = _weight(label, by_key) + _weight(fields, by_key)
    return with_details(score == 1, 2 * _agreeing(label, fields, by_key) / weight if weight else 0.0, detail)


def write_json(answer: Any) -> str:
    _label(answer, None, False)
    text = json.dumps(_plain(_document(answer)), ensure_ascii=False)
    if len(text) > MAX_CHARACTERS:
        raise unusable("json", answer, f"at most {MAX_CHARACTERS:,} characters")
    return _TAG.sub(lambda tag: f"\\u{ord(tag[0]):04x}", text)  # in a value, a tag would be read as layout


def label_keys(answer: Any) -> set[str]:
    """The label's keys at every depth, in lower case as `weights` names them."""

    def keys(value: Any) -> set[str]:
        if isinstance(value, dict):
            return set(value).union(*map(keys, value.values()))
        return set().union(*map(keys, value)) if isinstance(value, list) else set()

    return keys(_label(answer, None, False)[0])


class _Reader:
    """Turns a document into one whose leaves are equal if they mean the same, and counts those leaves."""

    def __init__(self, day_first: bool | None, decimal_comma: bool) -> None:
        self._day_first, self._decimal_comma = day_first, decimal_comma
        self._values = self.leaves = 0

    def read(self, value: Any, depth: int = 0) -> Any:
        if type(value) is str:
            value = read_field(value, self._day_first, self._decimal_comma)
        elif isinstance(value, (dict, list, tuple)):
            return self._read_container(value, depth + 1)
        elif value is not None and type(value) not in (int, float):
            return self.read(str(value) if isinstance(value, bool) else _plain(value), depth)
        if value is None or value == "" or value != value:
            return None
        self.leaves += 1
        return value

    def _read_container(self, value: dict[Any, Any] | list[Any] | tuple[Any, ...], depth: int) -> Any:
        self._values += len(value)
        if depth > MAX_DEPTH or self._values > MAX_VALUES:
            raise ValueError(f"at most {MAX_VALUES:,} values, nested at most {MAX_DEPTH} deep")
        if not isinstance(value, dict):
            return [self.read(item, depth) for item in value]
        fields = {str(key).strip().casefold(): self.read(field, depth) for key, field in value.items()}
        if len(fields) < len(value):
            raise ValueError("keys that differ in more than letter case")
        return fields


@remember_last
def _label(answer: Any, day_first: bool | None, decimal_comma: bool) -> tuple[Any, int]:
    """The label's fields, and the number of its leaves."""
    value, reader = _document(answer), _Reader(day_first, decimal_comma)
    try:
        return reader.read(value), reader.leaves
    except ValueError as error:
        raise unusable("json", answer, str(error)) from None


def _document(answer: Any) -> Any:
    value = decoded(answer)
    value = read_json(value) if isinstance(value, str) else value
    if not isinstance(value, dict | list | tuple):
        raise unusable("json", answer, "a JSON object or list")
    return value


def _plain(value: Any) -> Any:
    """The value in JSON's own types. Tables also hold dates and decimals, and NaN for a missing value."""
    if value is None or type(value) in (str, int, float, bool):
        return value if value == value else None
    if isinstance(value, Mapping):
        return {str(key): _plain(field) for key, field in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if hasattr(value, "tolist"):  # NumPy's arrays and scalars
        return _plain(value.tolist())
    return _plain(float(value)) if isinstance(value, float | Decimal) else str(value)


def _weight(value: Any, weights: Mapping[str, float]) -> float:
    """The summed weight of a document's leaves."""
    if isinstance(value, dict):
        return sum(weights.get(key, 1) * _weight(field, weights) for key, field in value.items())
    return sum(_weight(item, weights) for item in value) if isinstance(value, list) else value is not None


def _agreeing(truth: Any, said: Any, weights: Mapping[str, float]) -> float:
    """The summed weight of the leaves that agree, with the items of lists paired so as to make it largest."""
    if type(truth) is type(said) is dict:  # the commonest case, whose leaves need no call of their own
        total = 0.0
        for key, field in truth.items():
            if field is not None and (other := said.get(key)) is not None:
                is_nested = type(field) in _NESTED or type(other) in _NESTED
                total += weights.get(key, 1) * (_agreeing(field, other, weights) if is_nested else field == other)
        return total
    if isinstance(truth, list):
        items = said if isinstance(said, list) else [said]
        if not truth or not items:
            return 0
        if _NESTED.isdisjoint(map(type, truth + items)):
            return (Counter(item for item in truth if item is not None) & Counter(items)).total()
        return best_matching([[_agreeing(wanted, item, weights) for item in items] for wanted in truth])
    if isinstance(said, list):  # several values in the place of one are a hedge
        return _agreeing(truth, said[0], weights) if len(said) == 1 else 0
    return truth is not None and truth == said
