"""Whole runs of robot policies whose actions are the language model's tokens."""

import shutil

import numpy as np
import pytest

import mmrl
from tests.support.robots import corners
from tests.support.runs import metrics, outcome
from tests.support.tiny_openvla import AS_OFT, AS_OPENVLA, build_openvla

BY_LANGUAGE = {"robot.reads": ["language"], "model.language": "lora", "robot.chunk": 2, "checkpoint.every": 3}


def chunk_of(path, **options):
    (agent := mmrl.load_agent(path, **options)).reset("Reach.")
    action = agent.act([corners(), mmrl.RobotState([0.1, 0.2])])
    return np.r_[action.controls.ravel(), action.log_probs]


def check_run(settings, cli, out):
    """Trains, resumes and exports."""
    expected = outcome(run := mmrl.train("robot_reach", settings).dir)
    assert max(step["sampler_gap"] or 0 for step in metrics(run)) < 1e-4
    assert all(step["grad_norm"] > 0 for step in metrics(run))
    shutil.rmtree(run / "checkpoints/step_000004")
    assert outcome(mmrl.train("robot_reach", settings).dir) == expected
    assert cli("export", run, out).status == 0
    assert (
        abs(chunk_of(run) - chunk_of(out)).max() < 1e-4 < 1e-3 < abs(chunk_of(run) - chunk_of(run, checkpoint=0)).max()
    )


@pytest.mark.long
def test_it_learns_to_reach_by_cloning(reach):
    own = {"robot.head": "tokens", "robot.proprioception": [], "robot.expert_episodes": 32, "checkpoint.every": 200}
    own |= {"model.language": "full", "model.connector": "full", "env.options": {"size": 32}, "train.steps": 200}
    cloning = reach["stages"][0] | {"steps": None, "rollout": {"prompts_per_step": 6}}
    own |= {"stages": [cloning], "data.eval": [{"seed": seed} for seed in range(1000, 1040)], "eval.limit": 40}
    summary = mmrl.train("robot_reach", reach | BY_LANGUAGE | own | {"eval.save_videos": 0}).summary
    assert summary["eval_after"]["score"] >= 0.4
    assert max(summary["eval_before"]["score"], summary["exchanged"]["score"]) < 0.3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("head", "algorithm"), [("tokens", "ppo"), ("parallel_tokens", {"name": "rlinf_vla", "success_range": [0, 1]})]
)
def test_any_model_is_cloned_improved_resumed_and_exported(reach, cli, tmp_path, head, algorithm):
    check_run(reach | BY_LANGUAGE | {"robot.head": head, "algorithm": algorithm}, cli, tmp_path / "out")


@pytest.mark.slow
@pytest.mark.parametrize(("settings", "algorithm"), [(AS_OPENVLA, "grpo"), (AS_OFT, "ppo")], ids=["openvla", "oft"])
def test_an_openvla_is_cloned_improved_resumed_and_exported(reach, cli, tmp_path, settings, algorithm):
    own = {"model.name": build_openvla(tmp_path / "model"), "algorithm": algorithm}
    check_run(reach | BY_LANGUAGE | settings | own, cli, tmp_path / "out")
    assert cli("export", tmp_path / "run", tmp_path / "adapter", "--adapter").status == 0
    assert abs(chunk_of(tmp_path / "adapter") - chunk_of(tmp_path / "out")).max() < 1e-4
