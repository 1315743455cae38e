"""Chooses the checkpoint that `export`, `demo` and `load_agent` use."""

import os
from statistics import fmean

from mmrl.errors import InputError
from mmrl.log import log
from mmrl.runs.changes import paired
from mmrl.runs.folder import RunFolder, with_checkpoint
from mmrl.runs.identity import MENDABLE
from mmrl.runs.statistics import is_collapse, mean_gain


def run_and_step(name: str | os.PathLike[str], checkpoint: str | int = "best") -> tuple[RunFolder, int]:
    """The folder and the step to use of `RUN:STEP`, or of `RUN` at `checkpoint`."""
    path, written = with_checkpoint(name)
    folder = RunFolder.existing(path)
    return folder, step_to_use(folder, written or checkpoint)


def step_to_use(folder: RunFolder, checkpoint: str | int) -> int:
    """The step that `checkpoint` names. A `best` that has collapsed is refused, but `last` or a number is not."""
    step = folder.find_step(checkpoint)
    if checkpoint != "best":
        return step
    anyway = (
        f"To use it anyway, name it: {folder.path.name}:{step}, --checkpoint {step}, or in Python checkpoint={step}."
    )
    tested = max((own for own in folder.evaluations() if own <= step), default=0)  # a stop saves, and does not test
    if tested < step and 0 in folder.evaluations():
        unknown = f"Step {step} of {folder.path} has not been evaluated"
        if MENDABLE in folder.manifest():  # as when a reward cannot read what a collapsed model writes
            raise InputError(f"{unknown}, because an error stopped the run. Mend that and resume it. {anyway}")
        log.warning(f"{unknown}, because the run is unfinished.")
    changes = paired(folder.predictions(0), folder.predictions(tested))
    if (gain := mean_gain(changes)) and is_collapse(gain, before := fmean(own.before["score"] for own in changes)):
        after = before + gain["score"]
        raise InputError(
            f"The model of {folder.path} got worse: it went from {before:.3f} to {after:.3f} by step {tested}. "
            f"Train anew with a lower train.learning_rate. {anyway}"
        )
    if not step:
        start = "the parent" if folder.parent() else "the untrained model"
        log.warning(
            f"No checkpoint beat {start} on the validation tasks, so this is {start}. "
            "For the trained one, name the checkpoint `last`."
        )
    elif step < (last := folder.checkpoint_steps()[-1]):
        log.info(f"Using step {step} of {last}, which was best on the validation tasks.")
    return step
