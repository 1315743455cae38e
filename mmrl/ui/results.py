"""Reads a run folder for the report."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from pathlib import Path

from mmrl.errors import InputError, explaining
from mmrl.runs import files
from mmrl.runs.changes import PredictionPair, paired
from mmrl.runs.folder import RunFolder
from mmrl.runs.summary import summarise
from mmrl.runs.verdict import verdict

_MALFORMED = (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RecursionError, OSError)


class Results:
    """A run's settings, metrics, evaluations and verdict, whether or not it has finished."""

    def __init__(self, path: Path) -> None:
        self.folder = RunFolder.existing(path)
        self.name = self.folder.path.resolve().name
        self.gaps: list[str] = []  # what could not be read
        with reading(path):
            self.manifest, self.config = self.folder.manifest(), self.folder.config()
            self.metrics, self.evaluations = self.folder.metrics(), self.folder.evaluations()
            self.finished = self.folder.summary_file.exists()
            self.parent = self.folder.parent()
            self.lineage = [*(self.parent["metrics"] if self.parent else ()), *self.metrics]  # a parent's end at 0
            self.stage_ends = [0] * bool(self.parent) + list(
                {row["stage"]: row["step"] for row in self.metrics}.values()
            )[:-1]
            latest = max(self.evaluations, default=0)
            if self.finished:
                self.summary = files.read_json(self.folder.summary_file)
            else:
                self.summary = summarise(self.folder, latest, finished=False)
            # The step that the verdict is about. A summary without `last` is about the latest evaluation.
            self.judged_step = self.summary["best_step"] if self.summary.get("last") else latest
            self.shown_step = self.judged_step or latest  # in the examples, where the untrained model would not do
            self.verdict = verdict(self.summary, self.finished)

    @cached_property
    def changes(self) -> list[PredictionPair]:
        """The predictions before training, paired with those at `shown_step`."""
        with self.optional("The predictions"):
            if self.shown_step:
                return paired(self.folder.predictions(0), self.folder.predictions(self.shown_step))
        return []

    @contextmanager
    def optional(self, what: str) -> Iterator[None]:
        """Notes a part that cannot be read in `gaps`, and lets the report go on without it."""
        try:
            with reading(self.folder.path):
                yield
        except InputError as error:
            self.gaps.append(f"{what} could not be read. {error}")


def reading(path: object) -> AbstractContextManager[None]:
    return explaining(f"{path} holds a record that mmrl cannot use", *_MALFORMED, remedy="Restore it from a copy.")
