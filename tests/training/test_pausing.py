"""A response pauses at an update, and goes on under the new weights."""

import shutil
import time
from collections import Counter, defaultdict
from dataclasses import replace

import pytest
import torch

import mmrl
from mmrl.data.order import Mixture
from mmrl.errors import Interrupted
from mmrl.models.memory import NO_LIMITS
from mmrl.models.request import Request
from mmrl.rollout.background import BackgroundScheduler
from mmrl.rollout.sampler import LocalSampler, ReplicaSampler
from mmrl.training.learner import Learner
from mmrl.types import Step
from tests.support.policies import make_policy, mixed_prompts, perturb
from tests.support.rollouts import env_named
from tests.support.runs import metrics
from tests.support.tiny_models import stop_more_often


def test_worked_example(tiny):
    """Of a limit of 8, 5 tokens are of version 3. The rest are as if version 4 had read the prompt and those."""
    policy = make_policy(tiny(), {"rollout.max_new_tokens": 8, "rollout.min_new_tokens": 8, "model.device": "cpu"})
    policy.version, looks = 3, iter([False] * 4 + [True])
    sampler = ReplicaSampler(policy, False, NO_LIMITS)
    request = Request(policy.renderer.start(mixed_prompts()[0]), seed=0)
    (begun,) = sampler.sample([request], lambda _: next(looks))
    assert (begun.paused, len(begun.tokens), begun.cut_off) == (True, 5, False)

    before = policy.log_probs([Step(request.context, begun)]).tolist()
    perturb(policy, 0.1)
    policy.version, policy.revision = 4, policy.revision + 1
    sampler.refresh()
    (whole,) = sampler.sample([replace(request, resumed=begun)])
    assert (whole.versions, whole.version, whole.paused, whole.cut_off) == ((3, 3, 3, 3, 3, 4, 4, 4), 3, False, True)
    after = policy.log_probs([Step(request.context, whole)]).tolist()
    assert whole.log_probs == pytest.approx(before + after[5:], abs=1e-5)
    assert whole.log_probs != pytest.approx(after, abs=1e-2)


@pytest.mark.parametrize(("shared", "seed"), [(True, None), (True, 1), (False, None)])
def test_with_unchanged_weights_pausing_at_every_chance_changes_no_token(tiny, shared, seed):
    policy = make_policy(tiny(), {"rollout.batch_size": 2}, shared)
    contexts, sampler = map(policy.renderer.start, mixed_prompts()), LocalSampler(policy)
    requests = [Request(context, seed, max_new_tokens=n) for context, n in zip(contexts, (7, 2, 4), strict=True)]
    expected, left, found = sampler.sample(requests), dict(enumerate(requests)), {}
    for _ in range(7 + 4):  # each call must add a token
        actions = dict(zip(left, sampler.sample(list(left.values()), lambda _: True), strict=True))
        left = {n: replace(left[n], resumed=action) for n, action in actions.items() if action.paused}
        found |= actions
    assert not left
    assert [(own.tokens, own.text, own.cut_off) for own in found.values()] == [
        (own.tokens, own.text, own.cut_off) for own in expected
    ]


@pytest.fixture
def uneven(settings, tiny, tmp_path):
    """Overrides for responses of very unequal length."""
    model = stop_more_often(shutil.copytree(tiny(), tmp_path / "model"), mean_length=8)
    return settings | {"model.name": model, "rollout.max_new_tokens": 24, "rollout.group_size": 3}


@pytest.fixture
def slow_sampler(monkeypatch):
    """Streamed responses grow only while the trainer waits, so each update finds some unfinished.

    Gives the requests and the actions of each call that could pause.
    """
    awaited, calls = [], []
    wait_until, sample = BackgroundScheduler.wait_until, LocalSampler.sample

    def waiting(scheduler, condition):
        awaited.append((scheduler._changed, condition))
        try:
            wait_until(scheduler, condition)
        finally:
            with scheduler._changed:
                awaited.clear()

    def is_awaited():
        for lock, condition in list(awaited):
            with lock:
                return bool(awaited) and not condition()
        return False

    def stalling(pause, finished):
        while not (should := pause(finished)) and not is_awaited():
            finished = {}
            time.sleep(0.001)
        return should

    def sampling(sampler, requests, pause=None):
        actions = sample(sampler, requests, pause and (lambda finished: stalling(pause, finished)))
        calls.extend([(requests, actions)] if pause else [])
        return actions

    monkeypatch.setattr(BackgroundScheduler, "wait_until", waiting)
    monkeypatch.setattr(LocalSampler, "sample", sampling)
    return calls


