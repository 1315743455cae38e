"""An export is a merged model that plain transformers loads, with the settings that it was trained under."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mmrl.config.recipes import FROM_PYTHON, build_config
from mmrl.config.schema import Config
from mmrl.errors import InputError
from mmrl.models.robot.exports import read_robot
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
    manifest = {
        "format_version": files.FORMAT_VERSION,
        "step": step,
        "max_pixels": family.max_pixels,
        "max_prompt_tokens": config.data.max_prompt_tokens,
        "coordinates": family.coordinates,
        "prompting": folder.manifest()["prompting"],
        "rollout": config.rollout.model_dump(mode="json"),
        "env": config.env.model_dump(include={"history", "syntax", "describe_actions", "marks"}),
        "video": config.video.model_dump(),
        # An export names no code of its user's, which `load_agent` is given again.
        "tools": config.tools.model_dump() | {"use": [_unstored(name) for name in config.tools.use]},
    }
    with files.atomically(out.resolve()) as draft:
        policy.save(draft)
        files.write_json(draft / MANIFEST, manifest)


def export_config(path: Path, manifest: Mapping[str, Any], device: str) -> Config:
    """Settings that run an export as it was trained."""
    values = {"model.name": str(path), "model.device": device, "data.max_pixels": manifest["max_pixels"]}
    values |= {"model.coordinates": manifest["coordinates"], "data.max_prompt_tokens": manifest["max_prompt_tokens"]}
    sections = ("rollout", "env", "video", "tools")
    values |= {f"{section}.{key}": value for section in sections for key, value in manifest[section].items()}
    if robot := read_robot(path):
        values |= {f"robot.{key}": value for key, value in robot.model_dump().items()}
        values["model.language"] = "frozen"
    return build_config(values).untrainable()


def _unstored(tool: str) -> str:
    return FROM_PYTHON + tool.rpartition(":")[2] if ":" in tool else tool
