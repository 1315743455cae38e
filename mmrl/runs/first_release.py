"""Defaults, verifiers and layouts that have changed since the first release, whose runs must go on as they began."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from mmrl.config.data import POSING
from mmrl.config.recipes import derive
from mmrl.config.schema import Config
from mmrl.data.fingerprints import fingerprint
from mmrl.rewards.verifiers import VERIFIERS
from mmrl.types import Task

FIRST_MAX_PIXELS = 512 * 512


def as_first_read(config: Config) -> Config:
    """A recipe as the first release read it, when test rows took no prompts from their training source."""
    written = config.data.written("eval")
    posed = [config.data.completed(source).model_dump(include=POSING) for source in written]
    if posed != [source.model_dump(include=POSING) for source in config.data.sources("eval")]:
        pinned = [source.model_dump() | own for source, own in zip(written, posed, strict=True)]
        config = derive(config, {"data.eval": pinned})
    return _with_first_pixels(config)


def _with_first_pixels(config: Config) -> Config:
    """Gives an InternVL run with no `data.max_pixels` the one tile that it had. The default is now up to twelve."""
    if config.data.max_pixels is not None or not _is_internvl(config.model.name):
        return config
    return derive(config, {"data.max_pixels": FIRST_MAX_PIXELS})


def with_first_defaults(config: Config, trained: Config, is_first_release: bool) -> Config:
    """Migrates a recipe that resumes a run: keys that it leaves unset take the values that the run was `trained` with.

    Only keys whose default has changed do so. Any other difference is the user's, and is reported as one.
    """
    if is_first_release:
        config = as_first_read(config)
    elif trained.data.max_pixels == FIRST_MAX_PIXELS:
        config = _with_first_pixels(config)
    # The first release wrote out a 1 for these where the recipe left them unset.
    unset = (key for key in ("minibatches", "update_epochs") if getattr(config.train, key) is None)
    values: dict[str, object] = {f"train.{key}": 1 for key in unset if getattr(trained.train, key) == 1}
    if config.model.dtype == "auto":  # its GPU recipes named a dtype, where today's leave it to the card
        values["model.dtype"] = trained.model.dtype
    return derive(config, values)


def named_memories(listed: list[dict[str, Any]], config: Config) -> dict[str, dict[str, Any]]:
    """Names the states of an algorithm's parts, which the first release's checkpoints list in this order."""
    order = ("sampling", "sft", "exploration", "kl", "care", "successes", "self_imitation", "replay")
    keys = [key for key in order if key in config.algorithm.parts]
    if "kl" in keys and config.algorithm.option("kl_estimator") != "k1":
        keys.remove("kl")
    return dict(zip(keys, listed, strict=True))


def changed_verifier(tasks: Sequence[Task], predictions: Sequence[dict[str, Any]], recorded: str) -> str | None:
    """Describes the change, if the test tasks differ from their `recorded` fingerprint in nothing but verifiers.

    That release inferred from the labels alone, and no `data.verifier` restores what it gave a mixed source.
    """
    was = {row["id"]: row.get("verifier") for row in predictions}
    first = next((task for task in tasks if task.verifier != was.get(task.id)), None)
    earlier = [replace(task, verifier=was.get(task.id)) for task in tasks]
    following = [replace(task, spatial=_is_spatial(task)) for task in earlier]  # as `spatial` did, unless it was set
    if was and first and recorded in (fingerprint(own, signed=True) for own in (earlier, following)):
        return f"the verifier of {first.name} was {was.get(first.id)} and is now {first.verifier} (data.verifier)"
    return None


def _is_spatial(task: Task) -> bool:
    return task.verifier in VERIFIERS and VERIFIERS[task.verifier].spatial and bool(task.images)


def _is_internvl(name: str) -> bool:
    """Whether the model is an InternVL, by its cached configuration or else its name, so as to need no network."""
    from huggingface_hub import try_to_load_from_cache

    with suppress(OSError, ValueError):
        file = Path(name, "config.json") if Path(name).is_dir() else try_to_load_from_cache(name, "config.json")
        if isinstance(file, str | Path):
            return bool(json.loads(Path(file).read_bytes()).get("model_type") == "internvl")
    return "internvl" in name.lower()
