import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from num2words import num2words

from mmrl.rewards.parsing.commitment import answer_span
from mmrl.rewards.parsing.formats import STYLES, well_formed
from mmrl.rewards.parsing.letters import parse_letter, read_option
from mmrl.rewards.parsing.numerals import parse_numeral, read_number

seeded = settings(derandomize=True, database=None, deadline=None)


@pytest.mark.parametrize(
    ("response", "span"),
    [
        ("  a cat \n", "a cat"),
        ("<think>a dog?\n<answer>dog</answer></think>\ncat", "cat"),
        ("perhaps a dog</think>cat", "cat"),
        ("<answer>cat</answer><think>or a dog</think>", "cat"),
        ("<ANSWER>\ntwo\nlines\n</ANSWER>", "two\nlines"),
        ("<answer>cat", "cat"),
        ("<answer>cat</answer> <answer>Cat.</answer>", "cat"),
        (r"Answer: 1 \boxed{2} <answer>3</answer>", "3"),
        (r"Answer: 1, so $\boxed{\frac{1}{2}}$", r"\frac{1}{2}"),
        (r"<answer>\boxed{\text{cat}}</answer>", "cat"),
        ("I count 3 and 4, so the answer is: 7", "7"),
        ("**Answer:** cat\n\nIt has whiskers.", "cat"),
        ("Final answer:\n\ncat\nExplanation: whiskers", "cat"),
        ("The answer is 7.\nFinal answer: 7", "7."),
        ("The answer isn't clear", "The answer isn't clear"),
        ("***a*** _b_ `c` **snake_case**", "a b c snake_case"),
        ("3 * 4 * 2**3 in a_b_c", "3 * 4 * 2**3 in a_b_c"),
    ],
)
def test_the_span_is_found(response, span):
    assert answer_span(response) == span


@pytest.mark.parametrize(
    "response",
    [
        "",
        " \n",
        "Answer:",
        "cat <answer> </answer>",
        r"\boxed{}",
        "<think>cut off while thinking of a cat",
        "<answer>cat</answer><answer>dog</answer>",
        "<answer>cat</answer><answer>dog",
        r"\boxed{1} or \boxed{2}",
        "Answer: A\nAnswer: B",
    ],
)
def test_no_answer_or_several_give_no_span(response):
    assert answer_span(response) is None


@pytest.mark.parametrize(
    ("span", "value"),
    [
        ("1,234.5", 1234.5),
        (".5", 0.5),
        ("It is...7", 7),
        ("-3", -3),
        ("\N{MINUS SIGN}3", -3),
        ("minus three", -3),
        ("-$5", -5),
        ("50%", 50),
        ("5mm", 5),
        ("5 m²", 5),
        ("1E-20", 1e-20),
        ("3/4", 0.75),
        (r"-\frac{3}{4}", -0.75),
        ("2.5 million", 2.5e6),
        ("Seven (7), yes 7.0", 7),
        ("3 + 4 = 7", 7),
        ("-3 + 4 = 1", 1),
        ("(10 - 4) / 2 = 6 / 2 = 3", 3),
        ("x=-2", -2),
        ("this one is 7", 7),
        ("The left one is seven", 7),
        ("The digit one.", 1),
        ("the twenty one cats", 21),
        ("the number one thousand", 1000),
        ("Someone often wrote 7", 7),
        *[(span, 1) for span in ["One.", "There is one cat", "This is one.", "That makes one", "It is a one"]],
        *[(span, 12) for span in ["12 m", "12m", "12 kg", "12km", "12MB", "12 K", "USD12", r"\approx12", "是12"]],
        *[(span, 12) for span in ["12 kg of CO2", "They add up to 12", "so -> 12", "<b>12</b>", "12 more cats"]],
        *[("12k", 12e3), ("$12M", 12e6), ("$12m", 12e6), ("12B", 12e9), ("12 bn", 12e9), ("12million", 12e6)],
    ],
)
def test_one_number_is_read(span, value):
    assert read_number(span) == value


@pytest.mark.parametrize(
    "span",
    [
        *["", "nan", "inf", "1/0", "1e999", "It is not 7"],
        *[
            "7 or 8",
            "7 8",
            "1,2,3",
            "1.2.3",
            "3-5",
            "one two",
            "7 or eight",
            "one or 7",
            "the digit one or 7",
        ],
        *["x = 3 or x = 4", "x = 3, x = 4", "5 or 3 + 4 = 7", "2 + 2", "2^2", "10²", r"\sqrt{2}"],
        *["I cannot answer this one.", "Sorry, no one can tell.", "No one knows", "Which one?", "No-one knows"],
        *["Not this one, sorry", "One cannot tell", "That is a hard one", "this one or 7"],
        *["less than 12", "more than twelve", "at least $12", "up to 12", "over 12", "<12", "x >= 12", "≤ 12"],
        *["12 or more", "12 cats or fewer", "12% or less", "12+", "12 at most", "It can't be 12"],
        *["CO2", "I see H2O", "CO_{2}", "COVID-19", "v1.2"],
    ],
)
def test_no_number_or_several_are_not_read(span):
    assert read_number(span) is None


