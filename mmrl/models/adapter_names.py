"""Matches a PEFT adapter's layer names to a model's, also if it was saved before transformers 4.52 renamed them."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key

from mmrl.errors import InputError, explaining

_PREFIX = "base_model.model."
_LORA_WEIGHT = re.compile(r"\.lora_\w+(?:\.weight|\.bias)?$")


def present_names(model: Any, file: Path) -> dict[str, str]:
    """Maps each weight's name in the adapter file to its name in `model`, which may be on the meta device."""
    with explaining(f"model.adapter: cannot read {file}", OSError, SafetensorError), safe_open(file, "pt") as opened:
        saved = [name.removeprefix(_PREFIX) for name in opened.keys()]  # noqa: SIM118
    renamings = _renamings(model)
    known = {name for name, _ in (*model.named_modules(), *model.named_parameters(remove_duplicate=False))}
    names = {
        name: name if _LORA_WEIGHT.sub("", name) in known else rename_source_key(name, renamings, [])[0]
        for name in saved
    }
    if unknown := [layer for layer in adapted_layers(names.values()) if layer not in known]:
        raise InputError(
            f"model.adapter: {len(unknown)} layers of {file.parent} do not match this model, such as {unknown[0]}. "
            "Set model.name to the model that the adapter was trained on."
        )
    return names


def key_mapping(model: Any, names: Mapping[str, str]) -> dict[str, str]:
    """PEFT's argument of that name, for the result of `present_names`.

    PEFT then applies transformers' renamings again. π0's add a prefix even where it is, so that is left to them.
    """
    renamings, mapping = _renamings(model), {}
    for old, new in names.items():
        rest = new.partition(".")[2]
        given = rest if rename_source_key(_PREFIX + rest, renamings, [])[0] == _PREFIX + new else new
        if given != old:
            mapping[f"^{re.escape(old)}$"] = given
    return mapping


def _renamings(model: Any) -> list[WeightRenaming]:
    return [rule for rule in get_model_conversion_mapping(model) if isinstance(rule, WeightRenaming)]


def adapted_layers(weights: Iterable[str]) -> list[str]:
    """The names of the layers that these LoRA weights adapt."""
    return sorted({_LORA_WEIGHT.sub("", name) for name in weights if _LORA_WEIGHT.search(name)})
