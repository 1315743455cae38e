"""Training, planning and evaluating, for Python and the command line alike.

Each function checks all that it can before it imports torch, so that a mistake is reported at once.
"""

import hashlib
import json
import os
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from numbers import Integral, Real
from pathlib import Path
from typing import Any

from mmrl.config.python_call import Given, Rewards, Tools, read_call
from mmrl.config.recipes import derive, load_config
from mmrl.config.schema import Config
from mmrl.config.secrets import with_secrets
from mmrl.config.stages import with_own_parts
from mmrl.data.loading import Splits, load_eval_tasks, load_split, load_splits
from mmrl.envs.tools.definition import Toolsets
from mmrl.errors import InputError
from mmrl.modalities import closing_decoders
from mmrl.models.requirements import require_device
from mmrl.ranks import Ranks
from mmrl.redaction import redacting_errors
from mmrl.rewards.scoring import Scorers
from mmrl.robots.embodiment import Embodiment
from mmrl.runs import resuming
from mmrl.runs.first_release import with_first_defaults
from mmrl.runs.folder import PREDICTIONS, RunFolder
from mmrl.runs.formats import EXPORT_MANIFEST, read_manifest
from mmrl.runs.reopening import beside_training, held_out, scoring_config
from mmrl.runs.selection import step_to_use
from mmrl.runs.shared_folder import require_shared
from mmrl.runs.trust import trust
from mmrl.training.auto.choices import announced, as_trained, with_choices
from mmrl.training.auto.prompts import choose_prompting
from mmrl.training.task_setup import TaskSetup, check_rewards

_LARGEST_CARD_GB = 4096  # more is a size in MB or in bytes


@dataclass(frozen=True)
class Run:
    """A finished run."""

    dir: Path
    summary: dict[str, Any]  # as in `summary.json`


@redacting_errors()
def train(
    recipe: str | os.PathLike[str],
    overrides: Mapping[str, Any] | None = None,
    *,
    rewards: Rewards | None = None,
    tools: Tools | None = None,
) -> Run:
    """Train a shipped recipe or a YAML file, or resume it if its `run.dir` holds a run.

    `overrides` are by dotted key, as in `{"train.steps": 50}`. There, `data.train` and `data.eval` may be rows:
    a list of dicts or a `datasets.Dataset`. `rewards` replace the recipe's: each is a function, or is written as
    in a recipe. The first is the score that evaluation reports. `tools` are given in the same way.
    """
    with Ranks.from_launcher() as ranks:
        _refuse_later_format(recipe)
        return _train(*read_call(recipe, overrides, rewards, tools), ranks)


@closing_decoders()
def _train(config: Config, given: Given, ranks: Ranks) -> Run:
    folder = _folder(config)
    ranks.join(config.model.device, config.run.link_timeout)  # first, so that all hear of what one host lacks
    require_device(config.model.device)
    require_shared(folder.path, config.run.link_timeout, ranks)
    config = with_own_parts(config)
    if (record := folder.split()) is not None:
        config = as_trained(config, folder.trained_config())
    config = announced(config, choose_prompting(config, given.rows))
    setup = TaskSetup(config, given)
    splits = setup.load(record)
    with folder.locked() if ranks.is_first else nullcontext():
        if folder.has_trained():
            config = with_first_defaults(config, folder.trained_config(), folder.is_of_first_release)
        inputs = resuming.prepare(folder, config, splits, given, setup.scorers, setup.toolsets)
        trust(config)

        from mmrl.training import trainer

        with resuming.noting_stop(folder, config) if ranks.is_first else nullcontext():
            return Run(folder.path, trainer.train(folder, config, splits, setup.scorers, inputs, ranks))


@redacting_errors()
def check(
    recipe: str | os.PathLike[str],
    overrides: Mapping[str, Any] | None = None,
    *,
    rewards: Rewards | None = None,
    tools: Tools | None = None,
    rollouts: bool = False,
) -> dict[str, Any]:
    """What `mmrl check --json` prints, for the arguments of `train`. `rollouts` also samples from the model."""
    config, given = read_call(recipe, overrides, rewards, tools)
    if rollouts:
        require_device(config.model.device)
    config = with_own_parts(config)
    config = with_choices(config, choices := choose_prompting(config, given.rows))
    setup = TaskSetup(config, given)
    splits = {"train": load_split(config, "train", given.rows)}
    if config.data.eval is not None:
        splits["eval"] = load_split(config, "eval", given.rows)

    from mmrl.envs.pools import EnvPools
    from mmrl.runs.base_model import require_folder
    from mmrl.training.preflight import check as preflight

    require_folder(config.model.name)
    with EnvPools() as envs:
        return preflight.check(config, setup, splits, envs, rollouts, choices)


