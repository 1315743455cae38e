"""Compares a command with the run that it resumes, refuses what may not change, and records what did."""

import json
import traceback
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from operator import itemgetter

from mmrl.config.python_call import Given
from mmrl.config.schema import Config
from mmrl.config.stages import all_settings, own_parts
from mmrl.data.fingerprints import fingerprint, fingerprint_like
from mmrl.data.loading import Splits
from mmrl.errors import MendableError
from mmrl.grouping import grouped
from mmrl.log import log
from mmrl.runs import files, identity
from mmrl.runs.earlier_verifiers import as_verifier_change
from mmrl.runs.folder import RunFolder
from mmrl.runs.formats import write_manifest
from mmrl.runs.identity import Change, Terms
from mmrl.runs.imported_code import imported_by_function, imported_by_name
from mmrl.runs.row_fingerprints import RowChange, RowFingerprints, RowRecord
from mmrl.user_code import file_digest

_MENDABLE = "mendable"  # in the manifest of a run that an error stopped: the keys under which its cause lies
_SIDES = {
    "train": identity.TRAIN_DATA,
    "validation": identity.TRAIN_DATA,
    "eval": identity.EVAL_DATA,
    "shown": identity.DEMONSTRATIONS,
}


@dataclass(frozen=True)
class Inputs:
    """The fingerprints that a run starts or resumes with, and how they and its settings differ from before."""

    fingerprints: Mapping[str, str]
    rows: RowRecord
    changes: list[Change] = field(default_factory=list)

    def evaluates_again(self, folder: RunFolder) -> bool:
        return any(change.alters_scores for change in self.changes) or bool(folder.superseded_steps())

    def record_changes(self, folder: RunFolder, step: int) -> None:
        """Logs the changes. Call it before the settings are written, so that a crash cannot hide one."""
        if any(change.alters_scores for change in self.changes):
            folder.supersede_evaluations()
        for change in self.changes:
            say = log.info if change.terms is Terms.FREE else log.warning
            say(f"From step {step + 1} on, the run differs: {change.message}.")
            noted = {"step": step, "key": change.key, "message": change.shared or change.message}
            files.append_line(folder.changes_file, noted)

    def record_rows(self, folder: RunFolder) -> None:
        files.write_text(folder.row_fingerprints_file, json.dumps(self.rows))


def prepare(
    folder: RunFolder, config: Config, splits: Splits, given: Given, digests: Iterable[tuple[str, str]]
) -> Inputs:
    """Fingerprints a run's inputs, with `digests` of its code by name. Raises `InputError` if it cannot resume."""
    sides = {
        identity.TRAIN_DATA: splits.train,
        identity.EVAL_DATA: splits.eval,
        identity.DEMONSTRATIONS: splits.imitated,
    }
    whole = {name: fingerprint(tasks) for name, tasks in sides.items()}
    named = [*digests, *((identity.ENV, file_digest(name)) for name in _code_names(config)["env.name"])]
    named += [(identity.FAMILY, file_digest(config.model.family))] if config.model.family else []
    named += [(identity.MODALITY, file_digest(name)) for name in config.data.modalities]
    named += [(identity.STAGED, fingerprint(tasks)) for tasks in splits.staged.values()]
    by_name = grouped([*named, *_imported(config, given)], itemgetter(0))  # two folders may each have a `helper.py`
    code = {name: " ".join(sorted({digest for _, digest in own})) for name, own in by_name.items()}
    rows = RowFingerprints(config, splits, given.rows)
    inputs = Inputs(whole | code, RowRecord(digests=rows.digests, skipped={}))
    if not folder.has_trained():
        return inputs
    changes = identity.changed_settings(folder, config)
    changes += identity.changed_fingerprints(folder, identity.comparable(folder, config, code))
    if folder.row_fingerprints_file.exists():
        of_rows, record = rows.compare(files.read_json(folder.row_fingerprints_file))
        inputs, changes = replace(inputs, rows=record), changes + [_of_rows(change) for change in of_rows]
    else:  # the first release recorded only the whole
        recorded = folder.manifest()["fingerprints"]
        whole = {name: fingerprint_like(recorded.get(name), tasks) for name, tasks in sides.items()}
        changes += [
            as_verifier_change(folder, splits.eval, own) for own in identity.changed_fingerprints(folder, whole)
        ]
        if config.data.eval is not None:  # or the hold-out would move, onto rows that were trained on
            changes = [_acceptable(own) if own.key == identity.EVAL_DATA else own for own in changes]
    _refuse(folder, changes, config.run.accept_changes)
    return replace(inputs, changes=changes)


@contextmanager
def noting_stop(folder: RunFolder, config: Config) -> Iterator[None]:
    """Notes what stopped the run, so that the same command goes on once that is mended. Resuming clears the note."""
    try:
        yield
    except Exception as error:
        keys = list(error.keys) if isinstance(error, MendableError) else _raised_in(error, config)
        if keys and folder.manifest_file.exists():
            write_manifest(folder.manifest_file, folder.manifest() | {_MENDABLE: keys})
        raise


def _raised_in(error: Exception, config: Config) -> list[str]:
    """The keys that name a file or a module through which the exception came."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    places = {place for frame in frames for place in (frame.f_code.co_filename, frame.f_globals.get("__name__"))}
    return [key for key, names in _code_names(config).items() if any(n.rpartition(":")[0] in places for n in names)]


def _code_names(config: Config) -> dict[str, list[str]]:
    settings = all_settings(config)
    return {
        "rewards": [reward.name for own in settings for reward in own.rewards],
        "tools.use": [name for own in settings for name in own.tools.use],
        "env.name": [own.env.name or "" for own in settings],
        "model.family": [config.model.family or ""],
        "data.modalities": config.data.modalities,
        "algorithm": own_parts(config),
    }


def was_stopped_by_error(folder: RunFolder) -> bool:
    return _MENDABLE in folder.manifest()


def _imported(config: Config, given: Given) -> Iterator[tuple[str, str]]:
    """The digest of each of the user's modules that their code imports."""
    for key, names in _code_names(config).items():
        for name in dict.fromkeys(names):
            modules = imported_by_function(given.functions[name]) if name in given.functions else imported_by_name(name)
            yield from ((f"{identity.IMPORT}{key}:{module}", digest) for module, digest in modules.items())


def _acceptable(change: Change) -> Change:
    """The same test files may be read otherwise today, and no fingerprint tells which rows that concerns."""
    return replace(change, terms=Terms.ASKED, alters_scores=True)


def _of_rows(change: RowChange) -> Change:
    is_scored, is_bad = change.side in ("validation", "eval"), change.kind in ("skipped", "restored")
    terms = Terms.FREE if is_bad else Terms.NEVER if is_scored else Terms.ASKED
    key = _SIDES[change.side]
    return Change(key, f"{identity.MEANINGS[key]} changed: {change}", terms, alters_scores=is_scored)


def _refuse(folder: RunFolder, changes: list[Change], accepted: bool) -> None:
    mendable = tuple(folder.manifest().get(_MENDABLE, ()))
    asked = [own for own in changes if own.terms is Terms.ASKED and not (accepted or own.key.startswith(mendable))]
    if never := [change for change in changes if change.terms is Terms.NEVER]:
        identity.refuse(folder, [change.message for change in never + asked])
    remedy = (
        "Undo that, or set a new run.dir. To go on with it, add run.accept_changes=true, and the run records the "
        f"change. The run's own recipe is {folder.config_file}."
    )
    identity.refuse(folder, [change.message for change in asked], remedy)
