import errno
import json
import os
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest

import mmrl
from mmrl.errors import InputError, Interrupted, RunError
from mmrl.rollout.sampler import LocalSampler
from mmrl.runs import checkpoints
from mmrl.runs.folder import RunFolder
from mmrl.training.optimizer import Optimizer
from tests.support.rows import colour_rows, picture, read_rows
from tests.support.runs import command, metrics, outcome


def unbroken(settings):
    return outcome(mmrl.train("image_qa", settings | {"run.dir": settings["run.dir"] + "-unbroken"}).dir)


def checkpoint_steps(settings):
    return RunFolder(Path(settings["run.dir"])).checkpoint_steps()


@pytest.mark.parametrize("stop", [1, 2, 3])
def test_a_run_extends_exactly_from_any_step_and_across_epochs(settings, tmp_path, stop):
    settings |= {"data.train": str(colour_rows(tmp_path / "data", 4)), "algorithm.kl": 0.1, "train.minibatches": 2}
    del settings["train.steps"]
    mmrl.train("image_qa", settings | {"train.steps": stop})
    run = mmrl.train("image_qa", settings | {"train.epochs": 2})
    assert outcome(run.dir) == unbroken(settings | {"train.steps": 4})
    drawn = [group["row"] for path in sorted((run.dir / "rollouts").iterdir()) for group in read_rows(path)]
    assert len(set(drawn[:4])) == len(set(drawn[4:])) == 4


def test_a_bfloat16_run_with_a_trained_connector_resumes_exactly(settings):
    settings |= {"model.dtype": "bfloat16", "model.connector": "full", "train.steps": 3}
    mmrl.train("image_qa", settings | {"train.steps": 1})
    assert outcome(mmrl.train("image_qa", settings).dir) == unbroken(settings)


def test_the_seed_matters(settings):
    assert outcome(mmrl.train("image_qa", settings | {"run.seed": 1}).dir) != unbroken(settings)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize(("owner", "method", "saved"), [(LocalSampler, "sample", 2), (Optimizer, "step", 3)])
def test_a_signal_saves_and_stops(settings, monkeypatch, number, owner, method, saved):
    settings["train.steps"] = 4
    real, calls, handler = getattr(owner, method), [], signal.getsignal(number)

    def signalled_in_the_third_step(*arguments):
        if arguments[1]:  # the dry run's update has a rate of zero
            calls.append(1)
            if len(calls) == 3:
                os.kill(os.getpid(), number)
        return real(*arguments)

    monkeypatch.setattr(owner, method, signalled_in_the_third_step)
    with pytest.raises(Interrupted):
        mmrl.train("image_qa", settings)
    assert checkpoint_steps(settings) == [saved]
    assert signal.getsignal(number) is handler
    assert outcome(mmrl.train("image_qa", settings).dir) == unbroken(settings)


def start_and_wait_for(settings, step):
    process = subprocess.Popen(command("train", "image_qa", settings), stderr=subprocess.PIPE, text=True)
    deadline = time.monotonic() + 300
    while not (Path(settings["run.dir"]) / f"rollouts/step_{step:06}.jsonl").exists():
        assert process.poll() is None, process.stderr.read()
        assert time.monotonic() < deadline
        time.sleep(0.005)
    return process


@pytest.mark.slow
def test_killed_and_terminated_processes_end_with_the_weights_of_an_unbroken_one(settings):
    settings |= {"train.steps": 40, "checkpoint.every": 3, "eval.every": 10, "eval.limit": 2}
    with start_and_wait_for(settings, 8) as process:
        process.send_signal(signal.SIGSTOP)
        with pytest.raises(InputError, match="Another trainer"):
            mmrl.train("image_qa", settings)
        process.kill()
    with start_and_wait_for(settings, len(metrics(settings["run.dir"])) + 3) as process:
        process.terminate()
        assert "The same command resumes" in process.communicate()[1]
        assert process.returncode == 128 + signal.SIGTERM
    assert outcome(mmrl.train("image_qa", settings).dir) == unbroken(settings)


