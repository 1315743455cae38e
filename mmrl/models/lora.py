"""Decides which of a model's weights are trained, gives it LoRA layers, and saves them."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import peft
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer

from mmrl.config.schema import ModelConfig
from mmrl.errors import InputError
from mmrl.models.families import Family
from mmrl.seeds import derive_seed

ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors")
_SHARED = ("shared_expert", "shared_experts")  # dense MLPs, which every token meets


def modules_by_part(family: Family) -> Iterator[tuple[str, str, nn.Module]]:
    """(part, name, module) for all of the model that is used. The output layer counts as `language`."""
    roots = {"tower": [family.tower], "connector": family.connectors, "expert": family.expert}  # the later wins
    parts = {module: part for part, own in roots.items() for root in own for module in root.modules()}
    unused = {module for root in family.unused for module in root.modules()}
    for name, module in family.model.named_modules():
        if module not in unused:
            yield parts.get(module, "language"), name, module


def routed_modules(model: nn.Module) -> Iterator[nn.Module]:
    """Routers, gates and the experts that they choose among. Training a router changes which experts a token meets."""
    for block in (module for module in model.modules() if hasattr(module, "experts")):
        is_layer = isinstance(block, GradientCheckpointingLayer)  # then it also holds attention
        for name, child in block.named_children():
            if name in ("experts", "router") or not (is_layer or name in _SHARED):
                yield from child.modules()


def make_trainable(family: Family, config: ModelConfig, seed: int) -> Any:
    tunings, modules, targets = _tunings(family, config), list(modules_by_part(family)), lora_targets(family, config)
    lora = None
    if targets:
        settings = peft.LoraConfig(
            r=config.lora_rank,
            lora_alpha=config.lora_alpha,
            target_modules=[*targets],
            use_rslora=config.lora_variant == "rslora",
            use_dora=config.lora_variant == "dora",
        )
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(derive_seed(seed, "lora"))
            lora = peft.get_peft_model(family.model, settings)
        _start_magnitudes(family.model)
    for part, _, module in modules:
        if tunings[part] == "full":
            for parameter in module.parameters(recurse=False):
                parameter.requires_grad_(True)
    return lora


def _tunings(family: Family, config: ModelConfig) -> dict[str, str]:
    tunings: dict[str, str] = {"language": config.language, "connector": config.connector, "tower": config.tower}
    for part, modules in (("connector", family.connectors), ("tower", [family.tower])):
        if tunings[part] != "frozen" and not any(True for module in modules for _ in module.parameters()):
            raise InputError(f"model.{part}: this model has no {part} to train. Set it to frozen.")
    return tunings | ({"expert": config.expert} if family.expert else {})


def lora_targets(family: Family, config: ModelConfig) -> dict[str, str]:
    """Maps the name of each layer that gets LoRA to its part: language, tower, connector or expert."""
    parts, chosen = [part for part, own in _tunings(family, config).items() if own == "lora"], config.lora_targets
    left_out = {family.model.get_output_embeddings(), *(() if chosen else routed_modules(family.model))}
    linear = {
        name: part
        for part, name, module in modules_by_part(family)
        if part in parts and isinstance(module, nn.Linear) and module not in left_out
    }
    for part in parts:
        if part not in linear.values():
            raise InputError(f"model.{part}: this model has no linear layer there for LoRA. Set it to full.")
    if chosen is None or not parts:
        return linear
    patterns = {chosen: chosen} if isinstance(chosen, str) else {end: rf"(.*\.)?{re.escape(end)}" for end in chosen}
    matches = {own: [name for name in linear if re.fullmatch(pattern, name)] for own, pattern in patterns.items()}
    for own in (own for own, names in matches.items() if not names):
        ends = sorted({name.rpartition(".")[2] for name in linear})
        raise InputError(
            f"model.lora_targets: {own} matches no linear layer of the parts that are set to lora. Give a list from "
            f"[{', '.join(ends)}], or a regular expression for whole names such as {next(iter(linear))}."
        )
    targets = {name: part for name, part in linear.items() if any(name in names for names in matches.values())}
    for part in (part for part in parts if part not in targets.values()):
        example = next(name for name in linear if linear[name] == part)
        raise InputError(f"model.{part} is lora, but model.lora_targets matches none of its layers, such as {example}.")
    return targets


@torch.no_grad()
def _start_magnitudes(model: nn.Module) -> None:
    """Sets DoRA's magnitudes in float32. PEFT rounds them, so training would not start from the model itself."""
    for layer in model.modules():
        if isinstance(layer, peft.tuners.lora.Linear) and layer.lora_magnitude_vector:
            lengths = torch.linalg.vector_norm(layer.base_layer.weight, dim=1, dtype=torch.float32)
            layer.lora_magnitude_vector["default"].weight.data = lengths


def lora_layers(model: nn.Module) -> dict[str, peft.tuners.lora.LoraLayer]:
    return {name: module for name, module in model.named_modules() if isinstance(module, peft.tuners.lora.LoraLayer)}


def vision_lora_layers(family: Family) -> dict[str, peft.tuners.lora.LoraLayer]:
    """The LoRA layers of the tower and the connector, by name."""
    return {
        name: module
        for part, name, module in modules_by_part(family)
        if part in ("tower", "connector") and isinstance(module, peft.tuners.lora.LoraLayer)
    }


def save_adapter(lora: Any, family: Family, folder: Path) -> None:
    """Saves the adapter in PEFT's format. A fully trained part goes into its `modules_to_save`."""
    whole: list[str] = []
    for name, module in family.model.named_modules():
        is_whole = {weight.requires_grad for weight in module.parameters()} == {True}
        is_listed = name.startswith(tuple(f"{outer}." for outer in whole))
        if is_whole and not is_listed and "lora_" not in name and not isinstance(module, nn.ModuleList):  # PEFT's rule
            whole.append(name)
    lora.save_pretrained(folder, save_embedding_layers=False)
    weights = load_file(folder / ADAPTER_FILES[1])
    for name in whole:
        weights |= family.model.get_submodule(name).state_dict(prefix=f"base_model.model.{name}.")
    save_file({name: weight.contiguous().clone() for name, weight in weights.items()}, folder / ADAPTER_FILES[1])
    settings = peft.PeftConfig.from_pretrained(folder)
    settings.modules_to_save, settings.target_modules = whole or None, sorted(settings.target_modules)
    settings.save_pretrained(folder)
