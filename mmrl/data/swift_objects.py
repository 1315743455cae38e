"""Converts ms-swift's `<ref-object>` and `<bbox>` placeholders to markup and labels in pixels of the first image."""

import re
from collections.abc import Mapping
from typing import Any

from mmrl.data.slots import Message
from mmrl.errors import InputError
from mmrl.modalities.image import image_size
from mmrl.types import Image
from mmrl.values import as_text, listed, plain, structured

_REF, _BOX = "<ref-object>", "<bbox>"
_PLACEHOLDER = re.compile(f"{_REF}|{_BOX}")


def fill_objects(objects: Any, turns: list[Message], reply: Any, images: list[Image]) -> tuple[Any, Any, str | None]:
    """Fills the turns' placeholders in. Returns the filled reply, and the label and verifier that its boxes make."""
    objects = structured(objects)
    texts = [*(turn.text for turn in turns), reply if isinstance(reply, str) else ""]
    if not isinstance(objects, Mapping) or not ("ref" in objects or any(map(_PLACEHOLDER.search, texts))):
        return reply, None, None  # other data sets have an `objects` column too, with other conventions
    refs, boxes = [as_text(ref) for ref in listed(objects.get("ref"))], _boxes(objects, images)
    for placeholder, values in ((_REF, refs), (_BOX, boxes)):
        wanted = sum(text.count(placeholder) for text in texts)
        if wanted > len(values) or (wanted < len(values) and reply is not None):
            raise InputError(
                f"the messages have {wanted} {placeholder} for {len(values)} in `objects`. Make them equal."
            )
    asked = {placeholder: sum(text.count(placeholder) for text in texts[:-1]) for placeholder in (_REF, _BOX)}
    subject = refs[asked[_REF] - 1] if _REF in texts[-2] else None
    label = _label(subject, refs[asked[_REF] :], boxes[asked[_BOX] :], texts[-1])
    fillings = {_REF: iter(refs), _BOX: map(_markup, boxes)}
    *filled, last = [_PLACEHOLDER.sub(lambda found: next(fillings[found[0]]), text) for text in texts]
    for turn, text in zip(turns, filled, strict=True):
        turn.text = text
    return last or reply, *label


def _boxes(objects: Mapping[str, Any], images: list[Image]) -> list[list[float]]:
    boxes = [listed(box) for box in listed(plain(objects.get("bbox")))]
    for box in boxes:
        if len(box) not in (2, 4) or not all(isinstance(value, int | float) for value in box):
            raise InputError(f"`objects.bbox` must list boxes [x1, y1, x2, y2] or points [x, y], not {box!r:.60}.")
    if boxes and not images:
        raise InputError("`objects` has boxes, but the row has no image. Give `images`.")
    if any(listed(objects.get("image_id"))):
        raise InputError("`objects.image_id` puts a box on a later image. Boxes can only be on the first.")
    kind = objects.get("bbox_type") or "real"
    if kind not in ("real", "norm1"):
        raise InputError(f"`objects.bbox_type` is {kind!r:.40}. Give real or norm1.")
    size = image_size(images[0].source) if boxes and kind == "norm1" else (1, 1)
    return [[_tidy(value * size[index % 2]) for index, value in enumerate(box)] for box in boxes]


def _label(subject: str | None, refs: list[str], boxes: list[list[float]], reply: str) -> tuple[Any, str | None]:
    if not boxes:
        return None, None
    if len(boxes) == 1 and (subject is not None or not refs):
        return boxes[0], "iou" if len(boxes[0]) == 4 else "point"
    if len(refs) == len(boxes):
        names: list[str | None] = [*refs]
    elif refs and not reply:
        if len(refs) > 1:
            raise InputError(f"`objects` has {len(refs)} names for {len(boxes)} boxes. Give one name a box.")
        names = [refs[0]] * len(boxes)
    else:  # each box belongs to the last name before it
        names, waiting = [], iter(refs)
        for placeholder in _PLACEHOLDER.findall(reply) or [_BOX] * len(boxes):
            if placeholder == _REF:
                subject = next(waiting)
            else:
                names.append(subject)
    labelled = zip(names, boxes, strict=True)
    return [{"box": box} if name is None else {"label": name, "box": box} for name, box in labelled], "detection"


def _markup(box: list[float]) -> str:
    return f"<box>{box}</box>" if len(box) == 4 else f"<point>{box}</point>"


def _tidy(value: float) -> float:
    value = round(value, 2)
    return int(value) if value == int(value) else value
