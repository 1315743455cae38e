"""The client of OpenEnv, against OpenEnv's own server on this machine."""

import os
import socket
import subprocess
import sys
from contextlib import closing

import pytest

from mmrl.envs.observations import as_observation
from mmrl.envs.openenv import OpenEnv
from mmrl.errors import InputError, InvalidAction
from mmrl.modalities.image import image_size
from mmrl.types import Action
from tests.support.rollouts import ROOT, live, roll_out, runner_for

pytestmark = pytest.mark.slow
PACKAGES = ROOT / ".venv/openenv"


@pytest.fixture(scope="module")
def server():
    if not PACKAGES.is_dir():
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("scripts/test.sh --all installs OpenEnv")
    with socket.create_server(("127.0.0.1", 0)) as listening:
        command = [sys.executable, ROOT / "tests/support/openenv_server.py", str(listening.fileno())]
        variables = os.environ | {"PYTHONPATH": str(PACKAGES), "PYTHONSAFEPATH": "1"}
        process = subprocess.Popen(command, env=variables, pass_fds=[listening.fileno()])
        url = f"http://127.0.0.1:{listening.getsockname()[1]}"
    yield url
    process.kill()
    process.wait()


def test_a_session_keeps_its_state_and_each_fault_is_named(server):
    with closing(OpenEnv(f"{server}/one", reset_columns="least", success_key="won")) as env:
        seen = as_observation(env.reset(live(seed=2, least=5)))
        assert [image_size(image.source) for image in seen.images] == [(32, 24), (20, 16)]
        assert ("hint: Guess." in seen.text, '"remark"' in seen.text, "metadata" in seen.text) == (True, True, False)
        outcome = env.step(Action(text='So: {"number": 3, "remark": "é"}'))
        assert (outcome.observation, outcome.reward, outcome.ending) == (["hint: Higher.\n"], 0, None)
        for text, reason in {"7": "has: number, remark", '{"number": "x"}': "number: Input.*remark: Field"}.items():
            with pytest.raises(InvalidAction, match=reason):
                env.step(Action(text=text))
        with pytest.raises(RuntimeError, match="EXECUTION_ERROR: Unlucky"):
            env.step(Action(text='{"number": 13, "remark": ""}'))
        with closing(OpenEnv(f"{server}/one")) as second, pytest.raises(RuntimeError, match=r"Lower env\.workers"):
            second.reset(live())
        assert (env.reports_success(), second.reports_success()) == (True, False)
        outcome = env.step(Action(text='{"number": 7, "remark": ""}'))
        assert (outcome.reward, outcome.ending) == (1, "success")
    for options, message in [
        ({}, "env.instances"),
        ({"url": "localhost:1"}, "no address"),
        ({"url": server}, "HTTP 404"),
        ({"url": f"{server}/many", "show": ["hnt"]}, "Did you mean hint"),
    ]:
        with pytest.raises(InputError, match=message):
            OpenEnv(**options)

    options = {"url": f"{server}/many", "success_key": "won", "show": ["hint"]}
    with closing(OpenEnv(**options | {"success_key": "one"})) as env:
        env.reset(live())
        with pytest.raises(InputError, match="Correct success_key"):
            env.step(Action(text="0"))


def test_workers_each_have_a_session_and_an_only_field_is_written_bare(server, tiny):
    options = {"url": f"{server}/many", "success_key": "won", "show": ["hint"]}
    said = ["NaN", "1", '{"number": 2}', "0"]
    with runner_for(tiny(), "openenv", options=options, workers=2) as runner:
        groups = roll_out(runner, [live(seed, seed) for seed in range(3)], say=lambda one: said[one.turn])
    found = [(episode.ending, len(episode.steps), episode.steps[0].invalid) for (episode,) in groups]
    assert found == [("success", 2, True), ("success", 3, True), ("failure", 4, True)]
