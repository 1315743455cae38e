"""Environment workers on a real Ray cluster. Starting it is the slow part, so one launch runs all of `on_ray.py`."""

import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.support.offline import run_offline
from tests.support.ray_nodes import quiet_ray

pytestmark = [pytest.mark.slow, pytest.mark.engine, pytest.mark.skipif(not find_spec("ray"), reason="needs Ray")]


def test_workers_on_a_cluster_of_two_nodes():
    inner = Path(__file__).with_name("on_ray.py")
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # a socket's path may have only 107 characters
        command = [sys.executable, "-m", "pytest", inner, "-p", "no:cacheprovider", f"--basetemp={folder}/tests"]
        print(run_offline([*command, "-n", 0], quiet_ray(Path(folder)), cwd=inner.parents[2]).stdout)
