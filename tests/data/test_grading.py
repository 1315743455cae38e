"""`data.responses`: rows as tasks of grading their responses."""

import json
import re
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mmrl.config.recipes import load_config
from mmrl.data.loading import load_split, load_splits
from mmrl.errors import InputError
from mmrl.grouping import grouped
from mmrl.rewards.known_responses import responses_in
from tests.support.rows import picture, write_rows


@pytest.fixture
def load(tmp_path):
    def run(rows, responses="rows"):
        file = write_rows(tmp_path / "rows.jsonl", [{"prompt": "Sum?"} | row for row in rows])
        return load_split(load_config("reward_model", {"data.train": file, "data.responses": responses}), "train")

    return run


def verdicts(loaded):
    assert not loaded.errors
    return [(json.loads(re.search("^Response: (.*)", t.prompt.text, re.M)[1]), t.answer) for t in loaded.tasks]


@pytest.mark.parametrize(
    "rows",
    [
        [{"chosen": "<think>3 + 4</think>7", "rejected": 8}],
        [{"chosen": [{"role": "assistant", "content": "7"}], "rejected": {"from": "gpt", "value": "8"}}],
        [{"response": "7", "correct": True}, {"response": "8", "correct": "no"}],
        [{"completion": "7", "label": True}, {"completion": "8", "label": False}],
        [{"response": "7", "answer": 7}, {"response": "8", "answer": 7}],
        [{"response": "7", "ending": "success", "samples": [{"response": "8", "ending": "failure"}]}],
        [
            {
                "episodes": [
                    {"response": "7", "ending": "cut_off", "solved": True},
                    {"response": "9", "ending": "lost", "fault": "It hung."},
                    *[{"response": text, "ending": "failure"} for text in ("8", "", "8", "<think>9")],
                ]
            }
        ],
    ],
)
def test_each_form_of_row(load, rows):
    assert verdicts(load(rows)) == [("7", "Yes"), ("8", "No")]


def test_labels_give_a_pair_whose_other_side_the_verifier_rejects(load):
    loaded = load([{"answer": answer, "verifier": "number"} for answer in ("7", "7.0", "8", "8")], "labels")
    found = [(float(text), verdict) for text, verdict in verdicts(loaded)]
    assert found == [(7, "Yes"), (8, "No")] * 2 + [(8, "Yes"), (7, "No")] * 2


def test_saved_responses_join_their_rows_by_id(load, tmp_path):
    lines = [{"id": "2", "response": "8"}, {"id": "2", "response": "It is 7."}, {"id": "9", "response": "1"}]
    lines += [{"id": "1", "row": "test.jsonl line 1", "response": "5"}]
    rows = [{"answer": 5}, {"answer": 7}]
    assert verdicts(load(rows, write_rows(tmp_path / "saved.jsonl", lines))) == [("8", "No"), ("It is 7.", "Yes")]
    for line, message in [({"id": "2", "answer": 8}, "this row has another"), (lines[2], "Name the rows from which")]:
        assert message in load(rows, write_rows(tmp_path / "saved.jsonl", [line])).errors[0].message
    with pytest.raises(InputError, match="has no saved responses"):
        load(rows, tmp_path)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"answer": 7}, "no response to grade"),
        ({"chosen": "7"}, "no response to grade"),
        ({"chosen": "7", "rejected": "<think>8</think>7"}, "are the same"),
        ({"response": "7"}, "nothing says whether its response is right"),
        ({"response": "7", "correct": 0.5}, "Give true or false"),
        ({"response": "7", "correct": True}, "1 good and 0 bad responses to grade. Give both kinds"),
        ({"response": "7", "ending": "success", "unit": "a", "images": [None]}, "this file in data.responses"),
    ],
)
def test_a_row_that_cannot_be_graded_says_why(load, row, message):
    (error,) = load([row]).errors
    assert message in error.message


@pytest.mark.parametrize("has_images", [False, True])
def test_all_responses_to_a_question_stay_on_one_side(tmp_path, has_images):
    rows = []
    for number in range(30):
        picture(seed=number).save(tmp_path / f"{number}.png")
        asked = {"prompt": "What?", "images": [f"{number}.png"]} if has_images else {"prompt": f"{number}?"}
        rows += [asked | {"chosen": f"good {own}", "rejected": f"bad {own}"} for own in "ab"]
    overrides = {"data.train": write_rows(tmp_path / "rows.jsonl", rows), "data.near_copies": False}
    splits = load_splits(load_config("reward_model", overrides))
    for side in (splits.train, splits.eval):
        assert {len(own) for own in grouped(side, lambda task: (task.row - 1) // 2).values()} == {4}


keys = st.sampled_from(["chosen", "rejected", "response", "correct", "ending", "episodes", "content", "completion"])
leaves = st.none() | st.booleans() | st.integers() | st.text(max_size=4) | st.just("success")
values = st.recursive(leaves, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(keys, inner), max_leaves=6)


@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(st.dictionaries(keys, values))
def test_any_row_gives_texts_or_a_clear_error(row):
    with suppress(InputError):
        assert all(text.strip() and is_good in (True, False, None) for text, is_good in responses_in(row))
