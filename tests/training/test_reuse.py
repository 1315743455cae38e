"""Whole runs of the methods that clone from a buffer of episodes, of VLA-RL's preset and of steering."""

import shutil
from statistics import fmean

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import mmrl
from mmrl.errors import InputError, RunError
from mmrl.robots.policy.renderer import MARK
from tests.support.algorithms import recorded_batches
from tests.support.envs import is_letter
from tests.support.robots import corners, robot_named
from tests.support.rollouts import env_named
from tests.support.runs import metrics, outcome

STEPS = {"stages": [{}], "robot.width": 64, "train.steps": 12, "checkpoint.every": 9, "rollout.prompts_per_step": 3}
# Random moves solve this about half of the time.
SLIDER = {"env": robot_named("Slider"), "env.options": {}, "robot.chunk": 1, "robot.cameras": [], "robot.noise": 1.0}
SLIDER |= {"env.max_steps": 3, "train.learning_rate": 5e-3, "robot.proprioception": [0]}


def train(settings, recipe="robot_reach"):
    return mmrl.train(recipe, settings).dir


def resumes_exactly(run, settings, recipe="robot_reach"):
    expected = outcome(run)
    shutil.rmtree(max((run / "checkpoints").glob("step_*")))
    return outcome(train(settings, recipe)) == expected


def of_kind(batch, kind):
    return [sample for sample in batch.samples if sample.kind == kind]


def solved(steps):
    return fmean(step["solved"] for step in steps)


@pytest.mark.slow
def test_dagger_clones_the_expert_in_the_policys_own_states_over_all_rounds(reach, monkeypatch):
    batches = recorded_batches(monkeypatch)
    algorithm = {"name": "dagger", "expert_decay": 0.5, "expert_floor": 0, "cloned_episodes": 100, "kept_episodes": 30}
    own = reach | STEPS | {"algorithm": algorithm, "rollout.group_size": 1, "train.learning_rate": 5e-3}
    history = metrics(run := train(own))
    assert [step["sampling/expert_chance"] for step in history[:3]] == [1, 0.5, 0.25]
    assert [step["demonstrations"] for step in history] == [*range(3, 31, 3), 30, 30]
    assert (history[0]["solved"], history[0]["entropy"]) == (1, None)  # the expert took every action
    assert solved(history[4:]) < 1
    assert history[-1]["sft_loss"] < 0.7 * history[0]["sft_loss"]
    for sample in batches[-1].samples:
        angle = np.random.default_rng(sample.task.seed).uniform(0, 2 * np.pi)
        way = 0.7 * np.array([np.cos(angle), np.sin(angle)]) - sample.step.context.proprioception
        assert sample.step.action.chunk[0] == pytest.approx(way / np.linalg.norm(way), abs=1e-4)
    assert resumes_exactly(run, own)


@pytest.mark.slow
def test_dagger_teaches_a_policy_that_writes_text(settings):
    own = settings | {"env": env_named("Lock"), "env.workers": 0, "data.train": None, "rewards": ["success"]}
    own |= {"algorithm": {"name": "dagger", "expert_decay": 0.5, "cloned_episodes": 4}, "rollout.group_size": 1}
    history = metrics(run := train(own := own | {"train.steps": 6, "checkpoint.every": 4}, "image_qa"))
    assert history[0]["solved"] == 1 > solved(history)
    assert history[-1]["sft_loss"] < history[0]["sft_loss"] / 2
    assert resumes_exactly(run, own, "image_qa")


@pytest.mark.slow
@pytest.mark.parametrize("method", ["filtered_bc", "digirl"])
def test_filtered_cloning_imitates_only_its_own_successes(reach, monkeypatch, method):
    batches = recorded_batches(monkeypatch)
    own = reach | STEPS | SLIDER | {"algorithm": method}
    history = metrics(run := train(own))
    assert solved(history[:2]) < 0.65 < solved(history[-4:])
    assert {sample.kind for batch in batches for sample in batch.samples} == (
        {"demonstration", "replayed"} if method == "digirl" else {"demonstration"}
    )
    assert 0 < history[0]["demonstrations"] <= round(12 * history[0]["solved"]) < 12
    if method == "digirl":
        assert {sample.target for sample in of_kind(batches[0], "replayed")} == {0, 1}
        assert history[-1]["value_loss"] < history[0]["value_loss"]
    assert resumes_exactly(run, own)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["filtered_bc", "digirl"])
def test_filtered_cloning_teaches_a_policy_that_writes_text(settings, method):
    own = settings | {"algorithm": method, "train.steps": 8, "rollout.group_size": 16, "rollout.max_new_tokens": 2}
    rows = {"data.train": [{"prompt": f"{n}?", "answer": "red"} for n in range(6)]}
    history = metrics(mmrl.train("image_qa", own | rows, rewards=[lambda response: float(is_letter(response))]).dir)
    assert history[0]["solved"] < 0.6 < 0.8 < solved(history[-2:])


