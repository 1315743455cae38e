"""Opens π0 and π0.5 checkpoints, as transformers, LeRobot or openpi saved them, with transformers' classes."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import huggingface_hub as hub
import torch
import transformers as hf
from huggingface_hub.errors import StrictDataclassError
from PIL.Image import Resampling
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file

from mmrl.errors import InputError
from mmrl.text_files import read_text

Kind = Literal["pi0", "pi05"]
Layout = Literal["transformers", "lerobot", "openpi"]
Json = dict[str, Any]

TOKENIZER = "google/paligemma-3b-pt-224"
WEIGHTS = "model.safetensors"

_GEMMA = {"num_hidden_layers": 18, "num_attention_heads": 8, "num_key_value_heads": 1, "head_dim": 256}
_SIGLIP = {"hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 27, "num_attention_heads": 16}
EXPERTS: dict[str, Json] = {
    "gemma_300m": _GEMMA | {"hidden_size": 1024, "intermediate_size": 4096},
    "gemma_2b": _GEMMA | {"hidden_size": 2048, "intermediate_size": 16384},
}
BACKBONES: dict[str, Json] = {
    "gemma_2b": {
        "text_config": EXPERTS["gemma_2b"] | {"vocab_size": 257152},
        "vision_config": _SIGLIP | {"image_size": 224, "patch_size": 14, "vision_use_head": False},
        "projection_dim": 2048,
        "image_token_index": 257152,
    }
}

_SAME_KEYS = ("chunk_size", "max_state_dim", "max_action_dim", "num_inference_steps", "min_period", "max_period")
_SAME_KEYS_OF_TIME = tuple(f"time_sampling_{key}" for key in ("beta_alpha", "beta_beta", "scale", "offset"))
_OTHER_KEYS = {
    "action_horizon": ("chunk_size",),
    "action_dim": ("max_action_dim", "max_state_dim"),
    "num_steps": ("num_inference_steps",),
}
_RELATIVE = "writes its actions relative to the robot's state"
_UNSUPPORTED = {
    "use_relative_actions": _RELATIVE,
    "use_delta_actions": _RELATIVE,
    "use_delta_joint_actions_aloha": _RELATIVE,
    "extra_delta_transform": _RELATIVE,
    "adapt_to_pi_aloha": "converts joints and grippers for ALOHA",
    "use_visual_memory": "reads earlier images",
    "use_proprioceptive_memory": "reads earlier states",
}
_PLAIN_STEPS = {
    *(f"{step}_processor" for step in ("rename_observations", "to_batch", "device", "normalizer", "unnormalizer")),
    *("tokenizer_processor", "pi0_new_line_processor", "pi05_prepare_state_tokenizer_processor_step"),
}
_OTHER_POLICIES = {
    "smolvla": "SmolVLA",
    "pi0fast": "π0-FAST",
    "pi0_fast": "π0-FAST",
    "openvla": "OpenVLA or OpenVLA-OFT",
    "prismatic": "OpenVLA's Prismatic",
}
_INSTEAD = "Use a π0 or π0.5 checkpoint, or a vision-language model with robot.head."


@dataclass(frozen=True)
class Checkpoint:
    name: str
    kind: Kind
    layout: Layout
    config: Json
    folder: Path  # with the small files; for a Hub id, the weights may not be there yet

    def side_file(self, file: str) -> Json:
        return read_json(self.folder / file) if (self.folder / file).is_file() else {}

    def steps(self, pipeline: Literal["pre", "post"]) -> dict[str, Json]:
        """The steps of one of LeRobot's pipelines, by name."""
        steps = self.side_file(f"policy_{pipeline}processor.json").get("steps", [])
        return {step.get("registry_name") or step["class"]: {"config": {}} | step for step in steps}

    @property
    def trained_in_lerobot(self) -> bool:
        """LeRobot's copies of openpi's checkpoints have no statistics."""
        return bool(self.steps("pre").get("normalizer_processor", {}).get("state_file"))

    @property
    def openpi_statistics(self) -> list[Path]:
        return sorted(self.folder.rglob("norm_stats.json"))

    def weights(self) -> Path:
        return self.folder / WEIGHTS if Path(self.name).is_dir() else Path(hub.hf_hub_download(self.name, WEIGHTS))


class PI05Processor(hf.PI05Processor):  # type: ignore[misc]
    """Writes the prompt that the checkpoint was trained on. It keeps its parent's name, which exports record."""

    mmrl_state_in_prompt = True
    mmrl_pads_state = False

    def build_prompts(self, text: list[str], batched_images: list[list[Any]], state: torch.Tensor | None) -> Any:
        if not self.mmrl_state_in_prompt:
            tasks = [task.strip().replace("_", " ").replace("\n", " ") for task in text]
            return hf.PI0Processor.build_prompts(self, tasks, batched_images, None)
        if self.mmrl_pads_state and state is not None:
            state = state.reshape(len(text), -1)
            state = torch.nn.functional.pad(state, (0, max(0, self.max_state_dim - state.shape[1])))
        return super().build_prompts(text, batched_images, state)


