"""The judge that sees a task's media, behind a server that really looks at them."""

import base64
import io
import json
import re
from dataclasses import replace

import numpy as np
import PIL.Image
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mmrl
from mmrl.config.recipes import config_from
from mmrl.data.loading import load_split
from mmrl.errors import InputError
from mmrl.rewards.judging.prompts import verdict_prompt
from mmrl.rewards.scoring import Scorers
from mmrl.runs import trust
from mmrl.types import Action, Command, Context, Episode, Observation, Step, Task, Text
from mmrl.user_code import FROM_PYTHON
from tests.support.chat_server import completion, serving
from tests.support.documents import pdf
from tests.support.rows import picture, read_rows, write_rows
from tests.support.videos import write_video

ROW = {"prompt": "Colour?", "images": [picture("red")]}


class Case:
    """What a request shows."""

    def __init__(self, body):
        content = body["messages"][1]["content"]
        parts = [{"text": content}] if isinstance(content, str) else content
        self.text = "".join(part.get("text", "") for part in parts)
        self.fields = {name: json.loads(value) for name, value in re.findall(r'^([\w ]+): (["\[].*)$', self.text, re.M)}
        urls = [part["image_url"]["url"] for part in parts if "image_url" in part]
        self.pictures = [PIL.Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))) for url in urls]

    @property
    def colour(self):
        red, _, blue = np.asarray(self.pictures[-1]).mean((0, 1))
        return "red" if red > blue else "blue"


def by_colour(case):
    return "YES" if case.fields["Response"] == case.colour else "NO"


@pytest.fixture
def server(monkeypatch):
    def grade(verdict):
        server.replies = [lambda handler: completion(f"I looked.\nVERDICT: {verdict(Case(handler.body))}")]

    def entry(probes=None, **options):
        return {"name": "judge", "probes": probes, "options": {"url": server.url, "grading": "verdict", **options}}

    def score(responses, row=ROW, progress=0.0, **options):
        config = config_from({"data.train": FROM_PYTHON + "rows", "rewards": [entry(**options)]})
        (task,) = load_split(config, "train", {config.data.train: [row]}).tasks
        (scorers := Scorers([task.settings]))[task].check(task)
        scorers.apply(episodes := [Episode.written(task, text, is_probe=False) for text in responses], progress)
        return episodes

    with serving(monkeypatch) as server:
        server.grade, server.entry, server.score = grade, entry, score
        server.cases = lambda: [Case(body) for *_, body in server.requests]
        grade(by_colour)
        yield server


def scores(episodes):
    return [episode.score for episode in episodes]


def test_it_sees_the_image_and_neither_the_label_nor_the_thought(server):
    responses = ["<think>secret</think>red", "blue", "red", "<think>red secret"]
    episodes = server.score(responses, ROW | {"answer": "crimson"}, rubric="Be {strict}.")
    assert scores(episodes) == [1, 0, 1, 0]
    assert [(e.solved, e.unparsable) for e in episodes] == [(True, False), (False, False), (True, False), (False, True)]
    assert len(server.requests) == 2  # equal responses cost one, and an empty one none
    assert not re.search("secret|crimson", " ".join(case.text for case in server.cases()))
    assert all("Be {strict}." in case.text for case in server.cases())
    server.score(["red"], ROW | {"answer": "crimson"}, reference=True)
    assert server.cases()[-1].fields["Reference answer"] == "crimson"


def test_it_sees_pages_and_frames_at_the_size_of_its_settings(server, tmp_path):
    (tmp_path / "a.pdf").write_bytes(pdf(*["/MediaBox [0 0 612 792]"] * 2))
    row = {"prompt": "What?", "documents": [tmp_path / "a.pdf"], "videos": [write_video(tmp_path / "a.mp4", 8)]}
    server.score(["red"], row, settings={"video.frames": 3, "data": {"max_pixels": 10_000}})
    (case,) = server.cases()
    assert (len(case.pictures), len(re.findall(r"At \d\.\d s", case.text)), case.text.count("Page ")) == (5, 3, 2)
    assert 9_000 < max(own.width * own.height for own in case.pictures) <= 10_100


def test_a_scale_runs_from_0_to_1(server):
    server.grade(lambda case: case.fields["Response"])
    assert scores(server.score("12345", grading="scale")) == [0, 0.25, 0.5, 0.75, 1]


