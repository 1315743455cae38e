"""A robot's policy, served over openpi's protocol on loopback."""

import json
import os
import random
import shutil
import subprocess
import sys
from contextlib import suppress

import httpx
import numpy as np
import pytest
from websockets import ConnectionClosedError, InvalidStatus
from websockets.sync.client import connect

import mmrl
from mmrl.errors import InputError
from mmrl.modalities.image import load_image
from mmrl.robots.clients import Client, instruction_of
from mmrl.robots.embodiment import Embodiment, Scale
from mmrl.robots.envs.reach import Reach
from mmrl.serving import openpi
from mmrl.serving.openpi import pack, serving, unpack
from tests.support.robots import corners
from tests.support.rollouts import ROOT, live

PACKAGES = ROOT / ".venv/openpi"
PICTURE = corners()
SENT = {"images": {"camera": PICTURE.transpose(2, 0, 1)}, "state": np.zeros(2), "prompt": "Reach."}


def robot(*cameras, state_size=2, **others):
    scale, given = Scale(centre=[], radius=[]), {"reference": {}} | others
    return Embodiment(
        cameras=list(cameras), state_size=state_size, state=scale, actions=scale, low=[], high=[], **given
    )


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return shutil.copytree(ROOT / "tests/fixtures/format_1", tmp_path_factory.mktemp("models") / "copy")


@pytest.fixture(scope="module")
def address(models):
    with mmrl.serve_robot(models / "robot", {"model.device": "cpu"}, port=0) as own:
        yield own


def ask(address, *messages, **options):
    """The metadata, and the reply to each message."""
    with connect(address, proxy=None, **options) as link:
        return [unpack(link.recv()), *(link.send(pack(own)) or unpack(link.recv()) for own in messages)]


@pytest.mark.slow
def test_openpis_client_drives_an_export_through_an_episode_as_the_agent_does(reach, tmp_path):
    if not PACKAGES.is_dir():
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("scripts/test.sh --all installs openpi-client")
    cloning = reach["stages"][0] | {"steps": 60, "rollout": {"prompts_per_step": 8}}
    settings = {"stages": [cloning, {}], "train.steps": 60, "robot.expert_episodes": 24, "eval.limit": 0}
    mmrl.export(mmrl.train("robot_reach", reach | settings).dir, export := tmp_path / "export")
    size = reach["env.options"]["size"]

    command = [sys.executable, "-m", "mmrl", "serve-robot", export, "--port", "0", "--client", "libero"]
    command += ["--camera", "camera=observation/image"]
    keys = os.environ | {"MMRL_SERVE_KEY": "a secret", "ROBOT_KEY": "a secret", "no_proxy": "*"}
    with subprocess.Popen(command, env=keys, stdout=subprocess.PIPE, text=True) as server:
        try:
            (agent := mmrl.load_agent(export)).reset()
            (simulator := Reach(size)).start_slot(0, live(seed=1000))
            expected = []
            while len(expected) < simulator.time_limit:
                for move in agent.act(simulator.observe_slots([0])[0]).controls:
                    expected.append(move.tolist())
                    simulator.move_slots({0: move})
            address = server.stdout.readline().split()[-1]
            client = [sys.executable, ROOT / "tests/support/openpi_robot.py", address, str(size), "1000"]
            paths = {"PYTHONPATH": os.pathsep.join([str(PACKAGES), str(ROOT)]), "PYTHONSAFEPATH": "1"}
            driven = json.loads(subprocess.check_output(client, env=keys | paths))
        finally:
            server.terminate()
    assert (driven["ending"], server.returncode) == ("success", 0)
    assert len(driven["moves"]) > len(agent.act(simulator.observe_slots([0])[0]).controls)
    assert driven["moves"] == expected[: len(driven["moves"])]
    assert "lacks observation/image, observation/state" in driven["error"]


def test_a_run_is_served_with_its_metadata_timing_and_health_check(address, models):
    (agent := mmrl.load_agent(models / "robot", device="cpu")).reset("Reach.")
    expected = agent.act([mmrl.Camera(PICTURE), mmrl.RobotState(np.zeros(2))]).controls
    metadata, first, second = ask(address, SENT, SENT)
    assert address.startswith("ws://127.0.0.1:")
    assert (metadata["cameras"], metadata["chunk"]) == ({"camera": "images/camera"}, len(expected))
    assert first["actions"].tolist() == second["actions"].tolist() == expected.tolist()
    assert [list(own["server_timing"]) for own in (first, second)] == [["infer_ms"], ["infer_ms", "prev_total_ms"]]
    assert httpx.get(f"{address.replace('ws', 'http')}/healthz", trust_env=False).text == "OK\n"


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        (pack({"observation/state": [0, 0]}), "lacks images/camera, state. It has observation/state.*--client libero"),
        (pack(SENT | {"state": np.zeros(3)}), "in state has 3 values, and the policy's robot has 2"),
        (pack(SENT | {"state": [0, float("nan")]}), "finite numbers"),
        (pack(SENT | {"state": [[0], 0]}), "flat array"),
        (pack(SENT | {"images": {"camera": PICTURE.astype(float)}}), r"\[32, 32, 3\] of float64.*from 0 to 1"),
        (pack(SENT | {"images": {"camera": PICTURE[None]}}), r"images/camera is an array \[1, 32, 32, 3\]"),
        (pack(SENT | {"prompt": 7}), "Send text"),
        (pack({b"__ndarray__": True, b"data": bytes(8), b"dtype": "|O", b"shape": [1]}), "not in openpi's format"),
        (pack([1]), "must be a dictionary"),
        (json.dumps({"prompt": "Reach."}), "not in openpi's format"),
    ],
    ids=range(10),
)
def test_a_bad_observation_is_named_and_ends_only_its_connection(address, message, cause):
    with connect(address, proxy=None) as link:
        link.recv()
        link.send(message)
        with pytest.raises(RuntimeError, match=cause):
            raise RuntimeError("" + link.recv())  # text, which is how a client tells an error
        with pytest.raises(ConnectionClosedError, match="1011"):
            link.recv()
    assert "actions" in ask(address, SENT)[1]