@pytest.mark.slow
def test_recap_clones_everything_and_acts_as_in_the_steps_that_it_marks(reach, monkeypatch):
    batches = recorded_batches(monkeypatch)
    own = reach | STEPS | SLIDER | {"algorithm": {"name": "recap", "critic_warmup": 2, "demonstrated_episodes": 0}}
    history = metrics(run := train(own))
    assert ["sft_loss" in step for step in history] == [False] * 2 + [True] * 10
    cloned = of_kind(batches[-1], "demonstration")
    assert len(cloned) == len(of_kind(batches[-1], "replayed"))
    assert fmean(MARK not in sample.step.action.trace for sample in cloned) == history[-1]["sampling/marked"]
    assert 0.2 < history[-1]["sampling/marked"] < 0.45
    assert solved(history[:3]) < 0.65 < solved(history[-4:])
    assert resumes_exactly(run, own)


@pytest.mark.slow
def test_vla_rl_warms_its_critic_up_and_draws_the_source_that_it_solves_least(reach, monkeypatch):
    batches = recorded_batches(monkeypatch)
    rows = [{"seed": seed, "wins_at": 9 if seed % 2 else 1} for seed in range(40)]
    algorithm = {"name": "vla_rl", "critic_warmup": 2, "difficulty_by": "wins_at", "difficulty_temperature": 0.01}
    own = reach | SLIDER | {"algorithm": algorithm, "data.train": rows, "stages": [{}], "checkpoint.every": 3}
    run = train(own := own | {"rollout.prompts_per_step": 6, "rollout.group_size": 1})
    assert ["policy_loss" in step for step in metrics(run)] == [False, False, True, True]
    assert [{sample.task.columns["wins_at"] for sample in batch.samples} for batch in batches] == [{1, 9}] + [{9}] * 3
    assert resumes_exactly(run, own)


@pytest.mark.slow
def test_steering_is_added_to_an_export_whose_flow_head_then_stands_still(reach, tmp_path):
    flow = reach | SLIDER | {"robot.head": "flow_sde", "robot.width": 64, "train.steps": 2}
    mmrl.export(train(flow | {"run.dir": tmp_path / "cloned"}), export := tmp_path / "export")
    own = flow | STEPS | {"model.name": export, "robot.steering": True, "rewards": ["success"], "env.max_steps": 3}
    run = train(own := own | {"algorithm": {"name": "grpo", "entropy": 1e-3}})
    before, after = (load_file(run / f"checkpoints/step_{step:06}/weights.safetensors") for step in (9, 12))
    assert {name.startswith("head.noise.") for name in after if not torch.equal(before[name], after[name])} == {True}
    seen = [mmrl.Camera(corners(), "front"), mmrl.RobotState([0, 7])]
    frozen, start, end = (
        agent.reset("Slide.") or agent.act(seen).chunk
        for agent in (mmrl.load_agent(export), mmrl.load_agent(run, checkpoint=0), mmrl.load_agent(run))
    )
    assert abs(start - frozen).max() < 1e-6 < 1e-2 < abs(end - frozen).max()
    assert resumes_exactly(run, own)


def test_a_branch_cannot_change_its_parents_head_or_conventions(reach, tmp_path):
    own = reach | {"robot.head": "flow_sde", "robot.width": 16, "stages": [{}], "train.steps": 1}
    parent, branch = f"{train(own)}:last", own | {"run.dir": tmp_path / "branch"}
    changes = {"steering": True, "residual": 0.2, "relative_actions": [0], "orientation": "mirrored", "cameras": []}
    for key, value in changes.items():
        with pytest.raises(InputError, match=f"robot.{key}"):
            mmrl.train("robot_reach", branch | {f"robot.{key}": value}, parent=parent)
    assert metrics(mmrl.train("robot_reach", branch | {"robot.relative_actions": []}, parent=parent).dir)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"robot.steering": True}, "the head is gaussian"),
        ({"robot.steering": True, "robot.head": "flow_sde", "robot.residual": 0.1}, "Unset one"),
        ({"robot.steering": True, "robot.head": "flow_sde", "algorithm": "rl_co"}, "steering keeps the policy frozen"),
        ({"algorithm": "dagger", "env": robot_named("Unaided"), "env.options": {}}, "the method `expert`"),
        ({"algorithm": "dagger", "env": robot_named("Clueless"), "env.options": {}}, "the expert gave no action"),
        ({"algorithm": {"name": "vla_rl", "difficulty_by": "level"}}, "has no column level"),
    ],
)
def test_a_mistake_is_named(reach, settings, cause):
    with pytest.raises((InputError, RunError), match=cause):
        train(reach | {"stages": [{}]} | settings)


def test_recap_is_refused_without_a_robot(settings):
    with pytest.raises(InputError, match="recap is for a robot"):
        train(settings | {"algorithm": "recap"}, "image_qa")
