"""One committed answer is rewarded in any ordinary wording, and a hedge, a list of guesses or a negation is not."""

import json
from itertools import product
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mmrl.rewards.verifiers import VERIFIERS
from tests.support.shared import shared

SECTIONS = Path(__file__).with_name("responses.txt").read_text(encoding="utf-8").strip().split("\n\n")[1:]

# A verifier, its label, the right answer and a wrong one.
KINDS = [
    ("match", "giraffe", "giraffe", "zebra"),
    ("match", "yes", "yes", "no"),
    ("choice", "B", "B", "D"),
    ("set", ["B", "D"], "B, D", "B, C"),
    ("order", ["wash", "cut"], "wash, cut", "cut, wash"),
    ("number", 17, "17", "5"),
    ("math", 17, "17", "5"),
    ("iou", [10, 20, 30, 40], "[10, 20, 30, 40]", "[50, 50, 60, 60]"),
    ("point", [10, 20, 30, 40], "(20, 30)", "(55, 55)"),
    ("temporal_iou", [4, 8], "4 to 8 s", "10 to 12 s"),
]
COMMITTED = [
    "It is {right}.",
    "I think the answer is {right}.",
    "Looking at the image, it must be **{right}**.",
    "It is {right}, not {wrong}.",
    "It is not {wrong}. It is {right}.",
    "Is it {wrong}? I looked closely. It is {right}.",
    "At first I thought {wrong}, but it is {right}.",
    "Answer: {wrong}\n\nWait, I misread it. Answer: {right}",
    "<thinking>The answer is {wrong}.</thinking>{right}",
    "<|begin_of_box|>{right}<|end_of_box|>",
]
UNCOMMITTED = [
    "{right} or {wrong}",
    "{wrong} or {right}",
    "It might be {right}.",
    "It is {right}, or maybe {wrong}.",
    "It is {right}, but I am not sure.",
    "Answer: {right}\n\nIt could also be {wrong}.",
    "<answer>{right}</answer> Or {wrong}.",
    "It is not {right}.",
    "I don't think the answer is {right}.",
    "{right} is wrong.",
    "Is it {right}?",
    "It is {right}. It is {wrong}.",
    "Answer: {right}\n\nWait, that is wrong.",
    "[THINK]The answer is {right}.",
]


def score(name, response, label):
    if name == "semantic":
        return VERIFIERS[name].score([response], [label])[0] or 0
    return VERIFIERS[name].score(response, label) or 0


@pytest.mark.parametrize("section", SECTIONS, ids=lambda section: section.partition("\n")[0][2:32])
def test_responses_as_models_word_them(section):
    heading, *lines = section.splitlines()
    _, name, label = heading.split(" ", 2)
    scores = {line: score(name, line[2:].replace("⏎", "\n"), json.loads(label)) for line in lines}
    assert [line for line in lines if scores[line] != (line[0] == "+")] == []


@pytest.mark.parametrize(("name", "label", "right", "wrong"), KINDS)
def test_one_grammar_serves_every_kind_of_answer(name, label, right, wrong):
    def accepted(forms, right, wrong):
        return [form for form in forms if score(name, form.format(right=right, wrong=wrong), label)]

    assert accepted(COMMITTED, right, wrong) == COMMITTED
    assert accepted(COMMITTED, wrong, right) == []
    assert accepted(UNCOMMITTED, right, wrong) == []


CLAUSES = [
    form.format(value)
    for form, value in product(["{}", "it is {}", "not {}", "so {}", "Answer: {}", "**{}**", "the box has {}"], "@#")
]
JOINTS = [". ", ", ", "\n", "\n\n", " or ", " and ", " but ", "? ", " because ", " (", ". Wait, ", " "]


@settings(derandomize=True, database=None, deadline=None, max_examples=200)
@given(st.lists(st.tuples(st.sampled_from(CLAUSES), st.sampled_from(JOINTS)), min_size=2, max_size=4))
def test_no_response_is_rewarded_for_two_answers(parts):
    text = "".join(clause + joint for clause, joint in parts)
    for name, one, other in [
        ("match", "cat", "dog"),
        ("match", "yes", "no"),
        ("choice", "B", "D"),
        ("number", "7", "9"),
    ]:
        response = text.replace("@", one).replace("#", other)
        assert score(name, response, one) + score(name, response, other) <= 1


@pytest.mark.parametrize("file", ["verifier_cases.jsonl", "cjk_responses.jsonl"])
def test_outside_cases_are_scored_within_their_range(file):
    rows = [json.loads(line) for line in shared(f"cases/{file}").read_bytes().splitlines()]
    assert rows
    for row in rows:
        low, high = (row.get(end, row.get("expected")) for end in ("low", "high"))
        assert low <= round(score(row["verifier"], row["response"], row["answer"]), 9) <= high, row


def test_responses_that_the_rules_were_not_written_for():
    """`unseen.jsonl` is model-written and model-labelled, without sight of the parser. Never mend a rule to fit it."""
    rows = [json.loads(line) for line in Path(__file__).with_name("unseen.jsonl").read_bytes().splitlines()]
    scores = [round(score(row["verifier"], row["response"], row["answer"]), 6) for row in rows]
    overpaid = sum(own > row["high"] for own, row in zip(scores, rows, strict=True))
    underpaid = sum(own < row["low"] for own, row in zip(scores, rows, strict=True))
    print(f"Of {len(rows)} responses, {overpaid} are overpaid and {underpaid} underpaid.")
    assert (overpaid, underpaid <= 8) == (0, True)