def test_a_damaged_message_is_read_or_refused():
    whole, rng, client = (
        pack(SENT | {"images": {"camera": PICTURE[:2, :2]}}),
        random.Random(0),
        Client.for_policy(robot("camera")),
    )
    read = 0
    for _ in range(1000):
        damaged = bytearray(whole)
        damaged[rng.randrange(len(whole))] = rng.randrange(256)
        with suppress(InputError):
            if isinstance(message := unpack(bytes(damaged)), dict):
                read += len(client.read(message, 2)) == 2
    assert 0 < read < 1000


def test_a_fault_of_the_policy_reaches_the_client_without_its_traceback(capsys):
    with serving(lambda message: message["absent"], {}, "127.0.0.1", 0, "") as own, connect(own, proxy=None) as link:
        link.recv()
        link.send(pack({}))
        assert link.recv() == "The policy raised KeyError: 'absent'"
    assert "Traceback" in capsys.readouterr().err


def test_only_a_client_with_the_key_and_no_web_page_gets_in():
    with serving(dict, {"name": "robot"}, "127.0.0.1", 0, "right") as own:
        right = {"Authorization": "Api-Key right"}
        assert ask(own, additional_headers=right) == [{"name": "robot"}]
        for headers, status in (
            ({}, 401),
            ({"Authorization": "Api-Key wrong"}, 401),
            (right | {"Origin": "null"}, 403),
        ):
            with pytest.raises(InvalidStatus, match=str(status)):
                ask(own, additional_headers=headers)
        assert httpx.get(f"{own.replace('ws', 'http')}/healthz", trust_env=False).status_code == 200
        port = int(own.rpartition(":")[2])
        with pytest.raises(InputError, match="Cannot listen"), serving(dict, {}, "127.0.0.1", port, ""):
            pass


@pytest.mark.parametrize(
    ("model", "words", "cause"),
    [
        ("robot", ["--host", "0.0.0.0"], "Set MMRL_SERVE_KEY"),
        ("language", [], "trained with robot.head"),
        ("robot", ["--client", "libro"], "Did you mean libero"),
        ("robot", ["--client", "droid"], "--camera camera=KEY"),
        ("robot", ["--camera", "camera"], "NAME=KEY"),
        ("robot", ["--camera", "camera=rgb"], "--orientation upright|"),
        ("robot", ["--camera", "wrist=rgb", "--orientation", "upright"], "no camera wrist"),
        ("robot", ["--orientation", "flipped"], "no orientation flipped"),
    ],
)
def test_a_mistaken_command_is_named_before_anything_listens(cli, models, monkeypatch, model, words, cause):
    monkeypatch.delenv("MMRL_SERVE_KEY", raising=False)
    monkeypatch.setattr(openpi, "serve", None)
    result = cli("serve-robot", models / model, *words)
    assert (result.status, cause in result.err) == (2, True)


@pytest.mark.parametrize(
    ("name", "cameras", "message"),
    [
        (
            "libero",
            ["eye_in_hand", "agentview"],
            {
                "observation/image": PICTURE[:, ::-1] // 2,
                "observation/wrist_image": PICTURE[:, ::-1],
                "observation/state": np.arange(3),
            },
        ),
        (
            "droid",
            ["wrist_image_left", "exterior_image_1_left"],
            {
                "observation/exterior_image_1_left": PICTURE // 2,
                "observation/wrist_image_left": PICTURE / 255,
                "observation/joint_position": [0, 1],
                "observation/gripper_position": 2.0,
            },
        ),
        (
            "aloha",
            ["cam_left_wrist", "cam_high"],
            {
                "images": {"cam_high": PICTURE.transpose(2, 0, 1) // 2, "cam_left_wrist": PICTURE.transpose(2, 0, 1)},
                "state": np.arange(3.0),
            },
        ),
    ],
)
def test_each_of_openpis_examples_is_read_upright(name, cameras, message):
    *pictures, state = Client.for_policy(robot(*cameras), name).read(unpack(pack(message)), 3)
    assert ([own.name for own in pictures], state.values.tolist()) == (cameras, [0, 1, 2])
    assert np.array_equal([load_image(own.source) for own in pictures], [PICTURE, PICTURE // 2])


def test_pictures_are_not_turned_on_the_word_of_a_data_set_alone():
    cloned = robot("image", reference=None)
    with pytest.raises(InputError, match="as the demonstrations did, give --orientation upright"):
        Client.for_policy(cloned, "libero")
    assert Client.for_policy(cloned, "libero", orientation="upright").orientation == "upright"


def test_a_prompt_may_be_text_bytes_or_an_array():
    assert {instruction_of(unpack(pack({"prompt": own}))) for own in ("Go.", b"Go.", np.array("Go."))} == {"Go."}
