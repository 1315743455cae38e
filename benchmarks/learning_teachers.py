"""The models that some tasks of learning.py learn from. Each is trained once, into the folder of the runs."""

from pathlib import Path
from typing import Any

import mmrl
from mmrl.runs.files import read_json_lines

Settings = dict[str, Any]

TEACHER = "HuggingFaceTB/SmolVLM2-500M-Video-Instruct"


def trained_once(recipe: str, settings: Settings, folder: Path) -> str:
    if not (folder / "finished").exists():
        mmrl.train(recipe, settings | {"run.dir": folder})
        (folder / "finished").touch()
    return str(folder.absolute())


def teacher(labelled: Settings, runs: Path) -> str:
    return trained_once("image_qa", labelled | {"model.name": TEACHER, "algorithm": "sft"}, runs / "teacher")


def answered_by(model: str, rows: list[dict[str, Any]], runs: Path) -> list[dict[str, Any]]:
    """The rows, with the model's answers as their labels."""
    mmrl.predict(model, rows, out := runs / "teachers-answers.jsonl")
    return [row | {"answer": line["response"]} for row, line in zip(rows, read_json_lines(out), strict=True)]


def reward_model(labelled: Settings, runs: Path) -> str:
    """It learns from the outcomes of a short run of GRPO, and so from the mistakes that this policy makes."""
    sampling = {"algorithm": "grpo", "train.steps": 50, "data.validation": 0, "eval.limit": 0}
    rollouts = trained_once("image_qa", labelled | sampling, runs / "outcomes")
    grading = {"data.responses": rollouts, "data.eval": None, "train.steps": 60}
    return trained_once("reward_model", labelled | grading, runs / "reward-model")
