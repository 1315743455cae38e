"""On a machine with a GPU: runs the model and training tests there, then times images and videos.

    python benchmarks/gpu.py [--no-tests] [options of versus_trl.py]

The model has Qwen2.5-VL-3B's shape and random weights, so nothing is downloaded. It needs the `dev` extra's
pytest and TRL, 8 GB of temporary files, and a GPU of 80 GB; for a smaller one, lower --micro-batches and
train.micro_batch_tokens.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parent.parent
TESTS = ["tests/models", "tests/algorithms", "tests/training", "-q", "-m", "not slow", "-n", "auto"]
WORKLOAD = ["--prompts=8", "--group-size=8", "--response-tokens=64", "--image-size=896", "--micro-batches=8"]
SETTINGS = ["train.micro_batch_tokens=8800", "data.cache_mb=1024"]
VIDEO = ["model.device=cuda", "video.frames=16", "data.max_pixels=262144", "rollout.prompts_per_step=4"]
VIDEO += ["rollout.min_new_tokens=64", "rollout.max_new_tokens=64", "video.max_tokens=4096"]


def run(*arguments: str, **environment: str) -> int:
    return subprocess.run([sys.executable, *arguments], cwd=ROOT, env=os.environ | environment).returncode


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.split("\n")[0])
    parser.add_argument("--no-tests", action="store_true")
    options, rest = parser.parse_known_args()
    failed = not options.no_tests and run("-m", "pytest", *TESTS, MMRL_TEST_DEVICE="cuda", OMP_NUM_THREADS="1")
    with tempfile.TemporaryDirectory(prefix="random-qwen-") as model:
        compared = ["benchmarks/versus_trl.py", f"--model={model}", "--device=cuda", *WORKLOAD, "--plain"]
        if run("-m", "tests.support.random_qwen", model):
            sys.exit("gpu: the model could not be made (see above).")
        statuses = [
            run(*compared, *SETTINGS, *rest),
            run("benchmarks/video_speed.py", f"model.name={model}", *VIDEO, *SETTINGS),
        ]
    sys.exit(failed or max(statuses))


if __name__ == "__main__":
    main()
