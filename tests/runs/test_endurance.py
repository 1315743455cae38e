"""The code of `benchmarks/endurance.py` and `benchmarks/kills.py`, on short runs."""

import os
import shutil
import subprocess
import sys
import tempfile
import threading
from contextlib import ExitStack
from importlib import import_module
from pathlib import Path

import psutil
import pytest

from mmrl.modalities import closing_decoders
from mmrl.modalities.video import decoding
from mmrl.training.progress import Progress
from tests.support.videos import write_video

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


@pytest.fixture
def benchmark(monkeypatch, tmp_path):
    (tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))
    monkeypatch.syspath_prepend(BENCHMARKS)
    return import_module


def test_a_run_on_videos_leaks_nothing(benchmark, tmp_path):
    recipe, settings = benchmark("tiny_runs").prepare("video", tmp_path)
    result = benchmark("endurance").endure(recipe, settings, steps=4, warm_up=2)
    assert result.last.processes > result.after.processes
    assert list(result.misses()) == []


@pytest.mark.long
def test_the_decoder_is_replaced_before_its_heap_grows(tmp_path, monkeypatch):
    monkeypatch.setattr(decoding, "_MOST_CALLS", 2)
    with closing_decoders():
        for length in (3, 4, 5):
            decoding.probe(write_video(tmp_path / f"{length}.mp4", length, size=(34, 18)))
            assert 1 <= decoding._worker.calls <= 2


def test_each_kind_of_leak_is_caught(benchmark, settings, monkeypatch):
    record, done, kept = Progress.record, threading.Event(), []

    def leaking(run, step, *arguments):
        if step == 3:
            kept.append(b"x" * (psutil.Process().memory_info().rss // 10))
        for _ in range(4 * (step == 3)):  # several, since those of an earlier test may end meanwhile
            held.callback(os.close, tempfile.mkstemp()[0])
            held.enter_context(subprocess.Popen(["cat"], stdin=subprocess.PIPE))
            threading.Thread(target=done.wait).start()
        record(run, step, *arguments)

    monkeypatch.setattr(Progress, "record", leaking)
    with ExitStack() as held:
        held.callback(done.set)
        misses = "\n".join(benchmark("endurance").endure("image_qa", settings, steps=4, warm_up=2).misses())
    assert "trainer_memory grew" in misses
    for name in ("processes", "trainer_threads", "trainer_handles", "temporary_files"):
        assert f"{name} grew" in misses
        assert f"{name} left" in misses


def test_any_difference_from_the_unbroken_run_is_caught(benchmark, tmp_path):
    unbroken = BENCHMARKS.parent / "tests/fixtures/format_1/language"
    broken, differences = shutil.copytree(unbroken, tmp_path / "run"), benchmark("kills").differences
    assert not list(differences(broken, unbroken))
    weights, steps = broken / "checkpoints/step_000003/weights.safetensors", broken / "metrics.jsonl"
    weights.write_bytes((data := weights.read_bytes())[:-4] + bytes([data[-4] ^ 1]) + data[-3:])
    steps.write_text(steps.read_text() + steps.read_text().splitlines()[-1])
    (broken / ".summary.json.partial").touch()
    assert list(differences(broken, unbroken)) == [
        ".summary.json.partial is left over",
        "checkpoints/step_000003/weights.safetensors differs",
        "metrics.jsonl differs",
    ]


@pytest.mark.long
def test_a_run_that_is_killed_often_ends_as_an_unbroken_one():
    done = subprocess.run([sys.executable, BENCHMARKS / "kills.py", "--kills=8"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
