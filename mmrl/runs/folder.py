"""The run folder: where each file lies, and how a run is rewound to its last checkpoint."""

import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

import filelock
import yaml
from safetensors import SafetensorError, safe_open

from mmrl.config.recipes import load_config
from mmrl.config.schema import Config
from mmrl.config.secrets import without_secrets
from mmrl.config.yaml_text import parse_yaml
from mmrl.data.lineage import UsedRows
from mmrl.data.sides import UNRECORDED, SplitRecord
from mmrl.errors import InputError, explaining
from mmrl.log import log
from mmrl.robots.embodiment import Embodiment
from mmrl.runs import files
from mmrl.runs.checksums import find_damage, saved_files
from mmrl.runs.first_release import as_first_read
from mmrl.runs.formats import RUN_MANIFEST, read_manifest, write_manifest
from mmrl.runs.pictures import album_of, latest_view
from mmrl.runs.records import describe_group
from mmrl.text_files import read_text
from mmrl.types import Action, Context, Group

RESULT, PREDICTIONS, PICTURES = "result.json", "predictions.jsonl", "pictures.json"  # in an evaluation's folder
PARENT = "parent.json"  # in a branch's `start`
_PICTURED_STEPS, _PICTURED_GROUPS = 12, 3
_STEP = re.compile(r"step_(\d{6,})")
_SUFFIXES = {"rollouts": ".jsonl", "pictures": ".json"}  # the other kinds have a folder for each step
_EVALUATIONS = ("evals", "validation", "watched")
_IN_EVALUATION = re.compile("|".join([*map(re.escape, (RESULT, PREDICTIONS, PICTURES)), r"videos/\d{4,}\.mp4"]))
_UNTRAINED_EVALUATION = re.compile(r"\.?step_000000-[0-9a-f]{8}.*")  # the first release's `mmrl eval RECIPE`
_SET_ASIDE, _LOCK = "set_aside", ".lock"


def with_checkpoint(name: str | os.PathLike[str]) -> tuple[Path, str | None]:
    """The folder and the checkpoint in `RUN:STEP`, `RUN:best` or `RUN:last`, unless a folder has that whole name."""
    found, whole = re.fullmatch(r"(.+):(best|last|\d+)", os.fspath(name)), os.path.expanduser(name)  # noqa: PTH111
    if found and not os.path.exists(whole):  # noqa: PTH110 - Path's methods raise for odd names
        return Path(whole.rpartition(":")[0]), found[2]
    return Path(whole), None


