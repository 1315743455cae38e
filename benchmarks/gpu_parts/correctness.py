"""Part 1: exactness in bfloat16, a run whose reward rises, resuming and exporting."""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
import transformers as hf

import mmrl
from gpu_parts.checks import Bench, Check, Trial, require
from gpu_parts.exactness import check_exactness
from gpu_parts.models import random_qwen, run_settings, train, train_briefly
from mmrl.runs.export import export
from mmrl.runs.folder import RunFolder
from mmrl.runs.policies import open_policy
from tests.support.rows import COLOURS, colour_rows, picture
from tests.support.runs import metrics
from tests.support.tiny_models import SPECS, build

FIRST = "qwen3_vl"  # the family of most GPU recipes
TESTS = ["tests/models/test_sampling.py", "tests/models/test_lean_layers.py", "tests/training/test_small_device.py"]
TESTS += ["tests/training/test_learner.py", "-k", "not lost_episode"]  # which needs sums in a fixed order


def checks(bench: Bench) -> Iterator[Check]:
    yield Check(f"exact {FIRST}", partial(family_is_exact, FIRST), 90)
    yield Check("learning and exporting", learning, 120)
    yield Check("resuming", resuming, 45)
    for family in SPECS:
        if family != FIRST:
            yield Check(f"exact {family}", partial(family_is_exact, family), 45)
    yield Check("exact at Qwen3-VL-4B's widths", lambda trial: check_exactness(trial, random_qwen(bench, 2)), 120)
    yield Check("tests on the device", tests_pass, 150)


def tiny(trial: Trial, family: str) -> str:
    return str(build(family, trial.folder / "model"))


def family_is_exact(family: str, trial: Trial) -> None:
    check_exactness(trial, tiny(trial, family))


def colour_task(trial: Trial) -> dict[str, Any]:
    """One question for all rows, so that only the image tells the answer."""
    data = {"data.train": str(colour_rows(trial.folder / "data", 100)), "data.max_pixels": 64 * 64}
    return run_settings(trial, tiny(trial, FIRST)) | data | {"model.connector": "full", "train.learning_rate": 2e-3}


def learning(trial: Trial) -> None:
    settings = colour_task(trial) | {
        "rewards": ["match"],
        "rollout": {"prompts_per_step": 8, "group_size": 64, "max_new_tokens": 1, "batch_size": 512},
        "algorithm.entropy": 0.05,  # or a random model collapses to one colour before it has seen the other
        "train.steps": 32,
        "eval.limit": 20,
    }
    run = train(trial, "image_qa", settings)
    rewards = [step["reward"] for step in metrics(run.dir)]
    first, last = fmean(rewards[:4]), fmean(rewards[-4:])
    trial.figures.update(first_reward=first, last_reward=last, held_out_score=run.summary["eval_after"]["score"])
    require(last > first + 0.3, "The reward did not rise by 0.3.")
    exports_agree(trial, run.dir, len(rewards))


def exports_agree(trial: Trial, run: Path, step: int) -> None:
    """The run, its adapter, and its merged model in plain transformers must give the same answers."""
    device, merged, adapter = trial.bench.device, trial.folder / "merged", trial.folder / "adapter"
    export(RunFolder.existing(run), merged, step)
    export(RunFolder.existing(run), adapter, step, adapter=True)
    images = [picture(colour, seed=999) for colour in COLOURS]
    answers = {}
    for name, path in (("run", run), ("adapter", adapter)):
        agent = mmrl.load_agent(path, device=device)
        answers[name] = [agent.answer("Colour?", images=[image]) for image in images]

    processor = hf.AutoProcessor.from_pretrained(merged)
    model = hf.AutoModelForImageTextToText.from_pretrained(merged).to(device)
    question = {"type": "text", "text": "Colour?"}
    chats = [[{"role": "user", "content": [{"type": "image", "image": image}, question]}] for image in images]
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    inputs = processor.apply_chat_template(chats, **options).to(device)
    written = model.generate(**inputs, max_new_tokens=1)[:, -1:]
    answers["transformers"] = [text.strip() for text in processor.batch_decode(written, skip_special_tokens=True)]
    trial.figures.update({name: " and ".join(own) for name, own in answers.items()})
    require(
        answers["run"] == answers["adapter"] == answers["transformers"], "An export answers otherwise than its run."
    )


def resuming(trial: Trial) -> None:
    """The last step is taken again from the checkpoint before it. Kernels that add in no fixed order round it anew."""
    settings = colour_task(trial) | {"rewards": ["noise"], "rollout.max_new_tokens": 8, "algorithm.kl": 0.1}
    settings |= {"train.steps": 3, "checkpoint.every": 1, "train.learning_rate": 1e-4}
    train_briefly(trial, "image_qa", settings)
    folder = RunFolder.existing(Path(settings["run.dir"]))

    def weights(step: int) -> torch.Tensor:
        return torch.cat(
            [own.detach().flatten() for own in open_policy(folder, folder.config(), step).trained.values()]
        )

    before, unbroken = weights(2), weights(3)
    shutil.rmtree(folder.checkpoint_dir(3))
    train(trial, "image_qa", settings)
    trial.figures["error_over_update"] = ((weights(3) - unbroken).norm() / (unbroken - before).norm()).item()
    require(trial.figures["error_over_update"] < 0.1, "The resumed run took another step than the unbroken one.")


def tests_pass(trial: Trial) -> None:
    """Those that depend most on the device, of which one really runs out of memory."""
    how = ["-n", str(trial.bench.size(min(8, os.cpu_count() or 1), 0))]
    options = ["-q", "-m", "not slow", "--tb=short", "-p", "gpu_parts", "-p", "xdist.plugin", "-p", "no:cacheprovider"]
    command = [sys.executable, "-m", "pytest", *TESTS, *options, *how, f"--basetemp={trial.folder / 'tests'}"]
    variables = os.environ | {"OMP_NUM_THREADS": "1", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    variables["NVIDIA_TF32_OVERRIDE"] = "0"  # their tolerances are those of true float32
    done = subprocess.run(command, env=variables, stdout=subprocess.PIPE, text=True)
    print(done.stdout)
    trial.figures["pytest"] = done.stdout.strip().rpartition("\n")[2]
    require(done.returncode == 0, "log.txt names the tests that failed.")
