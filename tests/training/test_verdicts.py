"""What real runs are told, and which of their weights are handed over."""

import json
from dataclasses import replace

import pytest

import mmrl
from mmrl.config.tasks import TaskSettings
from mmrl.errors import InputError, RunError
from mmrl.rewards.scoring import Scorer, Scorers
from mmrl.training.scores import content_score, counted_scores
from mmrl.types import Episode, Observation, Task, Text
from tests.support.rows import colour_rows, picture, read_rows, write_rows

SFT = {"algorithm": "sft", "model.language": "full", "model.connector": "full", "train.steps": 30}
SFT |= {"rewards": ["verifier"], "eval.limit": 24, "rollout.prompts_per_step": 8, "data.validation": 0}


def on_noise(folder, count, **columns):
    rows = []
    for n in range(count):
        picture(size=(16 + n % 3, 16), seed=n).save(folder / f"{n}.png")
        rows.append({"images": [f"{n}.png"]} | {name: of(n) for name, of in columns.items()})
    return str(write_rows(folder / "rows.jsonl", rows))


def test_a_model_that_reads_the_colour_learned(settings, tmp_path):
    rows = colour_rows(tmp_path / "rows", 60)
    summary = mmrl.train("image_qa", settings | SFT | {"data.train": str(rows), "data.holdout": 0.5}).summary
    assert summary["eval_after"]["score"] == 1
    assert summary["exchanged"]["score"] < 0.75
    assert summary["verdict"]["headline"] == "It learned"


def test_a_model_that_reads_only_the_prompt_did_not(settings, tmp_path):
    asked = {"prompt": lambda n: ["Banana?", "Grass?"][n % 2], "answer": lambda n: ["y", "g"][n % 2]}
    overrides = settings | SFT | {"data.train": on_noise(tmp_path, 60, **asked), "data.holdout": 0.5}
    assert "Ignoring the input scores 1.00" in str(mmrl.check("image_qa", overrides)["problems"])
    summary = mmrl.train("image_qa", overrides).summary
    assert [summary[key]["score"] for key in ("eval_after", "baseline", "exchanged")] == [1, 1, 1]
    assert summary["verdict"]["headline"] == "It may only have learned to guess"


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"])
def test_images_and_videos_of_any_shape_are_exchanged_within_their_kind(settings, tiny, tmp_path, family):
    def media(n):
        pictures = [picture(["red", "blue"][n % 2], (32 + 16 * n, 48), 10 * n + k) for k in range(1 + n % 3)]
        return {"images": pictures} if n < 4 else {"videos": [pictures * 2]} if n < 8 else {}

    rows = [{"prompt": f"{n}?", "answer": "a", **media(n)} for n in range(10)]
    overrides = {"model.name": tiny(family), "data.eval": rows, "eval.limit": 10, "train.steps": 1}
    run = mmrl.train("image_qa", settings | overrides)
    saved = read_rows(run.dir / "evals/step_000001/predictions.jsonl")
    assert ["exchanged_score" in row for row in saved] == [True] * 8 + [False] * 2
    assert run.summary["exchanged"]["count"] == 8
    assert any(row["exchanged_response"] != row["response"] for row in saved[:8])


def test_the_constant_is_written_as_the_reward_wants_it(settings, tmp_path):
    def boxed(response, answer):
        return float(response == f"\\boxed{{{answer}}}")

    columns = {"prompt": "Is lamp {} lit?".format, "answer": lambda n: "yes" if n % 5 < 3 else "no"}
    rows = on_noise(tmp_path, 20, **columns, demonstration=lambda n: "\\boxed{yes}")
    overrides = settings | SFT | {"data.train": rows, "data.eval": rows, "rollout.max_new_tokens": 16}
    del overrides["rewards"]
    summary = mmrl.train("image_qa", overrides, rewards=[boxed]).summary
    assert (summary["baseline"]["response"], summary["baseline"]["score"]) == ("\\boxed{yes}", 0.6)
    assert summary["verdict"]["headline"] == "It may only have learned to guess"


def test_a_lost_task_is_unsolved_and_stands_beside_the_score(settings, cli, tmp_path):
    def fails_on_some(task):
        if int(task.id) <= 19 and task.source == "test":
            raise ValueError("no")
        return 1.0

    test = write_rows(tmp_path / "test.jsonl", [{"prompt": f"{n}?", "answer": "a"} for n in range(50)])
    overrides = settings | {"data.eval": str(test), "eval.limit": 50, "train.steps": 1}
    del overrides["rewards"]
    run = mmrl.train("image_qa", overrides, rewards=[fails_on_some])
    result = run.summary["eval_after"]
    assert (result["score"], result["count"], result["lost"], run.summary["gain"]["count"]) == (0.62, 50, 19, 50)
    assert cli("export", run.dir, tmp_path / "out").status == 0
    assert "| 0.620 | 0.482 to 0.741 | 50 tasks, 19 lost to faults |" in (tmp_path / "out/README.md").read_text()


def written(response, answer="red", **fields):
    return Episode.written(Task(answer, Observation((Text("?"),)), answer, "match", **fields), response)


