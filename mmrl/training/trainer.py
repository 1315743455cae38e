"""Assembles a run from its settings, and trains it from wherever it stands."""

import platform
from collections.abc import Mapping
from dataclasses import asdict, replace
from functools import partial
from importlib.metadata import version
from itertools import pairwise
from statistics import fmean
from typing import Any

from mmrl.config.schema import Config
from mmrl.data.loading import Splits
from mmrl.envs.worlds import Worlds
from mmrl.errors import InputError
from mmrl.log import log
from mmrl.modalities.screenshot import latest_screenshot
from mmrl.models.encoder import Encoder
from mmrl.models.memory import explaining_out_of_memory
from mmrl.models.policies import build_policy
from mmrl.models.policy import Policy
from mmrl.models.sharing import choose_path
from mmrl.rewards.scoring import Scorer
from mmrl.rollout.damage import DamagedImages
from mmrl.rollout.driver import Driver
from mmrl.rollout.embodiment import settle
from mmrl.rollout.player import Player
from mmrl.rollout.sampler import LocalSampler
from mmrl.runs import files, identity
from mmrl.runs.checkpoints import Checkpoint
from mmrl.runs.folder import RunFolder
from mmrl.runs.prompting import Prompting
from mmrl.training.evaluation import blind_baseline, evaluate, paired_gain
from mmrl.training.loop import run_loop
from mmrl.training.preflight.demonstrations import check_stages
from mmrl.training.preflight.rehearsal import rehearse
from mmrl.training.preflight.screening import Screening, screen
from mmrl.training.progress import Progress
from mmrl.training.schedule import Schedule
from mmrl.types import Observation, Task

_PACKAGES = ("mmrl", "torch", "torchvision", "transformers", "tokenizers", "peft", "pillow", "numpy")


@explaining_out_of_memory()
def train(
    folder: RunFolder, config: Config, splits: Splits, scorer: Scorer, fingerprints: Mapping[str, str]
) -> dict[str, Any]:
    """Returns the summary. The caller holds the folder's lock, and has compared settings and data."""
    with Worlds(config.env) as worlds:
        return _train(folder, config, splits, scorer, fingerprints, worlds)


def _train(
    folder: RunFolder, config: Config, splits: Splits, scorer: Scorer, fingerprints: Mapping[str, str], worlds: Worlds
) -> dict[str, Any]:
    if not folder.has_trained():
        files.remove(folder.demonstrations_file)  # the settings may have changed
    config, splits = settle(config, splits, worlds, folder.demonstrations_file)
    # With no weights, so that a wrong row is reported before any download.
    player = Player(Encoder.without_weights(config), worlds, config)
    usable = screen(splits.train, scorer, player, config)
    held_out = screen(splits.eval, scorer, player, config).tasks if splits.eval else []
    shown = screen(splits.imitated, None, player, config) if splits.imitated else Screening()
    splits = replace(splits, train=usable.tasks, eval=held_out, imitated=shown.tasks)
    for problem in check_stages(config, splits, scorer, player):
        log.warning(problem.message)

    log.info(f"Loading {config.model.name}.")
    policy = build_policy(config)
    if folder.has_trained():
        identity.refuse(folder, identity.changed_content(folder, {identity.MODEL: policy.fingerprint}))
    total_steps = config.total_steps(len(usable.tasks))
    start = max(folder.checkpoint_steps(), default=0)
    if start > total_steps:
        raise InputError(f"The run has done {start} steps. Set train.steps to {start} or more.")

    choose_path(policy, config.train.shared_context, usable.probe)
    _describe(policy, len(usable.tasks), len(held_out), total_steps)
    if start < total_steps:
        rehearse(policy, usable.longest, config)
    policy.vision.forget()  # so that the first step does the work of any other
    if not start:
        policy.calibrate(shown.seen or usable.seen)

    damaged = DamagedImages(config.data.max_damaged * (len(splits.train) + len(held_out)))
    driver = Driver(Player(policy.encoder, worlds, config), LocalSampler(policy), scorer, damaged)
    schedule = Schedule(config, splits, policy, driver, total_steps)
    if start:
        log.info(f"Resuming {folder.path} after step {start}.")
        schedule.current(start).restore(Checkpoint.read(folder.checkpoint_dir(start)))
        policy.version = start
    seen = (turn for context in usable.extremes for turn in context.turns if isinstance(turn, Observation))
    on_screens = latest_screenshot(list(seen)) is not None
    _claim(
        folder, config, policy, Prompting.of(config, splits.train, worlds.actions if on_screens else None), fingerprints
    )
    folder.rewind(start)
    folder.save_pictures({"played": usable.seen, "demonstrated": shown.seen})

    evaluator = partial(evaluate, driver, held_out, config) if held_out else None
    run = Progress(folder, config, policy, total_steps, evaluator)
    with run.saving_on_stop():
        run_loop(run, schedule)
    return _summarise(folder, driver, held_out, policy)


