"""A run's summary, as in `summary.json`, from what its folder holds."""

from collections.abc import Sequence
from dataclasses import asdict
from itertools import pairwise
from statistics import fmean
from typing import Any

from mmrl.runs.assessment import assess
from mmrl.runs.changes import Prediction, paired
from mmrl.runs.folder import RunFolder
from mmrl.runs.statistics import mean_gain
from mmrl.runs.verdict import source_verdict, verdict


def summarise(
    folder: RunFolder, step: int, constants: Sequence[Prediction] = (), finished: bool = True
) -> dict[str, Any]:
    """The summary of the weights after `step`. `constants` are the input-blind baseline's predictions."""
    history, results, validations = folder.metrics(), folder.evaluations(), folder.validations()
    useful = [metrics["useful_groups"] for metrics in history if metrics["useful_groups"] is not None]
    ends = list({metrics["stage"]: metrics["step"] for metrics in history}.values())
    latest = max(results, default=0)

    def gain(before: int, after: int) -> dict[str, Any] | None:
        return mean_gain(paired(folder.predictions(before), folder.predictions(after)))

    summary = {
        "steps": len(history),
        "seconds": sum(metrics["seconds"] for metrics in history),
        "useful_groups": fmean(useful) if useful else None,
        "trained_tokens": sum(metrics["trained_tokens"] for metrics in history),
        "best_step": step,
        "validation": validations.get(step),
        **assess(folder.predictions(0), folder.predictions(step) if latest else [], constants),
        "eval_before": results.get(0),
        "eval_after": results.get(step) if latest else None,
        "last": {"step": latest, "eval_after": results[latest], "gain": gain(0, latest)} if latest > step else None,
        "stages": [
            {"last_step": last, "eval_after": results.get(last), "gain": gain(before, last)}
            for before, last in pairwise([0, *ends])
        ],
    }
    if "exchanged" not in results.get(step, {}):  # constants alone cannot show that it looks
        for figures in (summary, *summary["by_source"].values()):
            figures["gain_over_blind"] = None
    for figures in summary["by_source"].values():
        figures["verdict"] = asdict(source_verdict(figures, finished))
    return {**summary, "verdict": asdict(verdict(summary, finished))}
