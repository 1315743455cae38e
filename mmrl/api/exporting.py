"""Writes models for others to use: exports, merges of several, and uploads."""

import os
from collections.abc import Sequence
from pathlib import Path

from mmrl.redaction import redacting_errors
from mmrl.runs.named_models import ModelName, NamedModel
from mmrl.runs.selection import run_and_step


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
    folder, step = run_and_step(run, checkpoint)
    moved = {} if base is None else {"model.name": os.fspath(base)}

    from mmrl.runs import export as exports

    return exports.export(folder, Path(out).expanduser(), step, adapter, moved, dtype)


@redacting_errors()
def merge(
    models: Sequence[ModelName],
    out: str | os.PathLike[str],
    *,
    method: str = "mean",
    weights: Sequence[float] | None = None,
    scale: float | Sequence[float] = 1.0,
) -> None:
    """Average runs, checkpoints (`RUN:STEP`) or exports of one base model into a new export, as `mmrl merge` does.

    `method` is `mean`, under `weights`, or `ram`. `scale` multiplies the merged update: one number, or one for each
    third of the language model's layers.
    """
    found = [NamedModel.find(name) for name in ([models] if isinstance(models, str | os.PathLike) else models)]

    from mmrl.runs.merging import Merge

    Merge(found, method, weights, list(scale) if isinstance(scale, Sequence) else [scale]).write(Path(out).expanduser())


@redacting_errors()
def push(export: str | os.PathLike[str], repository: str, *, public: bool = False) -> str:
    """Upload an export with its model card to the Hugging Face Hub, as `mmrl push` does. Returns its address.

    A new repository is private, unless it is to be `public`.
    """
    from mmrl.runs.export.hub import upload

    return upload(Path(export).expanduser(), repository, public)
