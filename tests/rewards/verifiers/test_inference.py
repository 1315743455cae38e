"""Which verifier a row gets when it names none, and which rows are refused."""

import json
import pickle
from pathlib import Path

import PIL.Image
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mmrl.config.data import SourceConfig
from mmrl.data.sources import load_source
from mmrl.rewards.verifiers import VERIFIERS
from mmrl.rewards.verifiers.inference import Ambiguous, infer_verifier
from mmrl.types import Image, Observation, Text, Video
from tests.support.rows import write_rows
from tests.support.shared import shared, shared_data

ITEM = {"label": "cat", "box": [1, 2, 3, 4]}
BOX = [10, 20, 110, 60]
IMAGE, VIDEO = Image(Path("a.png")), Video(Path("a.mp4"))
OPTIONS = "Which colour?\nA. red\nB. green\nC. blue"


def inferred(answers, prompt="", medium=IMAGE):
    """A refusal shows as its candidates, joined by bars."""
    turns = [[Observation((medium, Text(prompt)))] if prompt else []] * len(answers)
    names = infer_verifier(answers, turns)
    return ["|".join(dict(name.candidates)) if isinstance(name, Ambiguous) else name for name in names]


@pytest.mark.parametrize(
    ("name", "answers"),
    [
        ("number", [7, 0, -0.5, 1e-20, "7", "0", "0.5", "1,234", "50%", "3/4", "7/2", "1,234,567,890"]),
        ("number", ["1/2", "3/4"]),
        ("choice", ["A", "H", "(B)", "J", "C. blue", "(D) 12"]),
        ("match", ["007", "I", "b", "cat", "5mm", "5.497 trillion", True, None, r"C:\files", "a_b", "E. coli"]),
        ("match", ["A", "B", "A", "O"]),
        ("match", ["02134", "90210"]),
        ("match", ["4006381333931", "12E4"]),
        ("match", ["2019/20", "03/04", "12/25/2020", "1.2.3", "10-20", "3:05"]),
        ("match", ["Spain", "Italy", "Chad", "[2014, 2016]", "1, 2, 3, 4", "[1, 2, 3]"]),
        ("match", [["grey", "gray"], ["sofa", "couch"], ["2", "two"], ["NYC", "New York City"], ["cat"], [7, 7.0]]),
        ("iou", [[1, 2, 3, 4], "[1, 2, 3, 4]", "1;2;3;4", [[1, 2, 3, 4]], {"bbox_2d": [1, 2, 3, 4]}]),
        ("iou", [{"Position": BOX, "Confidence": 1}, {"rect": BOX}]),
        ("detection", [[ITEM], [], "[]", '[{"label": "cat", "box": [1, 2, 3, 4]}]', ITEM, [[1, 2, 3, 4]] * 2]),
        ("json", [{"total": 5}, '{"total": 5}', {"name": "Ann", "box": "12"}, [{"name": "tea"}], []]),
        ("json", [{"prices": [1, 2, 3, 4]}, {"x": 2, "y": 3}, {"start": "May", "end": "June"}, [[1, 2], [3, 4]]]),
        ("vqa", [["cat"] * 10, str(["2"] * 10), [{"answer": "cat"}] * 10]),
        ("math", [r"\frac{1}{2}", "x^2", "$x$", "x + 1", "(2, 5)", "3:4"]),
        ("match|order|set|temporal_iou", [[2010, 2020], "[0.5, 3]"]),
        ("point|match|order|set", [[80, 30]]),
        ("match|order|set", [[3, 1, 2], [0, 1, 0, 0, 1], [True, False], [4, 3, 2, 1]]),
        ("match|set|order", [["A", "C"], ["1", "2", "3", "4"], ["wash", "cut", "fry"]]),
        ("match|set|order", [["cat", "dog"], ["dog", "tree"], ["tree", "cat"]]),
        ("number|match", ["120/80", "121/80"]),
        ("json|iou|detection", [{"total": 5, "bbox": BOX}, {"objects": [ITEM]}]),
        ("json|temporal_iou", [{"start": 2, "end": 6.5}]),
        ("match", []),
    ],
)
def test_labels_alone(name, answers):
    assert inferred(answers) == [name] * len(answers)


