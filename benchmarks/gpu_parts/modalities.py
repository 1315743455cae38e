"""Part 5: short runs on videos, on episodes of several turns and with each robot head."""

import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from gpu_parts.checks import Bench, Check, Trial, require
from gpu_parts.models import random_qwen, run_settings, train_briefly
from tests.support.robots import HEADS
from tests.support.rows import picture, write_rows

STEPS = 3


def checks(bench: Bench) -> Iterator[Check]:
    yield Check("video", partial(video, True), 150)  # it builds the model
    yield Check("several turns", several_turns, 120)
    for head in HEADS:
        yield Check(f"robot with {head}", partial(robot, head), 90)
    yield Check("video on the plain path", partial(video, False), 120)


def fixed_work(trial: Trial) -> dict[str, Any]:
    """Overrides of the recipe `reference`, whose answers all have one length."""
    bench, tokens = trial.bench, trial.bench.size(32, 4)
    rollout = {"prompts_per_step": bench.size(4, 1), "min_new_tokens": tokens, "max_new_tokens": tokens}
    return run_settings(trial, random_qwen(bench)) | {
        **{f"rollout.{key}": value for key, value in rollout.items()},
        "train.steps": STEPS,
        "train.micro_batch_tokens": None,
        "data.cache_mb": 4096,
    }


def require_path(settings: dict[str, Any], shared: bool) -> None:
    manifest = json.loads(Path(settings["run.dir"], "run.json").read_text())
    require(manifest["shared_context"] == shared, "The run gave up the shared path. log.txt says why.")


def video(shared: bool, trial: Trial) -> None:
    """The clips are lists of frames: decoding a file is work for the CPU, and needs the largest wheel of all."""
    settings, frames, side = fixed_work(trial), trial.bench.size(16, 4), trial.bench.size(448, 64)
    rows = []
    for clip in range(settings["rollout.prompts_per_step"] * STEPS):
        names = [f"{clip}-{frame}.jpg" for frame in range(frames)]
        for frame, name in enumerate(names):
            picture(size=(side, side), seed=clip * frames + frame).save(trial.folder / name)
        rows.append({"prompt": "Describe this video.", "videos": [{"frames": names, "fps": 2}], "answer": str(clip)})
    settings |= {"data.train": str(write_rows(trial.folder / "rows.jsonl", rows)), "train.shared_context": shared}
    train_briefly(trial, "reference", settings)
    require_path(settings, shared)


def several_turns(trial: Trial) -> None:
    """Four turns with a picture each, of which the oldest leaves the context."""
    env = {"name": f"{Path(__file__).with_name('slides.py')}:Slides", "options": {"side": trial.bench.size(448, 64)}}
    settings = fixed_work(trial) | {f"env.{key}": value for key, value in env.items()}
    settings |= {"data.train": None, "env.max_steps": 4, "env.history": 2, "env.workers": 0}
    settings |= {"rollout.prompts_per_step": trial.bench.size(2, 1), "rollout.group_size": trial.bench.size(4, 2)}
    steps = train_briefly(trial, "reference", settings)
    require(all(step["episode_steps"] == 4 for step in steps), "The episodes did not take four turns.")
    require_path(settings, True)


def robot(head: str, trial: Trial) -> None:
    """Cloning and then RL, through the language model. Only the first head gets all of its layers."""
    bench = trial.bench
    cloning = {"steps": 2, "algorithm": "sft", "train": {"learning_rate": 1e-4, "minibatches": 1, "update_epochs": 1}}
    settings = run_settings(trial, random_qwen(bench, None if head == HEADS[0] else 2)) | {
        "model.language": "lora",
        "robot.head": head,
        "robot.reads": ["tower", "language"],
        "data.max_pixels": bench.size(256, 64) ** 2,
        "env.options": {"size": bench.size(256, 64), "dense": True},
        "rewards": ["return"],
        "stages": [cloning, {}],
        "rollout.prompts_per_step": 2,
        "rollout.group_size": bench.size(4, 2),
        "train.steps": 4,
        "train.learning_rate": 1e-6,
    }
    train_briefly(trial, "robot_reach", settings)
