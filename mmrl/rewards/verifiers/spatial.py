"""Verifiers for boxes and points, in pixels. A box with its corners the wrong way round has no area.

Where a label names the page that its box lies on, only a response that names the same page can match it.
"""

import json
import math
from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import combinations, product
from typing import Any

from mmrl.rewards.parsing.commitment import answer_span
from mmrl.rewards.parsing.shapes import Box, Item, centre, read_box, read_boxes, read_point
from mmrl.rewards.verifiers.labels import check_flags, decoded, numbers_in, remember_last, unusable
from mmrl.syntax.coordinates import BOX_KEYS, LABEL_KEYS, PAGE_KEYS, Frame, find_shapes, on_page, write_values

MAX_BOXES = 1000
MAX_GUESSES = 20
MOST_OUT_OF_REACH = 0.02  # of the boxes: a few specks among the labels are no reason for a finer frame
_A_BOX = "[x1, y1, x2, y2] in pixels, with x1 < x2 and y1 < y2 (corners, not a width and height)"


def iou(response: str, answer: Any, *, schedule: bool = False, progress: float | None = None) -> float | None:
    """The intersection over union of the response's one box with the label.

    With `schedule`, training rewards only an IoU that reaches V-Triune's rising threshold.
    """
    check_flags(schedule=schedule)
    label = box_label("iou", answer)
    if (said := read_box(response)) is None:
        return None
    value = box_iou(said.box, label.box) if label.is_on(said.page) else 0.0
    return 0.0 if schedule and progress is not None and value < _threshold(progress) else value


def detection(
    response: str, answer: Any, *, schedule: bool = False, salience: bool = False, progress: float | None = None
) -> float | None:
    """The summed IoU of the best one-to-one matching within classes, over the longer list's length.

    Two options change the reward in training. `schedule` is V-Triune's scoring, with its rising threshold.
    `salience` is GRiP's, which weighs each true box by its item's `salience`.
    """
    check_flags(schedule=schedule, salience=salience)
    if schedule and salience:
        raise ValueError("The options schedule and salience are two ways of scoring. Choose one.")
    truths = detection_label(answer)
    weights = _saliences(truths, answer) if salience else []
    if (said := read_boxes(response)) is None or len(said) > MAX_BOXES:
        return None
    if not said or not truths:
        return float(not said and not truths)
    overlaps = _overlaps(truths, said)
    if schedule and progress is not None:
        return _v_triune(overlaps, _threshold(progress))
    if salience and progress is not None:
        return _grip(overlaps, weights)
    return best_matching(overlaps) / max(len(truths), len(said))


def point(response: str, answer: Any, *, several: bool = False, progress: float | None = None) -> float | None:
    """Whether the response's one point is in the label's box, edges included. A box stands for its centre.

    With `several`, the response lists its guesses in order. Training then gives InfiGUI-G1's total, from -1 to 2,
    and outside training only the first guess counts.
    """
    check_flags(several=several)
    x1, y1, x2, y2 = (label := box_label("point", answer)).box
    guesses = _guesses(response) if several else [said for said in [read_point(response)] if said]
    points = [guess.box for guess in guesses]
    hits = [x1 <= x <= x2 and y1 <= y <= y2 and label.is_on(page) for (x, y), _, page, _ in guesses]
    if several and progress is not None:
        if not 0 < len(points) <= MAX_GUESSES or any(_collinear(*three) for three in combinations(points, 3)):
            return -1.0
        return 1 + (1 / math.sqrt(len(hits) * (hits.index(True) + 1)) if any(hits) else -1 / len(hits))
    return float(hits[0]) if points else None


# Geometry


def box_iou(a: Box, b: Box) -> float:
    ax1, ay1, ax2, ay2 = a
    bx1, by1, bx2, by2 = b
    if ax2 <= bx1 or bx2 <= ax1 or ay2 <= by1 or by2 <= ay1:
        return 0.0
    width, height = min(ax2, bx2) - max(ax1, bx1), min(ay2, by2) - max(ay1, by1)
    if width <= 0 or (shared := width * height) <= 0:
        return 0.0
    return shared / ((ax2 - ax1) * (ay2 - ay1) + (bx2 - bx1) * (by2 - by1) - shared)


def best_iou(frame: Frame, box: Sequence[float]) -> float:
    """The highest IoU with a box in pixels that can be written in the frame."""
    exact = frame.in_steps(box)
    nearest = product(*((math.floor(edge), math.ceil(edge)) for edge in exact))
    return max(box_iou((x1, y1, x2, y2), exact) for x1, y1, x2, y2 in nearest)


def best_matching(gains: list[list[float]]) -> float:
    """The largest total of pairs that share no row and no column."""
    bests = [(gain, row.index(gain)) for row in gains if (gain := max(row, default=0)) > 0]
    if len({column for _, column in bests}) == len(bests):  # no two rows want the same column
        return float(sum(gain for gain, _ in bests))

    from scipy.optimize import linear_sum_assignment  # slow to import, and most verifiers do without it

    rows, columns = linear_sum_assignment(gains, maximize=True)
    return float(sum(gains[row][column] for row, column in zip(rows.tolist(), columns.tolist(), strict=True)))


def _collinear(a: Box, b: Box, c: Box) -> bool:
    """Whether three points lie on a line, to within the two decimals at which a response is rewritten in pixels."""
    twice_area = abs((b[0] - a[0]) * (c[1] - a[1]) - (b[1] - a[1]) * (c[0] - a[0]))
    return twice_area <= 0.015 * max(math.dist(a, b), math.dist(b, c), math.dist(a, c))


