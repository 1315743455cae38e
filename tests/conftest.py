import gc
import os
import runpy
import tempfile
from functools import cache
from pathlib import Path

import pytest

from tests.support import DEVICE, LONG

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
# Downloads stay in the user's cache, while all that mmrl itself caches goes to a folder of the tests'.
os.environ.setdefault("HF_HOME", os.path.expanduser(f"{os.environ.get('XDG_CACHE_HOME', '~/.cache')}/huggingface"))  # noqa: PTH111

SITE = Path(__file__).parent / "support/site"
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(SITE)]))
runpy.run_path(str(SITE / "sitecustomize.py"))


def pytest_runtest_setup(item):
    if item.get_closest_marker("long") and not LONG:
        pytest.skip("needs MMRL_LONG_TESTS=1")


def pytest_collection_finish():
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def caches(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(folder := tmp_path_factory.mktemp("caches"))
    return folder


@pytest.fixture(scope="module", autouse=True)
def cache_of_shared_fixtures(caches):
    """Fixtures that outlast a test are made before `own_cache`."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", tempfile.mkdtemp(dir=caches))
        yield


@pytest.fixture(autouse=True)
def own_cache(caches, monkeypatch):
    # pytest's `mktemp` lists all earlier folders to number a new one, which is slow after thousands of tests.
    monkeypatch.setenv("XDG_CACHE_HOME", tempfile.mkdtemp(dir=caches))


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a family's tiny checkpoint."""
    from tests.support.tiny_models import build

    @cache
    def folder(family="smolvlm", **options):
        return str(build(family, tmp_path_factory.mktemp(family), **options))

    return folder


@pytest.fixture(scope="session")
def colours(tmp_path_factory):
    from tests.support.rows import colour_rows

    return colour_rows(tmp_path_factory.mktemp("colours"), 24)


@pytest.fixture
def settings(tiny, colours, tmp_path, monkeypatch):
    """Overrides for a run of a few tiny steps, in which every group is useful."""
    monkeypatch.chdir(tmp_path)  # where `eval` and `compare` write by default
    return {
        "model.name": tiny(),
        "model.dtype": "float32",
        "model.device": DEVICE,
        "data.train": str(colours),
        "data.max_pixels": 4096,
        "rewards": ["noise"],
        "rollout.prompts_per_step": 2,
        "rollout.group_size": 4,
        "rollout.max_new_tokens": 4,
        "train.steps": 2,
        "train.learning_rate": 1e-2,
        "eval.limit": 0,
        "run.dir": str(tmp_path / "run"),
    }


@pytest.fixture
def cli(capsys):
    """Runs the command in this process. Settings given as a dict become overrides."""
    from mmrl.cli import main
    from tests.support.runs import Result, as_words

    def run(*words):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main(as_words(*words))
        return Result(stop.value.code, *capsys.readouterr())

    return run


@pytest.fixture
def reach(tiny, tmp_path):
    """Overrides for a few tiny steps of `robot_reach`: two of cloning, and two of RL."""
    cloning = {"steps": 2, "algorithm": "sft", "train": {"learning_rate": 2e-3, "minibatches": 1, "update_epochs": 1}}
    return {
        "model.name": tiny(),
        "model.dtype": "float32",
        "model.device": DEVICE,
        "data.max_pixels": 1024,
        "data.train": [{"seed": seed} for seed in range(32)],
        "env.options": {"size": 32, "dense": True},
        "stages": [cloning, {}],
        "rollout.prompts_per_step": 2,
        "train.steps": 4,
        "eval.limit": 0,
        "run.dir": str(tmp_path / "run"),
    }
