"""Reads single weights from a pretrained model's files, converted as `from_pretrained` would convert them."""

import json
import math
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key
from transformers.utils.hub import cached_file

from mmrl.errors import explaining


@dataclass
class _Source:
    """The saved tensors behind a weight. A converter may join several, as of experts, or split one."""

    target: str
    converter: Any
    patterns: dict[str, str | None] = field(default_factory=dict)  # by key in the files: the converter's for it


class StoredWeights:
    """The tensors of a checkpoint in safetensors files, under the names that the model gives them."""

    def __init__(self, model: Any, name: str) -> None:
        """Indexes the files. `model` is the checkpoint's, on the `meta` device, and gives each weight's dtype."""
        self._model, self._explaining = model, partial(explaining, f"model.name: cannot load {name}")
        self._files: dict[str, Path] = {}
        self._shapes: dict[str, list[int]] = {}
        for path in _weight_files(name):
            with safe_open(path, "pt", backend="pread") as file:
                shapes = {key: file.get_slice(key).get_shape() for key in file.keys()}  # noqa: SIM118 - it is no dict
            self._shapes |= shapes
            self._files |= dict.fromkeys(shapes, path)
        expected = model.state_dict()
        self._dtypes = {own: tensor.dtype for own, tensor in expected.items()}
        self._sources = {
            own: source
            for source in self._find_sources(expected)
            for own in self._convert(source, lambda key: torch.empty(self._shapes[key], device="meta"))
        }

    def __contains__(self, name: str) -> bool:
        return name in self._sources

    def read(self, name: str) -> Tensor:
        source = self._sources[name]
        return self._convert(source, lambda key: self._read(key).to(self._dtypes[source.target]))[name].contiguous()

    def first_values(self, name: str, count: int) -> Tensor:
        """A matrix's first `count` values. Unless it needs converting, the rest is not read."""
        if (source := self._sources[name]).converter is not None:
            return self.read(name).flatten()[:count].clone()
        key = next(iter(source.patterns))
        rows, *others = self._shapes[key]
        with safe_open(self._files[key], "pt") as file:
            first: Tensor = file.get_slice(key)[: min(rows, math.ceil(count / math.prod(others)))]
            return first.flatten()[:count].to(self._dtypes[name], copy=True)

    def _read(self, key: str) -> Tensor:
        """Reads one tensor without mapping the file, or all that was ever read from it would stay resident."""
        with self._explaining(OSError, SafetensorError), safe_open(self._files[key], "pt", backend="pread") as file:
            tensor: Tensor = file.get_tensor(key)
        return tensor

    def _find_sources(self, expected: dict[str, Tensor]) -> list[_Source]:
        rules, prefix = get_model_conversion_mapping(self._model), self._model.base_model_prefix
        renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
        sources: dict[str, _Source] = {}
        for key in sorted(self._files, key=dot_natural_key):  # experts are stacked in this order
            target, pattern = rename_source_key(key, renamings, converters, prefix, expected)
            if target not in expected and key in expected:
                target, pattern = key, None
            if target in expected:
                converter = None if pattern is None else by_pattern[pattern]
                sources.setdefault(target, _Source(target, converter)).patterns[key] = pattern
        return list(sources.values())

    def _convert(self, source: _Source, read: Callable[[str], Tensor]) -> dict[str, Tensor]:
        if source.converter is None:
            return {source.target: read(next(iter(source.patterns)))}
        converter = deepcopy(source.converter)
        for key, pattern in source.patterns.items():
            converter.add_tensor(source.target, key, pattern, partial(read, key))
        made = converter.convert(source.target, model=self._model, config=self._model.config)
        return {name: value[0] if isinstance(value, list) else value for name, value in made.items()}


def _weight_files(name: str) -> list[Path]:
    """The checkpoint's safetensors files. There are none if it is in another format."""
    find = partial(cached_file, name, _raise_exceptions_for_missing_entries=False)
    if single := find("model.safetensors"):
        return [Path(single)]
    if index := find("model.safetensors.index.json"):
        return [
            Path(index).parent / own for own in sorted({*json.loads(Path(index).read_bytes())["weight_map"].values()})
        ]
    return []
