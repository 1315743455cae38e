"""Builds the tiny models, rows and user's files that both sides of a comparison train on."""

import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

import mmrl

ROOT = Path(__file__).resolve().parents[2]
sys.path.append(str(ROOT))  # the tests' models are not installed with mmrl

from tests.support.rows import colour_rows, read_rows, write_rows  # noqa: E402
from tests.support.tiny_models import build  # noqa: E402
from tests.support.tiny_pi import build_pi  # noqa: E402
from tests.support.trajectories import make_demos, write_lerobot  # noqa: E402
from tests.support.videos import write_video  # noqa: E402

_ONE_LAYER = {"num_hidden_layers": 1}


def build_inputs(folder: Path) -> None:
    """Fills `folder`, which is the working directory."""
    for file in (Path(__file__).with_name("own_parts.py"), ROOT / "envs/lamps.py"):
        shutil.copy(file, folder)
    _write_rows(folder)
    write_lerobot(folder / "demos", make_demos((5, 3, 4, 6)))
    build("smolvlm", folder / "random", text=_ONE_LAYER, vision=_ONE_LAYER)
    build("qwen3_vl", folder / "qwen3_vl")
    build_pi("pi0", folder / "pi0")
    _teach("thinker", {"data.train": "thoughts.jsonl"})
    _teach("boxer", {"data.train": "boxes.jsonl"})
    _teach("zoomer", {"data.train": "zooms.jsonl", "tools": {"use": ["zoom"], "describe": False}})
    screen = {"name": "lamps.py:Lamps", "workers": 0, "syntax": "ui_tars", "describe_actions": False, "history": 0}
    _teach("clicker", {"env": screen | {"max_steps": 2}, "rewards": ["success"]})


def _write_rows(folder: Path) -> None:
    random = np.random.default_rng(0)
    colours = read_rows(colour_rows(folder, 24))

    def box() -> list[int]:
        return [*random.integers(0, 28, 2).tolist(), *random.integers(36, 64, 2).tolist()]

    def click(image: str) -> dict[str, Any]:
        return {"image": image, "action": {"action": "click", "point": [32, 32]}, "box": box()}

    def thought(answer: str) -> str:
        return f"<think>{random.choice(list('abc'))}</think><answer>{answer}</answer>"

    files = {
        "few": colours[:3],
        "held_out": colours[-4:],
        "levels": [row | {"level": index % 3} for index, row in enumerate(colours[:12])],
        "others": [row | {"prompt": "Which?"} for row in colours[12:20]],
        "thoughts": [row | {"demonstration": thought(row["answer"])} for row in colours],
        "boxes": [row | {"prompt": "Box it.", "answer": box()} for row in colours],
        "zooms": [row | {"evidence": box(), "answer": int(random.integers(1, 4))} for row in colours],
        "recorded": [
            {"prompt": "Switch every lamp off.", "steps": [click(f"{first + step}.png") for step in range(2)]}
            for first in range(0, 24, 2)
        ],
        "clips": [
            {"prompt": "How long?", "videos": [write_video(folder / f"{frames}.mp4", frames).name], "answer": frames}
            for frames in range(4, 16)
        ],
    }
    for name, rows in files.items():
        write_rows(folder / f"{name}.jsonl", rows)


def _teach(name: str, task: dict[str, Any]) -> None:
    """A random model calls no tool and clicks on nothing, so one is shown how and exported."""
    with tempfile.TemporaryDirectory() as scratch:
        settings = {
            "model": {"name": "random", "language": "full", "coordinates": 9, "device": "cpu", "dtype": "float32"},
            "data.max_pixels": 1024,
            "algorithm": "sft",
            "rollout": {"prompts_per_step": 2, "max_new_tokens": 40},
            "train": {"steps": 100, "learning_rate": 5e-3, "schedule": "linear"},
            "checkpoint.every": 100,
            "eval.limit": 0,
            "run.dir": f"{scratch}/run",
        }
        mmrl.export(mmrl.train("image_qa", settings | task).dir, name)


if __name__ == "__main__":
    build_inputs(Path.cwd())
