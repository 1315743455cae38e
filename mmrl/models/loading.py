"""Reads a pretrained model's weights, and readies it for training."""

import hashlib
import warnings
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import peft
import torch
from safetensors import SafetensorError
from torch import nn

from mmrl.config.schema import Config, ModelConfig
from mmrl.errors import InputError, explaining
from mmrl.log import log
from mmrl.models.adapter_names import adapted_layers, key_mapping, present_names
from mmrl.models.architecture import Architecture, make_family, open_architecture
from mmrl.models.deferred import DeferredLayers, matrix_names, placeholder
from mmrl.models.families import Family
from mmrl.models.fused_layer import fuse_layers, fuses_layers
from mmrl.models.lean_layers import lean_linear_layers, lean_mlps
from mmrl.models.lora import ADAPTER_FILES, lora_targets, make_trainable
from mmrl.models.precision import connector_norms, kept_in_float32
from mmrl.models.quantization import quantize
from mmrl.models.stored_weights import StoredWeights

_DIGESTED = 256  # values at the start of each weight


@dataclass(frozen=True)
class Loaded:
    """A loaded model, with its LoRA layers and the fingerprint of its starting weights."""

    family: Family
    fingerprint: str  # of the weights that training starts from
    lora: Any  # the PEFT wrapper, if there are LoRA layers; they are inserted into `family.model` in place
    deferred: DeferredLayers


def load_model(settings: Config, dtype: torch.dtype, deferring: Collection[str] = (), trainable: bool = True) -> Loaded:
    """Loads the model on the CPU: frozen weights in `dtype`, and trained ones in float32.

    At the learning rates of RL, an update to a bfloat16 weight would mostly round away. The decoder layers named in
    `deferring` stay on disk. A model that is not `trainable` is all frozen, whatever the settings would train.
    """
    config = settings.model
    _find_adapter(config.adapter)
    architecture = open_architecture(settings)
    tunings = [config.language, config.connector, config.tower, *[config.expert] * architecture.has_expert]
    read_as: torch.dtype | None = dtype
    if config.adapter is not None or (trainable and "full" in tunings):
        read_as = torch.float32
    elif dtype == torch.float16:  # it rounds small weights, which would change the fingerprint
        read_as = None
    with torch.device("cpu"):
        processor = architecture.processor()
        model, deferred = _read_weights(architecture, config, read_as, deferring)
        digest = _sample_digest(model, deferred)
        if config.adapter is not None:
            model = _merge_adapter(model, config.adapter, deferred)
            for name in ADAPTER_FILES:
                digest.update((config.adapter / name).read_bytes())
        family = make_family(model, processor, config, settings.data.max_pixels)
        model.requires_grad_(False)
        lora = make_trainable(family, config, settings.run.seed) if trainable else None
    precise, on_disk = kept_in_float32(model, dtype), deferred.weights
    if trainable and config.tower == "full":
        precise |= connector_norms(family)
    for weight in model.parameters():
        held_as = torch.float32 if weight.requires_grad or weight in precise else dtype
        weight.data = placeholder(weight, held_as) if weight in on_disk else weight.data.to(held_as)
    lean_linear_layers(model)
    if config.quantization:
        quantize(family.language, dtype)
    if family.has_llama_decoder and not settings.train.activation_checkpointing:
        lean_mlps(family.language)
    if fuses_layers(family, config):
        fuse_layers(family.language)
    model.eval()  # dropout would make the trainer's probabilities differ from the sampler's
    return Loaded(family, digest.hexdigest(), lora, deferred)


def load_on_meta(settings: Config) -> Family:
    """The processor and the model's shape, with no weights: enough to build and measure prompts."""
    config = settings.model
    _find_adapter(config.adapter)
    architecture = open_architecture(settings)
    model, processor = architecture.on_meta(), architecture.processor()
    if config.adapter is not None:
        present_names(model, config.adapter / ADAPTER_FILES[1])
    family = make_family(model, processor, config, settings.data.max_pixels)
    lora_targets(family, config)  # refuses parts and layers that this model lacks
    return family


