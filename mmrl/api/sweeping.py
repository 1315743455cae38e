"""Trains a recipe over values and seeds, and chooses among the set-ups on their validation tasks."""

import gc
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from mmrl.api.training import train
from mmrl.config.list_entries import leaves
from mmrl.config.python_call import Rewards, Tools, read_call
from mmrl.config.recipes import Recipe, dotted, recipe_name
from mmrl.data.lineage import NONE_USED
from mmrl.data.loading import load_splits
from mmrl.errors import InputError, RunError
from mmrl.log import log
from mmrl.ranks import Ranks
from mmrl.redaction import redacting_errors
from mmrl.runs import files
from mmrl.runs.branching import Parent
from mmrl.runs.folder import PREDICTIONS, RunFolder
from mmrl.runs.verdict import Verdict
from mmrl.ui.comparison import MOST_RUNS
from mmrl.ui.report import write_report
from mmrl.ui.setups import short_keys, shown_value, yardstick

_SEED = "run.seed"
_LONGEST_NAME = 100


@redacting_errors()
def sweep(
    recipe: Recipe,
    over: Mapping[str, Sequence[Any]],
    overrides: Mapping[str, Any] | None = None,
    *,
    rewards: Rewards | None = None,
    tools: Tools | None = None,
    parent: str | Path | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Train every combination of the values in `over`, as `mmrl sweep` does. The same call resumes.

    `over` has a list for each dotted key, and `run.seed` repeats each set-up. The runs lie in `run.dir`. The rest is
    as in `train`. It returns what `--json` prints.
    """
    fixed: dict[str, Any] = {
        key: list(own) if isinstance(own, Iterator) else own for key, own in dotted(overrides).items()
    }
    home = _home(recipe, fixed.pop("run.dir", None))
    used = Parent.named(parent).used_rows() if parent else NONE_USED
    _check(over, fixed, home)
    setups = _setups({key: values for key, values in over.items() if key != _SEED})
    planned = {}
    for name, values in setups.items():
        calls = [fixed | values | ({_SEED: seed} if _SEED in over else {}) for seed in over.get(_SEED, [None])]
        read = [read_call(recipe, call, rewards, tools) for call in calls]  # so that no mistake waits for its turn
        planned[name] = {home / f"{name}-seed{own.run.seed}": call for (own, _), call in zip(read, calls, strict=True)}
        if len(planned) == 1 < len(setups) and not load_splits(read[0][0], read[0][1].rows, used=used).validation:
            raise InputError(
                "A sweep chooses on validation tasks, and these rows give none. Raise data.validation so that it "
                "takes 20 rows or more that no parent trained on, and keep eval.limit at 20 or more."
            )
    runs = {folder: call for own in planned.values() for folder, call in own.items()}
    failures = {}
    for number, (folder, call) in enumerate(runs.items(), start=1):
        log.info(f"\nRun {number} of {len(runs)}: {folder.name}")
        try:
            train(recipe, call | {"run.dir": folder}, rewards=rewards, tools=tools, parent=parent, **options)
        except RunError as error:  # as when a rate is too high, which is itself a result
            failures[folder] = str(error)
            log.warning(f"{folder.name} failed, and the sweep goes on. {error}")
        gc.collect()  # the last model, before the next one loads
    rows = [_row(name, setups[name], list(own), failures) for name, own in planned.items()]
    result = {"setups": rows, **_choice(rows), "dir": str(home), "report": None}
    if (begun := [own for own in runs if RunFolder(own).manifest_file.exists()]) and Ranks.from_launcher().is_first:
        headline = f"{result['best']} is chosen" if result["best"] else "No set-up is chosen"
        verdict = Verdict("good" if result["best"] else "unclear", headline, result["reason"])
        result["report"] = str(write_report(begun, home / "comparison.html", verdict)[0])
        files.write_json(home / "sweep.json", result)
    return result


def _home(recipe: Recipe, given: Any) -> Path:
    """`run.dir` of the overrides, or of a recipe that names one which is not its own run's."""
    usual, config = Path("runs", recipe_name(recipe)).absolute(), read_call(recipe, None, None)[0]
    if given is None and config.run.dir and config.run.dir != Path(f"{usual}-seed{config.run.seed}"):
        given = None if RunFolder(config.run.dir).manifest_file.exists() else config.run.dir
    return Path(given or f"{usual}-sweep").expanduser().absolute()


def _check(over: Mapping[str, Sequence[Any]], fixed: Mapping[str, Any], home: Path) -> None:
    if not over:
        raise InputError("Name what to sweep over, as in --over 'train.learning_rate=[1e-4, 3e-4]'.")
    runs = 1
    for key, values in over.items():
        if isinstance(values, str) or not isinstance(values, Sequence) or not values:
            raise InputError(f"Give the values of {key} as a list, as in --over '{key}=[a, b]'.")
        if key in fixed or key == "run.dir":
            raise InputError(f"{key} is both swept and set. Remove one.")
        if any(value in values[:place] for place, value in enumerate(values)):
            raise InputError(f"A value of {key} is listed twice. List each once.")
        if (runs := runs * len(values)) > MOST_RUNS:
            raise InputError(f"A sweep has at most {MOST_RUNS} runs. Give fewer values.")
    if RunFolder(home).manifest_file.exists():
        raise InputError(f"{home} is a run. Set run.dir to a folder for the sweep's runs.")


def _setups(over: Mapping[str, Sequence[Any]]) -> dict[str, dict[str, Any]]:
    """Each combination, by a name that says its values and can be a folder's."""
    short, named = short_keys(list(over)), dict[str, dict[str, Any]]()
    for values in product(*over.values()):
        words = (f"{short[key]}={_spelled(key, value)}" for key, value in zip(over, values, strict=True))
        name = first = re.sub(r"[^\w.,=+-]+", "_", ",".join(words))[:_LONGEST_NAME] or "run"
        while name in named:
            name = f"{first}_{len(named) + 1}"
        named[name] = dict(zip(over, values, strict=True))
    return named


def _spelled(key: str, value: Any) -> str:
    """A value as it may be shown. A function goes by its name."""
    plain = json.loads(json.dumps(value, default=lambda own: str(own) if isinstance(own, Path) else _name(own)))
    shown = [shown_value(name, own) for name, own in leaves({key: plain}).items()]
    return " ".join(own if isinstance(own, str) else json.dumps(own) for own in shown)


def _name(code: Any) -> str:
    return getattr(code, "__name__", type(code).__name__)


def _row(name: str, values: Mapping[str, Any], runs: Sequence[Path], failures: Mapping[Path, str]) -> dict[str, Any]:
    summaries = [files.read_json(RunFolder(own).summary_file) for own in runs if own not in failures]

    def over_seeds(key: str) -> dict[str, Any] | None:
        if not (scores := [summary[key]["score"] for summary in summaries if summary.get(key)]):
            return None
        return {"score": fmean(scores), "deviation": stdev(scores) if len(scores) > 1 else None, "scores": scores}

    return {
        "name": name,
        "settings": {key: _spelled(key, value) for key, value in values.items()},
        "runs": list(map(str, runs)),
        "failures": [failures[own] for own in runs if own in failures],
        "validation": over_seeds("validation"),
        "test": over_seeds("eval_after"),
    }


def _choice(rows: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """The set-up with the best mean on validation, and its best run there. Test scores take no part."""
    whole = [row for row in rows if row["validation"] and len(row["validation"]["scores"]) == len(row["runs"])]
    if not whole:
        return {"best": None, "best_run": None, "reason": "No set-up has a validation score on every seed."}
    if len({_validated_on(RunFolder(Path(row["runs"][0]))) for row in whole}) > 1:
        reason = "The set-ups were validated on different tasks or by different rewards, so none is chosen."
        return {"best": None, "best_run": None, "reason": reason}
    best = max(whole, key=lambda row: row["validation"]["score"])
    scores = best["validation"]["scores"]
    level = sum(row["validation"]["score"] == best["validation"]["score"] for row in whole) - 1
    reason = f"{best['name']} is best on the validation tasks" + (f", level with {level} more." if level else ".")
    return {"best": best["name"], "best_run": best["runs"][scores.index(max(scores))], "reason": reason}


def _validated_on(run: RunFolder) -> str:
    tasks = [
        (row["id"], row["unit"], row["answer"]) for row in files.read_json_lines(run.validation_dir(0) / PREDICTIONS)
    ]
    return json.dumps([tasks, sorted(set(map(yardstick, run.config().without_eval().source_settings())))])
