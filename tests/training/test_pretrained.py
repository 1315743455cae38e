"""The pretrained SmolVLM2-256M learns from rewards alone."""

import PIL.Image
import pytest

import mmrl
from tests.support import DEVICE
from tests.support.policies import REAL_MODEL
from tests.support.rows import write_rows
from tests.support.runs import metrics

TRAINED = ["red", "green", "blue", "yellow"]
HELD_OUT = ["purple", "orange", "pink", "black", "white", "gray", "brown"]


def swatches(file, colours):
    """One question for all, so that only the image tells the answer."""
    for colour in colours:
        PIL.Image.new("RGB", (256, 256), colour).save(file.with_name(f"{colour}.png"))
    return write_rows(file, [{"prompt": "Name the color.", "images": [f"{c}.png"], "answer": c} for c in colours])


@pytest.mark.slow
def test_grpo_teaches_it_to_name_colours_that_were_never_rewarded(tmp_path):
    """Untrained, it begins a sentence and runs out of tokens. Learning the rewarded words would score 0 held out."""
    overrides = {
        "model.name": REAL_MODEL,
        "model.dtype": "float32",
        "model.device": DEVICE,
        "data.train": swatches(tmp_path / "train.jsonl", TRAINED),
        "data.eval": swatches(tmp_path / "eval.jsonl", HELD_OUT),
        "data.validation": 0,
        "data.max_pixels": 256**2,
        "rollout.prompts_per_step": 4,
        "rollout.group_size": 8,
        "rollout.max_new_tokens": 2,
        "algorithm": "grpo",
        "train.steps": 8,
        "train.learning_rate": 2e-4,
        "run.dir": tmp_path / "run",
    }
    run = mmrl.train("image_qa", overrides)
    rewards = [step["reward"] for step in metrics(run.dir)]
    before, after = run.summary["eval_before"], run.summary["eval_after"]
    assert rewards[0] < 0.25
    assert rewards[-1] > 0.6
    assert max(before["score"], after["exchanged"]["score"], run.summary["baseline"]["score"]) < 2 / 7
    assert after["score"] > 3 / 7
