import pytest

from mmrl.rewards.verifiers.text import anls, choice, match, vqa, write_vqa


@pytest.mark.parametrize(
    ("response", "answer", "score"),
    [
        (' "The  Cat." ', "cat", 1),
        ("<answer>**cat**</answer>", "A cat", 1),
        ("CAFE\N{COMBINING ACUTE ACCENT}", "café", 1),
        ("it\N{RIGHT SINGLE QUOTATION MARK}s", "it's", 1),
        ("grey", ["gray", "grey"], 1),
        ("grey", '["gray", "grey"]', 1),
        ("grey", "['gray', 'grey']", 1),
        ("2014", "[2014, 2016]", 0),
        ("A.", "a", 1),
        ("the", "a", 0),
        ("?", "?", 1),
        ("!", "?", None),
        ("7", 7, 1),
        ("7", 7.0, 1),
        *[(right, "1\u00a0250", 1) for right in ["1250", "1,250", "1 250", "1\u00a0250", "The total is 1250."]],
        *[(wrong, "1\u00a0250", 0) for wrong in ["250", "1251", "1.250"]],
        ("1250000 kg", "1\u202f250\u202f000 kg", 1),
        ("1250", "1 250", 0),
        ("12019", "1\u00a02019", 0),
        ("", "cat", None),
        ("c", "cat", 0),
        ("cat or dog", "cat", None),
        ("cat or dog", ["cat", "dog"], None),
        ("A or B", "or B", None),
        ("C++", "C", 0),
        ("C#", "C", 0),
        ("-5", "5", 0),
        (".5", "5", 0),
        ("yes", True, 1),
        ("True", "Yes", 1),
        ("No.", False, 1),
        ("no", True, 0),
        ("Yes, it is.", "yes", 1),
        ("Yes, it is.", "no", 0),
        ("Yes, there is no fracture.", "yes", 1),
        ("No, that is not true.", "no", 1),
        ("No it is not", "no", 1),
        ("No idea", "no", None),
        ("Yesterday", "yes", None),
        ("Yes or no", "yes", None),
        ("Yes or no would both do", "yes", None),
        ("No. Yes.", "no", None),
        ("true/false", True, None),
        *[(hedge, "yes", None) for hedge in ["Yes, or maybe not", "yes? I don't know", "Yes, but I'm not sure"]],
        *[(hedge, "no", None) for hedge in ["No, or not", "No. I cannot tell.", "No, maybe"]],
        ("Yes, a mass, perhaps a cyst", "yes", 1),
        ("No (it is not)", "no", 1),
        *[("[0,1)", "(0,1]", 0), ("[0,1)", "[0,1)", 1), ("0,1", "[0,1)", 0), ("[0,1) (2,3]", "(0,1) (2,3)", 0)],
        *[("(cat).", "cat", 1), ('["the cat"]', "cat", 1), ("(f(x))", "f(x)", 1), ("t shirt", "t-shirt", 0)],
    ],
)
def test_match(response, answer, score):
    assert match(response, answer) == score


@pytest.mark.parametrize(
    ("response", "answer", "score"),
    [
        ("The answer is B", "B", 1),
        ("**B**. An everyday activity", "(b)", 1),
        ("<think>A or B?</think>B", "B", 1),
        ("A", "B", 0),
        ("A or B", "B", None),
        ("A cat is shown", "A", None),
        ("", "A", None),
        *[("C", "C. blue", 1), ("C. blue", "C. blue", 1), ("It is blue.", "(C) blue", 1), ("B. blue", "C. blue", 0)],
        ("red", "C. blue", None),
    ],
)
def test_choice(response, answer, score):
    assert choice(response, answer) == score


@pytest.mark.parametrize(
    ("response", "answer", "score"),
    [
        ("helo", "hello", 0.8),
        ("ab", "ac", 0.5),
        ("abc", "axy", 0),
        ("<answer>New  YORK</answer>", ["Boston", "new york"], 1),
        ("helo", " hello    ", 0.9),
        ("c", "cat", 0),
        ("cat or dog", ["cat", "dog"], 0),
        ("", "cat", None),
    ],
)
def test_anls(response, answer, score):
    assert anls(response, answer) == pytest.approx(score)


def test_vqa_leaves_each_annotator_out_in_turn():
    assert [vqa("cat", ["cat"] * n + ["dog"] * (10 - n)) for n in (0, 1, 2, 3, 4, 10)] == [0, 0.3, 0.6, 0.9, 1, 1]


@pytest.mark.parametrize(
    ("response", "label", "score"),
    [
        *[("The Cat.", "a cat", 1), ("two", "2", 1), ("dont", "don't", 1), ("1,000", "1000", 1)],
        *[("t-shirt", "t shirt", 1), ("2.5", "25", 0), ("the", "a", 0), ("cat dog", "cat", 0), ("", "cat", None)],
    ],
)
def test_vqa_normalises_both_sides(response, label, score):
    assert vqa(response, [label] * 10) == vqa(response, [{"answer": label}] * 10) == vqa(response, label) == score


def test_the_vqa_answer_to_imitate_is_the_commonest_once_normalised():
    assert write_vqa(["3", "3", "3", "two", "two", "2", "2", "4", "5", "6"]) == "two"
