"""A run of a tiny random model in each modality, whose steps are short and all update the weights."""

import sys
from pathlib import Path
from typing import Any

import numpy as np

sys.path.append(str(Path(__file__).resolve().parents[1]))  # the tests' models are not installed with mmrl

from tests.support.rows import colour_rows, read_rows, write_rows
from tests.support.tiny_models import build
from tests.support.videos import write_video

Settings = dict[str, Any]
_RECIPES = Path(__file__).with_name("recipes")
_ROWS = 40
_ONE_LAYER = {"num_hidden_layers": 1}
# A random model calls no tool and clicks on nothing. It is shown how, and then changes too slowly to forget.
COLD_START = 100
_TAUGHT = {"model.language": "full", "model.coordinates": 9}
_SHOWING = {"steps": COLD_START, "algorithm": "sft", "train": {"learning_rate": 5e-3, "schedule": "linear"}}


def prepare(modality: str, folder: Path, device: str = "cpu") -> tuple[str, Settings]:
    """Writes the model and the data into `folder`. Returns the recipe and its overrides."""
    recipe, own = MODALITIES[modality](folder)
    return recipe, {
        "model.name": str(build("smolvlm", folder / "model", text=_ONE_LAYER, vision=_ONE_LAYER)),
        "model.dtype": "float32",
        "model.tower_layers": None,
        "model.device": device,
        "data.max_pixels": 1024,
        # An environment's frames never repeat, and would take all of a short run to fill the default of 1 GB.
        "data.cache_mb": 1,
        "rewards": ["noise"],  # a hash of the response, so that a group's rewards differ
        "algorithm": "grpo",
        "stages": [{}],
        "rollout.prompts_per_step": 1,
        "rollout.group_size": 4,
        "rollout.max_new_tokens": 2,
        "train.learning_rate": 1e-6,  # or the policy would collapse to one response, and no group would be useful
        "train.schedule": "constant",
        "eval.limit": 4,
        "run.dir": str(folder / "run"),
        **own,
    }


def _image(folder: Path) -> tuple[str, Settings]:
    """With a reference and a buffer of successes, so that a checkpoint has every kind of file."""
    rows = colour_rows(folder / "data", _ROWS)
    remembering = {"algorithm.kl": 0.1, "algorithm.successes": 1, "rewards": [{"name": "noise", "success": 0.5}]}
    return "image_qa", {"data.train": str(rows), **remembering}


def _video(folder: Path) -> tuple[str, Settings]:
    """With no cache of frames or features, so that every step decodes."""
    clips = {length: write_video(folder / f"{length}.mp4", length) for length in range(4, 4 + _ROWS)}
    rows = [{"prompt": "How long?", "videos": [clip.name], "answer": length} for length, clip in clips.items()]
    uncached = {"video.frames": 2, "video.cache_mb": 0, "data.cache_mb": 0}
    return str(_RECIPES / "video_qa.yaml"), {"data.train": str(write_rows(folder / "rows.jsonl", rows)), **uncached}


def _tools(folder: Path) -> tuple[str, Settings]:
    """The answers are arbitrary, so that they stay varied."""
    path, random = colour_rows(folder / "data", 5 * _ROWS), np.random.default_rng(0)
    rows = [
        row | {"evidence": [*random.integers(0, 24, 2).tolist(), 56, 56], "answer": int(random.integers(10, 100))}
        for row in read_rows(path)
    ]
    return str(_RECIPES / "visual_tools.yaml"), {
        **_TAUGHT,
        "data.train": str(write_rows(path, rows)),
        "stages": [_SHOWING | {"rollout": {"prompts_per_step": 2}}, {}],
        "env.workers": 1,
        "rollout.group_size": 3,
        "rollout.max_new_tokens": 20,
    }


def _gui(folder: Path) -> tuple[str, Settings]:
    """MiniWoB's click-test in live Chromium."""
    stages = [_SHOWING | {"rollout": {"prompts_per_step": 1}}, {}]
    small = {"env.workers": 1, "rollout.group_size": 2, "rollout.max_new_tokens": 26, "eval.save_videos": 1}
    return str(_RECIPES / "gui_agent.yaml"), {
        **_TAUGHT,
        **small,
        "stages": stages,
        "train.connector_learning_rate": None,
    }


def _robot(folder: Path) -> tuple[str, Settings]:
    return str(_RECIPES / "robot_reach.yaml"), {
        "env.options": {"size": 32, "dense": True},
        "rewards": ["success", "return"],
        "stages": [{"steps": 4, "algorithm": "sft"}, {}],
        "train.minibatches": 1,
        "train.learning_rate": 1e-4,
        "eval.save_videos": 1,
    }


MODALITIES = {"image": _image, "video": _video, "tools": _tools, "gui": _gui, "robot": _robot}