def _describe(policy: Policy, tasks: int, held_out: int, total_steps: int) -> None:
    path = "shared-context" if policy.shares_context else "plain"
    log.info(
        f"Training {_trained_parameters(policy):,} weights on {policy.device} in {_dtype_name(policy)}, "
        f"on the {path} path, for {total_steps} steps.\n"
        f"{tasks} training tasks, {held_out} held out; at most {policy.family.max_pixels} pixels an image."
    )


def _claim(
    folder: RunFolder, config: Config, policy: Policy, prompting: Prompting, fingerprints: Mapping[str, str]
) -> None:
    """Write the run's settings. Until it has trained a step, they may still change."""
    manifest = {
        "versions": {"python": platform.python_version(), **{name: version(name) for name in _PACKAGES}},
        "device": str(policy.device),
        "dtype": _dtype_name(policy),
        "shared_context": policy.shares_context,
        "trained_parameters": _trained_parameters(policy),
        "prompting": asdict(prompting),
        "fingerprints": {identity.MODEL: policy.fingerprint, **fingerprints},
    }
    if folder.has_trained():
        recorded = folder.manifest()
        if moved := [key for key in ("versions", "device", "dtype") if recorded[key] != manifest[key]]:
            log.warning(f"Resuming with other {' and '.join(moved)}, so results will differ in their rounding.")
    else:
        files.remove(folder.eval_dir(0))
    folder.write_settings(config, manifest)


def _summarise(folder: RunFolder, driver: Driver, held_out: list[Task], policy: Policy) -> dict[str, Any]:
    history, results, steps = folder.metrics(), folder.evaluations(), policy.version
    useful = [metrics["useful_groups"] for metrics in history if metrics["useful_groups"] is not None]
    baseline = blind_baseline(driver.player, driver.scorer, held_out, folder.eval_dir(steps)) if held_out else None

    def gain(before: int, after: int) -> dict[str, Any] | None:
        return (
            paired_gain(folder.eval_dir(before), folder.eval_dir(after)) if {before, after} <= results.keys() else None
        )

    summary = {
        "steps": steps,
        "seconds": sum(metrics["seconds"] for metrics in history),
        "useful_groups": fmean(useful) if useful else None,
        "trained_tokens": sum(metrics["trained_tokens"] for metrics in history),
        "eval_before": results.get(0),
        "eval_after": results.get(steps),
        "baseline": baseline,
        "gain": gain(0, steps),
        "stages": [
            {"last_step": last, "eval_after": results.get(last), "gain": gain(before, last)}
            for before, last in pairwise([0, *{metrics["stage"]: metrics["step"] for metrics in history}.values()])
        ],
        "best_step": folder.best_step(),
        "images_encoded": policy.vision.images_encoded,
    }
    files.write_json(folder.summary_file, summary)
    return summary


def _trained_parameters(policy: Policy) -> int:
    return sum(parameter.numel() for parameter in policy.trained.values())


def _dtype_name(policy: Policy) -> str:
    return str(policy.dtype).removeprefix("torch.")
