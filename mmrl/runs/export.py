"""An export is a merged model that plain transformers loads, with the settings that it was trained under."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from transformers import GenerationConfig

from mmrl.config.recipes import build_config
from mmrl.config.schema import Config
from mmrl.errors import InputError
from mmrl.runs import files
from mmrl.runs.checkpoints import open_policy
from mmrl.runs.folder import RunFolder

MANIFEST = "mmrl.json"


def export(folder: RunFolder, out: Path, step: int) -> None:
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} exists and is not an empty folder. Name a new one.")
    # Merged into bfloat16 weights, most of a small update would round away.
    config = folder.config({"model.dtype": "float32", "model.device": "cpu"})
    policy = open_policy(folder, config, step)
    policy.merge_lora()
    family = policy.family
    # The base model's sampling defaults played no part in training, so they are left behind.
    policy.model.generation_config = GenerationConfig(
        eos_token_id=sorted(family.stop_token_ids()),
        pad_token_id=family.processor.tokenizer.pad_token_id,
        suppress_tokens=sorted(family.media_token_ids()),
        max_new_tokens=config.rollout.max_new_tokens,
        use_cache=True,
    )
    manifest = {
        "format_version": files.FORMAT_VERSION,
        "step": step,
        "max_pixels": family.max_pixels,
        "coordinates": family.coordinates,
        "prompting": folder.manifest()["prompting"],
        "rollout": config.rollout.model_dump(mode="json"),
        "env": config.env.model_dump(include={"history", "syntax", "describe_actions", "marks"}),
    }
    with files.atomically(out.resolve()) as draft:
        policy.model.save_pretrained(draft)
        family.processor.save_pretrained(draft)
        files.write_json(draft / MANIFEST, manifest)


def export_config(path: Path, manifest: Mapping[str, Any], device: str) -> Config:
    """Settings that run an export as it was trained."""
    values = {"model.name": str(path), "model.device": device, "data.max_pixels": manifest["max_pixels"]}
    values["model.coordinates"] = manifest["coordinates"]
    values |= {f"{section}.{key}": value for section in ("rollout", "env") for key, value in manifest[section].items()}
    return build_config(values).untrainable()