def policy_kind(name: str) -> Kind | None:
    """None for an ordinary model, and for one whose config cannot be read."""
    found = _identify(name)
    return found[0] if found else None


def open_checkpoint(name: str) -> Checkpoint | None:
    if (found := _identify(name)) is None:
        return None
    if Path(name).is_dir():
        return Checkpoint(name, *found, Path(name))
    with explaining(f"model.name: cannot load {name}"):
        folder = hub.snapshot_download(name, allow_patterns=["*.json", "policy_*.safetensors", "tokenizer*"])
    return Checkpoint(name, *found, Path(folder))


def load_pi(name: str, dtype: torch.dtype | None) -> tuple[Any, Any]:
    """The model and its processor. With no `dtype`, the model is on the meta device and no weights are read."""
    if (checkpoint := open_checkpoint(name)) is None:
        raise InputError(f"model.name: {name} has no config.json of π0 or π0.5. Name such a checkpoint.")
    with explaining(f"model.name: cannot load {name}"):
        _refuse_unsupported(checkpoint)
        config = _model_config(checkpoint)
        config.update(_prompt_settings(checkpoint))  # here they are saved with the model; a processor would drop them
        processor = _processor(checkpoint, config)
        model_class = hf.PI0ForConditionalGeneration if checkpoint.kind == "pi0" else hf.PI05ForConditionalGeneration
        if dtype is None:
            with torch.device("meta"):
                return model_class(config).eval(), processor
        return _with_weights(model_class, checkpoint, config, dtype), processor


def read_json(path: Path) -> Json:
    try:
        content = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    except InputError as error:
        raise ValueError(str(error)) from None
    if not isinstance(content, dict):
        raise ValueError(f"{path} must hold a JSON object.")
    return content


@contextmanager
def explaining(lead: str) -> Iterator[None]:
    """Other programs wrote these files, so a value of the wrong type is a fault of the input too."""
    try:
        yield
    except InputError:
        raise
    except KeyError as error:
        raise InputError(f"{lead}: the entry {error} is missing.") from error
    except (OSError, ValueError, TypeError, AttributeError, SafetensorError, StrictDataclassError) as error:
        raise InputError(f"{lead}: {error}") from error


def _identify(name: str) -> tuple[Kind, Layout, Json] | None:
    if (config := _read_config(name)) is None:
        _refuse_other_openpi(name)
        return None
    if "model_type" in config:
        layout: Layout = "transformers"
        kind = str(config["model_type"])
    elif "type" in config and config.keys() & {"input_features", "n_obs_steps", "chunk_size"}:
        layout, kind = "lerobot", str(config["type"])
    elif config.keys() >= {"action_horizon", "paligemma_variant"}:
        layout, kind = "openpi", _openpi_kind(name)
    else:
        return None
    if kind in ("pi0", "pi05"):
        return "pi0" if kind == "pi0" else "pi05", layout, config
    if kind in _OTHER_POLICIES or layout == "lerobot":
        policy = _OTHER_POLICIES.get(kind, f"LeRobot's {kind} policy")
        raise InputError(f"model.name: {name} is {policy}, which mmrl cannot train. {_INSTEAD}")
    return None


def _read_config(name: str) -> Json | None:
    try:
        return read_json(_at_hand(name, "config.json") or Path(hub.hf_hub_download(name, "config.json")))
    except (OSError, ValueError):
        return None


def _at_hand(name: str, file: str) -> Path | None:
    """Where the file is, if that is known without the network."""
    if Path(name).exists():
        return Path(name, file)
    cached = hub.try_to_load_from_cache(name, file)
    return Path(cached) if isinstance(cached, str) else None


def _refuse_other_openpi(name: str) -> None:
    folder = Path(name)
    if name.startswith(("gs://openpi", "s3://openpi")) or any(
        (folder / mark).exists() for mark in ("params/_METADATA", "_METADATA", "_CHECKPOINT_METADATA")
    ):
        raise InputError(
            f"model.name: {name} is a JAX (orbax) checkpoint. Convert it with openpi's "
            "examples/convert_jax_model_to_pytorch.py, and copy its assets folder into the result."
        )
    if (folder / WEIGHTS).is_file() and not (folder / "config.json").exists() and any(folder.rglob("norm_stats.json")):
        raise InputError(
            f"model.name: {name} is from openpi, but has no config.json. Write one with the action_dim, "
            "action_horizon, paligemma_variant and action_expert_variant that it was trained with."
        )


