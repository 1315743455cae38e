"""One `mmrl serve` for one process and for two ranks, which also start engines of their own. The last test kills it."""

import json
import re
import subprocess
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from types import SimpleNamespace

import pytest

import mmrl
from mmrl.errors import InputError, RunError
from mmrl.ranks import Ranks
from mmrl.rollout.samplers import open_sampler
from mmrl.rollout.vllm.messages import PATH
from mmrl.serving import CONTENT_TYPE, client
from mmrl.training.learner import Learner
from tests.engines.test_backends import ROOT, SGD, TORCHRUN, worst_error
from tests.engines.with_vllm import on_ranks
from tests.engines.with_vllm.comparing import (
    ALL_FULL,
    SAMPLING,
    TOLERANCE,
    VLLM,
    contexts_of,
    follows_an_update,
    gap,
    policy_of,
    report,
    roll_out,
)
from tests.engines.with_vllm.servers import serving
from tests.support import LONG
from tests.support.rows import picture, write_rows
from tests.support.runs import command, metrics, outcome
from tests.support.vllm_cpu import OPTIONS

TUNINGS = {"lora": {"model.connector": "full"}, "full": ALL_FULL}
# Each is (backend, tuning, whether the ranks share the server).
ON_RANKS = [("fsdp2", "full", False), ("fsdp2", "lora", True)]
ON_RANKS += [("fsdp2", "lora", False), ("fsdp2", "full", True), ("ddp", "lora", False)] * LONG
ON_RANKS += [("zero2", "full", True), ("zero3", "full", False)] * LONG


@pytest.fixture(scope="module")
def model(tiny):
    return tiny("qwen3_vl", vocab_size=384)


@contextmanager
def started(model, log):
    overrides = VLLM | SAMPLING | {"vllm.options": OPTIONS, "model.name": model, "model.dtype": "float32"}
    with serving(command("serve", "image_qa", "--port", 0, overrides), log, "Ready.") as process:
        url, port = re.search(r"vllm\.url=(http://127\.0\.0\.1:(\d+))", log.read_text()).groups()
        yield SimpleNamespace(process=process, port=int(port), keys={"rollout.sampler": "vllm", "vllm.url": url})


@pytest.fixture(scope="module")
def server(model, tmp_path_factory):
    with started(model, tmp_path_factory.mktemp("server") / "log") as server:
        yield server


@pytest.fixture
def connect(model, server):
    def connected(overrides=None):
        policy, config = policy_of(model, server.keys | (overrides or {}))
        return policy, open_sampler(policy, config, Ranks())

    return connected


@pytest.fixture
def pauses(monkeypatch):
    """Those between attempts, which are noted and not waited for."""
    monkeypatch.setattr(client, "time", SimpleNamespace(sleep=(seen := []).append, monotonic=client.time.monotonic))
    return seen


@pytest.mark.parametrize("tuning", TUNINGS)
def test_log_probs_are_the_trainers_before_and_after_an_update(connect, tuning):
    follows_an_update(*connect(TUNINGS[tuning]), f"server, {tuning}")


def test_every_call_may_be_repeated_when_its_answer_is_lost(connect, pauses, monkeypatch):
    post, calls = client.Link._post, []

    def losing_every_other(own, body):
        calls.append(answers := post(own, body))
        if len(calls) % 2:
            raise ConnectionResetError("reset")
        return answers

    monkeypatch.setattr(client.Link, "_post", losing_every_other)
    policy, sampler = connect(ALL_FULL)
    sampler.refresh()
    assert gap(policy, roll_out(sampler, contexts_of(policy)[:1])) < TOLERANCE
    assert pauses == [1] * 5  # the claim, the layers, the commit, the probe and the responses


def test_a_run_never_samples_from_anothers_weights(connect):
    policy, sampler = connect()
    sampler.refresh()
    connect()[1].refresh()
    with pytest.raises(RunError, match="another run has taken it"):
        roll_out(sampler, contexts_of(policy)[:1])


