"""Hints, prefixes, curricula and new tasks, in the kinds of run that the test of every method leaves out."""

import pytest

import mmrl
from mmrl.errors import RunError
from tests.support.algorithms import recorded_batches
from tests.support.rollouts import env_named
from tests.support.rows import read_rows
from tests.support.runs import metrics, outcome


@pytest.fixture
def lock(settings):
    rows = [{"seed": seed, "hint": "A letter for red."} for seed in range(2)]
    env = {"env": env_named("Lock"), "env.workers": 0, "env.deterministic": True, "data.max_pixels": 1024}
    return settings | env | {"data.train": rows, "rewards": ["success"], "rollout.max_new_tokens": 2}


def test_an_episode_goes_on_from_the_experts_first_actions_which_get_no_loss(lock, monkeypatch):
    batches = recorded_batches(monkeypatch)
    mmrl.train("image_qa", lock | {"algorithm": {"sampling": "prefix", "prefix": "shrinking", "prefix_steps": 2}})
    for batch, given in zip(batches, (2, 1), strict=True):
        for sample in batch.samples:
            assert {step.action.text for step in sample.episode.steps[:given]} <= {"a", "1"}
            assert sample.episode.steps.index(sample.step) >= given


def test_a_hinted_episode_trains_on_the_contexts_that_have_no_hint(lock, monkeypatch):
    batches = recorded_batches(monkeypatch)
    run = mmrl.train("image_qa", lock | {"algorithm": "guide", "rollout.group_size": 6})
    hinted = [sample.step for batch in batches for sample in batch.samples if sample.step.action.guided]
    assert max(len(step.context.turns) for step in hinted) > 1
    assert not any("Hint" in step.context.turns[0].text for step in hinted)
    assert max(step["sampler_gap"] or 0 for step in metrics(run.dir)) < 1e-3


def test_dart_gives_mastered_tasks_fewer_rollouts_while_it_samples_ahead(settings):
    rows = [{"prompt": f"{n}?", "answer": "x"} for n in range(2)]
    overrides = {"algorithm.sampling": "dart", "rollout.staleness": 1, "rollout.group_size": 8, "train.steps": 5}
    run = mmrl.train("image_qa", settings | overrides | {"data.train": rows}, rewards=[lambda response: 1])
    first, last = (read_rows(run.dir / f"rollouts/step_{step:06}.jsonl")[0]["episodes"] for step in (1, 5))
    assert len(last) < len(first) == 8


def test_every_reply_begins_with_reply_start(settings):
    run = mmrl.train("image_qa", settings | {"data.reply_start": "<answer>", "algorithm": "grpo"})
    episodes = read_rows(run.dir / "rollouts/step_000001.jsonl")[0]["episodes"]
    assert all(episode["response"].startswith("<answer>") for episode in episodes)
    assert mmrl.load_agent(run.dir).answer("Colour?").startswith("<answer>")


@pytest.fixture
def generating(settings, tmp_path):
    (code := tmp_path / "more.py").write_text(
        "def longer(group): return [{'prompt': group.task.prompt.text + '!', 'answer': 'blue'}]\n"
        "def broken(group): return [{'prompt': 3}]\n"
    )
    return lambda name: settings | {"algorithm.generator": f"{code}:{name}", "train.schedule": "constant"}


@pytest.mark.parametrize("method", ["grpo", "chord"])
def test_generated_tasks_are_trained_on_never_tested_and_resume_exactly(generating, method):
    overrides = generating("longer") | {
        "algorithm.name": method,
        "train.steps": 12,
        "checkpoint.every": 8,
        "eval.limit": 4,
    }
    run = mmrl.train("image_qa", overrides)
    groups = [group for path in (run.dir / "rollouts").iterdir() for group in read_rows(path)]
    assert {group["answer"] for group in groups if "!" in group["prompt"]} == {"blue"}
    assert not any("!" in row["prompt"] for row in read_rows(run.dir / "evals/step_000012/predictions.jsonl"))

    expected = outcome(run.dir)
    (run.dir / "checkpoints/step_000012").rename(run.dir / "checkpoints/.step_000012.partial")
    assert outcome(mmrl.train("image_qa", overrides).dir) == expected


def test_a_generated_task_that_is_no_task_stops_the_run_with_the_reason(generating):
    with pytest.raises(RunError, match=r"algorithm.generator gave .*prompt: Input should be a valid string"):
        mmrl.train("image_qa", generating("broken"))