class RunFolder:
    """Reads and writes one run's settings, metrics, rollouts, evaluations and checkpoints."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.config_file = path / "config.yaml"
        self._trained_config_file = path / ".trained_config.yaml"
        self.manifest_file = path / RUN_MANIFEST
        self._embodiment_file = path / "embodiment.json"
        self.split_file = path / "split.json"
        self.metrics_file = path / "metrics.jsonl"
        self.warnings_file = path / "warnings.jsonl"
        self.demonstrations_file = path / "demonstrations.safetensors"
        self.summary_file = path / "summary.json"
        self.changes_file = path / "changes.jsonl"
        self.row_fingerprints_file = path / "row_fingerprints.json"
        self._used_rows_file = path / "used_rows.json"
        self._kept_file = path / "kept_steps.jsonl"
        self.stop_file = path / "stopped.json"  # the step at which a callback ended the run, and its length then
        self.start_dir = path / "start"  # a branch's weights at its step 0

    @classmethod
    def existing(cls, path: Path) -> "RunFolder":
        folder = cls(path.expanduser().absolute())
        if not folder.manifest_file.is_file():
            raise InputError(f"{path} is not a run folder: it has no {folder.manifest_file.name}.")
        folder.manifest()
        return folder

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps other trainers out. The system releases the lock when its holder dies, however it dies."""
        if self.manifest_file.exists():
            self.manifest()  # a later format may keep its steps elsewhere, and would be taken for a run with none
        elif self.path.exists() and not self._is_unused():
            raise InputError(f"run.dir: {self.path} holds other files and is not a run. Choose a new folder.")
        if self.demonstrations_file.exists() and not self.has_trained() and not _is_ours(self.demonstrations_file):
            raise InputError(
                f"run.dir: mmrl did not write {self.demonstrations_file}. Move it, or choose a new folder."
            )
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = filelock.FileLock(self.path / _LOCK, blocking=False).acquire()
        except filelock.Timeout:
            raise InputError(
                f"Another trainer is using {self.path}. Stop it, or set another run.dir. If its machine has failed, "
                f"a shared file system may keep its lock: delete {self.path / _LOCK}."
            ) from None
        except OSError as error:
            raise InputError(f"run.dir: cannot write to {self.path}: {error.strerror}.") from None
        with lock:
            yield

    def _is_unused(self) -> bool:
        """Whether the folder holds only what an untrained model's evaluation or a failed start leaves."""

        def is_harmless(path: Path) -> bool:
            if path.name == "evals":
                return path.is_dir() and all(_UNTRAINED_EVALUATION.fullmatch(own.name) for own in path.iterdir())
            if path.name == _LOCK:  # taking the lock may empty it
                return path.is_file() and not path.stat().st_size
            return path.name in (self.demonstrations_file.name, "lost+found") or path.name[0] == "."

        return self.path.is_dir() and all(map(is_harmless, self.path.iterdir()))

    # Settings

    def manifest(self) -> dict[str, Any]:
        return read_manifest(self.manifest_file)

    def config(self, overrides: Mapping[str, Any] | None = None) -> Config:
        config = load_config(self.config_file, overrides)
        return as_first_read(config) if self.is_of_first_release else config

    @property
    def is_of_first_release(self) -> bool:
        """Whether only the first release has trained in this folder."""
        return not self._trained_config_file.exists()

    def trained_config(self) -> Config:
        """The recipe as last trained, from a copy, since the user may edit `config.yaml` to resume."""
        return self.config() if self.is_of_first_release else load_config(self._trained_config_file)

    def embodiment(self) -> Embodiment | None:
        """The robot that the run's weights assume, or None if its policy writes text."""
        recipe = self.config_file if self.is_of_first_release else self._trained_config_file
        robot = parse_yaml(read_text(recipe), str(recipe)).get("robot") or {}
        if not robot.get("head"):
            return None
        with explaining(f"The embodiment of {self.path} is damaged", ValueError, remedy="Restore it from a copy."):
            if robot.get("embodiment"):  # the first release kept it in the recipe
                return Embodiment.from_section(robot)
            return Embodiment.model_validate(files.read_json(self._embodiment_file))

    def write_settings(self, config: Config, manifest: Mapping[str, Any], embodiment: Embodiment | None = None) -> None:
        write_manifest(self.manifest_file, manifest)
        if embodiment:  # before the recipe, which may hold the only other copy
            files.write_json(self._embodiment_file, embodiment.model_dump())
        values = without_secrets(config.model_dump(mode="json"))
        values["run"]["dir"] = "."  # so that the folder can be moved
        del values["run"]["auto"]
        del values["run"]["accept_changes"]  # or resuming by this recipe would accept every later change too
        for file in (self.config_file, self._trained_config_file):
            files.write_text(file, yaml.safe_dump(values, sort_keys=False, allow_unicode=True))

    def split(self) -> SplitRecord | None:
        """The sides of the run's tasks, or None while they may still change."""
        if not (self.manifest_file.is_file() and self.has_trained()):
            return None
        return files.read_json(self.split_file) if self.manifest().get("records_split") else UNRECORDED

    def write_split(self, record: SplitRecord) -> None:
        """Records the split. Rows that are skipped now keep the side that they had."""
        known = files.read_json(self.split_file) if self.has_trained() and self.split_file.exists() else {}
        merged = {key: {**known.get(key, {}), **own} for key, own in record.items()}
        files.write_text(self.split_file, json.dumps(merged))

    def used_rows(self) -> UsedRows | None:
        """The rows that the run and its ancestors trained or validated on. The first release recorded none."""
        if not self._used_rows_file.exists():
            return None
        return UsedRows.from_json(files.read_json(self._used_rows_file))

    def write_used_rows(self, used: UsedRows) -> None:
        files.write_text(self._used_rows_file, used.as_json())

    def parent(self) -> dict[str, Any] | None:
        """A branch's record of its parent: the `name`, the `step`, and the `metrics` up to it, which end at step 0."""
        if not (self.start_dir.exists() and self.trained_config().run.parent):
            return None
        return dict(files.read_json(self.start_dir / PARENT))

    def save_first_views(self, contexts: Mapping[str, Sequence[Context]]) -> None:
        """Saves the first observation of each kind, to show which way up the policy sees it."""
        for name, own in contexts.items():
            if own and (image := latest_view(own[0])):
                image.save(self.path / f"{name}.png")

    # Steps

    def has_trained(self) -> bool:
        return bool(self.checkpoint_steps() or self.metrics())

    def metrics(self) -> list[dict[str, Any]]:
        return files.read_json_lines(self.metrics_file)

    def warnings(self) -> list[dict[str, Any]]:
        return files.read_json_lines(self.warnings_file)

    def changes(self) -> list[dict[str, Any]]:
        """What was changed on resuming, each with the `step` after which it holds."""
        return files.read_json_lines(self.changes_file)

    def rollout_files(self) -> dict[int, Path]:
        return self._by_step("rollouts")

    def picture_files(self) -> dict[int, Path]:
        return self._by_step("pictures")

    def record_step(
        self, metrics: Mapping[str, Any], groups: Sequence[Group], advantages: Mapping[Action, float]
    ) -> None:
        records = files.json_lines(describe_group(group, advantages) for group in groups)
        files.write_text(self._at("rollouts", metrics["step"]), records)
        self._record_pictures(metrics["step"], groups)
        files.append_line(self.metrics_file, metrics)

    def _record_pictures(self, step: int, groups: Sequence[Group]) -> None:
        """Saves a few groups' pictures at evenly spaced steps, and thins the earlier ones out."""
        if not (scored := [line for line, group in enumerate(groups) if group.scored]):
            return
        kept = self.picture_files()
        first = min(kept, default=step)
        stride = 1 << ((step - first) // _PICTURED_STEPS).bit_length()
        for earlier, path in kept.items():
            if (earlier - first) % stride:
                files.remove(path)
        if (step - first) % stride == 0:
            lines = sorted(scored, key=lambda line: not groups[line].useful)[:_PICTURED_GROUPS]
            album = album_of({line: groups[line].episodes for line in lines})
            files.write_text(self._at("pictures", step), json.dumps(album))

    def rewind(self, step: int) -> None:
        """Goes back to the checkpoint at `step`. What was recorded after it is set aside, and never deleted."""
        kinds = (*_SUFFIXES, *_EVALUATIONS)
        files.remove_partial(self.path, f".*{files.PARTIAL}")
        for kind in (*kinds, "checkpoints"):
            for ending in ("", ".json", ".jsonl"):  # the first release ended its drafts in `.partial` alone
                for draft in (files.PARTIAL, ".partial"):
                    files.remove_partial(self.path / kind, f".step_{'[0-9]' * 6}{ending}{draft}")
        for damaged in (later for later in self.checkpoint_steps() if later > step):
            log.info(f"The damaged checkpoint is kept as {files.set_aside(self.checkpoint_dir(damaged))}.")
        later = [path for kind in kinds for written, path in self._by_step(kind).items() if written > step]
        logs = {path: files.read_json_lines(path) for path in (self.metrics_file, self.warnings_file) if path.exists()}
        if later or any(line["step"] > step for lines in logs.values() for line in lines):
            aside = self._set_aside([*later, *filter(Path.exists, [self.summary_file])])
            for path, lines in logs.items():
                files.write_text(aside / path.name, files.json_lines(lines))
            log.warning(f"No checkpoint holds the steps after step {step}. Their records are now in {aside}.")
        files.remove(self.summary_file)
        for path, lines in ({self.metrics_file: []} | logs).items():
            files.write_text(path, files.json_lines(line for line in lines if line["step"] <= step))

    # Making room, at no cost to any file that mmrl did not write

    def remove_checkpoint(self, step: int) -> None:
        saved = saved_files(self.checkpoint_dir(step))
        self._remove(self.checkpoint_dir(step), lambda name: name in saved)

    def remove_evaluation(self, path: Path) -> None:
        self._remove(path, _IN_EVALUATION.fullmatch)

    def supersede_evaluations(self) -> None:
        """Sets all evaluations aside, since later ones would not compare with them."""
        if made := [path for kind in _EVALUATIONS for path in self._by_step(kind).values()]:
            log.info(f"The evaluations so far no longer compare, and are now in {self._set_aside(made)}.")

    def superseded_steps(self, kind: str = "evals") -> list[int]:
        """The steps whose evaluation, or `validation`, was set aside and can be made again."""
        earlier = {path.name for path in self.path.glob(f"{_SET_ASIDE}/*/{kind}/*") if (path / RESULT).is_file()}
        steps = (step for step in (0, *self.checkpoint_steps()) if self._at(kind, step).name in earlier)
        return [step for step in steps if not (self._at(kind, step).exists() or (step and self._damage(step)))]

    def _remove(self, path: Path, is_ours: Callable[[str], object]) -> None:
        inside = (file for file in sorted(path.rglob("*")) if file.is_symlink() or not file.is_dir())
        if others := [file for file in inside if not is_ours(file.relative_to(path).as_posix())]:
            log.warning(f"{path} is removed. The files that were added to it are now in {self._set_aside(others)}.")
        files.remove(path)

    def _set_aside(self, paths: Iterable[Path]) -> Path:
        aside = next(path for number in count(1) if not (path := self.path / _SET_ASIDE / str(number)).exists())
        for path in paths:
            files.move(path, aside / path.relative_to(self.path))
        return aside

    # Evaluations

    def eval_dir(self, step: int) -> Path:
        return self._at("evals", step)

    def evaluations(self) -> dict[int, dict[str, Any]]:
        return {step: files.read_json(path / RESULT) for step, path in self._by_step("evals").items()}

    def predictions(self, step: int) -> list[dict[str, Any]]:
        """A step's predictions on the test tasks, or none if it was not evaluated."""
        return files.read_json_lines(self.eval_dir(step) / PREDICTIONS)

    def validation_dir(self, step: int) -> Path:
        return self._at("validation", step)

    def validations(self) -> dict[int, dict[str, Any]]:
        return {step: files.read_json(path / RESULT) for step, path in self._by_step("validation").items()}

    def watched_dir(self, step: int) -> Path:
        return self._at("watched", step)

    def watched(self) -> dict[int, dict[str, Any]]:
        return {step: files.read_json(path / RESULT) for step, path in self._by_step("watched").items()}

    # Checkpoints

    def keep(self, step: int) -> None:
        """Spares a checkpoint from `prune`."""
        files.append_line(self._kept_file, {"step": step})

    def checkpoint_dir(self, step: int) -> Path:
        return self._at("checkpoints", step)

    def checkpoint_steps(self) -> list[int]:
        return list(self._by_step("checkpoints"))

    def best_step(self, untested_too: bool = False) -> int | None:
        """The step with the best validation score, among step 0 and the tested checkpoints. The latest wins a tie.

        None where no checkpoint was validated. Test scores never take part. A run tests its best step before it ends.
        """
        kept = {0, *(step for step in self.checkpoint_steps() if untested_too or self.eval_dir(step).exists())}
        scores = {step: result["score"] for step, result in self.validations().items() if step in kept}
        return max(scores, key=lambda step: (scores[step], step)) if any(scores) else None

    def last_step(self) -> int:
        """The step of the newest undamaged checkpoint, or 0 if there is no checkpoint."""
        damaged: list[str] = []
        for step in reversed(self.checkpoint_steps()):
            if (damage := self._damage(step)) is None:
                if damaged:
                    log.warning(f"{' '.join(damaged)} Falling back to the checkpoint of step {step}.")
                return step
            damaged.append(damage)
        if damaged:
            raise InputError(
                f"{' '.join(damaged)} There is no earlier checkpoint. Restore one from a copy, or train anew in "
                "another run.dir."
            )
        return 0

    def find_step(self, checkpoint: str | int) -> int:
        """The step that `best`, `last` or a number names, if it is undamaged. Without validation, `best` is `last`."""
        steps, number = self.checkpoint_steps(), int(checkpoint) if str(checkpoint).isdecimal() else None
        if number == 0:
            return 0
        if not steps:
            raise InputError(f"{self.path} has no checkpoint yet.")
        best = self.best_step() if checkpoint == "best" else None
        if checkpoint == "last" or (checkpoint == "best" and best in (None, steps[-1])):
            return self.last_step()
        if checkpoint != "best" and number not in steps:
            known = ", ".join(map(str, steps))
            raise InputError(f"{self.path} has no checkpoint {checkpoint}. Choose best, last or one of {known}.")
        if (step := number or best or 0) and (damage := self._damage(step)):
            raise InputError(f"{damage} Restore it from a copy, or choose another checkpoint.")
        return step

    def _damage(self, step: int) -> str | None:
        damage = find_damage(self.checkpoint_dir(step))
        return damage and f"{self.checkpoint_dir(step)} is damaged: {damage}."

    def prune(self, keep: int) -> None:
        """Removes all checkpoints but the last `keep` and the best: on validation tasks, or else on the tests."""
        if (best := self.best_step()) is None:
            scores = {step: own["score"] for step, own in self.evaluations().items() if step}
            best = max(scores, key=lambda step: (scores[step], step), default=None)
        spared = (
            best,
            self.best_step(untested_too=True),
            *(own["step"] for own in files.read_json_lines(self._kept_file)),
        )
        for step in self.checkpoint_steps()[:-keep]:
            if step not in spared:
                self.remove_checkpoint(step)

    def _at(self, kind: str, step: int) -> Path:
        return self.path / kind / f"step_{step:06}{_SUFFIXES.get(kind, '')}"

    def _by_step(self, kind: str) -> dict[int, Path]:
        suffix = _SUFFIXES.get(kind, "")
        paths = (self.path / kind).glob(f"step_*{suffix}")
        found = ((_STEP.fullmatch(path.name.removesuffix(suffix)), path) for path in paths)
        return dict(sorted((int(match[1]), path) for match, path in found if match))


def _is_ours(file: Path) -> bool:
    """Whether mmrl wrote this file of demonstrations."""
    try:
        with safe_open(file, "numpy") as saved:
            return list(saved.metadata() or ()) == ["index"]
    except (OSError, SafetensorError):
        return False
