"""Infers a verifier for each task that names none."""

from collections.abc import Sequence

from mmrl.grouping import grouped
from mmrl.rewards.verifiers.inference import infer_verifier
from mmrl.types import Task


def inferred_verifiers(tasks: Sequence[Task]) -> dict[Task, str]:
    """A verifier for each task that has an answer and names none, from such tasks of its source.

    One that stays open is an `Ambiguous`, which is refused only by a reward that would score with it.
    """
    open_tasks = [task for task in tasks if task.verifier is None and task.answer is not None]
    inferred: dict[Task, str] = {}
    for group in grouped(open_tasks, lambda task: task.source).values():
        names = infer_verifier([task.answer for task in group], [task.turns for task in group])
        inferred.update(zip(group, names, strict=True))
    return inferred
