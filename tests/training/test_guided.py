"""The preset `guided`, and the collapse of plain GRPO that it is the remedy for."""

import pytest

import mmrl
from tests.support.rows import read_rows
from tests.support.runs import metrics

WORDS = ("a", "b", "c", "d")


def first_letter(response, answer):
    return float(response[:1] == answer)


@pytest.fixture
def letters(settings):
    """Each of four prompts has a letter of its own, which a random model seldom writes."""
    rows = [{"prompt": f"{n}?" * 3, "answer": word} for n, word in enumerate(WORDS)]
    sizes = {"rollout.prompts_per_step": 4, "rollout.group_size": 8, "rollout.max_new_tokens": 2}
    return settings | sizes | {"data.train": rows, "algorithm": "guided", "train.learning_rate": 5e-3}


def sampled(run):
    return [step["step"] for step in metrics(run) if step["reward"] is not None]


def test_it_samples_seldom_while_rollouts_can_only_repeat_the_label(letters):
    run = mmrl.train("image_qa", letters | {"train.steps": 15}, rewards=[lambda response, answer: response == answer])
    assert sampled(run.dir) == [1, 2, 3, 4, 5, 10, 15]


def test_it_samples_every_step_and_imitates_nothing_once_other_responses_succeed(letters):
    run = mmrl.train("image_qa", letters | {"train.steps": 8}, rewards=[lambda response: 1]).dir
    assert sampled(run) == list(range(1, 9))
    assert not any(step["demonstrations"] or step["trained_tokens"] for step in metrics(run))


def test_where_few_rows_have_a_demonstration_the_others_are_still_rolled_out(letters):
    def parity(response):
        return float(sum(response.encode()) % 2)

    letters["data.train"][0]["demonstration"] = "a"
    run = mmrl.train("image_qa", letters | {"train.steps": 7, "train.learning_rate": 1e-5}, rewards=[parity]).dir
    assert sampled(run) == list(range(1, 8))
    groups = read_rows(run / "rollouts/step_000007.jsonl")
    assert {group["demonstration"] for group in groups if not group["episodes"]} == {"a"}


def test_a_collapse_is_named_when_it_happens_and_its_remedy_works(letters, tmp_path):
    """A first stage leaves it giving one answer to all, as RL does to a model that cannot yet tell its tasks apart."""
    stages = [{"steps": 25, "algorithm": "sft", "only": {"answer": "a"}}, {}]
    letters |= {"stages": stages, "train.steps": 75, "train.schedule": "constant"}
    runs = {}
    for name in ("grpo", "guided"):
        own = {"algorithm": name, "run.dir": tmp_path / name}
        runs[name] = mmrl.train("image_qa", letters | own, rewards=[first_letter]).dir
    (warning,) = [own for own in read_rows(runs["grpo"] / "warnings.jsonl") if own["kind"] == "collapse"]
    assert warning["step"] == 30
    assert "algorithm=guided" in warning["message"]
    stuck, mended = (metrics(run)[sampled(run)[-1] - 1]["solved"] for run in runs.values())
    assert stuck < 0.3
    assert mended > 0.7
    warned = runs["guided"] / "warnings.jsonl"
    assert not warned.exists() or "collapse" not in warned.read_text()
