"""Recognises a pretrained robot policy's checkpoint and who saved it, and finds its files. No weights are loaded."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import huggingface_hub as hub
from huggingface_hub.errors import StrictDataclassError
from safetensors import SafetensorError, safe_open

from mmrl.errors import InputError, explaining, parse_object
from mmrl.text_files import read_text

Layout = Literal["transformers", "lerobot", "openpi"]
Json = dict[str, Any]

WEIGHTS = "model.safetensors"
# Other programs wrote these files, so a missing entry or a value of the wrong type is a fault of the input too.
FAULTS = (OSError, ValueError, KeyError, TypeError, AttributeError, SafetensorError, StrictDataclassError)

# The kinds that an `Architecture` loads, by the `model_type` or `type` in config.json.
KINDS = {
    "pi0": "π0",
    "pi05": "π0.5",
}
# Robot policies that none loads, by the start of that name in lower case.
_REFUSED = {
    "smolvla": "SmolVLA",
    "pi0fast": "π0-FAST",
    "pi0_fast": "π0-FAST",
    "gr00t": "NVIDIA's GR00T",
    "groot": "NVIDIA's GR00T",
    "prismatic": "OpenVLA's Prismatic",
    "openvla": "OpenVLA or OpenVLA-OFT",
}


@dataclass(frozen=True)
class VlaCheckpoint:
    """A pretrained robot policy's configuration and small files, in any of the three layouts."""

    name: str
    kind: str  # one of `KINDS`
    layout: Layout
    config: Json

    @cached_property
    def folder(self) -> Path:
        """The folder with its small files. For a Hub id, the weights may not be there yet."""
        if Path(self.name).is_dir():
            return Path(self.name)
        with loading(self.name):
            small = ["*.json", "policy_*.safetensors", "tokenizer*"]
            return Path(hub.snapshot_download(self.name, allow_patterns=small))

    def side_file(self, file: str) -> Json:
        return _read_json(self.folder / file) if (self.folder / file).is_file() else {}

    def steps(self, pipeline: Literal["pre", "post"]) -> dict[str, Json]:
        """The steps of one of LeRobot's pipelines, by name."""
        steps = self.side_file(f"policy_{pipeline}processor.json").get("steps", [])
        return {step.get("registry_name") or step["class"]: {"config": {}} | step for step in steps}

    @property
    def trained_in_lerobot(self) -> bool:
        """Whether it has LeRobot's statistics, which LeRobot's copies of openpi's checkpoints lack."""
        return bool(self.steps("pre").get("normalizer_processor", {}).get("state_file"))

    @property
    def openpi_statistics(self) -> list[Path]:
        return sorted(self.folder.rglob("norm_stats.json"))

    @property
    def openpi_data(self) -> set[str]:
        """The names of the data sets that it has statistics of."""
        return {path.parent.name for path in self.openpi_statistics if path.parent != self.folder}

    def weights(self) -> Path:
        return self.folder / WEIGHTS if Path(self.name).is_dir() else Path(hub.hf_hub_download(self.name, WEIGHTS))


def loading(name: str) -> AbstractContextManager[None]:
    return explaining(f"model.name: cannot load {name}", *FAULTS)


def _read_json(path: Path) -> Json:
    return parse_object(read_text(path), f"model.name: {path}")


def open_checkpoint(name: str) -> VlaCheckpoint | None:
    """The robot policy of this name. None for an ordinary model, and for one whose config cannot be read."""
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
    if kind in KINDS:
        return VlaCheckpoint(name, kind, layout, config)
    policy = next((title for start, title in _REFUSED.items() if kind.lower().startswith(start)), None)
    if policy or layout == "lerobot":
        policy = policy or f"LeRobot's {kind} policy"
        raise InputError(
            f"model.name: {name} is {policy}, which mmrl cannot train. Use a checkpoint of "
            f"{', '.join(KINDS.values())}, or a vision-language model with robot.head."
        )
    return None


def kind_of(name: str) -> str | None:
    """Which of `KINDS` the checkpoint is, if any."""
    return checkpoint.kind if (checkpoint := open_checkpoint(name)) else None


def _read_config(name: str) -> Json | None:
    try:
        return _read_json(_at_hand(name, "config.json") or Path(hub.hf_hub_download(name, "config.json")))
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


def _openpi_kind(name: str) -> str:
    """Tells pi0 from pi05 by the names of the weights, since openpi's config.json is the same for both."""
    with loading(name):
        if path := _at_hand(name, WEIGHTS):
            with safe_open(path, "pt") as file:
                keys = list(file.keys())
        else:
            keys = list(hub.get_safetensors_metadata(name).weight_map)
    return "pi05" if "time_mlp_in.weight" in keys else "pi0"
