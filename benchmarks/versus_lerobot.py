"""Compares SmolVLA's actions in mmrl and in LeRobot, as a checkpoint is loaded and after it is trained and exported.

    python benchmarks/versus_lerobot.py PYTHON [--tiny] [--store]

PYTHON is the interpreter of an environment with `lerobot[smolvla]==0.7.1`, which needs Python 3.12. Both sides get the
same noise, raw state, and two pictures that are not square, with a short instruction and one that is cut. Their
unnormalised actions are compared, in float32 on the CPU. It fails if any differ by more than 1e-4.

The models are tiny ones in each arrangement of layers, and one that LeRobot makes at its default sizes from the
pretrained SmolVLM2-500M and a seeded expert. That one takes about 5 GB of memory, and three minutes of one core.
"""

import argparse
import gc
import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
from common import print_header, print_row

import mmrl

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.support import tiny_smolvla as tiny
from tests.support.robots import robot_named

TOLERANCE = 1e-4
# A step of cloning and one of RL, which change the expert and the language model.
TRAINING = {
    "model": {"device": "cpu", "dtype": "float32", "language": "lora"},
    "env": {"name": robot_named("TwoCameras"), "workers": 0},
    "robot": {"head": "flow_sde", "flow_steps": 10, "expert_episodes": 1},
    "rewards": ["return"],
    "algorithm": "grpo",
    "stages": [{"steps": 1, "algorithm": "sft"}, {}],
    "rollout": {"prompts_per_step": 1, "group_size": 2},
    "train": {"steps": 2, "learning_rate": 1e-4},
    "eval": {"limit": 0},
    "checkpoint": {"keep": 1},
}


@dataclass(frozen=True)
class Comparison:
    """mmrl's actions, and how LeRobot is to load the folder that should give the same."""

    model: str
    when: str
    actions: Any
    job: list[str]
    moved: float | None = None  # by training
    must_match: bool = True


def run_lerobot(python: str, jobs: list[Any], scratch: Path) -> list[Any]:
    (file := scratch / "jobs.json").write_text(json.dumps(jobs))
    environment = os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1", "WANDB_MODE": "disabled", "PYTHONPATH": ""}
    side = Path(__file__).with_name("lerobot_side.py")
    subprocess.run([python, side, file], env=environment, stdout=sys.stderr, check=True)
    return json.loads(file.read_text())


def actions_at(run: Path, step: int | str, shown: list[dict[str, Any]]) -> Any:
    gc.collect()  # the model that was loaded last
    return tiny.actions_of(mmrl.load_agent(run, checkpoint=step), shown)


def run_mmrl(name: str, settings: dict[str, Any], scale: int, scratch: Path) -> list[Comparison]:
    """Trains and exports a model. `scale` multiplies the size of the pictures."""
    run, export, file = (scratch / f"{name}-{part}" for part in ("run", "export", "shown.npz"))
    shown = tiny.observations(scale)
    np.savez(file, **{key: np.stack([own[key] for own in shown]) for key in shown[0]})
    (recipe := scratch / "recipe.yaml").write_text(json.dumps(TRAINING))
    mmrl.train(recipe, settings | {"run.dir": run})
    gc.collect()
    mmrl.export(run, export, checkpoint="last")
    before, after = (actions_at(run, step, shown) for step in (0, "last"))
    job, moved = ["act", str(export), str(file)], np.abs(after - before).max()
    found = [Comparison(name, "Exported", after, [*job, "own backbone"], moved)]
    if "model.new_expert" not in settings:
        found.insert(0, Comparison(name, "Loaded", before, ["act", settings["model.name"], str(file), "cast"]))
    if name == "full":
        found.append(Comparison(name, "Exported, in LeRobot's own dtypes", after, [*job, "as it is"], moved, False))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("python", help="the interpreter that has LeRobot")
    parser.add_argument("--tiny", action="store_true", help="leave out the model of full size")
    parser.add_argument("--store", action="store_true", help="write LeRobot's actions for the tests")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        scratch, comparisons = Path(folder), []
        backbone = tiny.build_backbone(scratch / "backbone")
        for name, variant in tiny.VARIANTS.items():
            model = tiny.build_smolvla(scratch / name, backbone, **variant)
            comparisons += run_mmrl(name, {"model.name": model, "robot.chunk": 4}, 1, scratch)
        new = {"model.name": backbone, "model.new_expert": "smolvla", "model.expert_layers": 4}
        new |= {"model.tower_layers": 1, "model.connector": "full", "data.max_pixels": 48**2, "robot.chunk": 1}
        new |= {"robot.relative_actions": [0, 2]}
        comparisons += run_mmrl("new", new, 1, scratch)
        if not options.tiny:
            run_lerobot(options.python, [["make", model := str(scratch / "full"), tiny.CAMERAS, tiny.TABLE]], scratch)
            with ProcessPoolExecutor(1, get_context("spawn")) as apart:  # so that its memory is free for LeRobot
                full = {"model.name": model, "robot.chunk": 50}
                comparisons += apart.submit(run_mmrl, "full", full, 5, scratch).result()
        results = run_lerobot(options.python, [own.job for own in comparisons], scratch)

    print_header("Model", "When", "Largest difference", "Training moved the actions by")
    stored, failed = {}, False
    for own, theirs in zip(comparisons, results, strict=True):
        carried_out = np.array(theirs)[:, : own.actions.shape[1]]
        difference = np.abs(carried_out - own.actions).max()
        print_row(own.model, own.when, f"{difference:.1e}", "" if own.moved is None else f"{own.moved:.1e}")
        failed |= own.must_match and not difference <= TOLERANCE
        if own.when == "Loaded" and own.model in tiny.VARIANTS:
            stored[own.model] = carried_out.round(6).tolist()
    if options.store:
        tiny.STORED.write_text(json.dumps(stored) + "\n")
    sys.exit(int(failed))


if __name__ == "__main__":
    main()
