"""Remembers the rows that an export's run used. They stay on this machine, since an export may be published."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

from mmrl.caches import read_note, write_note
from mmrl.data.lineage import UsedRows

_KIND = "used_rows"


def remember_rows(used: UsedRows | None) -> dict[str, str]:
    """Returns what the export's manifest needs to find them by."""
    if used is None:
        return {}
    text = used.as_json()
    write_note(_KIND, digest := hashlib.sha256(text.encode()).hexdigest(), text)
    return {_KIND: digest}


def exported_rows(manifest: Mapping[str, Any]) -> UsedRows | None:
    return UsedRows.from_json(json.loads(text)) if (text := read_note(_KIND, manifest.get(_KIND, ""))) else None
