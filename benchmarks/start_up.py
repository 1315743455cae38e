"""Times `mmrl --help` in a new process: python benchmarks/start_up.py"""

import statistics
import subprocess
import sys
import timeit
from functools import partial
from pathlib import Path

if __name__ == "__main__":
    command = [Path(sys.executable).with_name("mmrl"), "--help"]
    seconds = timeit.repeat(partial(subprocess.run, command, capture_output=True, check=True), number=1, repeat=20)
    print(f"mmrl --help: median {statistics.median(seconds):.2f} s, slowest {max(seconds):.2f} s, of {len(seconds)}")
