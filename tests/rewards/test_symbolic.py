import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mmrl.rewards.verifiers import symbolic
from mmrl.rewards.verifiers.symbolic import MAX_CHARACTERS, math
from mmrl.workers import Worker, WorkerLost

seeded = settings(derandomize=True, database=None, deadline=None)
PATIENT = {"timeout": 60}
MATRIX = r"\begin{pmatrix} 1 & 2 \\ 3 & %s \end{pmatrix}"

# A label, the same value written otherwise, and a near miss.
CASES = [
    (12, "**12**", "13"),
    ("12", "twelve", "twenty"),
    (0.1 + 0.2, ".3", "0.31"),
    ("1e-20", r"1 \times 10^{-20}", "2e-20"),
    (r"\pi \cdot 10^{-20}", r"\frac{\pi}{10^{20}}", r"2\pi \cdot 10^{-20}"),
    ("(1, 1e-20)", "(1, 10^-20)", "(1, 2e-20)"),
    ("10000000000000001", "10^{16} + 1", "10000000000000000"),
    ("12345.67", "12,345.670", "12345.68"),
    (r"10,\!000", r"\$10{,}000", "10"),
    (r"\frac{1}{2}", "0.5", r"\frac13"),
    (r"\dfrac13", "0.333333", "0.33"),
    (r"1\frac{1}{2}", "1 1/2", "1/2"),
    ("6", "2(3)", "2(4)"),
    ("6", "(2)3", "2{4}"),
    ("1000", "1 000", "100"),
    ("e^{-1000}", r"\frac{1}{e^{1000}}", "2e^{-1000}"),
    (r"\sqrt{2}", r"x = \sqrt{2} \approx 1.41", "1.41"),
    ("n(n+1)/2", r"\frac{n^2 + n}{2}", "n(n-1)/2"),
    (r"\{x \mid x > 0\}", r"(0, \infty)", "x > 1"),
    (r"\langle 2, 1 \rangle", "(2, 1)", "(1, 2)"),
    ("3 m, 4 m", r"4\text{m}, 3\text{m}", "3 cm, 4 cm"),
    ("120", "5!", "5"),
    (r"2\sqrt{3}", "√12", r"3\sqrt2"),
    (r"\frac{\sqrt{2}}{2}", "1/sqrt(2)", "sqrt(2)"),
    (r"\frac{\pi}{2}", "pi/2", "2π"),
    ("3", r"\log_2(8)", "log_2(16)"),
    (r"\sin(2x)", "2 sin(x) cos(x)", "sin x"),
    ("x^2 + 2x + 1", "(x+1)**2", "(x-1)²"),
    ("abc + 1", "1 + cab", "ab + 1"),
    ("R - r", "-r + R", "r - R"),
    ("2t", "t + t", "2"),
    ("3 + 4i", "4i + 3", "3 - 4i"),
    (r"\infty", "infinity", r"-\infty"),
    (r"\pm 2", "2, -2", "2"),
    ("[0, 1)", r"0 \le x < 1", "[0, 1]"),
    (r"(-\infty, 0) \cup (1, \infty)", r"(1, ∞) \cup (-∞, 0)", r"(1, \infty)"),
    ("x > 3", "3 < x", "x ≥ 3"),
    ("x^2 + 1 < y", "y > 1 + x^2", "x^2 + 2 < y"),
    (r"\{1, 2, 3\}", r"\{3, 2, 1\}", r"\{1, 2\}"),
    ("3, 4", "x = 4 or x = 3", "3"),
    ("x = 1, y = 2", "y = 2 and x = 1", "x = 2, y = 1"),
    ("(1, 2)", r"\left( 1, \frac{4}{2} \right)", "(2, 1)"),
    ("x = 1, y = 2", "(1, 2)", "(2, 1)"),
    ("x = 2, y = 1", "2, 1", "1, 2"),
    ("(1,200)", "(1, 200)", "1200"),
    ("(3, 2, 1)", "(x, y, z) = (3, 2, 1)", "(1, 2, 3)"),
    (MATRIX % 4, MATRIX % "2^2", MATRIX % 5),
    (r"90^\circ", "90 degrees", "45°"),
    (r"30^{\circ}", r"\angle A = 30°", "30 radians"),
    (r"12.5\%", "12.5", "125%"),
    ("50%", "1/2", "0.5%"),
    ("0.25", "25 percent", "25"),
    (r"5\text{ cm}", "5", "5 km"),
    (r"5\,\mathrm{m}", "5 meters", "5cm"),
    (r"4\pi \text{ cm}^2", "4π square centimetres", "4π cm"),
    (r"9.8 \text{ m/s}^2", "9.80", "9.8 m/s"),
    ("x = 3", "3", "y = 3"),
    ("3", "x = 1 + 2 = 3", "x = 4"),
    ("y = 2x + 1", "2y - 4x = 2", "y = 2x - 1"),
    ("2x + 3y = 0", "3y = -2x", "5x - y = 0"),
    ("x^2 + 1 = 0", "x^2 = -1", "x^2 + 2 = 0"),
    ("x + y = 0", "y = -x", "0"),
    ("x^2 + 1 = 0, y = 2", "y = 2, x^2 = -1", "x^2 + 2 = 0, y = 2"),
    ("0", "f(2) = 0", "x + y = 0"),
    (r"\text{even}", "Even.", "odd"),
    (r"\text{(C)}", "C", "(B)"),
]