def test_a_wrong_model_and_a_damaged_call_are_refused_and_disturb_no_run(connect, server, tiny):
    policy, sampler = connect()
    sampler.refresh()
    for other, named in [({"model.name": tiny()}, "smolvlm"), ({"model.lora_rank": 64}, "LoRA rank 64")]:
        with pytest.raises(InputError, match=f"was started for a qwen3_vl.*This run needs .*{named}"):
            connect(other)
    for content_type, status in [(CONTENT_TYPE, 400), ("text/plain", 404)]:
        with closing(HTTPConnection("127.0.0.1", server.port)) as connection:
            connection.request("POST", PATH, b"{", {"Content-Type": content_type})
            assert connection.getresponse().status == status
    assert gap(policy, roll_out(sampler, contexts_of(policy)[:1])) < TOLERANCE


@pytest.fixture(scope="module")
def on_two_ranks(model, server, tmp_path_factory):
    """In each step, one rank has a row of text alone, and the other a row with an image."""
    folder = tmp_path_factory.mktemp("ranks")
    picture(size=(90, 60)).save(folder / "a.png")
    rows = [{"prompt": "Name a colour.", "answer": "red"}, {"prompt": "Colour?", "images": ["a.png"], "answer": "red"}]
    common = SAMPLING | SGD | {"model.name": model, "model.dtype": "float32", "model.device": "cpu", "eval.limit": 0}
    common |= {"data.train": str(write_rows(folder / "rows.jsonl", rows)), "rollout.prompts_per_step": 2}
    common |= {"rollout.group_size": 3, "train.steps": 2}

    def run(name, tuning, keys):
        return "image_qa", common | TUNINGS[tuning] | keys | {"run.dir": str(folder / str(name))}

    for tuning in TUNINGS:
        on_ranks.train(*run(tuning, tuning, server.keys))
    runs = [run(own, own[1], {"train.backend": own[0]} | (server.keys if own[2] else VLLM)) for own in ON_RANKS]
    (folder / "runs.json").write_text(json.dumps(runs))
    launch = [*map(str, TORCHRUN), "-m", on_ranks.__name__, folder / "runs.json"]
    done = subprocess.run(launch, cwd=ROOT, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr[-10_000:]
    return folder


@pytest.mark.parametrize("case", ON_RANKS, ids=str)
def test_two_ranks_sample_and_update_as_one_process_does(on_two_ranks, case):
    run = on_two_ranks / str(case)
    (before, missed), (after, _) = json.loads((on_two_ranks / f"{case}.gaps").read_text())
    report(f"two ranks {case}", before, after, missed)
    assert max(before, after) < TOLERANCE < missed / 100
    assert json.loads((run / "run.json").read_text())["ranks"] == 2
    assert worst_error(run, on_two_ranks / case[1]) < 1e-4


def test_a_server_that_dies_stops_the_run_with_its_last_step_saved(
    model, server, settings, pauses, cli, tmp_path, monkeypatch
):
    settings |= server.keys | {"model.name": model, "model.device": "cpu", "checkpoint.every": 100}
    one_step = mmrl.train("image_qa", settings | {"train.steps": 1, "run.dir": tmp_path / "one"})
    unbroken = LONG and mmrl.train("image_qa", settings | {"run.dir": tmp_path / "two"})
    update = Learner.update

    def killing(*arguments):
        server.process.kill()
        server.process.wait()
        return update(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(Learner, "update", killing)
        result = cli("train", "image_qa", settings)
    assert (result.status, pauses, "Traceback" in result.err) == (1, [1, 2, 4, 8], False)
    assert re.search(f"server at {server.keys['vllm.url']} failed 5 attempts.*resumes the run", result.err)
    assert outcome(settings["run.dir"]) == outcome(one_step.dir)

    if LONG:
        with started(model, tmp_path / "log") as second:
            assert outcome(mmrl.train("image_qa", settings | second.keys).dir) == outcome(unbroken.dir)
        assert second.process.returncode == 0
    else:
        without = {"rollout.sampler": "local", "vllm.url": None}
        assert [step["step"] for step in metrics(mmrl.train("image_qa", settings | without).dir)] == [1, 2]