@redacting_errors()
def export(
    run: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    checkpoint: str | int = "best",
    adapter: bool = False,
    dtype: str | None = None,
    base: str | os.PathLike[str] | None = None,
) -> str | None:
    """Write a run's model to the new folder `out`, as `mmrl export` does. Returns the command that serves it, if any.

    `dtype` is `"float32"`, `"bfloat16"` or `"float16"`. `base` is where the base model is now, if it has moved.
    """
    folder = RunFolder.existing(Path(run))
    step, moved = step_to_use(folder, checkpoint), {} if base is None else {"model.name": os.fspath(base)}

    from mmrl.runs import export as exports

    return exports.export(folder, Path(out).expanduser(), step, adapter, moved, dtype)


@redacting_errors()
def plan(
    recipe: str | os.PathLike[str], overrides: Mapping[str, Any] | None = None, *, gpu_memory: float, gpus: int = 1
) -> dict[str, Any]:
    """What `mmrl plan --json` prints: a recipe's memory on each of `gpus` cards of `gpu_memory` GB (2**30 bytes).

    It reads the model's configuration, and no weights or data. It needs no GPU.
    """
    if isinstance(gpu_memory, bool) or not isinstance(gpu_memory, Real) or not 0 < gpu_memory <= _LARGEST_CARD_GB:
        raise InputError(f"The GPU's memory is given as {gpu_memory!r}. Give the GB of one card, such as 24.")
    if isinstance(gpus, bool) or not isinstance(gpus, Integral) or gpus < 1:
        raise InputError(f"The number of GPUs is given as {gpus!r}. Give a whole number from 1 up.")
    config = with_own_parts(read_call(recipe, overrides, None)[0])

    from mmrl.planning.planner import Planner
    from mmrl.planning.report import for_card
    from mmrl.runs.base_model import require_folder

    require_folder(config.model.name)
    # The question is about a GPU, even for a recipe that was written for a CPU.
    return for_card(Planner(derive(config, {"model.device": "cuda"}), int(gpus)), float(gpu_memory))


def evaluate(target: str, overrides: Mapping[str, Any], checkpoint: str | None = None) -> dict[str, Any]:
    """Score a run's checkpoint or a recipe's untrained model. `predictions` names the saved file."""
    path = Path(target).expanduser()
    is_run = RunFolder(path).manifest_file.exists() or checkpoint is not None
    if (path / EXPORT_MANIFEST).is_file():
        is_adapter = "base" in read_manifest(path / EXPORT_MANIFEST)
        model = f"model.name=BASE model.adapter={target}" if is_adapter else f"model.name={target}"
        raise InputError(f"{target} is an export. Evaluate it in a recipe: mmrl eval RECIPE {model}.")
    if is_run:
        folder = RunFolder.existing(Path(target))
        step = folder.find_step(checkpoint or "best")
        config = scoring_config(folder, overrides)
    else:
        config, step = with_secrets(load_config(target, overrides)), 0
        folder = _folder(config)
    require_device(config.model.device)
    config = announced(config, choose_prompting(config))
    if config.eval.limit == 0:
        raise InputError("eval.limit is 0, so there is nothing to evaluate. Set it, and data.eval if need be.")
    if is_run:
        splits = beside_training(folder, held_out(folder, config, overrides), config.data.near_copies)
    else:
        splits = load_splits(config) if config.data.eval is None else Splits([], load_eval_tasks(config))
    tested = [task.settings for task in splits.eval]
    scorers, toolsets = Scorers(tested), Toolsets(tested)
    splits = Splits(splits.train, list(map(toolsets.attach, splits.eval)))
    toolsets.refuse_unused(splits.eval)
    check_rewards(scorers, splits.eval, [], config.data.skip_bad_rows)

    from mmrl.models.policy import Policy
    from mmrl.runs.policies import open_policy, starting_policy
    from mmrl.training.evaluation import evaluate_alone

    def load(embodiment: Embodiment | None) -> Policy:
        return open_policy(folder, config, step) if is_run else starting_policy(config, embodiment, trainable=False)

    settings = hashlib.sha256(json.dumps(config.flat()).encode()).hexdigest()[:8]
    out = Path(f"{folder.eval_dir(step)}-{settings}")  # beside the run's own evaluations, never over them
    return {
        **evaluate_alone(load, scorers, splits, config, out, folder.embodiment() if is_run else None),
        "step": step,
        "predictions": str(out / PREDICTIONS),
    }


def _refuse_later_format(recipe: str | os.PathLike[str]) -> None:
    """Refuses the recipe of a run in a later format, before its keys are refused as unknown."""
    path = Path(recipe).expanduser()
    if path == (folder := RunFolder(path.parent)).config_file and folder.manifest_file.is_file():
        folder.manifest()


def _folder(config: Config) -> RunFolder:
    assert config.run.dir is not None, "load_config gives every recipe a folder"
    return RunFolder(config.run.dir)