@pytest.fixture
def trained(monkeypatch):
    """Each sample that is trained on, once each of its tokens is checked against the weights of its own version."""
    weights, samples, update = {}, [], Learner.update

    def checking(learner, batch, step):
        policy = learner.policy
        weights[policy.version] = policy.snapshot()
        for own in (sample.step for sample in batch.rollouts):
            assert not own.action.paused
            assert own.action.version == min(own.versions) >= policy.version - learner._staleness
            for version in set(own.versions):
                with torch.no_grad(), policy.with_weights(weights[version]):
                    gaps = (policy.log_probs([own]).cpu() - torch.tensor(own.log_probs)).abs()
                assert gaps[torch.tensor(own.versions) == version].max() < 1e-4
        samples.extend(batch.rollouts)
        return update(learner, batch, step)

    monkeypatch.setattr(Learner, "update", checking)
    return samples


@pytest.mark.slow
def test_a_run_pauses_once_a_step_and_loses_no_token(uneven, slow_sampler, trained, monkeypatch):
    drawn, draw = [], Mixture.draw
    monkeypatch.setattr(Mixture, "draw", lambda *arguments: drawn.extend(tasks := draw(*arguments)) or tasks)
    uneven |= {"rollout.staleness": 2, "stages": [{"steps": 5}, {}], "train.steps": 8, "eval.every": 2}
    run = mmrl.train("image_qa", uneven | {"eval.limit": 10})

    assert Counter(sample.task for sample in trained) == Counter(3 * drawn)
    added = sum(
        len(action.tokens) - len(request.resumed.tokens if request.resumed else ())
        for call in slow_sampler
        for request, action in zip(*call, strict=True)
    )
    assert added == sum(sample.length for sample in trained)
    assert len(slow_sampler) <= 8 + 3  # and once more for each evaluation that finds responses unfinished
    history = metrics(run.dir)
    assert max(step.get("paused_responses", 0) for step in history) > 0
    assert max(step["sampler_gap"] or 0 for step in history) < 1e-4
    assert "staleness" not in history[5]  # the first stage left nothing over


@pytest.mark.slow
def test_episodes_pause_within_a_turn_and_leave_workers_to_an_evaluation(uneven, slow_sampler, trained):
    uneven |= {"env": env_named("FirstTry"), "env.workers": 3, "env.max_steps": 3}
    uneven |= {"data.train": [{"seed": n} for n in range(10)], "data.eval": [{"seed": 10}, {"seed": 11}]}
    mmrl.train("image_qa", uneven | {"rollout.staleness": 1, "train.steps": 5, "eval.limit": 2, "eval.every": 2})

    episodes = defaultdict(list)
    for sample in trained:
        episodes[id(sample.episode)].append(sample.step)
    assert (len(episodes), set(map(len, episodes.values()))) == (5 * 2 * 3, {1, 3})
    assert any(len(set(sample.step.versions)) > 1 for sample in trained)
    for steps in episodes.values():
        versions = [version for step in steps for version in step.versions]
        assert versions == sorted(versions)
    read_again = sum(bool(request.resumed) for requests, _ in slow_sampler for request in requests)
    assert read_again <= len(trained) + (5 + 2) * 2 * 2 * 3  # a row for each that joins, and all at a step's end


@pytest.mark.slow
def test_a_stop_does_not_wait_for_responses_and_their_tasks_begin_again(uneven, slow_sampler, tmp_path):
    stops = [0.5]

    def stop_once(progress, response):
        if progress in stops:
            stops.clear()
            raise Interrupted(2)
        return float(len(response))

    uneven |= {"rollout.staleness": 2, "train.steps": 6}
    with pytest.raises(Interrupted):
        mmrl.train("image_qa", uneven, rewards=[stop_once])
    assert any(action.paused and action.tokens for action in slow_sampler[-1][1])
    run = mmrl.train("image_qa", uneven, rewards=[stop_once]).dir
    assert sum(len(path.read_text().splitlines()) for path in (run / "rollouts").glob("*.jsonl")) == 12