def _read_weights(
    architecture: Architecture, config: ModelConfig, dtype: torch.dtype | None, deferring: Collection[str]
) -> tuple[Any, DeferredLayers]:
    """The model, with the layers in `deferring` left on disk if its checkpoint allows that.

    Weights that change their dtype are read one at a time too. transformers maps the whole file, which would then be
    resident beside their copies.
    """
    deferred = DeferredLayers()
    if deferring or architecture.converts_to(dtype):
        obstacle: str | None = "the checkpoint is quantised"
        if not getattr(architecture.config, "quantization_config", None):
            model = architecture.load(dtype, "meta")
            with architecture.explaining():
                stored = StoredWeights(model, config.name)
            if not (obstacle := _obstacle_to_deferring(model, stored, deferring, config.adapter)):
                deferred.load_around(model, stored, deferring)
                return model, deferred
        if deferring:
            log.warning(f"Each rank loads the whole model before it is sharded, because {obstacle}.")
    return architecture.load(dtype), deferred


def _obstacle_to_deferring(
    model: Any, stored: StoredWeights, layers: Collection[str], adapter: Path | None
) -> str | None:
    tied = {name for pair in model.all_tied_weights_keys.items() for name in pair}
    names = matrix_names(model, layers)
    if any(name not in stored for name in model.state_dict().keys() - tied):
        return "its weights are not all in model.safetensors or its shards. Save it again with transformers"
    if not tied.isdisjoint(names):
        return "its decoder layers have tied weights"
    if adapter is None or not layers:
        return None
    with explaining(f"model.adapter: cannot read {adapter / ADAPTER_FILES[0]}", ValueError, TypeError, KeyError):
        settings = peft.PeftConfig.from_pretrained(adapter)
    is_plain = isinstance(settings, peft.LoraConfig) and not (
        settings.lora_bias
        or settings.layer_replication
        or settings.init_lora_weights not in (True, False, "gaussian")  # the others change the base weights
        or any(f"{saved}." in name for saved in settings.modules_to_save or () for name in names)
    )
    return None if is_plain else "model.adapter is more than LoRA in its layers. Merge it into the model beforehand"


def _sample_digest(model: nn.Module, deferred: DeferredLayers) -> "hashlib._Hash":
    """Hashes the start of each tensor, rounded so that the dtype it was loaded in does not matter."""
    on_disk = deferred.weights
    starts = (
        deferred.stored.first_values(on_disk[weight], _DIGESTED)
        if weight in on_disk
        else weight.detach().flatten()[:_DIGESTED]
        for weight in model.parameters()
    )
    return hashlib.sha256(b"".join(sorted(start.bfloat16().float().numpy().tobytes() for start in starts)))


def _find_adapter(folder: Path | None) -> None:
    for name in ADAPTER_FILES:
        if folder is not None and not (folder / name).is_file():
            raise InputError(f"model.adapter: {folder} has no {name}. Name a folder that PEFT saved.")


def _merge_adapter(model: Any, folder: Path, deferred: DeferredLayers) -> Any:
    names = present_names(model, folder / ADAPTER_FILES[1])
    renamed = key_mapping(model, names)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # PEFT only warns of what is made an error below
            settings = peft.PeftConfig.from_pretrained(folder)
            if renamed:  # then its list or pattern of layers speaks of the old names too
                settings.target_modules = adapted_layers(names.values()) or settings.target_modules
            adapted = peft.PeftModel(model, settings)
            report = adapted.load_adapter(folder, "default", torch_device="cpu", key_mapping=renamed)
    except (ValueError, RuntimeError, SafetensorError) as error:
        raise InputError(f"model.adapter: {folder} does not fit this model: {error!s:.400}") from error
    if unmatched := [*report.missing_keys, *report.unexpected_keys]:
        raise InputError(
            f"model.adapter: {len(unmatched)} weights of {folder} do not match this model, such as "
            f"{unmatched[0]}. Set model.name to the model that the adapter was trained on."
        )
    deferred.take_adapters()
    return adapted.merge_and_unload()
