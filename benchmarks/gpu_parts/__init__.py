"""The parts of gpu.py. Each is a module whose `checks(bench)` yields its checks, the most valuable first."""

import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PARTS = ("correctness", "decoding", "speed", "memory", "modalities")

# The parts use the tests' tiny models. `tests` has no __init__.py, so a stray installed package of that name would win.
_tests = ModuleSpec("tests", None, is_package=True)
_tests.submodule_search_locations = [str(ROOT / "tests")]
sys.modules.setdefault("tests", module_from_spec(_tests))