def _openpi_kind(name: str) -> Kind:
    """openpi's config.json is the same for both, so the names of the weights must tell."""
    with explaining(f"model.name: cannot load {name}"):
        if path := _at_hand(name, WEIGHTS):
            with safe_open(path, "pt") as file:
                keys = list(file.keys())
        else:
            keys = list(hub.get_safetensors_metadata(name).weight_map)
    return "pi05" if "time_mlp_in.weight" in keys else "pi0"


def _refuse_unsupported(checkpoint: Checkpoint) -> None:
    name, config = checkpoint.name, checkpoint.config
    for key, effect in _UNSUPPORTED.items():
        if config.get(key):
            raise InputError(f"model.name: {name} {effect} ({key}), and mmrl does not. Use one trained without that.")
    if config.get("normalization_mapping", {}).get("VISUAL", "IDENTITY") != "IDENTITY":
        raise InputError(f"model.name: {name} normalises images by its data set. Use one whose VISUAL is IDENTITY.")
    for title, step in (checkpoint.steps("pre") | checkpoint.steps("post")).items():
        if title not in _PLAIN_STEPS and step["config"].get("enabled", True):
            raise InputError(f"model.name: {name} needs LeRobot's step {title}, which mmrl lacks. Use one without it.")
    if checkpoint.layout == "openpi" and "extra_delta_transform" not in config:
        # openpi keeps these settings in its source, and only the name of the data set shows in the checkpoint.
        data = _openpi_data(checkpoint)
        if data == {"trossen"} or (data == {"libero"} and checkpoint.kind == "pi0"):
            raise InputError(
                f"model.name: openpi's recipe for {name} {_RELATIVE}, and mmrl does not. Use another checkpoint, "
                'or add "extra_delta_transform": false to its config.json if its actions are the robot\'s own.'
            )


def _openpi_data(checkpoint: Checkpoint) -> set[str]:
    return {path.parent.name for path in checkpoint.openpi_statistics if path.parent != checkpoint.folder}


def _model_config(checkpoint: Checkpoint) -> Any:
    config_class = hf.PI0Config if checkpoint.kind == "pi0" else hf.PI05Config
    saved = checkpoint.config
    if checkpoint.layout == "transformers":
        return config_class.from_dict(deepcopy(saved))
    options = {ours: saved[theirs] for theirs, keys in _OTHER_KEYS.items() if theirs in saved for ours in keys}
    options |= {key: saved[key] for key in (*_SAME_KEYS, *_SAME_KEYS_OF_TIME) if key in saved}
    backbone = _variant(saved, "paligemma_variant", "gemma_2b", BACKBONES)
    if size := saved.get("image_resolution") or saved.get("resize_imgs_with_padding"):
        if size[0] != size[1]:
            raise ValueError(f"its images are {size[0]} by {size[1]}, and PaliGemma's must be square.")
        backbone["vision_config"]["image_size"] = size[0]
    expert = _variant(saved, "action_expert_variant", "gemma_300m", EXPERTS)
    return config_class(vlm_config=backbone, dit_config=expert, **options)


def _variant(config: Json, key: str, default: str, known: dict[str, Json]) -> Json:
    if (variant := config.get(key, default)) not in known:
        lora = " If its LoRA layers were merged when it was converted, drop _lora there." * ("_lora" in variant)
        raise ValueError(f"{key} is {variant} in its config.json, and mmrl knows {', '.join(known)}.{lora}")
    return deepcopy(known[variant])


def _prompt_settings(checkpoint: Checkpoint) -> Json:
    """Each can be set in config.json, since the makers do not record them all."""
    config, pi05 = checkpoint.config, checkpoint.kind == "pi05"
    length = config.get("tokenizer_max_length") or config.get("max_token_len") or (200 if pi05 else 48)
    settings = {"tokenizer_max_length": _tokenizer_step(checkpoint).get("max_length", length)}
    if pi05:
        # LeRobot wrote all 32 values until 0.4.4. Nothing records the version, but later ones add this key.
        padded = checkpoint.trained_in_lerobot and "use_relative_actions" not in config
        settings["pad_state_in_prompt"] = config.get("pad_state_in_prompt", padded)
        settings["discrete_state_input"] = _state_in_prompt(checkpoint)
        for key in ("pad_state_in_prompt", "discrete_state_input"):
            if not isinstance(settings[key], bool):
                raise ValueError(f"{key} in its config.json must be true or false.")
    return settings


def _state_in_prompt(checkpoint: Checkpoint) -> Any:
    """Of openpi's recipes, only pi05_libero leaves the state out."""
    if "discrete_state_input" in checkpoint.config:
        return checkpoint.config["discrete_state_input"]
    if checkpoint.layout == "lerobot":
        return checkpoint.trained_in_lerobot or Path(checkpoint.name).name not in ("pi05_libero", "pi05_libero_base")
    if checkpoint.layout == "transformers":
        return True
    if not (data := _openpi_data(checkpoint)):
        raise ValueError(
            "nothing in it says whether its prompts hold the state. Copy the original's assets folder into it, or "
            'add "discrete_state_input" to its config.json: false for pi05_libero, and true for openpi\'s others.'
        )
    return data != {"libero"}