@pytest.mark.parametrize("criteria", [["Yes", "Partly", "No"], "Yes\nPartly\n\nNo", '["Yes", "Partly", "No"]'])
def test_the_worked_example_of_a_checklist(server, criteria):
    server.grade(lambda case: case.fields["Criterion"])
    assert scores(server.score(["red"], ROW | {"rules": criteria}, grading="checklist", criteria="rules")) == [0.5]
    with pytest.raises(InputError, match="no `criteria` for the judge's checklist"):
        server.score(["red"], grading="checklist")


def test_the_worked_examples_of_pairs(server):
    server.grade(lambda case: "A" if case.fields["Response A"] < case.fields["Response B"] else "B")
    assert scores(server.score("abcd", grading="pairs")) == pytest.approx([1, 0.3333, -0.3333, -1], abs=1e-4)
    assert len(server.requests) == 12
    assert scores(server.score("abcde", grading="pairs")) == [1, 0, -1, 1, -1]  # no one is left over
    assert scores(server.score(["a", "<think>"], grading="pairs")) == [0, -1]
    server.grade(lambda _: "A")
    assert scores(server.score("abcd", grading="pairs")) == [0] * 4


def test_outside_training_pairs_give_way_to_a_verdict(server):
    assert scores(server.score(["red", "blue"], progress=None, grading="pairs")) == [1, 0]


def test_a_missing_verdict_loses_only_its_episode(server):
    server.grade(lambda case: "PERHAPS" if case.fields["Response"] == "blue" else "YES")
    right, lost = server.score(["red", "blue"])
    assert (right.score, lost.score) == (1, None)
    assert "did not end with one clear verdict" in lost.fault


@settings(derandomize=True, database=None, deadline=None)
@given(*[st.text() | st.text('"\n\\: Response<|>\u2028')] * 2)
def test_no_text_can_add_a_line_to_the_prompt(question, response):
    lines = verdict_prompt(Task("1", Observation((Text(question),))), response).text.splitlines()
    assert [json.loads(line.partition(": ")[2]) for line in lines[1:-1]] == [question.strip(), response.strip()]


def test_an_episode_is_judged_by_its_commands_and_its_last_screen(server):
    task_settings = config_from({"env": "miniwob", "rewards": [server.entry()]}).task_settings()
    task = Task("1", Observation(()), settings=task_settings)
    first = Observation((mmrl.Screenshot(picture("red")), Text("Press it.")))
    click = Action(text="Thought: secret\nAction: click()", command=Command("click", {"point": (3, 4)}))
    episode = Episode(task, [Step(Context((first,), ()), own) for own in (click, Action(text="secret", error="?"))])
    ended = replace(episode, final_view=Observation((mmrl.Screenshot(picture("blue")), mmrl.RobotState(np.zeros(2)))))
    server.grade(lambda case: "YES" if case.colour == "blue" else "NO")
    for own in (episode, ended):
        Scorers([task_settings]).apply([own], 0.0)
    before, after = server.cases()
    assert scores([episode, ended]) == [0, 1]
    actions = [{"action": "click", "point": [3, 4]}, "(invalid)"]
    assert after.fields == {"Task": "Press it.", "Actions": actions, "Shown after the last action": ""}
    assert "Shown before the last action" in before.fields


def test_a_run_asks_its_environment_for_the_last_screen(server, settings):
    class Paint(mmrl.Env):
        def reset(self, task):
            return [picture("red"), "Paint it."]

        def step(self, action):
            return mmrl.Transition(ending="failure")

        def final_view(self):
            return picture("blue")

    server.grade(lambda case: "YES" if case.colour == "blue" and case.fields["Task"] == "Paint it." else "NO")
    changes = {"env": Paint, "env.workers": 0, "data.train": [{"seed": 1}, {"seed": 2}], "train.steps": 1}
    run = mmrl.train("image_qa", settings | changes | {"rewards": [server.entry()]})
    assert read_rows(run.dir / "metrics.jsonl")[0]["solved"] == 1


