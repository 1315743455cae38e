"""A run of the first release, whose rows were given verifiers by their labels alone."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from mmrl.config.recipes import config_from
from mmrl.data.fingerprints import fingerprint
from mmrl.data.loading import Splits
from mmrl.runs import files, identity
from mmrl.runs.folder import PREDICTIONS, RunFolder
from mmrl.runs.formats import write_manifest
from mmrl.runs.identity import Terms
from mmrl.runs.resuming import changed_sides
from mmrl.types import Observation, Task, Text

THEN = [Task(label, Observation((Text("Which season?"),)), label, "number") for label in ("7", "2019/20")]
NOW = [THEN[0], replace(THEN[1], verifier="match")]


@pytest.fixture
def folder(tmp_path):
    folder = RunFolder(shutil.copytree(Path(__file__).parents[1] / "fixtures/format_1/language", tmp_path / "run"))
    write_manifest(folder.manifest_file, folder.manifest() | {"fingerprints": {identity.EVAL_DATA: fingerprint(THEN)}})
    rows = "".join(json.dumps({"id": task.id, "verifier": task.verifier}) + "\n" for task in THEN)
    files.write_text(folder.eval_dir(max(folder.evaluations())) / PREDICTIONS, rows)
    return folder


def test_other_verifiers_can_be_accepted(folder):
    (change,) = changed_sides(folder, config_from({}), Splits([], NOW))
    assert (change.terms, change.alters_scores) == (Terms.ASKED, True)
    assert "2019/20 was number and is now match" in change.message


def test_other_labels_cannot(folder):
    (change,) = changed_sides(folder, config_from({}), Splits([], [replace(NOW[0], answer="8"), NOW[1]]))
    assert (change.key, change.terms) == (identity.EVAL_DATA, Terms.NEVER)