@pytest.mark.parametrize(("label", "same", "other"), CASES)
def test_values_are_compared_and_not_their_spelling(label, same, other):
    scores = [math(response, label, **PATIENT) for response in (str(label), rf"So $\boxed{{{same}}}$.", same, other)]
    assert scores == [1, 1, 1, 0]


@pytest.mark.parametrize(
    "response",
    [
        r"The area is $\frac{6}{2}$ square units.",
        "There are 3 apples.",
        "The length of AB is 3 cm, as shown.",
        r"Therefore, \(x = 3\).",
        "I think it's 3",
        "Area = 3",
        "<think>4, or perhaps 5</think><answer>3</answer>",
        "2 + 2 = 4 is not needed.\nFinal answer: 3",
    ],
)
def test_a_sentence_with_one_expression_is_accepted(response):
    assert math(response, "3", **PATIENT) == 1


@pytest.mark.parametrize(
    "response",
    [
        *[
            "",
            "I do not know",
            "<think>3</think>",
            "<think>3",
            r"\frac{3",
            "3 +",
            "1/0",
            "1 2",
            "3 cm or 4 cm",
            "3 @ 3",
        ],
        *["3 or 4", "$4$ or $3$", "3, maybe 4", "3 or four", "3, perhaps four", r"\boxed{4} \boxed{3}"],
        *["not 3", "3 is wrong", "It isn't 3", "less than 3", "3 million", "the square root of 3", "3 or more"],
        "0 + " * MAX_CHARACTERS + "3",
    ],
    ids=lambda response: response[:20],
)
def test_no_single_whole_expression_is_no_answer(response):
    assert math(response, "3", **PATIENT) is None


@pytest.mark.parametrize(
    "label", [None, "", True, float("nan"), [1, 2], r"\frac{1", "2 +", "see the figure", "1" * 1001]
)
def test_an_unusable_label_raises_whatever_the_response(label):
    for response in ("", "3", str(label)):
        with pytest.raises(ValueError, match="math verifier cannot use the label"):
            math(response, label)


def test_plain_numbers_need_no_worker(monkeypatch):
    monkeypatch.setattr(symbolic, "_WORKER", None)
    assert [math(response, 1500) for response in ("1,500.0", "1.5e3", "It is 15.")] == [1, 1, 0]


def test_it_works_off_the_main_thread():
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda n: math(f"{n}/4", "0.5", **PATIENT), range(4))) == [0, 0, 1, 0]


def test_a_tower_of_powers_raises_and_the_next_answer_is_scored():
    with pytest.raises(WorkerLost, match="math passed its deadline"):
        math("9^{9^{9^{9^9}}}", "3", timeout=0.5)
    assert math("6/2", "3", **PATIENT) == 1


def audited():
    """The worker's function, returning instead all the source text that was compiled during the call."""
    compare, compiled = symbolic._build(), []
    sys.addaudithook(lambda event, args: event == "compile" and compiled.append(str(args[0])))
    return lambda *args: (compare(*args), [source for source in compiled if "7319" in source])


def test_no_part_of_an_answer_is_compiled():
    with closing(Worker("audited", audited)) as worker:
        assert worker.call("7319.5", "14639/2", deadline=60) == (True, [])
        for said in (r"\text{print(7319)}", r"\gcd(7319, 2)", r"f_{7319}(x) = 7319e3", r"x_{7319} > 0.7319"):
            assert worker.call("x < 1", said, deadline=60)[1] == []


@seeded
@given(st.text() | st.lists(st.sampled_from([*"{}()$^_=,.-12x% ", " or ", " cm", "sqrt", "\\", " is "])).map("".join))
def test_any_text_gives_an_expression_or_none(text):
    expression = symbolic._expression(text)
    assert expression is None or expression.latex


@settings(seeded, max_examples=25)
@given(st.integers(-999, 999), st.integers(1, 999), st.integers(2, 9))
def test_a_fraction_equals_its_multiples_only(top, bottom, factor):
    label = rf"\frac{{{top}}}{{{bottom}}}"
    assert math(f"{top * factor}/{bottom * factor}", label, **PATIENT) == 1
    assert math(f"{top * factor + 1}/{bottom * factor}", label, **PATIENT) == 0
