"""Reads and writes OpenVLA's `norm_stats`, which hold the statistics of each data set that it was trained on."""

from pathlib import Path

import numpy as np

from mmrl.errors import InputError, parse_object, suggest
from mmrl.robots.embodiment import Scale
from mmrl.robots.policy.checkpoints import Json, VlaCheckpoint
from mmrl.text_files import read_text

STATISTICS = "dataset_statistics.json"


def read_scales(
    checkpoint: VlaCheckpoint, file: Path | None, state_size: int, action_size: int
) -> tuple[Scale, Scale] | None:
    """The scales of the state, which only a critic reads, and of the actions: from `file`, or the checkpoint's own."""
    if file is None:
        # A tuned checkpoint's config.json still lists the data sets of pretraining, and its own are in the other file.
        known, offered = norm_stats(checkpoint), checkpoint.side_file(STATISTICS) or norm_stats(checkpoint)
    else:
        known = offered = parse_object(read_text(file), f"robot.statistics: {file}")
    if not known:
        return None
    where, key = file or checkpoint.name, checkpoint.config.get("unnorm_key")
    if key is None and len(offered) > 1:
        raise InputError(
            f"{where} has the statistics of several data sets: {', '.join(offered)}. "
            "Name this robot's in model.trained_with.unnorm_key."
        )
    if key is not None and key not in known:
        raise InputError(f"model.trained_with.unnorm_key: {where} has no statistics of {key}. {suggest(key, known)}")
    actions = scale_of(known[key or next(iter(offered))])
    if len(actions.centre) != action_size:
        raise InputError(
            f"robot.statistics: the moves of {where} have {len(actions.centre)} values, and this robot's "
            f"{action_size}. To fit the policy to a new robot, set robot.statistics=demonstrations."
        )
    return Scale(centre=[0.0] * state_size, radius=[1.0] * state_size), actions


def norm_stats(checkpoint: VlaCheckpoint) -> Json:
    """All the checkpoint's entries, by data set."""
    return (checkpoint.config.get("norm_stats") or {}) | checkpoint.side_file(STATISTICS)


def scale_of(entry: Json) -> Scale:
    """Takes the 1% and 99% quantiles to -1 and 1. Values outside the entry's `mask`, such as a gripper's, stay."""
    actions = entry["action"]
    low, high = np.array([actions["q01"], actions["q99"]], np.float64)
    mask = np.broadcast_to(actions.get("mask", True), low.shape)
    if not (np.isfinite([low, high]).all() and (low <= high).all()):
        raise ValueError("q01 and q99 must be finite, and q01 the lesser")
    return Scale.between(np.where(mask, low, -1), np.where(mask, high, 1))


def entry_of(scale: Scale) -> Json:
    """The inverse of `scale_of`."""
    low, high = np.subtract(scale.centre, scale.radius), np.add(scale.centre, scale.radius)
    return {"action": {"q01": low.tolist(), "q99": high.tolist(), "mask": [True] * len(low)}}