@pytest.mark.parametrize(
    ("prompt", "answer", "name"),
    [
        ("Order the steps.", ["wash", "cut", "fry"], "order"),
        ("List the moves in order.", ["left", "left", "up"], "order"),
        ("Sort the bars from lowest to highest.", [3, 1, 2, 4], "order"),
        ("Rank the countries.", "Spain, Italy", "order"),
        ("Select all that apply.", ["A", "C"], "set"),
        ("Select all that apply.", ["A"], "set"),
        ("Select all that apply.", "A, C", "set"),
        ("List all the fruit.", ["apple", "pear"], "set"),
        ("List every colour, in any order.", ["red", "blue"], "set"),
        ("Which findings are present?", ["effusion", "edema"], "match|set|order"),
        ("What does the cook do?", ["wash", "cut", "fry"], "match|set|order"),
        ("Was ist zu sehen: Hund, Katze, Maus?", ["Hund", "Maus"], "match|set|order"),
        (OPTIONS, "A, C", "set|order"),
        ("What is this?", ["sofa", "couch", "settee"], "match"),
        ("What did she order?", ["pizza", "a pizza"], "match"),
        ("What are the initials?", ["J.D.", "JD"], "match"),
        ("What is used in order to cut?", ["knife", "blade"], "match"),
        ("Blood pressure?", "120/80", "match"),
        ("When does it expire?", "11/27", "match"),
        ("What does the display read?", "120/80", "number|match"),
        ("What fraction is shaded?", "2/4", "number"),
        ("Which version is installed?", "3.10", "match"),
        ("What time is shown?", "10.30", "match"),
        ("How tall is the bar?", "3.10", "number"),
        (OPTIONS, "C. blue", "choice"),
        (OPTIONS, "c", "choice"),
        ("Which bacterium is it?", "E. coli", "match|choice"),
        ("Click Save.", BOX, "point"),
        ("Click the search box.", BOX, "point"),
        ("Where is the cat? Answer with a point.", {"bbox": BOX}, "point"),
        ("Give the bounding box of the button to click.", BOX, "iou"),
        ("Tap the arrow.", BOX, "point"),
        ("Where should I press to go back?", BOX, "point"),
        ("Find the tap.", BOX, "iou"),
        ("Where is the woman about to press the bell?", BOX, "iou"),
        ("What is the date in the order?", ["1/2/99", "Jan 2 1999"], "match"),
        ("Findings?", ["edema", "effusion"], "match|set|order"),
        ("Box the cup on the left.", BOX, "iou"),
        ("Locate the cell.", BOX, "iou"),
        ("the man in the red hat", BOX, "iou"),
        ("Which cup is full?", BOX, "iou"),
        ("What are the values?", BOX, "iou|point|order|set"),
        ("What is the cat's box?", BOX, "iou"),
        ("Type in the search box.", BOX, "iou|point"),
        ("Locate the cell.", "<box>(10,20),(110,60)</box>", "iou"),
        ("Where is the Save button?", BOX, "iou|point"),
        ("Open the settings.", BOX, "iou|point|order|set"),
        ("Give the box of each.", {"cat": BOX, "dog": BOX}, "json|iou|detection"),
        ("Select all the text.", BOX, "iou|point|set"),
        ("Name all the colours.", ["red"] * 9 + ["pink"], "vqa"),
        ("List the moves in order.", ["up", "left"] * 5, "order"),
        ("Click Save.", [60, 40], "point|order"),
        ("Click Save.", {"action": "click", "coordinate": [60, 40]}, "json|point"),
        ("Where do the lines cross?", "(5,-2)", "math"),
        ("Where do the lines cross?", "(5, 2)", "point|math|set"),
        ("When was it highest?", [2010, 2020], "match|order|set|temporal_iou"),
    ],
)
def test_the_prompt_about_an_image(prompt, answer, name):
    assert inferred([answer], prompt) == [name]


@pytest.mark.parametrize(
    "span", [[2.0, 6.5], "[2.0, 6.5]", ["2.0", "6.5"], "2.0-6.5", "0:02 to 0:06", {"start": 2, "end": 6.5}, [[2, 6.5]]]
)
def test_a_span_of_a_video(span):
    assert inferred([span], "When does he sit down?", VIDEO) == ["temporal_iou"]
    assert VERIFIERS["temporal_iou"].score("[2, 6]", span) > 0.8


def test_two_numbers_about_a_video_need_not_be_seconds():
    for prompt in ("Which players score?", "Give the start and end frame."):
        assert inferred([[2, 6]], prompt, VIDEO) == ["match|order|set|temporal_iou"]
    assert inferred([[[1, 2], [5, 6]]], "When does he jump?", VIDEO) == ["json|temporal_iou"]


def test_a_mixed_source_is_decided_row_by_row():
    assert inferred(["B", "7", "[4.2, 5.2]", "(5,2)"] + ["8"] * 2)[:4] == ["choice", "number", "match", "math"]
    assert inferred(["x^2", "2020-01-02", "10-20"]) == ["math", "match", "match"]
    assert inferred(["cat", "B"], OPTIONS) == ["match", "choice"]


