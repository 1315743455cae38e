"""Rows of ScreenSpot (Cheng et al. 2024) and ScreenSpot-Pro (Li et al. 2025), as rows for the `point` verifier."""

from dataclasses import replace

from mmrl.columns import Row
from mmrl.config.data import SourceConfig
from mmrl.data.readers.records import Record
from mmrl.errors import InputError
from mmrl.rewards.verifiers.labels import decoded, numbers_in

_KIND_KEYS = {"screenspot": "data_type", "screenspot_pro": "ui_type"}  # by layout: the key that says text or icon
_KEYS = ("instruction", "img_filename", "bbox")


def from_screenspot(record: Record, source: SourceConfig) -> Record | None:
    """The record with mmrl's keys added, if it is in either layout. Text and icons become two sources."""
    row, layout = Row(record.fields), str(source.layout)
    if layout == "auto" and not source.columns and all(key in row for key in _KEYS) and "answer" not in row:
        layout = next((name for name, key in _KIND_KEYS.items() if key in row), layout)
    if layout not in _KIND_KEYS:
        return None
    if (missing := [key for key in _KEYS if row.get(key) is None]) or len(numbers_in(decoded(row.get("bbox")))) != 4:
        raise InputError(f"the layout {layout} needs `{missing[0]}`." if missing else "`bbox` must be four numbers.")
    x, y, third, fourth = numbers_in(decoded(row.get("bbox")))
    corners = [x, y, x + third, y + fourth] if layout == "screenspot" else [x, y, third, fourth]
    own = {"prompt": row.get("instruction"), "images": [row.get("img_filename")], "answer": corners}
    return replace(record, fields={"verifier": "point", "source": row.get(_KIND_KEYS[layout]), **own, **record.fields})