@seeded
@given(st.integers(-(10**13), 10**13))
def test_integers_are_read_in_digits_and_in_words(value):
    assert read_number(f"I count {value:,}.") == value
    assert read_number(num2words(value).replace(",", "")) == value


@pytest.mark.parametrize(
    ("span", "letter"),
    [
        *[(span, "B") for span in ["B", "b", "(b)", "B.", "[B]", "Option B", "option b", "b) a dog"]],
        *[(span, "B") for span in ["B. An everyday activity", "B. A fall", "B\nA fall", "B. Vitamin C"]],
        *[(span, "B") for span in ["I think it's B.", "I'm sure: B", "A cat is shown, so B", "The X-ray: B"]],
        *[(span, "A") for span in ["a", "A. A fall", "A is correct", "A because it falls", "I pick A here"]],
        *[(span, "B") for span in ["It isn't a cat, so B", "(B) cannot be determined", "B. False", "B is not wrong"]],
        ("I", "I"),
    ],
)
def test_one_option_is_read(span, letter):
    assert read_option(span) == letter


@pytest.mark.parametrize(
    "span",
    [
        *["", "A cat is shown", "I see a cat", "A T-shirt", "bird(s)", "C++", "It is not B"],
        *["A or B", "A or b", "A B", "A, B", "A/B", "A-B", "AB", "(a) or (b)", "A. or B.", "A. B."],
        *["A. A fall\nB. An activity", "A. cat B. dog"],
        *["It can't be B", "It cannot be (b)", "I don't think it's B", "Anything except B", "Anything but option b"],
        *["B is wrong", "A is clearly incorrect", "(B) isn't the answer", "B can't be right", "Other than B"],
    ],
)
def test_no_option_or_several_are_not_read(span):
    assert read_option(span) is None


def test_the_strict_readers_take_nothing_but_the_value():
    assert (parse_numeral(" -1,234.5 "), parse_letter("(b)")) == (-1234.5, "B")
    assert (parse_numeral("T2"), parse_numeral("seven"), parse_letter("Vitamin C")) == (None, None, None)


@pytest.mark.parametrize(
    "span",
    [
        '{"answer:": "**bold** `code` _x_", "note": "the answer is 5", "why": "reason: none"}',
        r'[{"formula": "\\boxed{3} \\text{cm}"}, "Answer: no"]',
        '{\n\n"a": 1,\n\n"b": 2}',
        *["(a)*(b)*(c)", "x^{*} + y^{*}", "x^*y^*", "(a)_{1} + (b)_{2}", r"\sum_{i} a_i", r"x_\text{max}"],
    ],
)
@pytest.mark.parametrize("form", ["{}", "<answer>{}</answer>", "**Answer:** {}", r"\boxed{{{}}}"])
def test_json_and_latex_come_through_whole(form, span):
    assert answer_span(form.format(span)) == span


def test_latex_fonts_and_lone_braces():
    assert answer_span(r"\boxed{2\pi\text{cm}}") == r"2\pi cm"
    assert answer_span(r"\boxed{\left\{ x \right.}") == r"\left\{ x \right."


def test_a_verbatim_span_keeps_its_markup():
    assert answer_span("**Answer:**\n\n*a* \\text{b}", verbatim=True) == r"*a* \text{b}"


@pytest.mark.parametrize(
    ("response", "styles"),
    [
        ("<think>two\nlines</think><answer>cat</answer>", "think_answer answer"),
        ("\n<think> a </think>\n\n<ANSWER>\ncat\n</ANSWER>\n", "think_answer answer"),
        ("<think>a</think> so <answer>cat</answer>", "answer"),
        ("So: <think>a</think><answer>cat</answer>", "answer"),
        ("a</think><answer>cat</answer>", "answer"),
        ("<think>a</think><think>b</think><answer>cat</answer>", "answer"),
        ("<think>a<answer>dog</answer></think><answer>cat</answer>", "answer"),
        ("It purrs. <answer>cat</answer>", "answer"),
        ("<think>a</think><answer>cat</answer> Done.", ""),
        ("<think>a</think><answer>cat</answer><answer>cat</answer>", ""),
        ("<think>a</think><answer> </answer>", ""),
        ("<think>a</think><answer>cat", ""),
        ("<think><answer>cat</answer>", ""),
        ("", ""),
        (r"<think>\boxed{1}?</think> It is $\boxed{\frac{1}{2}}$.", "think_boxed boxed"),
        (r"\boxed{1}", "boxed"),
        (r"<think>\boxed{1}</think>", ""),
        (r"<think>a</think>\boxed{1}\boxed{1}", ""),
        (r"<think>a</think>\boxed{}", ""),
        (r"<think>a</think>\boxed{1", ""),
    ],
)
def test_the_styles_that_a_response_keeps(response, styles):
    assert {style for style in STYLES if well_formed(response, style)} == set(styles.split())


def test_the_template_may_open_the_thinking_only_if_that_is_said():
    for response in ("a</think><answer>cat</answer>", " <think>a</think><answer>cat</answer>"):
        assert well_formed(response, "think_answer", think_opened=True)
    assert not well_formed("<answer>cat</answer>", "think_answer", think_opened=True)
    with pytest.raises(ValueError, match="Did you mean boxed"):
        well_formed("", "boxd")
