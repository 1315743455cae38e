import json
from datetime import date, datetime
from decimal import Decimal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mmrl.rewards.verifiers.json_fields import json_fields, write_json

ITEMS = [{"name": "tea", "price": 2.5}, {"name": "bun", "price": 1}]
RECEIPT = {"shop": "Corner Café", "tip": None, "items": ITEMS, "total": 3.5}  # six leaves


def agree(said, label, **options):
    return json_fields(json.dumps({"field": said}), {"field": label}, **options)


@pytest.mark.parametrize(
    ("changes", "score"),
    [
        ({"items": ITEMS[::-1], "shop": " corner  CAFÉ", "tip": "", "other": None}, 1),
        ({"total": 4}, 5 / 6),
        ({"total": None}, 10 / 11),
        ({"tip": 0}, 12 / 13),
        ({"cashier": "Ann"}, 12 / 13),
        ({"items": ITEMS[0]}, 8 / 10),
        ({"items": ITEMS * 2}, 12 / 16),
        ({"items": [{"name": "tea", "price": 1}, {"name": "bun", "price": 2.5}]}, 4 / 6),
        ({"total": [3.5, 4]}, 10 / 13),
    ],
)
def test_the_score_is_f1_over_fields(changes, score):
    assert json_fields(json.dumps(RECEIPT | changes), RECEIPT) == pytest.approx(score)


def test_nulls_score_nothing_by_themselves():
    assert json_fields("{}", RECEIPT) == json_fields('{"tip": null}', RECEIPT) == 0
    assert json_fields("{}", {"tip": None}) == json_fields('{"A": 1}', {"a": 1, "tip": float("nan")}) == 1


@pytest.mark.parametrize(
    ("said", "label"),
    [
        *[(text, 1234.5) for text in ["$1,234.50", "1.234,50 €", "1 234,5", "CHF 1'234.50", "Rs. 1234.5"]],
        *[("12,50", "12.5"), ("1,234", 1234), ("0,125", 0.125), ("1,23,456", 123456), (".5", 0.5), ("0.00", 0)],
        *[("-$5", -5), ("5.00-", -5), ("007", "007"), ("True", True), ("3.10", Decimal("3.1")), (["b", 1], ["1", "B"])],
        *[(text, "2024-03-14") for text in ["14/03/2024", "3/14/24", "14 March 2024", "Thu, Mar 14th, 2024"]],
        *[("3-4-2024", "03/04/2024"), ("4/4/2024", date(2024, 4, 4)), ("2024/4/4", datetime(2024, 4, 4))],
        ("14 Mar 2024 2:30 pm", "2024-03-14T14:30:00"),
    ],
)
def test_spellings_of_one_value_agree(said, label):
    assert agree(said, label) == 1


@pytest.mark.parametrize(
    ("said", "label"),
    [
        *[(7, "007"), ("7", "007"), ("-5", 5), ("1.234", 1234), ("5 or 6", 5), ("5%", 5), (1, True), ("Caf", "Café")],
        *[("12345678901234567891", "12345678901234567890"), (float("inf"), 5), ("March 2024", "2024-03-01")],
        *[("03/04/2024", "2024-03-04"), ("03/04/2024", "2024-04-03"), ("03/04/2024", "04/03/2024")],
        *[("14 March", "2024-03-14"), ("2024-03-14 09:00", "2024-03-14 10:00"), ("31/31/2024", "2024-03-31")],
    ],
)
def test_different_values_do_not(said, label):
    assert agree(said, label) == 0


def test_options_decide_what_is_ambiguous():
    assert [agree("03/04/2024", "2024-04-03", day_first=first) for first in (True, False)] == [1, 0]
    assert [agree("03/04/2024", "2024-03-04", day_first=first) for first in (True, False)] == [0, 1]
    assert [agree("Rp 10.000", 10000, decimal_comma=comma) for comma in (True, False)] == [1, 0]
    with pytest.raises(ValueError, match="day_first"):
        agree(1, 1, day_first="yes")


@pytest.mark.parametrize(
    "form", ["```json\n@\n```", "Here [1] it is: @ Enjoy {it}!", '<think>{"a": 2}</think>Answer: @', "@ or @", "[@]"]
)
def test_the_document_is_found(form):
    assert json_fields(form.replace("@", json.dumps(RECEIPT, indent=2)), json.dumps(RECEIPT)) == 1


@pytest.mark.parametrize("label", [str(RECEIPT), f"```json\n{json.dumps(RECEIPT)}\n```"])
def test_a_label_may_be_printed_or_fenced(label):
    assert json.loads(write_json(label)) == RECEIPT


@pytest.mark.parametrize(
    "response",
    [
        *["", "a: 1", '{"a": 1', '{"a": 1,,}', '{"b": [{"a": 1}', '{"a": 1} or {"a": 2}', '{"a": 2, "a": 1}'],
        *['{"a": 1, "A": 2}', "[" * 17 + "1" + "]" * 17, "[" * 50_000, str([1] * 2001), f'{{"a": {"9" * 5000}}}'],
    ],
    ids=lambda text: text[:20],
)
def test_a_broken_hedged_or_oversized_document_is_no_answer(response):
    assert json_fields(response, {"a": 1}) is None


PIECES = [
    "<think>",
    "</answer>",
    "Answer:",
    r"\boxed{",
    "**",
    "\n\n",
    "mar ",
    "am",
    "$",
    '"',
    "12",
    "2024",
    *"0,./-: }",
]
texts = st.text(max_size=8) | st.lists(st.sampled_from(PIECES), max_size=6).map("".join)
leaves = st.none() | st.booleans() | st.integers() | st.floats() | st.dates() | texts
keys = st.sampled_from(["a", "b", "answer:", "the answer is"])
documents = st.dictionaries(keys, st.recursive(leaves, lambda x: st.lists(x) | st.dictionaries(keys, x), max_leaves=6))


@settings(derandomize=True, database=None, deadline=None)
@given(documents, documents)
def test_a_document_matches_itself_and_others_in_part(label, other):
    assert json_fields(write_json(label), label) == 1
    assert 0 <= json_fields(write_json(other), label) <= 1