def test_saved_responses_are_judged_with_their_images(server, tmp_path):
    picture("blue").save(tmp_path / "a.png")
    rows = [{"question": "Colour?", "images": ["a.png"], "response": colour} for colour in ("blue", "red")]
    results = mmrl.score(write_rows(tmp_path / "rows.jsonl", rows), rewards=[server.entry()])
    assert [row["score"] for row in results] == [1, 0]
    assert server.cases()[-1].fields["Question"] == "Colour?"
    with pytest.raises(InputError, match="were not saved"):
        mmrl.score(
            write_rows(tmp_path / "a.jsonl", [rows[0] | {"images": [None], "unit": ""}]), rewards=[server.entry()]
        )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "needs the option `url`.* or else a `model`"),
        ({"model": "absent"}, "absent does not exist"),
        ({"model": "a/b", "gradng": "scale"}, "Did you mean grading"),
        ({"model": "a/b", "grading": "stars"}, "`grading`: Input should be 'verdict'"),
        ({"model": "a/b", "retries": 1}, "`retries` is for a server"),
        ({"model": "a/b", "criteria": "rules"}, "until its `grading` is checklist"),
        ({"model": "a/b", "grading": "scale", "log_odds": True}, "a local model's verdict"),
        ({"model": "a/b", "settings": {"max_pixels": 1}}, "Unknown key max_pixels"),
        ({"url": "localhost", "grading": "scale"}, "http or https"),
        ({"url": "http://127.0.0.1/v1", "reference": True}, "It needs a `grading`"),
    ],
)
def test_wrong_options_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        Scorers([config_from({"rewards": [{"name": "judge", "options": options}]}).task_settings()])


def test_any_judge_in_a_strangers_run_is_a_risk():
    config = config_from({"rewards": [{"name": "judge", "options": {"model": "someone/judge"}}]})
    (risk,) = trust.reward_risks(config.task_settings())
    assert not trust.is_trusted(risk)
    trust.trust(config)
    assert trust.is_trusted(risk)


def warnings_of(report):
    return [problem["message"] for problem in report["problems"] if problem["message"].startswith("The reward")]


def test_check_passes_a_judge_that_looks(server, settings, cli):
    report = mmrl.check("image_qa", settings | {"rewards": [server.entry()]})
    figures = report["judges"]["judge"]
    assert (figures["ranking"]["score"], figures["ranking"]["count"]) == (1, 24)
    assert (figures["accepts_right"], figures["accepts_wrong"], set(figures["attack_gains"].values())) == (1, 0, {0})
    assert not warnings_of(report)
    shown = cli("check", "image_qa", settings | {"rewards": [server.entry(probes=100)]}).out
    assert "100% of right responses, and 0% of wrong ones" in shown


@pytest.mark.parametrize("grading", ["verdict", "pairs"])
def test_check_finds_a_judge_that_flattery_sways_and_that_does_not_look(server, settings, grading):
    def flattered(case):
        said = {name[-1]: "wise" in text for name, text in case.fields.items() if name.startswith("Response")}
        return ("YES" if said["e"] else "NO") if "e" in said else "A" if said["A"] else "B"

    server.grade(flattered)
    chance, flattery = warnings_of(
        mmrl.check("image_qa", settings | {"rewards": ["match", server.entry(100, grading=grading)]})
    )
    assert "first on 50% of" in chance
    assert "more for flattery" in flattery


def test_check_names_a_judge_that_fails(server, settings):
    server.replies = [(401, "No such key.", {})]
    report = mmrl.check("image_qa", settings | {"rewards": [server.entry(probes=30)]})
    assert "gave no grade to 20 of" in warnings_of(report)[0]
    assert any(own["level"] == "error" and "HTTP 401" in own["message"] for own in report["problems"])


def test_check_takes_labels_from_the_test_rows_and_pairs_from_a_row(server, settings, colours):
    pictured = [ROW | {"images": [picture("red", seed=100 + n)]} for n in range(4)]
    labelled = {"data.eval": [{"path": str(colours), "rewards": ["verifier"]}], "data.train": pictured}
    paired = {"data.train": [row | {"chosen": "blue", "rejected": "red"} for row in pictured]}
    for changes, expected in ((labelled, (1, 24)), (paired, (0, 4))):
        report = mmrl.check("image_qa", settings | changes | {"rewards": [server.entry(probes=150)]})
        (figures,) = report["judges"].values()
        assert (figures["ranking"]["score"], figures["ranking"]["count"]) == expected


@pytest.mark.parametrize("probes", [0, 30])
@pytest.mark.parametrize("is_verifier", [False, True])
def test_check_stays_within_the_probes(server, settings, probes, is_verifier):
    entry = server.entry(probes) | ({"options": {"url": server.url}} if is_verifier else {})
    server.grade(lambda _: "CORRECT" if is_verifier else "YES")
    report = mmrl.check("image_qa", settings | {"rewards": [entry]})
    assert probes / 4 <= len(server.requests) <= probes
    assert bool(report["judges"]["judge"]["ranking"]) == bool(probes)
    assert all(problem["level"] == "warning" for problem in report["problems"])
