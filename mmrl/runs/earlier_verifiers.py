"""Tells a run of the first release whose rows get other verifiers today from one whose rows have changed."""

from collections.abc import Sequence
from dataclasses import replace

from mmrl.data.fingerprints import fingerprint
from mmrl.rewards.verifiers import VERIFIERS
from mmrl.runs import identity
from mmrl.runs.folder import RunFolder
from mmrl.runs.identity import Change, Terms
from mmrl.types import Task


def as_verifier_change(folder: RunFolder, tasks: Sequence[Task], change: Change) -> Change:
    """Makes `change` acceptable if the evaluation tasks differ in nothing but their verifiers.

    That release inferred from the labels alone, and no `data.verifier` restores what it gave a mixed source.
    """
    steps = folder.evaluations()
    if change.key != identity.EVAL_DATA or not (predictions := folder.predictions(max(steps, default=0))):
        return change
    recorded = {row["id"]: row.get("verifier") for row in predictions}
    earlier = [replace(task, verifier=recorded.get(task.id)) for task in tasks]
    # `spatial` followed the verifier, unless it was set.
    following = [replace(task, spatial=_is_spatial(task)) for task in earlier]
    first = next((task for task in tasks if task.verifier != recorded.get(task.id)), None)
    stored = folder.manifest()["fingerprints"][identity.EVAL_DATA]
    if first is None or stored not in (fingerprint(own, signed=True) for own in (earlier, following)):
        return change
    message = f"the verifier of {first.name} was {recorded.get(first.id)} and is now {first.verifier} (data.verifier)"
    return Change("data.verifier", message, Terms.ASKED, alters_scores=True)


def _is_spatial(task: Task) -> bool:
    return task.verifier in VERIFIERS and VERIFIERS[task.verifier].spatial and bool(task.images)
