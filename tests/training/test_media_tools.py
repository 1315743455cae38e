"""Whole runs on videos and with tools."""

import json
from dataclasses import replace

import pytest

import mmrl
from mmrl.envs.pools import EnvPools
from mmrl.errors import InputError
from mmrl.models.renderer import PromptRenderer
from mmrl.rewards.scoring import Scorers
from mmrl.rollout.runner import RolloutRunner
from mmrl.rollout.sampler import Sampler
from mmrl.runs.folder import RunFolder
from mmrl.training.evaluation import Evaluator
from mmrl.types import Observation, Task, Text, Video
from tests.support.policies import configure
from tests.support.rows import picture, read_rows, write_rows
from tests.support.runs import metrics, outcome
from tests.support.shared import shared_data
from tests.support.videos import write_video


@pytest.fixture
def clips(tmp_path):
    names = [write_video(tmp_path / f"{length}.mp4", length).name for length in (1, 4, 10, 30)]
    return [{"prompt": "How long?", "videos": [name], "answer": name[:-4]} for name in names]


def test_a_run_on_clips_resumes_exactly_with_frames_in_its_replay(settings, clips, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", clips)
    settings |= {"data.train": str(rows), "video.frames": 3, "algorithm.replay": 2, "train.steps": 3}
    whole = mmrl.train("image_qa", settings | {"run.dir": tmp_path / "whole"})
    mmrl.train("image_qa", settings | {"train.steps": 2})
    assert outcome(mmrl.train("image_qa", settings).dir) == outcome(whole.dir)
    assert all(step["sampler_gap"] < 1e-4 for step in metrics(whole.dir))


def test_check_names_each_bad_clip_and_span(settings, clips, tmp_path):
    (tmp_path / "junk.mp4").write_bytes(b"no video" * 99)
    bad = [
        clips[3] | {"videos": ["junk.mp4"]},
        clips[3] | {"videos": [{"video": "30.mp4", "start": 8}]},
        clips[3] | {"answer": [20, 25], "verifier": "temporal_iou"},
    ]
    report = mmrl.check("image_qa", settings | {"data.train": str(write_rows(tmp_path / "rows.jsonl", clips + bad))})
    errors = {problem["row"]: problem["message"] for problem in report["problems"] if problem["level"] == "error"}
    assert (report["usable"], list(errors)) == (4, [5, 6, 7])
    assert "junk.mp4" in errors[5]
    assert "lies outside its video" in errors[7]


def test_check_looks_at_every_span_of_the_evidence(settings, clips, tmp_path):
    rows = [*clips, *(clips[3] | {"evidence": [[0, 1], last]} for last in ([1, 2], [20, 25]))]
    changes = {"data.train": str(write_rows(tmp_path / "rows.jsonl", rows)), "tools": ["frames"]}
    problems = mmrl.check("image_qa", settings | changes)["problems"]
    (error,) = (problem for problem in problems if problem["level"] == "error")
    assert (error["row"], "the span [20, 25] lies outside" in error["message"]) == (6, True)


class Undecided(Sampler):
    """Its answers agree once it has seen as many frames as the prompt says."""

    def __init__(self, renderer):
        self.renderer, self.seen = renderer, []

    def sample(self, requests, pause=None):
        self.seen.append([len(request.context.media) for request in requests[::3]])
        sure = [len(r.context.media) >= int(r.context.turns[0].text) for r in requests]
        texts = [("7", "7.0", "It is 7.")[n % 3] if yes else "877"[n % 3] for n, yes in enumerate(sure)]
        return [replace(self.renderer.write(text), log_probs=(0.0,)) for text in texts]


def test_evaluation_adds_frames_until_the_answers_agree(tiny, tmp_path):
    config = configure(tiny(), {"video.frames": 2, "video.max_tokens": 16 * 12, "eval.votes": 3})
    video, renderer = Video(write_video(tmp_path / "a.mp4")), PromptRenderer.without_weights(config)
    tasks = [Task(needs, Observation((video, Text(needs))), "7", "number") for needs in ("1", "8", "99")]
    with EnvPools() as envs:
        runner = RolloutRunner(renderer, envs, Scorers([tasks[0].settings]), Undecided(renderer))
        result = Evaluator(runner, config).test(tasks, RunFolder(tmp_path), tmp_path / "evals/eval", exchanging=False)
    assert runner.sampler.seen == [[2, 2, 2], [4, 4], [8, 8], [12]]
    assert (result["score"], result["frames"]) == (1, pytest.approx((2 + 8 + 12) / 3))


def test_voting_never_reads_the_label(tiny, tmp_path):
    def is_right(response, solution):
        return float(response == solution)

    config = configure(tiny(), {"video.frames": 30, "eval.votes": 3, "rewards": ["<python>:is_right"]})
    video, renderer = Video(write_video(tmp_path / "a.mp4")), PromptRenderer.without_weights(config)
    task = Task("a", Observation((video, Text("99"))), "8", columns={"solution": "8"}, settings=config.task_settings())
    with EnvPools() as envs:
        runner = RolloutRunner(
            renderer, envs, Scorers([task.settings], {"<python>:is_right": is_right}), Undecided(renderer)
        )
        assert (
            Evaluator(runner, config).test([task], RunFolder(tmp_path), tmp_path / "evals/eval", exchanging=False)[
                "score"
            ]
            == 0
        )


@pytest.mark.slow
def test_video_qa_trains_on_real_clips_with_choices_and_spans(settings, cli, tmp_path):
    data = shared_data("gmdcsa24")
    del settings["rewards"]
    settings |= {"data.train": str(data / "train.jsonl"), "data.eval": str(data / "test.jsonl"), "eval.limit": 14}
    settings["stages"] = [{"steps": 1, "algorithm": "sft"}, {}]
    assert mmrl.check("video_qa", settings | {"model.tower_layers": None})["usable"] == 49
    run = mmrl.train("video_qa", settings | {"model.tower_layers": None})
    predictions = read_rows(max(run.dir.glob("evals/*/predictions.jsonl")))
    assert {row["verifier"] for row in predictions} == {"choice", "temporal_iou"}
    assert all(row["frame_times"][0] == 0 and row["frame_times"][-1] > 2 for row in predictions)
    assert metrics(run.dir)[0]["sft_loss"] > 0

    assert cli("export", run.dir, tmp_path / "out").status == 0
    row = read_rows(data / "test.jsonl")[0]
    expected = next(own["response"] for own in predictions if own["row"].endswith("line 1"))
    assert mmrl.load_agent(tmp_path / "out").answer(row["prompt"], videos=data / row["videos"][0]) == expected


@pytest.mark.slow
def test_a_policy_learns_to_call_a_tool_and_to_read_its_result(settings, cli, tmp_path):
    @mmrl.tool
    def key(task) -> str:
        """Tells the answer."""
        return task.answer

    def row(number):
        picture(seed=number).save(tmp_path / f"{number}.png")
        answer = ("red", "blue")[number % 2]
        return {"prompt": "?", "images": [f"{number}.png"], "answer": answer, "demonstration": ["key()", answer]}

    settings |= {"data.train": str(write_rows(tmp_path / "rows.jsonl", list(map(row, range(60))))), "eval.limit": 12}
    settings |= {"rewards": ["match", "tool_success", "self_verification"], "model.language": "full"}
    settings |= {"tools.describe": False, "env.workers": 1, "rollout.max_new_tokens": 8, "train.learning_rate": 3e-3}
    settings |= {
        "stages": [{"steps": 50, "algorithm": "sft", "rollout": {"prompts_per_step": 6}}, {}],
        "train.steps": 52,
    }
    run = mmrl.train("image_qa", settings | {"train.schedule": "linear", "data.max_pixels": None}, tools=[key])
    assert (run.summary["eval_before"]["score"], run.summary["eval_after"]["score"]) == (0, 1)
    assert run.summary["eval_after"]["rewards"]["tool_success"] == run.summary["eval_after"]["tool_calls"] == 1
    assert metrics(run.dir)[-1]["tool_calls"] > 0.5
    prediction = read_rows(max(run.dir.glob("evals/*/predictions.jsonl")))[0]
    assert prediction["results"] == [prediction["answer"]]

    assert "tools=[file.py:function]" in cli("eval", run.dir).err
    assert cli("export", run.dir, tmp_path / "out").status == 0
    with pytest.raises(InputError, match=r"Pass tools=\[key\]"):
        mmrl.load_agent(tmp_path / "out")
    for colour in ("red", "blue"):

        def key(colour: str = colour) -> str:
            """Tells the answer."""
            return colour

        assert mmrl.load_agent(tmp_path / "out", tools=[key]).answer("?", picture()) == colour


def test_labelled_evidence_is_demonstrated_as_a_call(settings, colours, tmp_path):
    rows = [row | {"evidence": [8, 8, 24, 40]} for row in read_rows(colours)[:4]]
    settings |= {"data.train": str(write_rows(tmp_path / "rows.jsonl", rows)), "data.media_dir": str(colours.parent)}
    settings |= {"tools": ["zoom"], "algorithm": "sft", "rewards": ["verifier"], "train.steps": 1, "env.workers": 1}
    run = mmrl.train("image_qa", settings)
    group = json.loads(next((run.dir / "rollouts").iterdir()).read_text().splitlines()[0])
    assert group["demonstration"] == f"zoom([125, 125, 375, 625])\n{group['answer']}"


def test_a_demonstration_may_list_no_call_before_its_answer(settings, colours, tmp_path):
    rows = [row | {"demonstration": [row["answer"]]} for row in read_rows(colours)[:4]]
    settings |= {"data.train": str(write_rows(tmp_path / "rows.jsonl", rows)), "data.media_dir": str(colours.parent)}
    settings |= {"tools": ["zoom"], "algorithm": "sft", "rewards": ["verifier"], "train.steps": 1, "env.workers": 1}
    group = read_rows(next((mmrl.train("image_qa", settings).dir / "rollouts").iterdir()))[0]
    assert group["demonstration"] == group["answer"]


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"tools": ["frames"]}, "no row has the image or video that frames needs"),
        ({"tools": ["zoom"], "algorithm.replay": 2}, "these tasks have tools"),
    ],
)
def test_tools_that_could_not_be_used_are_refused(settings, changes, reason):
    with pytest.raises(InputError, match=reason):
        mmrl.train("image_qa", settings | changes)
