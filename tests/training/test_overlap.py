"""Asynchronous training: episodes go on while the policy is updated."""

import math
from collections import Counter
from pathlib import Path

import pytest
import torch

import mmrl
from mmrl.algorithms import losses
from mmrl.config.recipes import config_from
from mmrl.config.stages import plan_stages
from mmrl.data.order import Mixture
from mmrl.errors import Interrupted
from mmrl.rollout.sampler import LocalSampler, ReplicaSampler
from mmrl.training.learner import Learner
from mmrl.training.metrics import step_metrics
from tests.support.policies import gradient, make_groups, make_policy, mixed_prompts, relative_error, steps_of
from tests.support.rollouts import env_named
from tests.support.rows import read_rows
from tests.support.runs import metrics


def token(current, old, sampler):
    logs = [torch.tensor([math.log(chance)]) for chance in (current, old, sampler)]
    return losses.TokenBatch(logs[0], logs[1], torch.ones(1), torch.ones(1, dtype=int), sampler_log_probs=logs[2])


@pytest.mark.parametrize(
    ("how", "cap", "chances", "expected"),
    [
        ("decoupled", 5, (0.6, 0.4, 0.2), -2.4),
        ("decoupled", 5, (0.6, 0.6, 0.1), 0),
        ("truncated", 2, (0.6, 0.6, 0.2), -2),
        ("truncated", 1, (0.6, 0.6, 0.2), -1),
        ("truncated", 2, (0.1, 0.1, 0.2), -0.5),
        ("none", 2, (0.1, 0.1, 0.2), -1),
    ],
)
def test_worked_examples(how, cap, chances, expected):
    loss = losses.corrected(losses.Clipped(), how, cap)
    assert loss(token(*chances)).item() == pytest.approx(expected)


def test_a_stale_rollout_is_weighed_and_not_clipped(tiny):
    """Its sampler found each token half as likely. Clipping that ratio of 2 would silence the good ones."""
    policy = make_policy(tiny())
    groups = make_groups(policy)
    on_policy, _ = gradient(policy, groups)
    for step in steps_of(groups):
        halved = tuple((policy.log_probs([step]) - math.log(2)).tolist())
        vars(step.action).update(log_probs=halved, version=0)
    policy.version = 2
    assert relative_error(gradient(policy, groups, {"rollout.staleness": 2})[0], 2 * on_policy) < 1e-4
    assert relative_error(gradient(policy, groups, {"rollout.staleness": 1})[0], 2 * on_policy) > 0.1


def test_each_token_of_a_paused_response_has_its_own_age_and_weight(tiny):
    """Its first 5 tokens are of version 3, which found them half as likely. The last 3 are fresh."""
    policy = make_policy(tiny())
    policy.version = 4
    (group,) = make_groups(policy, mixed_prompts()[:1], lengths=(8, 8))
    steps, weights = steps_of([group]), torch.tensor([2.0] * 5 + [1.0] * 3, device=policy.device)
    for step in steps:
        sampled = tuple((policy.log_probs([step]) - weights.log()).tolist())
        vars(step.action).update(log_probs=sampled, version=3, versions=(3, 3, 3, 3, 3, 4, 4, 4))
    worse, better = policy.log_probs(steps).view(2, 8) @ weights
    expected = torch.cat([own.flatten() for own in torch.autograd.grad(worse - better, list(policy.trained.values()))])

    found, stats = gradient(policy, [group], {"rollout.staleness": 1})
    assert relative_error(found / found.norm(), expected / expected.norm()) < 1e-4
    assert stats.sampler_gaps == pytest.approx([0] * 6, abs=1e-5)
    logged = step_metrics([group], stats)
    assert (logged["max_staleness"], logged["paused_responses"]) == (1, 1)


@pytest.fixture
def watched(monkeypatch):
    """Every task drawn, every action sampled, and each update's version and samples."""
    seen = {"drawn": [], "sampled": [], "updates": []}
    draw, sample, update = Mixture.draw, LocalSampler.sample, Learner.update

    def noting(kind, function):
        return lambda *arguments: seen[kind].extend(result := function(*arguments)) or result

    def updating(learner, batch, step):
        seen["updates"].append((learner.policy.version, batch.samples))
        return update(learner, batch, step)

    monkeypatch.setattr(Mixture, "draw", noting("drawn", draw))
    monkeypatch.setattr(LocalSampler, "sample", noting("sampled", sample))
    monkeypatch.setattr(Learner, "update", updating)
    return seen


