"""The real clients: wandb's offline, and read back from what it would upload."""

import json
import shutil
from pathlib import Path

import pytest

import mmrl
from mmrl.runs import tracking
from tests.support.offline import run_offline
from tests.support.rollouts import env_named
from tests.support.runs import command, metrics

MARKUP = "<script>alert(1)</script> **bold**"


def wandb_records(file):
    from wandb.proto.wandb_internal_pb2 import Record

    data, place, pending = file.read_bytes(), 7, b""
    while place < len(data):  # LevelDB's log: blocks of 32 KB, and pieces with a header of 7 bytes
        if -place % 32768 < 7:
            place += -place % 32768
        length, kind = int.from_bytes(data[place + 4 : place + 6], "little"), data[place + 6]
        pending, place = pending + data[place + 7 : place + 7 + length], place + 7 + length
        if kind in (1, 4):
            yield Record.FromString(pending)
            pending = b""


@pytest.mark.slow
def test_both_loggers_continue_one_run_after_a_resume(settings):
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

    run = Path(settings["run.dir"])
    (rows := run.with_name("rows.jsonl")).write_text(json.dumps({"prompt": MARKUP}) + "\n")
    settings |= {"env": env_named("Lock"), "env.workers": 0, "data.train": str(rows), "data.eval": str(rows)}
    settings |= {"rewards": ["success", "noise"], "eval.limit": 1, "checkpoint.every": 1, "train.steps": 2}
    logged = settings | {"run.loggers": ["wandb", "tensorboard"], "env.options": {"median_seconds": 0}}
    run_offline(command("train", "image_qa", logged), {"WANDB_MODE": "offline"})
    shutil.rmtree(run / "checkpoints/step_000002")  # as if it had been killed before saving that step
    done = run_offline(command("train", "image_qa", logged | {"train.steps": 3}), {"WANDB_MODE": "offline"})
    assert "goes on without" not in done.stderr
    rewards = [step["reward"] for step in metrics(run)]

    parts = [list(wandb_records(file)) for file in sorted(run.glob("wandb/offline-run-*/*.wandb"))]
    assert [{r.run.run_id for r in part if r.HasField("run")} for part in parts] == [
        {(run / "wandb/id").read_text()}
    ] * 2
    sent = {item.key: item.value_json for record in parts[0] for item in record.config.update}
    assert (sent["train.steps"], sent["env.options"]) == ("2", '"(not shown)"')
    history = [
        {".".join(item.nested_key) or item.key: json.loads(item.value_json) for item in record.history.item}
        for part in parts
        for record in part
        if record.HasField("history")
    ]
    assert {row["step"]: row["train/reward"] for row in history if "train/reward" in row} == dict(enumerate(rewards, 1))
    assert {row["step"] for row in history if "eval/score" in row} == {0, 2, 3}
    (table,) = run.glob("wandb/offline-run-*/files/media/table/*.json")
    assert json.loads(table.read_text())["data"][0][1] == MARKUP
    assert list(run.glob("wandb/offline-run-*/files/media/videos/**/*.mp4"))

    events = EventAccumulator(str(run / "tensorboard"), {"tensors": 0}, {"scalars": 0, "images": 0, "text": 0})
    events.Reload()
    found = {tag: events.Tensors(tag) for tag in events.Tags()["tensors"]}
    assert [event.step for event in found["train/reward"]] == [1, 2, 3]
    assert [event.step for event in found["eval/score"]] == [0, 3]
    assert found["rollouts/1"][0].tensor_proto.string_val[0].decode().startswith(f"    {MARKUP}")
    assert found["images/1"][0].tensor_proto.string_val[2].startswith(b"\x89PNG")
    assert found["episodes/0001"][0].tensor_proto.string_val[2].startswith(b"GIF")


def test_a_logger_that_is_added_later_gets_the_history(settings):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    mmrl.train("image_qa", settings)
    run = mmrl.train("image_qa", settings | {"train.steps": 3, "run.loggers": ["tensorboard"]}).dir
    found = EventAccumulator(str(run / "tensorboard")).Reload().Scalars("train/reward")
    assert [event.value for event in found] == pytest.approx([step["reward"] for step in metrics(run)])


@pytest.mark.parametrize("fault", ["raise KeyError('oops')", "import os; os._exit(3)", "import time; time.sleep(600)"])
def test_a_failing_logger_never_stops_training(settings, cli, tmp_path, monkeypatch, fault):
    (tmp_path / "wandb.py").write_text(fault)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(tracking, "DEADLINE", 1.5)
    result = cli("train", "image_qa", settings | {"run.loggers": ["wandb"]})
    assert (result.status, result.err.count("Training goes on without wandb")) == (0, 1)
    assert len(metrics(settings["run.dir"])) == 2


@pytest.mark.slow
def test_mlflow_continues_one_run_after_a_resume(settings, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    import mlflow

    for steps in (1, 2):
        run = mmrl.train("image_qa", settings | {"run.loggers": ["mlflow"], "eval.limit": 2, "train.steps": steps})
    client, name = mlflow.MlflowClient(f"sqlite:///{run.dir}/mlflow/runs.db"), (run.dir / "mlflow/id").read_text()
    history = {own.step: own.value for own in client.get_metric_history(name, "train/reward")}
    assert history == {step["step"]: step["reward"] for step in metrics(run.dir)}
    assert {own.step for own in client.get_metric_history(name, "eval/score")} == {0, 1, 2}
    assert client.get_run(name).data.params["rollout.group_size"] == "4"
    assert [own.path for own in client.list_artifacts(name, "rollouts")] == ["rollouts/step_000001.txt"]
