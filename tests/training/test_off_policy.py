"""A Q critic on a replay buffer, and the actor that follows it."""

import shutil
from statistics import fmean
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from pytest import approx  # noqa: PT013
from safetensors.torch import load_file

import mmrl
from mmrl.algorithms.batch import TokenBatch
from mmrl.algorithms.off_policy import QActor, QLearning, transitions
from mmrl.errors import InputError, MendableError
from mmrl.robots.policy.critics import QCritic
from mmrl.robots.policy.heads import Sizes
from mmrl.robots.policy.readers import EncodedObs
from mmrl.training.learner import Learner
from tests.support import DEVICE
from tests.support.runs import metrics, outcome

TASK = SimpleNamespace(id="task")


@pytest.fixture
def off_policy(reach):
    algorithm = {"name": "off_policy", "batch_size": 8, "gamma": 0.5}
    own = {"env.options": {"size": 32}, "robot.residual": 0.2, "robot.width": 32, "robot.expert_episodes": 3}
    return reach | own | {"algorithm": algorithm, "rollout.group_size": 1}


def train(settings):
    return mmrl.train("robot_reach", settings).dir


def saved(run, step, name="weights"):
    return load_file(run / f"checkpoints/step_{step:06}/{name}.safetensors")


def batches_of(settings, monkeypatch):
    batches, update = [], Learner.update
    monkeypatch.setattr(Learner, "update", lambda own, batch, step: batches.append(batch) or update(own, batch, step))
    train(settings)
    return batches


@pytest.mark.parametrize(
    ("last", "expected"),
    [
        (None, [(2, "c", 0.25), (4, None, 0.25), (4, None, 0.5)]),
        ("after", [(2, "c", 0.25), (4, "after", 0.25), (4, "after", 0.5)]),
    ],
)
def test_a_transition_sums_its_next_rewards_and_a_time_out_is_no_end(last, expected):
    found = transitions(TASK, "abc", [1, 2, 4], last, gamma=0.5, n_step=2)
    assert [(own.reward, own.following, own.discount) for own in found] == expected


def test_a_target_takes_the_lesser_of_two_critics():
    now, following = (SimpleNamespace(context=name) for name in ("now", "following"))
    values = [np.array([0.4, 0.6]), np.array([0.6, 0.8])]
    context = SimpleNamespace(target_values=lambda samples: values, rng=np.random.default_rng)
    chosen = transitions(TASK, [now], [0], following, gamma=0.97, n_step=1)
    (sample,) = QLearning()._with_targets(chosen, {"task": TASK}, context)
    assert (sample.target, sample.advantage) == approx((0.582, 0.082))


def test_the_actor_follows_the_critics_mean_and_imitates_by_advantage():
    needed, log_probs = {"actor_values": torch.tensor([[0.6, 0.8]] * 3)}, -torch.ones(3)
    tokens = TokenBatch(log_probs, log_probs, torch.tensor([-0.1, 0, 1]), torch.tensor([3]), needed=needed)
    assert QActor(imitation_weight=0.1)(tokens).tolist() == approx([-0.6632, -0.6, -0.4], abs=1e-4)


def test_the_actors_loss_trains_no_critic_and_the_critics_no_actor():
    critic, obs = QCritic(Sizes(3, 2, 8, 1, 2), 2), EncodedObs(torch.ones(4, 3), torch.ones(4, 2), torch.arange(4))
    torch.nn.init.normal_(critic.output.weight)
    actions = torch.ones(4, 2, requires_grad=True)
    taken, chosen = critic(obs, actions, actions)
    assert torch.equal(taken, chosen)
    for values, trains_critic in ((taken, True), (chosen, False)):
        of_actions, *of_weights = torch.autograd.grad(values.sum(), [actions, *critic.parameters()], allow_unused=True)
        assert {own is not None for own in of_weights} == {trains_critic} == {of_actions is None}


def test_each_update_is_half_demonstrations_and_half_the_latest_rollouts(off_policy, monkeypatch):
    own = {"algorithm.replay_ratio": 2, "algorithm.buffer_size": 6, "algorithm.critic_warmup": 1}
    *_, warming, last = batches_of(off_policy | own, monkeypatch)
    assert [[term.name for term in batch.terms] for batch in (warming, last)] == [["q_loss"], ["policy_loss", "q_loss"]]
    assert len(last.groups) == 2 * 4  # two episodes of two chunks
    assert {sum(bool(sample.task.trajectory) for sample in group) for group in last.groups} == {4}
    assert {sample.target for sample in last.samples if sample.task.trajectory} == {0.5, 1}
    replayed = {sample.step.action for sample in last.samples if not sample.task.trajectory}
    assert (len(replayed), {action.version for action in replayed}) == (6, {2, 3})


