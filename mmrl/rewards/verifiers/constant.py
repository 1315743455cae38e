"""Candidate constant responses for each verifier. The best of them is the input-blind baseline."""

import json
from collections import Counter
from collections.abc import Callable, Sequence
from statistics import mode
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mmrl.rewards.parsing.shapes import Item
from mmrl.rewards.verifiers.json_fields import write_json
from mmrl.rewards.verifiers.spatial import box_label, class_name, detection_label, write_items
from mmrl.rewards.verifiers.temporal import interval_label
from mmrl.syntax.coordinates import on_page, write_values

Array = NDArray[np.float64]

_SIZES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)  # how many boxes or fields a guess holds


def commonest(write: Callable[[Any], str], answers: Sequence[Any], count: int = 10) -> list[str]:
    return [response for response, _ in Counter(map(write, answers)).most_common(count)]


def boxes(answers: Sequence[Any]) -> list[str]:
    labels, page = _on_commonest_page([box_label("iou", answer) for answer in _sample(answers)])
    return _written(_central(labels), page)


def intervals(answers: Sequence[Any]) -> list[str]:
    return _written(_central([interval_label(answer) for answer in _sample(answers)]))


def points(answers: Sequence[Any]) -> list[str]:
    """Candidate points: the mean and median centre, and the middle of the area that most boxes share."""
    targets, page = _on_commonest_page([box_label("point", answer) for answer in _sample(answers)])
    if not len(labels := np.array(targets)):
        return []
    centres = (labels[:, :2] + labels[:, 2:]) / 2
    # That area's corner lies on some box's left edge and some box's top edge. These are [edge, box].
    across, down = ((labels[:, i] <= labels[:, [i]]) & (labels[:, [i]] <= labels[:, i + 2]) for i in (0, 1))
    left, top = divmod(int((across.astype(float) @ down.T).argmax()), len(labels))
    hit = labels[across[left] & down[top]]
    return _written([centres.mean(0), np.median(centres, 0), (hit[:, :2].max(0) + hit[:, 2:].min(0)) / 2], page)


def detections(answers: Sequence[Any]) -> list[str]:
    """Candidate lists: none, the commonest class's central boxes, and the labels' own boxes that cover most."""
    labels = [label for answer in _sample(answers, 200) if (label := detection_label(answer))]
    if not labels:
        return ["[]"]
    items = [item for label in labels for item in label]
    name = Counter(item.label for item in items).most_common(1)[0][0]
    named, page = _on_commonest_page([item for item in items if item.label == name])
    central = _central(_sample(named))
    cover = _greedy_cover(_sample(labels, 4000 * len(labels) // len(items)), _sample(items))  # about 4,000 boxes
    lists = [[], *([Item(tuple(box.round(2)), name, page)] for box in central), *(cover[:size] for size in _SIZES)]
    return list(dict.fromkeys(map(write_items, lists)))


def documents(answers: Sequence[Any]) -> list[str]:
    """Candidate JSON: the commonest labels, and objects of the fields that vary least, at their commonest values."""
    labels = [json.loads(write_json(answer)) for answer in _sample(answers)]
    objects = [label for label in labels if isinstance(label, dict)]
    counts = Counter((key, json.dumps(value)) for own in objects for key, value in own.items() if value is not None)
    usual: dict[str, Any] = {}
    for (key, value), _ in counts.most_common():
        usual.setdefault(key, json.loads(value))
    parts = [json.dumps(dict(list(usual.items())[:size]), ensure_ascii=False) for size in (0, *_SIZES)]
    return list(dict.fromkeys([*commonest(write_json, labels, 5), *parts]))


def _sample(values: Sequence[Any], count: int = 500) -> list[Any]:
    """An evenly spaced sample, which bounds the searches' time whatever the number of rows."""
    count = min(count, len(values))
    return [values[index * len(values) // count] for index in range(count)]


def _on_commonest_page(items: Sequence[Item]) -> tuple[list[tuple[float, ...]], int | None]:
    """The boxes that a guess on that page could match, and the page."""
    page = mode([item.page for item in items if item.page is not None] or [None])
    return [item.box for item in items if item.is_on(page)], page


def _written(guesses: Sequence[Array], page: int | None = None) -> list[str]:
    return list(dict.fromkeys(on_page(write_values(guess.round(2).tolist()), page) for guess in guesses))


def _ious(first: Array, second: Array) -> Array:
    """IoUs [n, m] of n and m boxes or intervals, each its low corner and then its high one."""
    (low, high), (other_low, other_high) = np.split(first[:, None], 2, -1), np.split(second[None], 2, -1)
    shared = (np.minimum(high, other_high) - np.maximum(low, other_low)).clip(0).prod(-1)
    return np.asarray(shared / ((high - low).clip(0).prod(-1) + (other_high - other_low).prod(-1) - shared))


def _central(extents: list[tuple[float, ...]]) -> list[Array]:
    """The mean, the median, the label that overlaps the others most, and where a search from each of them ends."""
    from scipy.optimize import minimize

    if not len(labels := np.array(extents)):
        return []
    starts = [labels.mean(0), np.median(labels, 0), labels[_ious(labels, labels).mean(1).argmax()]]
    searches = [minimize(lambda at: -_ious(at[None], labels).mean(), start, method="Nelder-Mead") for start in starts]
    return [*starts, *(search.x for search in searches)]


def _greedy_cover(labels: list[list[Item]], candidates: list[Item]) -> list[Item]:
    """Candidates in the order of what each adds, given that a true box is matched only once."""
    corners = np.array([item.box for item in candidates])
    names = np.array([f"{item.page} {class_name(item.label)!r}" for item in candidates])
    gains = []  # for each image: [candidate, true box]
    for label in labels:
        wanted = np.array([f"{item.page} {class_name(item.label)!r}" for item in label])
        gains.append(_ious(corners, np.array([item.box for item in label])) * (names[:, None] == wanted) / len(label))
    chosen = []
    for _ in range(_SIZES[-1]):
        best = int(np.sum([gain.max(1) for gain in gains], 0).argmax())
        chosen.append(candidates[best])
        for gain in gains:
            if gain[best].any():
                gain[:, gain[best].argmax()] = 0
    return chosen