def test_pairs_that_may_be_points_are_all_converted_for_a_users_own_reward():
    rows = [
        {"prompt": "Open it.", "image": PIL.Image.new("RGB", (99, 99)), "answer": at} for at in ([20, 60], [80, 30])
    ]
    assert [task.spatial for task in load_source(SourceConfig(path="rows"), rows).tasks] == [True, True]


def test_a_source_of_spellings_vouches_for_its_synonyms():
    assert set(inferred([["cow", "a cow"], ["hens", "the hens"], ["cows", "cattle"]], "What are these?")) == {"match"}


def test_a_refusal_reaches_a_worker():
    (name,) = infer_verifier([[2, 6]])
    assert pickle.loads(pickle.dumps(name)).refusal([2, 6]) == name.refusal([2, 6])


values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text("AC019 ./,:-()[]²٣", max_size=8),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.sampled_from(["start", "end", "box", 1]), inner),
    max_leaves=6,
)


@settings(derandomize=True, database=None, deadline=None, max_examples=200)
@given(st.lists(values, max_size=3), st.sampled_from(["", OPTIONS, "When? Click.", "List all."]))
def test_any_label_gets_verifiers_that_exist(answers, prompt):
    assert {name for names in inferred(answers, prompt, VIDEO) for name in names.split("|")} <= VERIFIERS.keys()


@pytest.mark.parametrize("folder", ["bccd", "chartqa", "coco_sample", "gmdcsa24", "raccoon", "screenagent", "vqa_rad"])
def test_real_rows_get_the_verifier_that_they_name(folder):
    rows = [json.loads(line) for line in (shared_data(folder) / "train.jsonl").read_bytes().splitlines()]
    named = [row.pop("verifier") for row in rows]
    tasks = load_source(SourceConfig(path="rows", media_dir=shared_data(folder)), rows).tasks
    assert [task.verifier for task in tasks] == named
    assert not any(isinstance(task.verifier, Ambiguous) for task in tasks)


def scores(result):
    return [json.loads(line)["score"] for line in result.out.splitlines()]


@pytest.mark.parametrize(
    ("row", "right", "wrong"),
    [
        ({"prompt": "When does he sit down?", "video": "a.mp4", "answer": [2.0, 6.5]}, "[2.0, 6.5]", "2"),
        ({"question": "Order the steps.", "answer": ["wash", "cut", "fry"]}, "wash, cut, fry", "fry"),
        ({"prompt": "Select all that apply.", "answer": ["A", "C"]}, "C, A", "A"),
        ({"prompt": "Blood pressure?", "answer": "120/80"}, "120 over 80", "150/100"),
        ({"prompt": "Click Save.", "answer": BOX}, "(60, 40)", "(5, 5)"),
    ],
)
def test_score_infers_from_the_prompt_and_the_media(cli, tmp_path, row, right, wrong):
    rows = write_rows(tmp_path / "rows.jsonl", [row | {"response": right}, row | {"response": wrong}])
    assert scores(cli("score", rows)) == [1, 0]


def test_an_option_with_its_text(cli):
    assert scores(cli("score", shared("cases/lettered_responses.jsonl"))) == [1, 1, 0]


def test_a_box_under_another_key(cli):
    assert scores(cli("score", shared("cases/position_responses.jsonl"))) == pytest.approx([0.97, 0, 0.72], abs=0.01)


def test_an_open_meaning_is_refused_only_where_it_would_be_scored(cli, tmp_path):
    spans = shared("cases/span_responses.jsonl")
    refused = cli("score", spans)
    assert refused.status == 2
    assert "data.verifier" in refused.err
    assert "temporal_iou if" in refused.err
    (tmp_path / "own.py").write_text("def same(response, answer): return response == str(answer)")
    for remedy in ("data.verifier=temporal_iou", "rewards=[temporal_iou]", f"rewards=[{tmp_path}/own.py:same]"):
        assert scores(cli("score", spans, remedy)) == [1, 0]


def test_a_pair_among_maths_answers_is_no_click():
    rows = [json.loads(line) for line in shared("cases/maths.jsonl").read_bytes().splitlines()]
    turns = [[Observation((IMAGE, Text(row["question"])))] for row in rows]
    assert infer_verifier([row["answer"] for row in rows], turns) == ["number", "number", "choice", "number", "math"]


def test_training_refuses_an_open_meaning_before_it_starts(cli, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": f"Row {n}?", "answer": ["A", "C"]} for n in range(8)])
    result = cli("train", "image_qa", {"data.train": str(rows), "run.dir": str(tmp_path / "run")})
    assert result.status == 2
    assert "data.verifier" in result.err
    assert "inferred the verifier" not in result.err