def test_only_a_task_that_no_response_could_score_on_is_left_out():
    def picky(response, answer):
        return None if answer == "other" or response == "" else -2.0 if response == "bad" else 1.0

    settings = TaskSettings(rewards=["<python>:picky", "noise"])
    scorer = Scorers([settings], {"<python>:picky": picky})
    episodes = [written("red"), written("bad"), written(""), written("x", "other"), written("x"), written("x")]
    episodes = [replace(episode, task=replace(episode.task, settings=settings)) for episode in episodes]
    episodes[4].lose("the environment crashed")
    episodes[5].lose("the image is damaged", before_acting=True)
    scorer.apply(episodes)
    assert counted_scores(scorer, episodes) == [1, -2, -2, None, -2, None]


@pytest.mark.parametrize(
    ("response", "score"), [("Red. It could also be said to be blue or", 1), ("<think>Red. But", 1), ("Blue.", 0)]
)
def test_content_forgives_form_and_length(response, score):
    assert content_score(Scorer(TaskSettings(rewards=["format"])), written(response)) == score


def by_step(scores):
    """A reward that gives each version of the policy what `scores` says: on validation tasks, and on test tasks."""

    def reward(episode):
        return float(scores[episode.steps[0].action.version][episode.task.split == "test"])

    return reward


def train_scoring(settings, tmp_path, scores, validation=20):
    sides = ["train"] * 4 + ["validation"] * validation + ["test"] * 8
    rows = [{"prompt": f"{n}?", "answer": "a", "split": side} for n, side in enumerate(sides)]
    overrides = {"data.train": str(write_rows(tmp_path / "rows.jsonl", rows)), "eval.limit": 20, "eval.every": 1}
    overrides = settings | overrides | {"train.steps": len(scores) - 1, "checkpoint.keep": 1}
    del overrides["rewards"]
    return mmrl.train("image_qa", overrides, rewards=[by_step(scores), "noise"])


def exported_step(cli, run, *words):
    result = cli("export", run.dir, out := run.dir.with_name(f"out{len(words)}"), *words)
    return json.loads((out / "mmrl.json").read_text())["step"] if result.status == 0 else result.err


def test_the_best_on_validation_is_judged_and_given_whatever_the_tests_say(settings, cli, tmp_path):
    run = train_scoring(settings, tmp_path, [(0.1, 0.1), (0.9, 0.5), (0.5, 0.9), (0.2, 0.7)])
    assert (run.summary["best_step"], run.summary["eval_after"]["score"]) == (1, 0.5)
    assert run.summary["gain"]["score"] == pytest.approx(0.4)
    assert mmrl.load_agent(run.dir)._policy.version == exported_step(cli, run) == 1
    assert exported_step(cli, run, "--checkpoint", "last") == 3
    assert cli("report", run.dir).status == 0
    assert "This is step 1, the best on 20 validation tasks" in (run.dir / "report.html").read_text()
    trained = {row["id"] for path in (run.dir / "rollouts").iterdir() for row in read_rows(path)}
    assert trained <= {"1", "2", "3", "4"}


def test_the_start_is_a_candidate(settings, cli, tmp_path):
    run = train_scoring(settings, tmp_path, [(1, 1), (0, 0), (0, 0)])
    assert (run.summary["verdict"]["headline"], run.summary["eval_after"]["score"]) == ("It got worse", 1)
    assert mmrl.load_agent(run.dir)._policy.version == exported_step(cli, run) == 0


def test_with_too_few_rows_nothing_is_chosen_and_a_collapse_is_refused(settings, cli, tmp_path):
    run = train_scoring(settings, tmp_path, [(1, 1), (1, 1), (0, 0)], validation=0)
    assert (run.summary["verdict"]["headline"], run.summary["best_step"]) == ("It got worse", 2)
    assert "--checkpoint 2" in exported_step(cli, run)
    assert "got worse" in exported_step(cli, run, "--checkpoint", "best")
    with pytest.raises(InputError, match="got worse"):
        mmrl.load_agent(run.dir)
    assert (
        mmrl.load_agent(run.dir, checkpoint=2)._policy.version == exported_step(cli, run, "--checkpoint", "last") == 2
    )


def test_a_model_that_its_reward_could_not_read_is_not_given(settings, tmp_path):
    with pytest.raises(RunError, match="could not be scored"):
        train_scoring(settings, tmp_path, [(1, 1), (1, 1), (None, None)], validation=0)
    with pytest.raises(InputError, match="an error stopped the run"):
        mmrl.load_agent(tmp_path / "run")


def test_a_lost_task_is_not_perfect_where_the_best_score_is_zero():
    def distance(response, answer):
        return -abs(float(response) - float(answer))

    scorer = Scorers([settings := TaskSettings(rewards=["<python>:distance"])], {"<python>:distance": distance})
    episodes = [written("1", "1"), written("5", "5"), written("many", "7")]
    episodes = [replace(episode, task=replace(episode.task, settings=settings)) for episode in episodes]
    scorer.apply(episodes)
    assert counted_scores(scorer, episodes) == [0, 0, -4]
