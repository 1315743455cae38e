"""Starts a benchmark's process so that it can run vLLM on a CPU, as the tests do. It imports no torch.

vLLM's wheel has GPU kernels only. The tests' plugin puts plain PyTorch in place of the CPU's, attention above all.
"""

import argparse
import os
from pathlib import Path

from workloads import BenchmarkError

ROOT = Path(__file__).resolve().parents[1]
# The plugin makes its variables in a process of its own, which then becomes the program.
_LAUNCH = """import os, sys
from tests.support.vllm_cpu import variables
os.execve(sys.executable, [sys.executable, *sys.argv[2:]], os.environ | variables(sys.argv[1]))"""


def add_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--vllm-packages", default=str(ROOT / ".venv/vllm"), help="the folder of vLLM, for a CPU")


def launcher(packages: str, folder: Path) -> tuple[list[str], dict[str, str]]:
    """Python's arguments before the script's name, and the variables to add. vLLM's own files go in `folder`."""
    if not Path(packages, "vllm").is_dir():
        raise BenchmarkError(f"There is no vLLM in {packages}. Run scripts/test.sh --all, or give --vllm-packages.")
    path = [Path(packages).resolve(), os.environ.get("PYTHONPATH"), ROOT]
    variables = {"PYTHONPATH": os.pathsep.join(str(entry) for entry in path if entry)}
    return ["-c", _LAUNCH, str(folder)], variables | {"GLOO_SOCKET_IFNAME": "lo", "MASTER_ADDR": "127.0.0.1"}
