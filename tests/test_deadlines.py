"""Users' code that hangs, in each way and each place."""

import asyncio
import bdb
import re
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

import mmrl
from mmrl import deadlines
from mmrl.algorithms.batch import TokenBatch
from mmrl.config.python_call import read_call
from mmrl.config.tasks import EnvConfig
from mmrl.deadlines import Deadline, DeadlinePassed, paused
from mmrl.envs.pools import EnvPools
from mmrl.errors import InputError, RunError
from mmrl.rewards import functions
from mmrl.rewards.scoring import Scorer
from mmrl.types import Episode, Observation, Task, Text
from mmrl.user_code import import_function
from tests.support.algorithms import prepared

SHORT = Deadline("the job", 0.05, "Mend it.")
TASK = Task("1", Observation((Text("What is it?"),)), "cat")


@pytest.fixture(autouse=True)
def hurried(monkeypatch):
    monkeypatch.setattr(deadlines, "_POLL_SECONDS", 0.02)
    monkeypatch.setattr(deadlines, "_RETRY_SECONDS", 0.05)
    monkeypatch.setattr(functions, "TIMEOUT", 0.3)


def spin():
    while True:
        pass


def swallow():
    with suppress(BaseException):
        time.sleep(600)
    return 0.0


def with_its_own_alarm():
    signal.alarm(signal.alarm(600))
    time.sleep(600)


@pytest.mark.parametrize(
    "hang",
    [spin, swallow, with_its_own_alarm, threading.Event().wait, lambda: re.match(r"(a+)+$", "a" * 80 + "!")],
)
def test_a_hang_is_interrupted(hang):
    with pytest.raises(DeadlinePassed, match=r"The job passed its deadline of 0\.05 s\. Mend it\."):
        SHORT.call(hang)


def test_off_the_main_thread():
    with ThreadPoolExecutor(1) as thread:
        assert isinstance(thread.submit(SHORT.call, spin).exception(), DeadlinePassed)
        assert thread.submit(time.sleep, 0.1).result() is None


def test_an_inner_call_does_not_take_the_outer_deadline_for_its_own():
    with pytest.raises(DeadlinePassed, match="The job"):
        SHORT.call(Deadline("the inner job", 600, "").call, spin)


def test_paused_time_does_not_count():
    assert Deadline("the job", 0.3, "").call(paused()(time.sleep), 0.5) is None


def test_time_in_a_debugger_does_not_count():
    class Reader(bdb.Bdb):
        def user_line(self, frame):
            time.sleep(0.5)
            self.set_continue()

    def stops():
        Reader().set_trace()
        return 1

    tracer = sys.gettrace()
    try:
        assert Deadline("the job", 0.3, "").call(stops) == 1
    finally:
        sys.settrace(tracer)


def test_what_cannot_be_interrupted_is_named_again_and_again(monkeypatch, capsys):
    monkeypatch.setattr(deadlines, "REMINDER_SECONDS", 0.1)
    printed = []

    def stubborn():
        while "".join(printed).count("for the job. It has passed its deadline") < 2:
            time.sleep(0.01)
            printed.append(capsys.readouterr().err)

    monkeypatch.setattr(deadlines, "_raise_in", lambda *_: None)
    with ThreadPoolExecutor(1) as thread:
        assert isinstance(thread.submit(SHORT.call, stubborn).exception(), DeadlinePassed)


def test_native_code_that_holds_the_gil_is_named():
    program = """from mmrl import deadlines
deadlines.REMINDER_SECONDS = 0.3
def stuck_reward(): return sum(range(10**15))
deadlines.Deadline("it", 0.1, "").call(stuck_reward)"""
    with subprocess.Popen([sys.executable, "-c", program], stderr=subprocess.PIPE, text=True) as process:
        try:
            assert any("stuck_reward" in line for line in process.stderr)
        finally:
            process.kill()


# Rewards


def scores(reward, responses):
    config, given = read_call("image_qa", {}, [reward])
    episodes = [Episode.written(TASK, response) for response in responses]
    Scorer(config.task_settings(), given.functions).apply(episodes)
    return [episode.score for episode in episodes]


def plain(response):
    time.sleep(600 * (response == "!"))
    return 1


def batched(responses):
    return list(map(plain, responses))


async def awaiting(response):
    await asyncio.sleep(600 * (response == "!"))
    return 1


@pytest.mark.parametrize("reward", [plain, batched, awaiting, f"{__file__}:plain"])
def test_a_reward_has_a_deadline_by_default(reward, capsys):
    assert scores(reward, "a!b") == [1, None, 1]
    assert re.search(r"The reward \w+ passed its deadline of 0.3 s", capsys.readouterr().err)


@pytest.mark.parametrize("reward", [plain, batched, awaiting])
def test_a_reward_that_keeps_hanging_stops_the_run(reward):
    with pytest.raises(RunError, match=r"2 responses in a row.*`timeout`") as stop:
        scores(reward, "!" * 16)
    assert stop.value.keys == ("rewards",)  # so that the run resumes once it is mended


def test_an_async_reward_that_blocks_its_loop_spares_later_ones():
    release = threading.Event()

    async def blocking(response):
        release.wait()

    try:
        assert scores(blocking, "a") == [None]
        assert scores(awaiting, "a") == [1]
    finally:
        release.set()


def test_a_reward_from_python_takes_a_timeout_and_keeps_its_state_and_thread():
    seen = []

    def slow(response):
        time.sleep(0.5)
        seen.append(threading.current_thread())
        return 1

    assert scores({"name": slow, "timeout": 60}, "a") == [1]
    assert seen == [threading.current_thread()]


# Other code


def test_an_import(tmp_path):
    (tmp_path / "own.py").write_text("while True: pass")
    with pytest.raises(InputError, match=r"rewards: The import of .*own\.py passed its deadline"):
        import_function(f"{tmp_path}/own.py:f", "rewards", timeout=0.05)


def test_a_part_of_an_algorithm():
    with pytest.raises(RunError, match=r"algorithm\.loss passed its deadline.*algorithm\.timeout"):
        prepared([], loss=f"{__file__}:spin", timeout=0.05).terms[0].token_loss(TokenBatch(*[None] * 4))


def test_an_environment_in_the_trainers_process(tmp_path):
    (tmp_path / "own.py").write_text(
        "import time, mmrl\nclass Stuck(mmrl.Env):\n def reset(self, task): time.sleep(600)"
    )
    config = EnvConfig(name=f"{tmp_path}/own.py:Stuck", workers=0, timeout=0.3)
    with EnvPools() as envs, pytest.raises(RunError, match=r"reset passed its deadline.*env\.timeout"):
        envs.live(config).ask("reset", TASK, False)


def test_a_sampling_function_is_not_charged_for_its_rollouts(settings, tmp_path):
    (tmp_path / "own.py").write_text(
        "import time\n"
        "def sample(supplies, memory):\n"
        "    yield from supplies.play(supplies.draw(1), 2)\n"
        "    time.sleep(600 * (supplies.step == 2))\n"
    )
    calls = []

    def slow(response, progress):
        calls.append(progress)
        time.sleep(0.4 * (progress is not None))
        return len(response)

    own = {"algorithm.sampling": f"{tmp_path}/own.py:sample", "algorithm.timeout": 0.5, "train.steps": 2}
    with pytest.raises(RunError, match=r"algorithm\.sampling passed its deadline"):
        mmrl.train("image_qa", settings | own, rewards=[{"name": slow, "timeout": 60}])
    assert calls.count(1) == 2  # it got as far as the second step's rewards