# Matching several boxes


@lru_cache(maxsize=256)
def class_name(label: str | None) -> str | None:
    return None if label is None else " ".join(label.casefold().split())


def _overlaps(truths: list[Item], said: list[Item]) -> list[list[float]]:
    """IoU by [truth][prediction], and 0 between classes or pages. A true box with no class takes any."""
    rows = [[0.0] * len(said) for _ in truths]
    names = [class_name(item.label) for item in said]
    for row, truth in zip(rows, truths, strict=True):
        wanted = class_name(truth.label)
        for column, name in enumerate(names):
            if wanted in (None, name) and truth.is_on(said[column].page):
                row[column] = box_iou(said[column].box, truth.box)
    return rows


def _threshold(progress: float) -> float:
    return 0.85 if progress <= 0.1 else 0.95 if progress <= 0.25 else 0.99


def _v_triune(overlaps: list[list[float]], threshold: float) -> float:
    """V-Triune's detection score, in which each true box in turn takes the best prediction that is left."""
    left, total = list(range(len(overlaps[0]))), 0.0
    for row in overlaps:
        if left and row[best := max(left, key=row.__getitem__)] >= threshold:
            total += row[best]
            left.remove(best)
    return total / len(overlaps) * 0.6 ** abs(len(overlaps[0]) - len(overlaps))


def _grip(overlaps: list[list[float]], weights: list[float]) -> float:
    """GRiP's weighted recall. Surplus boxes dilute it, or covering the image in boxes would raise it."""
    found = sum(weight * max(row) for weight, row in zip(weights, overlaps, strict=True))
    return found and found / sum(weights) * min(1, len(overlaps) / len(overlaps[0]))


def _saliences(truths: list[Item], answer: Any) -> list[float]:
    weights = numbers_in([item.salience for item in truths])
    if truths and (not weights or min(weights) < 0):
        raise unusable("detection", answer, "a `salience` of 0 or more in every item, since that option is on")
    return list(weights)


# Responses


def _guesses(response: str) -> list[Item]:
    """The points that a response lists. A box beside a point only explains it, and `(1,2),(3,4)` is two points."""
    span = answer_span(response, verbatim=True) or ""
    points: list[Item] = []
    centres: list[Item] = []
    for shape in find_shapes(span):
        if not shape.is_box:
            points.append(Item(shape.values, page=shape.page))
        elif "),(" in span[shape.start : shape.end]:
            points += [Item(at, page=shape.page) for at in (shape.values[:2], shape.values[2:])]
        else:
            centres.append(Item(centre(shape.values), page=shape.page))
    return points or centres


# Labels


def box_label(verifier: str, answer: Any) -> Item:
    items = _items(answer)
    if items is None or len(items) != 1:
        raise unusable(verifier, answer, f"one box, {_A_BOX}")
    return items[0]


@remember_last
def detection_label(answer: Any) -> list[Item]:
    items = _items(answer)
    if items is None or len(items) > MAX_BOXES:
        raise unusable("detection", answer, f'a list of up to {MAX_BOXES} {{"label", "box"}}, each box {_A_BOX}')
    return items


def write_box(answer: Any) -> str:
    label = box_label("iou", answer)
    return on_page(write_values(label.box), label.page)


def write_point(answer: Any) -> str:
    """The label's centre as a response, in whole pixels where that is still inside."""
    box, _, page, _ = box_label("point", answer)
    middle = zip(centre(box), box[:2], box[2:], strict=True)
    return on_page(write_values([round(at) if low < round(at) < high else at for at, low, high in middle]), page)


def write_detections(answer: Any) -> str:
    return write_items(detection_label(answer))


def write_items(items: list[Item]) -> str:
    objects = []
    for box, label, page, _ in items:
        named = f'"label": {json.dumps(label, ensure_ascii=False)}, ' if label else ""
        named += "" if page is None else f'"page": {page}, '
        objects.append(f'{{{named}"box": {write_values(box)}}}')
    return f"[{', '.join(objects)}]"


def _items(answer: Any) -> list[Item] | None:
    value = decoded(answer)
    if len(box := numbers_in(value)) == 4:
        items = [Item(box)]
    elif isinstance(value, str):
        items = read_boxes(value) or [Item(())]
    else:
        items = [_item(item) for item in (value if isinstance(value, list | tuple) else [value])]
    usable = all(len(box) == 4 and box[0] < box[2] and box[1] < box[3] for box, *_ in items)
    return items if usable else None


def _item(value: Any) -> Item:
    if not isinstance(value, Mapping):
        return Item(_corners(value))
    fields = {str(key).lower(): field for key, field in value.items() if field is not None}
    fours = [field for field in fields.values() if len(numbers_in(decoded(field))) == 4]
    box = next((fields[key] for key in BOX_KEYS if key in fields), fours[0] if len(fours) == 1 else fields)
    label = next((str(fields[key]).strip() for key in LABEL_KEYS if key in fields), None)
    pages = numbers_in([fields[key] for key in PAGE_KEYS if key in fields])
    return Item(_corners(box), label or None, int(pages[0]) if pages else None, fields.get("salience"))


def _corners(value: Any) -> Box:
    if not isinstance(value, Mapping):
        return numbers_in(decoded(value))
    names = ("x1", "y1", "x2", "y2") if "x1" in value else ("xmin", "ymin", "xmax", "ymax")
    return numbers_in([value.get(name) for name in names])