def test_what_a_crash_leaves_half_written_is_discarded(settings):
    settings |= {"train.steps": 4, "checkpoint.every": 2}
    run = mmrl.train("image_qa", settings).dir
    expected = outcome(run)
    (run / "checkpoints/step_000004").rename(run / "checkpoints/.step_000004.partial")
    (run / "metrics.jsonl").write_bytes((run / "metrics.jsonl").read_bytes()[:-20])
    assert outcome(mmrl.train("image_qa", settings).dir) == expected
    assert not list(run.rglob("*.partial"))


def test_a_full_disk_leaves_the_last_checkpoint_whole(settings, monkeypatch):
    settings |= {"train.steps": 3, "checkpoint.every": 1, "checkpoint.keep": 1}
    real = checkpoints.write_tensors

    def fills_up_in_step_two(path, *tensors):
        if "step_000002" in str(path):
            path.write_bytes(b"half")
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        real(path, *tensors)

    with monkeypatch.context() as patch:
        patch.setattr(checkpoints, "write_tensors", fills_up_in_step_two)
        with pytest.raises(RunError, match="No space left"):
            mmrl.train("image_qa", settings)
    assert [path.name for path in Path(settings["run.dir"], "checkpoints").iterdir()] == ["step_000001"]
    assert outcome(mmrl.train("image_qa", settings).dir) == unbroken(settings)


def test_changes_are_refused_by_name_and_cost_nothing(tiny, settings, tmp_path):
    rows, code = colour_rows(tmp_path / "data", 4), tmp_path / "reward.py"
    code.write_text("def score(response): return len(response)")
    settings |= {"data.train": str(rows), "rewards": [f"{code}:score"]}
    run = mmrl.train("image_qa", settings).dir
    before = outcome(run)

    def refused(message, overrides=None):
        with pytest.raises(InputError, match=message):
            mmrl.train("image_qa", settings | {"train.steps": 3} | (overrides or {}))
        assert outcome(run) == before

    refused(r"train\.learning_rate was 0\.01 and is now 0\.5", {"train.learning_rate": 0.5})
    refused("starting weights", {"model.name": tiny(seed=1)})
    refused("has done 2 steps", {"train.steps": 1})
    code.write_text("def score(response): return -len(response)")
    refused("code of the reward score changed")
    picture(seed=77).save(rows.parent / "1.png")
    refused(r"their images \(data\.train\) changed")


def test_a_changed_python_reward_is_refused(settings):
    mmrl.train("image_qa", settings, rewards=[lambda response: len(response) + 1])
    with pytest.raises(InputError, match="code of the reward"):
        mmrl.train("image_qa", settings, rewards=[lambda response: len(response) + 2])


def test_a_reward_object_with_other_settings_is_refused(settings):
    class Scaled:
        def __init__(self, scale):
            self.scale = scale

        def __call__(self, response):
            return self.scale * len(response)

    mmrl.train("image_qa", settings, rewards=[Scaled(1)])
    mmrl.train("image_qa", settings, rewards=[Scaled(1)])
    with pytest.raises(InputError, match="code of the reward"):
        mmrl.train("image_qa", settings, rewards=[Scaled(5)])


def test_a_run_and_its_data_may_move(settings, tmp_path):
    settings["data.train"] = str(colour_rows(tmp_path / "data", 4))
    (tmp_path / "data/reward.py").write_text("def score(response): return len(response)")
    settings["rewards"] = [f"{tmp_path}/data/reward.py:score"]
    run = mmrl.train("image_qa", settings).dir
    shutil.move(run, tmp_path / "moved")
    shutil.move(tmp_path / "data", tmp_path / "elsewhere")
    overrides = {"data.train": tmp_path / "elsewhere/rows.jsonl", "train.steps": 3}
    overrides["rewards"] = [f"{tmp_path}/elsewhere/reward.py:score"]
    assert len(metrics(mmrl.train(tmp_path / "moved/config.yaml", overrides).dir)) == 3
    assert not run.exists()


def test_a_folder_of_other_files_and_a_newer_format_are_refused(settings, cli, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    assert "holds other files" in cli("train", "image_qa", settings | {"run.dir": str(tmp_path)}).err
    run = mmrl.train("image_qa", settings).dir
    assert "not an empty folder" in cli("export", run, tmp_path).err
    (run / "run.json").write_text(json.dumps(json.loads((run / "run.json").read_text()) | {"format_version": 99}))
    assert "Upgrade mmrl" in cli("export", run, tmp_path / "out").err
