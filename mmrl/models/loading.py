"""Reads a pretrained model's weights, and readies it for training."""

import hashlib
import re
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
from mmrl.models.adapter_names import lora_layers, present_names
from mmrl.models.architecture import Architecture, make_family
from mmrl.models.deferred import DeferredLayers, matrix_names, placeholder
from mmrl.models.families import Family
from mmrl.models.lean_layers import lean_linear_layers, lean_mlps
from mmrl.models.lora import ADAPTER_FILES, lora_targets, make_trainable
from mmrl.models.precision import connector_norms, kept_in_float32
from mmrl.models.quantization import quantize
from mmrl.models.stored_weights import StoredWeights
from mmrl.robots.policy.checkpoints import policy_kind
from mmrl.robots.policy.pretrained import load_pi

_DIGESTED = 256  # values at the start of each weight


@dataclass(frozen=True)
class Loaded:
    """A model that is ready for training."""

    family: Family
    fingerprint: str  # of the weights that training starts from
    lora: Any  # the PEFT wrapper, if there are LoRA layers; they are inserted into `family.model` in place
    deferred: DeferredLayers


def load_model(settings: Config, dtype: torch.dtype, deferring: Collection[str] = ()) -> Loaded:
    """The model on the CPU: frozen weights in `dtype`, and trained ones in float32.

    At the learning rates of RL, an update to a bfloat16 weight would mostly round away. The decoder layers named in
    `deferring` stay on disk.
    """
    config, is_policy = settings.model, is_robot_policy(settings)
    _find_adapter(config.adapter)
    tunings = [config.language, config.connector, config.tower, *[config.expert] * is_policy]
    read_as: torch.dtype | None = dtype
    if config.adapter is not None or "full" in tunings:
        read_as = torch.float32
    elif dtype == torch.float16:  # it rounds small weights, which would change the fingerprint
        read_as = None
    deferred = DeferredLayers()
    with torch.device("cpu"):
        if is_policy:
            model, processor = load_pi(config.name, read_as or torch.float32)
        else:
            model, processor = _pretrained(config, read_as, deferred, deferring)
        digest = _sample_digest(model, deferred)
        if config.adapter is not None:
            model = _merge_adapter(model, config.adapter, deferred)
            for name in ADAPTER_FILES:
                digest.update((config.adapter / name).read_bytes())
        family = make_family(model, processor, config, settings.data.max_pixels)
        lora = make_trainable(family, config, settings.run.seed)
    precise, on_disk = kept_in_float32(model, dtype), deferred.weights
    if config.tower == "full":
        precise |= connector_norms(family)
    for weight in model.parameters():
        held_as = torch.float32 if weight.requires_grad or weight in precise else dtype
        weight.data = placeholder(weight, held_as) if weight in on_disk else weight.data.to(held_as)
    lean_linear_layers(model)
    if config.quantization:
        quantize(family.language, dtype)
    if family.has_usual_decoder and not settings.train.activation_checkpointing:
        lean_mlps(family.language)
    model.eval()  # dropout would make the trainer's probabilities differ from the sampler's
    return Loaded(family, digest.hexdigest(), lora, deferred)


def load_outline(settings: Config) -> Family:
    """The processor and the model's shape, with no weights: enough to build and measure prompts."""
    config, max_pixels = settings.model, settings.data.max_pixels
    _find_adapter(config.adapter)
    if is_robot_policy(settings):
        model, processor = load_pi(config.name, None)
    else:
        architecture = Architecture(config)
        model, processor = architecture.outline(), architecture.processor()
        if config.adapter is not None:
            present_names(model, config.adapter / ADAPTER_FILES[1])
    family = make_family(model, processor, config, max_pixels)
    lora_targets(family, config)  # refuses parts and layers that this model lacks
    return family


def is_robot_policy(config: Config) -> bool:
    """Whether the model is a pretrained π0 or π0.5. Settings that it cannot train with are refused."""
    kind, robot = policy_kind(config.model.name), config.robot
    if kind and not robot.is_flow:
        raise InputError(
            f"model.name is a {kind}, which acts by flow matching. Set robot.head to flow_sde or flow_noise."
        )
    if kind and (config.train.activation_checkpointing or robot.reads != ["language"]):
        raise InputError(
            f"A {kind} reads its backbone's keys and values. Unset robot.reads and train.activation_checkpointing."
        )
    return kind is not None


def _pretrained(
    config: ModelConfig, dtype: torch.dtype | None, deferred: DeferredLayers, deferring: Collection[str]
) -> tuple[Any, Any]:
    """Without a `dtype`, in the checkpoint's own."""
    name, architecture = config.name, Architecture(config)
    processor = architecture.processor()

    def build(device: str | None) -> Any:
        # By default transformers swaps layers for kernels from the Hub, chosen for inference on the present device.
        options = {"trust_remote_code": config.trust_remote_code, "use_kernels": False, "output_loading_info": True}
        with architecture.explaining():
            model, report = architecture.auto_class.from_pretrained(
                name, dtype=dtype or "auto", device_map=device, **options
            )
        if missing := sorted(report["missing_keys"]):
            raise InputError(f"model.name: {name} lacks {len(missing)} weights, such as {missing[0]}.")
        return model

    if deferring:
        obstacle: str | None = "the checkpoint is quantised"
        if not getattr(architecture.config, "quantization_config", None):
            model = build("meta")
            with architecture.explaining():
                stored = StoredWeights(model, name)
            if not (obstacle := _obstacle_to_deferring(model, stored, deferring, config.adapter)):
                deferred.load_around(model, stored, deferring)
                return model, processor
        log.warning(f"Each rank loads the whole model before it is sharded, because {obstacle}.")
    return build(None), processor


def _obstacle_to_deferring(
    model: Any, stored: StoredWeights, layers: Collection[str], adapter: Path | None
) -> str | None:
    tied = {name for pair in model.all_tied_weights_keys.items() for name in pair}
    names = matrix_names(model, layers)
    if any(name not in stored for name in model.state_dict().keys() - tied):
        return "its weights are not all in model.safetensors or its shards. Save it again with transformers"
    if not tied.isdisjoint(names):
        return "its decoder layers have tied weights"
    if adapter is None:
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
    """Reads the start of each tensor, rounded so that the dtype it was loaded in does not matter."""
    on_disk = deferred.weights
    starts = (
        deferred.start(on_disk[weight], _DIGESTED) if weight in on_disk else weight.detach().flatten()[:_DIGESTED]
        for weight in model.parameters()
    )
    return hashlib.sha256(b"".join(sorted(start.bfloat16().float().numpy().tobytes() for start in starts)))


def _find_adapter(folder: Path | None) -> None:
    for name in ADAPTER_FILES:
        if folder is not None and not (folder / name).is_file():
            raise InputError(f"model.adapter: {folder} has no {name}. Name a folder that PEFT saved.")


def _merge_adapter(model: Any, folder: Path, deferred: DeferredLayers) -> Any:
    names = present_names(model, folder / ADAPTER_FILES[1])
    renamed = {f"^{re.escape(old)}$": new for old, new in names.items() if old != new}
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # PEFT only warns of what is made an error below
            settings = peft.PeftConfig.from_pretrained(folder)
            if renamed:  # then its list or pattern of layers speaks of the old names too
                settings.target_modules = lora_layers(names.values()) or settings.target_modules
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
