"""mmrl as pip installs it, used outside the checkout."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.support.runs import as_words

ROOT = Path(__file__).parents[1]
# One process for all four commands, since importing torch takes longer than any of them.
COMMANDS = """
import json, sys
import mmrl, mmrl.cli
assert mmrl.__file__.startswith(sys.prefix), mmrl.__file__
for words in json.loads(sys.argv[1]):
    try:
        mmrl.cli.main(words)
    except SystemExit as stop:
        assert not stop.code, words
"""


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def committed(folder):
    """A repository of the files that git would take from the checkout as it is now."""
    for name in run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT).stdout.split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    who = ["-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"]
    for words in (["init"], ["add", "."], [*who, "commit", "-m", "All"]):
        run("git", *words, cwd=folder)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "pretrained"), [("wheel", False), ("git", False), pytest.param("wheel", True, marks=pytest.mark.long)]
)
def test_it_trains_the_quick_start_evaluates_reports_and_exports(tiny, tmp_path, source, pretrained):
    """The new environment sees this one's packages, but not its mmrl."""
    repository, home, work = committed(tmp_path / "repository"), tmp_path / "venv", tmp_path / "work"
    venv.create(home, symlinks=True)
    pip, target = [sys.executable, "-m", "pip", "--python", home / "bin/python"], f"git+{repository.as_uri()}"
    offline = ["--no-deps", "--no-build-isolation", "--no-index"]
    (next(home.glob("lib/*/site-packages")) / "others.pth").write_text(sysconfig.get_path("purelib"))
    if source == "wheel":
        run(*pip, "wheel", *offline, "--wheel-dir", tmp_path, repository)
        (target,) = tmp_path.glob("*.whl")
    run(*pip, "install", *offline, "--ignore-installed", target)
    shutil.rmtree(repository)

    work.mkdir()
    outside = {"cwd": work, "env": {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}}
    assert "quickstart" in run(home / "bin/mmrl", "recipes", **outside).stdout
    short = {"train.steps": 1, "rollout.prompts_per_step": 3, "eval.limit": 2}
    folder = "runs/quickstart-seed0"
    commands = [
        as_words("train", "quickstart", short | ({} if pretrained else {"model.name": tiny()})),
        ["eval", folder, "--json"],
        ["report", folder],
        ["export", folder, "model"],
    ]
    done = run(home / "bin/python", "-c", COMMANDS, json.dumps(commands), **outside)
    for line in ("Score before", "Score after", "Input-blind baseline", "Next:", '"count": 2'):
        assert line in done.stdout
    assert "on the shared-context path" in done.stderr
    step = json.loads((work / folder / "metrics.jsonl").read_text())
    if pretrained:
        assert step["grad_norm"] > 0
        assert step["sampler_gap"] < (1e-3 if "in float32" in done.stderr else 0.1)
    assert "<svg" in (work / folder / "report.html").read_text()
    assert {"model.safetensors", "mmrl.json", "README.md"} <= {path.name for path in (work / "model").iterdir()}
