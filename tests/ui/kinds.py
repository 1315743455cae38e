"""A tiny run of each kind. A short SFT stage teaches the form of an answer, so that there is something to draw."""

import PIL.Image
import PIL.ImageDraw

import mmrl
from tests.support import DEVICE
from tests.support.rollouts import ROOT
from tests.support.rows import write_rows
from tests.support.videos import write_video

MARKUP = "<img src=x onerror=alert(1)> **b** ${6*7} {{6*7}}"
SCREEN = f"{ROOT / 'tests/ui/screen.py'}:Counter"


def square(number):
    image = PIL.Image.new("RGB", (100, 100), (235, 235 - number, 225))
    PIL.ImageDraw.Draw(image).rectangle((20, 20, 60, 60 + number % 2 * 10), fill="teal")
    return image


def image(folder):
    rows = []
    for number in range(10):
        square(number).save(folder / f"{number}.png")
        box = [20, 20, 60, 60 + number % 2 * 10]
        shown = ["zoom([10, 10, 80, 80])", str(box)]
        rows.append({"prompt": f"Box? {MARKUP}", "images": [f"{number}.png"], "answer": box, "demonstration": shown})
    data = {"data.train": str(write_rows(folder / "<b>rows.jsonl", rows)), "data.holdout": 0.4, "data.verifier": "iou"}
    # At a constant rate, the last step can undo what it has learned by heart.
    data["stages"] = [{"steps": 30, "algorithm": "sft", "train": {"learning_rate": 8e-3, "schedule": "linear"}}, {}]
    return "visual_tools", data | {"rewards": ["verifier", {"name": "tool_cost", "weight": 0.1}]}


def video(folder):
    rows = []
    for number in range(6):
        write_video(folder / f"{number}.mp4", 40 + number)
        rows.append({"prompt": "When?", "videos": [f"{number}.mp4"], "answer": [1, 2 + number % 2]})
    data = {"data.train": str(write_rows(folder / "rows.jsonl", rows)), "data.holdout": 0.5}
    return "video_qa", data | {"data.verifier": "temporal_iou", "video.frames": 3}


def gui(folder):
    env = {"env.name": SCREEN, "env.workers": 0, "env.max_steps": 3, "model.coordinates": 9}
    rows = write_rows(folder / "rows.jsonl", [{"seed": seed} for seed in range(8)])
    return "gui_agent", env | {"data.train": str(rows), "data.holdout": 0.4, "rollout.prompts_per_step": 1}


def recorded(folder):
    rows = []
    for number in range(6):
        square(number).save(folder / f"{number}.png")
        step = {"image": f"{number}.png", "action": {"action": "click", "point": [40, 40]}, "box": [20, 20, 60, 60]}
        rows.append({"prompt": "Press it twice.", "steps": [step, step]})
    data = {"data.train": str(write_rows(folder / "rows.jsonl", rows)), "data.holdout": 0.4, "data.near_copies": False}
    return "gui_recorded", data | {"model.coordinates": 9, "rollout.prompts_per_step": 1}


def robot(folder):
    rows = [{"seed": seed} for seed in range(16)]
    cloning = {"steps": 6, "algorithm": "sft", "train": {"learning_rate": 2e-3, "minibatches": 1, "update_epochs": 1}}
    head = {"env.options": {"size": 32, "dense": True}, "robot.chunk": 2, "model.language": "frozen"}
    return "robot_reach", head | {
        "data.train": rows,
        "data.eval": "builtin:seeds/test",
        "stages": [cloning, {}],
        "train.steps": 8,
    }


def train(kind, model, folder, **more):
    recipe, own = globals()[kind](folder)
    settings = {
        "model.name": model,
        "model.dtype": "float32",
        "model.device": DEVICE,
        "model.tower_layers": None,
        "model.language": "full",
        "data.max_pixels": 1024,
        "eval.limit": 4,
        "run.dir": str(folder / kind),
        "rollout.prompts_per_step": 2,
        "rollout.group_size": 4,
        "rollout.max_new_tokens": 28,
        "train.steps": 32,
        "train.learning_rate": 1e-4,
        "train.warmup_steps": 0,
        "checkpoint.every": 100,
        "stages": [{"steps": 30, "algorithm": "sft", "train": {"learning_rate": 8e-3}}, {}],
    }
    return mmrl.train(recipe, settings | own | more).dir