def _tokenizer_step(checkpoint: Checkpoint) -> Json:
    return dict(checkpoint.steps("pre").get("tokenizer_processor", {}).get("config", {}))


def _tokenizer(checkpoint: Checkpoint) -> Any:
    source = _tokenizer_step(checkpoint).get("tokenizer_name") or TOKENIZER
    for folder in (checkpoint.folder, checkpoint.folder / source):
        if (folder / "tokenizer.json").is_file():
            # Given a config, transformers leaves alone the folder's, which may not be its own.
            return hf.AutoTokenizer.from_pretrained(folder, config=hf.PreTrainedConfig(), trust_remote_code=False)
    try:
        return hf.AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise InputError(
            f"model.name: {checkpoint.name} has no tokenizer, and {source} cannot be fetched. PaliGemma is gated: "
            f"accept its licence at https://huggingface.co/{TOKENIZER} and run `hf auth login`, or put its "
            f"tokenizer.json and tokenizer_config.json in the checkpoint's folder. The cause: {error!s:.300}"
        ) from error


def _processor(checkpoint: Checkpoint, config: Any) -> Any:
    options = checkpoint.side_file("processor_config.json")
    options.pop("processor_class", None)
    if saved := options.pop("image_processor", None):
        images = getattr(hf, saved.pop("image_processor_type")).from_dict(saved)
    else:
        vision = config.vlm_config.vision_config
        images = hf.PI0ImageProcessor(
            size={"max_height": vision.image_size, "max_width": vision.image_size},
            pad_size={"height": vision.image_size, "width": vision.image_size},
            image_seq_length=(vision.image_size // vision.patch_size) ** 2,
            resample=Resampling.BILINEAR,  # as in openpi and LeRobot; transformers' default is bicubic
        )
    sizes = {"chunk_size": config.chunk_size, "max_state_dim": getattr(config, "max_state_dim", config.max_action_dim)}
    processor_class = hf.PI0Processor if checkpoint.kind == "pi0" else PI05Processor
    processor = processor_class(images, _tokenizer(checkpoint), **sizes | options)
    if processor.image_token_id != (expected := config.vlm_config.image_token_id):
        raise ValueError(f"<image> is token {processor.image_token_id}, not {expected}. Use {TOKENIZER}'s tokenizer.")
    processor.text_kwargs = processor.text_kwargs | {"max_length": config.tokenizer_max_length}
    processor.mmrl_state_in_prompt = checkpoint.kind == "pi05" and config.discrete_state_input
    processor.mmrl_pads_state = checkpoint.kind == "pi05" and config.pad_state_in_prompt
    return processor


def _with_weights(model_class: Any, checkpoint: Checkpoint, config: Any, dtype: torch.dtype) -> Any:
    options = {"config": config, "dtype": dtype, "output_loading_info": True, "ignore_mismatched_sizes": True}
    if checkpoint.layout == "transformers":
        model, report = model_class.from_pretrained(checkpoint.name, use_safetensors=True, **options)
    else:
        model, report = model_class.from_pretrained(None, state_dict=_makers_weights(checkpoint.weights()), **options)
    faults = {
        "lacks {} weights": report["missing_keys"],
        "has {} weights of the wrong shape": [key for key, *_ in report["mismatched_keys"]],
        "has {} weights that the model has no place for": report["unexpected_keys"],
    }
    for fault, keys in faults.items():
        if keys:
            raise InputError(
                f"model.name: {checkpoint.name} {fault.format(len(keys))}, such as {min(keys)}. "
                "Use a whole checkpoint, with the config.json that it was saved with."
            )
    return model


def _makers_weights(path: Path) -> dict[str, torch.Tensor]:
    """Under openpi's names, which transformers converts. LeRobot's first port nested PaliGemma differently."""
    weights = {}
    for key, weight in load_file(path).items():
        if not re.match(r"(un)?normalize_", key):
            key = key.removeprefix("model.").replace(".language_model.lm_head.", ".lm_head.")
            key = key.replace(".language_model.model.", ".language_model.")
            weights[re.sub(r"\.paligemma\.(?!model\.|lm_head\.)", ".paligemma.model.", key)] = weight
    # The output layer stands in for the embeddings that it is tied to. If both are there, only these were trained.
    if "paligemma_with_expert.paligemma.model.language_model.embed_tokens.weight" in weights:
        weights.pop("paligemma_with_expert.paligemma.lm_head.weight", None)
    return weights