def judge(model, grading):
    settings = {"model.device": DEVICE, "model.dtype": "float32", "data.max_pixels": 1024}
    return {"name": "judge", "options": {"model": str(model), "grading": grading, "settings": settings}}


def test_a_demonstration_gets_the_reward_of_a_success_classifier(off_policy, tiny, monkeypatch):
    rewards = [{"name": "success", "weight": 0}, judge(tiny(), "success") | {"weight": 2}]
    *_, last = batches_of(off_policy | {"rewards": rewards, "train.steps": 3}, monkeypatch)
    assert {sample.target for sample in last.samples if sample.task.trajectory} == {1, 2}


def test_demonstrations_are_refused_beside_a_reward_for_progress(off_policy, tiny):
    with pytest.raises(MendableError, match="demonstration_share=0"):
        train(off_policy | {"rewards": ["success", judge(tiny(), "progress")], "stages": [{}]})


def test_the_base_stands_still_the_targets_trail_and_a_run_resumes_bit_for_bit(off_policy):
    own = off_policy | {"checkpoint.every": 3, "checkpoint.keep": 4, "algorithm.target_rate": 0.1}
    expected = outcome(run := train(own))
    start, before, after = (saved(run, step) for step in (2, 3, 4))
    moved = {".".join(name.split(".")[:2]) for name in after if not torch.equal(start[name], after[name])}
    assert {name for name in moved if not name.startswith("q_critic.")} == {"head.correction"}
    name, rate = "q_critic.output.bias", 1 - 0.9**4
    assert torch.allclose(saved(run, 3, "reference")[name], start[name].lerp(before[name], rate))
    shutil.rmtree(run / "checkpoints/step_000004")
    assert outcome(train(own)) == expected


def test_the_update_is_the_same_however_it_is_split(off_policy, tmp_path):
    split = train(off_policy | {"train.micro_batch_tokens": 3, "run.dir": tmp_path / "split"})
    for one, other in zip(metrics(split)[2:], metrics(train(off_policy))[2:], strict=True):
        assert (one["q_loss"], one["grad_norm"]) == approx((other["q_loss"], other["grad_norm"]), rel=1e-3)


def test_a_critics_gradient_is_clipped_apart(reach):
    own = {"algorithm": "ppo", "stages": [{}], "train.steps": 1, "train.minibatches": 1, "train.update_epochs": 1}
    run = train(reach | own | {"train.max_grad_norm": 1e-4, "train.value_max_grad_norm": 1e-2})
    moments = {name: own for name, own in saved(run, 1, "optimizer").items() if name.endswith("/exp_avg")}
    for part, most in (("head.", 1e-4), ("value_head.", 1e-2)):
        gradient = torch.cat([10 * own.flatten() for name, own in moments.items() if name.startswith(part)])
        assert gradient.norm().item() == approx(most, rel=1e-2)


@pytest.mark.slow
def test_it_learns_to_reach(reach):
    """An episode is rewarded by the distance that it gains, of 0.7, and 1 for arriving. Standing still scores 0."""
    algorithm = {"name": "off_policy", "demonstration_share": 0, "bootstrap": False, "target_rate": 0.05}
    own = {"stages": [{}], "robot.chunk": 8, "robot.width": 64, "robot.residual": 0.3, "train.steps": 20}
    own |= {"rollout.prompts_per_step": 16, "rollout.group_size": 1, "train.learning_rate": 1e-3}
    rewards = [step["reward"] for step in metrics(train(reach | own | {"algorithm": algorithm}))]
    assert fmean(rewards[:2]) < 0.1 < 0.4 < fmean(rewards[-5:]), rewards


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"robot.residual": 0, "robot.head": "bins"}, "Gaussian policy"),
        (
            {"algorithm.advantage": "grpo", "algorithm.batch_size": 64, "algorithm.gamma": 0.99},
            "Choose the advantage q",
        ),
        ({"algorithm.loss": "clipped"}, "q_actor"),
        ({"algorithm.entropy": 0.1}, "acts on a step's rollouts"),
        ({"env.options": {"size": 32, "dense": True}}, "rewards each move"),
    ],
)
def test_what_cannot_work_is_refused(off_policy, settings, cause):
    with pytest.raises((InputError, MendableError), match=cause):
        train(off_policy | {"rollout.group_size": 2} | settings)
