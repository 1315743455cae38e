from statistics import mean

import pytest

from mmrl.rewards.verifiers import VERIFIERS


def baseline(name, labels):
    verifier = VERIFIERS[name]
    guesses = verifier.guesses(labels)
    assert len(guesses) <= 20
    return max(mean(verifier.score(guess, label) or 0 for label in labels) for guess in guesses)


def test_by_default_the_commonest_labels_are_guessed():
    assert VERIFIERS["number"].guesses([3, "7", 7.0, 7]) == ["7", "3"]


def test_the_best_click_is_found_where_no_box_has_its_centre():
    crossing = [[0, 0, 100, 10], [0, 0, 10, 100], [-100, 0, 10, 10]]
    assert baseline("point", crossing + [[200 + n, 200, 200.5 + n, 201] for n in range(3)]) == 0.5


def test_the_search_beats_the_mean_the_median_and_every_label():
    labels = [[0, 10], [1, 11], [9, 10], [0, 1], [40, 50], [60, 70], [4, 12], [-0.0, 7]]
    score = VERIFIERS["temporal_iou"].score
    grid = [[start, end] for end in range(15) for start in range(end)]
    best = max(mean(score(str(guess), label) for label in labels) for guess in grid)
    assert baseline("temporal_iou", labels) == pytest.approx(best, abs=0.005)
    assert baseline("iou", [[start, 0, end, 5] for start, end in labels]) == pytest.approx(best, abs=0.005)


def test_objects_that_never_move_are_guessed():
    still = [{"label": "lamp", "box": [0, 0, 9, 9]}, {"label": "door", "box": [20, 0, 29, 9]}]
    labels = [[*still, {"label": "cat", "box": [10 * n, 50, 10 * n + 9, 59]}] for n in range(20)]
    assert baseline("detection", labels) >= 2 / 3
    assert baseline("detection", [[], [], [], still]) == 0.75


def test_fields_that_never_change_are_guessed():
    assert baseline("json", [{"total": n, "currency": "EUR"} for n in range(30)]) == pytest.approx(2 / 3)


@pytest.mark.parametrize("name", VERIFIERS)
def test_no_labels_are_no_error(name):
    assert set(VERIFIERS[name].guesses([])) <= {"[]", "{}"}
