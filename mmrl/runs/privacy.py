"""What may leave the machine in a report, through a logger or in an export: no secret, and no local path."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mmrl.local_paths import remember_folder, without_folders
from mmrl.redaction import map_texts, redact, remember_secrets
from mmrl.runs import files

_PRIVATE = ("options", "instances", "ray", "ray_options")  # they may hold addresses and passwords


def shareable_text(text: str) -> str:
    return without_folders(redact(text))


def shareable(key: str, value: Any) -> Any:
    """A setting's value as it may be shown. From then on, `shareable_text` knows its secrets and folders."""
    map_texts(lambda text: remember_folder(remember_secrets(text)), value)
    if value and (key.rpartition(".")[2] in _PRIVATE or key.startswith(("vllm.", "teacher.url"))):
        return "(not shown)"
    if isinstance(value, Mapping):
        return {inner: shareable(inner, item) for inner, item in value.items() if item not in (None, {})}
    if isinstance(value, list):
        return [shareable("", item) for item in value]
    return shareable_text(value) if isinstance(value, str) else value


def remove_local_paths(export: Path) -> None:
    """Rewrite an export's JSON settings, in which libraries note where they loaded a model or a vocabulary from."""
    for file in export.rglob("*.json"):
        # PEFT opens the base that its own settings name.
        if file.name.endswith(("config.json", "robot.json")) and file.name != "adapter_config.json":
            saved = files.read_json(file)
            if (kept := map_texts(_exported, saved)) != saved:
                files.write_text(file, json.dumps(kept, indent=2) + "\n")


def _exported(value: str) -> str:
    """A path or a URL, or a robot's reference task, which is JSON. A chat template must stay as it is."""
    is_template = "{{" in value or "{%" in value
    return value if is_template else shareable_text(remember_folder(value))
