import pytest

from mmrl.rewards.verifiers.numeric import number, relaxed_accuracy


@pytest.mark.parametrize(
    ("response", "answer", "score"),
    [
        (" 7.", 7, 1),
        ("The digit is 7.", "7", 1),
        ("The number in the image is seven.", 7, 1),
        ("Of 10 bars, the answer is **12**", 12, 1),
        ("0.75", "3/4", 1),
        ("$5", 5.0, 1),
        ("50%", "50", 1),
        ("50%", 0.5, 0),
        ("-7", 7, 0),
        ("1e-20", 1e-20, 1),
        ("1e-20", 2e-20, 0),
        ("1e-20", 0, 0),
        ("0 1 2 3 4 5 6 7 8 9", 7, None),
        ("", 0, None),
    ],
)
def test_number(response, answer, score):
    assert number(response, answer) == score


@pytest.mark.parametrize(
    ("response", "answer", "score"),
    [
        *[("7", 7, 1), ("7.", 7, 1), ("007", 7, 1), ("00.", 0, 1), ("100", 0, 0), ("7\n\nThis is", 7, 1)],
        *[("12k", 12, 0), ("$12M", 12, 0), ("12B", 12, 0), ("1.1k", 1100, 1), ("4.35 trillion", 435 * 10**10, 1)],
        *[("12345678902", 12345678901, 0), ("12,345,678,901", 12345678901, 1), ("0.3", 0.1 + 0.2, 1)],
        *[(str(10**30 + 1), 10**30, 0), (str(10**30 + 1), 10**30 + 1, 1), ("1e30", 10**30, 1)],
    ],
)
def test_the_value_is_compared_exactly_however_it_is_written(response, answer, score):
    assert number(response, answer) == score


def test_tolerance_is_a_share_of_the_label():
    assert [number(said, 100, tolerance=0.05) for said in ("94.9", "95", "105", "105.1")] == [0, 1, 1, 0]
    with pytest.raises(ValueError, match="tolerance"):
        number("7", 7, tolerance=-1)


@pytest.mark.parametrize("response", ["9" * 50_000, "1e" + "9" * 50_000, "9^9^9^9"], ids=len)
def test_huge_numbers_are_not_read(response):
    assert number(response, 9) is None


@pytest.mark.parametrize(
    ("response", "answer", "score"),
    [
        *[("105", "100", 1), ("106", "100", 0), ("50%", "0.5", 1), ("50%", "50", 0), ("0.0", "0", 0)],
        *[("0", 0.0, 1), ("1,000", "1000", 0), ("5 kg", "5", 0), ("-95", -100, 1), ("SPAIN", "Spain", 1)],
        *[("nan", "5", 0), ("inf", "5", 0), ("5 or 6", "5", 0), ("", "5", None)],
        ("<think>100?</think><answer>**104**</answer>", 100, 1),
    ],
)
def test_relaxed_accuracy(response, answer, score):
    assert relaxed_accuracy(response, answer) == score