@pytest.mark.slow
def test_a_slow_episode_carries_over_and_is_waited_for_at_the_bound(settings, watched, monkeypatch):
    """One episode cannot take its second step until the sampler has had two updates."""
    refresh = ReplicaSampler.refresh

    def announcing(sampler):
        refresh(sampler)
        Path(settings["run.dir"], f".version-{sampler._policy.version}").touch()

    monkeypatch.setattr(ReplicaSampler, "refresh", announcing)
    settings |= {"env": env_named("Waiting"), "env.options": {"run": settings["run.dir"], "version": 2}}
    settings |= {"data.train": [{"seed": n} for n in range(12)], "env.workers": 4, "rewards": ["noise"]}
    run = mmrl.train("image_qa", settings | {"rollout.group_size": 2, "rollout.staleness": 2, "train.steps": 5})

    trained = [(version, sample) for version, samples in watched["updates"] for sample in samples]
    assert Counter(sample.step.action.log_probs for _, sample in trained) == Counter(
        action.log_probs for action in watched["sampled"] if not action.paused
    )
    assert {sample.task for _, sample in trained} == set(watched["drawn"])
    assert max(version - sample.step.action.version for version, sample in trained) == 2
    assert max(step.get("max_staleness", 0) for step in metrics(run.dir)) == 2
    versions = {}
    for version, sample in trained:
        versions.setdefault((sample.task, version), set()).add(sample.step.action.version)
    assert any(version == 2 and {0, 2} <= own for (_, version), own in versions.items())


def test_a_stopped_run_rolls_out_its_unfinished_tasks_again(settings):
    stops = [0.5]

    def stop_once(progress, response):
        if progress in stops:
            stops.clear()
            raise Interrupted(2)
        return float(len(response))

    settings |= {"rollout.staleness": 2, "train.steps": 6, "eval.limit": 4, "eval.every": 2}
    with pytest.raises(Interrupted):
        mmrl.train("image_qa", settings, rewards=[stop_once])
    run = mmrl.train("image_qa", settings, rewards=[stop_once]).dir
    in_order = mmrl.train("image_qa", settings | {"rollout.staleness": 0, "run.dir": f"{run}-sync"}).dir
    found, expected = (
        sorted(group["id"] for path in (own / "rollouts").glob("*.jsonl") for group in read_rows(path))
        for own in (run, in_order)
    )
    assert found == expected
    assert len(found) == 12


def test_tokens_past_the_cap_are_reported_and_the_run_can_be_evaluated(settings, cli):
    settings |= {"rollout.staleness": 1, "algorithm.correction_cap": 1.001, "train.steps": 4, "eval.limit": 2}
    assert "too far from their sampler" in cli("train", "image_qa", settings).err
    shares = [step["past_cap"] for step in metrics(settings["run.dir"])]
    assert shares[0] == 0 < 0.1 < max(shares) < 1
    assert cli("eval", settings["run.dir"]).status == 0


def test_an_error_among_the_episodes_stops_the_run_with_its_steps_saved(settings, monkeypatch):
    sample = LocalSampler.sample

    def failing(sampler, *arguments):
        if sampler._policy.version == 2:
            raise mmrl.RunError("The sampler broke.")
        return sample(sampler, *arguments)

    monkeypatch.setattr(LocalSampler, "sample", failing)
    with pytest.raises(mmrl.RunError, match="The sampler broke"):
        mmrl.train("image_qa", settings | {"rollout.staleness": 1, "train.steps": 6})
    assert mmrl.load_agent(settings["run.dir"])._policy.version == len(metrics(settings["run.dir"])) >= 2


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"algorithm.sampling": "knapsack"}, "rollout.staleness starts them early"),
        ({"algorithm.sft": "sasr"}, "rollout.staleness starts them early"),
        ({"env.deterministic": True}, "timing decides"),
        ({"env": "reach", "env.workers": 0}, "cannot share this process"),
        ({"eval.every": 2, "stages": [{"rollout.temperature": 1.5}]}, "evaluations share the sampler"),
    ],
)
def test_what_cannot_overlap_is_refused(overrides, message):
    with pytest.raises(mmrl.InputError, match=message):
        plan_stages(config_from({"rollout.staleness": 1, **overrides}))
