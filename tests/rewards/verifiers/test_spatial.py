import json
import random
from itertools import permutations

import pytest

from mmrl.rewards.verifiers import VERIFIERS
from mmrl.rewards.verifiers.spatial import box_iou, detection, iou, point
from mmrl.syntax.coordinates import SYNTAXES, Frame, write_shapes

BOX = [0, 0, 10, 10]


def items(*boxes, label="cat"):
    return [{"label": label, "box": box} for box in boxes]


def said(*boxes, label="cat"):
    return json.dumps(items(*boxes, label=label))


def random_boxes(rng, count):
    corners = [(rng.uniform(0, 50), rng.uniform(0, 50)) for _ in range(count)]
    return [[x, y, x + rng.uniform(1, 50), y + rng.uniform(1, 50)] for x, y in corners]


def test_iou_agrees_with_torchvision():
    import torch
    import torchvision

    boxes = random_boxes(random.Random(0), 30)
    tensor = torch.tensor(boxes, dtype=torch.float64)
    expected = torchvision.ops.box_iou(tensor, tensor).flatten().tolist()
    assert [iou(str(first), second) for first in boxes for second in boxes] == pytest.approx(expected, abs=1e-12)
    assert 0.2 < sum(0 < value < 1 for value in expected) / len(expected) < 0.9


@pytest.mark.parametrize(
    ("response", "score"),
    [
        ("<think>[5, 5, 9, 9]?</think>The box is [0, 0, 10, 9].", 0.9),
        ("from (0, 0) to (10, 9)", 0.9),
        ("[0, 0, 10, 9], that is (0,0),(10,9)", 0.9),
        ("[0, 0, 100, 100]", 0.01),
        *[(box, 0) for box in ["[10, 10, 0, 0]", "[8, 8, 2, 2]", "[2, 8, 8, 2]", "[5, 5, 5, 5]", "[10, 0, 20, 10]"]],
        *[(text, None) for text in ["", "[5, 5]", "[0, 0, 10]", "[0, 0, NaN, 10]", "[0, 0, 1e300, 1e300]"]],
        ("[0, 0, 10, 10] or [0, 0, 10, 9]", None),
        ("<think>[0, 0, 10, 10]", None),
    ],
)
def test_iou(response, score):
    assert iou(response, BOX) == pytest.approx(score)


@pytest.mark.parametrize(
    "label",
    [
        *["[1.5, 2, 3, 4]", "1.5;2;3;4", "1,5;2;3;4", "1.5 2 3 4", "(1.5,2),(3,4)", "<answer>[1.5, 2, 3, 4]</answer>"],
        *[["1.5", "2", "3", "4"], [[1.5, 2, 3, 4]], {"BBox": "1.5,2,3,4"}, {"x1": 1.5, "y1": 2, "x2": 3, "y2": 4}],
    ],
    ids=str,
)
def test_a_box_label_in_any_form(label):
    assert iou("[1.5, 2, 3, 4]", label) == 1


@pytest.mark.parametrize("syntax", SYNTAXES)
def test_a_perfect_answer_about_a_shrunken_image_scores_one_once_rewritten(syntax):
    label, response = [400, 100, 1200, 300], write_shapes("[100, 25, 300, 75]", syntax)
    assert iou(response, label) == 0
    assert iou(Frame(400 / 1600, 100 / 400).to_pixels(response), label) == 1


@pytest.mark.parametrize(
    ("response", "score"),
    [
        (said([20, 20, 30, 30], BOX, label=" CAT"), 1),
        ("cat(0,0),(10,10)(20,20),(30,30)", 1),
        (said(BOX), 0.5),
        (said(BOX, BOX), 0.5),
        (said(BOX, [20, 20, 30, 30], BOX, BOX), 0.5),
        (said(BOX, [30, 30, 20, 20]), 0.5),
        (said(BOX, [20, 20, 30, 30], label="dog"), 0),
        (said(BOX, [20, 20, 30, 30], label="cat or dog"), 0),
        ("[[0, 0, 10, 10]]", 0),
        ("[]", 0),
        ("cats", None),
        (said(*[BOX] * 1001), None),
    ],
    ids=lambda value: str(value)[:60],
)
def test_detection(response, score):
    label = items(BOX, [20, 20, 30, 30])
    assert detection(response, label) == detection(response, json.dumps(label)) == pytest.approx(score)


def test_an_image_may_hold_nothing():
    responses = ["[]", "```json\n[ ]\n```", "There are none.", said(BOX), "", "No idea"]
    assert [detection(response, []) for response in responses] == [1, 1, 1, 0, None, None]
    assert detection("[]", "[]", salience=True, progress=0.5) == 1


def test_a_label_that_is_changed_in_place_is_read_again():
    label = items(BOX)
    assert detection(said(BOX), label) == 1
    label[0]["label"] = "dog"
    assert detection(said(BOX), label) == 0


def test_true_boxes_without_a_class_take_any():
    assert detection(said(BOX), [BOX]) == detection("[[0, 0, 10, 10]]", [BOX]) == 1


def test_the_matching_is_the_best_of_all():
    rng = random.Random(0)
    for _ in range(30):
        truths, boxes = random_boxes(rng, 3), random_boxes(rng, 4)
        best = max(sum(map(box_iou, truths, order)) for order in permutations(boxes))
        assert detection(said(*boxes), items(*truths)) == pytest.approx(best / 4)


def test_v_triune_raises_its_threshold_in_training_only():
    near, steps = [0, 0, 10, 9], (0.05, 0.1, 0.2, None)
    assert [iou(str(near), BOX, schedule=True, progress=at) for at in steps] == pytest.approx([0.9, 0.9, 0, 0.9])
    assert [detection(said(near), items(BOX), schedule=True, progress=at) for at in steps] == pytest.approx(
        [0.9, 0.9, 0, 0.9]
    )
    assert [iou("[0, 0, 10, 9.6]", BOX, schedule=True, progress=at) for at in (0.25, 0.26)] == pytest.approx([0.96, 0])
    assert detection(said(near, [50, 50, 60, 60]), items(BOX), schedule=True, progress=0.05) == pytest.approx(0.54)
    assert detection(said(BOX), items(BOX, BOX), schedule=True, progress=1) == pytest.approx(0.3)
    assert iou(str(near), BOX, progress=1) == pytest.approx(0.9)


def test_grip_weighs_true_boxes_by_salience():
    label = [{"label": "cat", "box": BOX, "salience": 3}, {"label": "cat", "box": [20, 0, 30, 10], "salience": 1}]
    boxes = [[0, 0, 10, 8], [20, 0, 30, 2]]
    assert detection(said(*boxes), label, salience=True, progress=0) == pytest.approx(0.65)
    assert detection(said(*boxes * 2), label, salience=True, progress=0) == pytest.approx(0.325)
    assert detection(said(*boxes), label, salience=True) == pytest.approx(0.5)
    assert detection(said(BOX), [{**label[0], "salience": 0}], salience=True, progress=0) == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"salience": True}, "in every item"),
        ({"salience": True, "schedule": True}, "one"),
        ({"schedule": "no"}, "true"),
    ],
)
def test_unusable_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        detection("", items(BOX), **options)


@pytest.mark.parametrize(
    ("response", "score"),
    [
        *[
            (text, 1)
            for text in ["[5, 5]", "(0, 10)", "<point>10 0</point>", "[2, 2, 8, 8]", "[5, 5] in [0, 0, 99, 99]"]
        ],
        *[(text, 0) for text in ["[10.01, 5]", "[-1, 5]", "[0, 0, 100, 100]"]],
        *[(text, None) for text in ["", "5", "[5, 5] or [50, 50]", "[[5, 5], [6, 6]]", "[NaN, 5]"]],
    ],
)
def test_point(response, score):
    assert point(response, BOX) == score


@pytest.mark.parametrize(
    ("response", "total", "plain"),
    [
        ("[[5, 5]]", 2, 1),
        ("[[50, 20], [5, 5], [20, 70]]", 1.4082, 0),
        ("(50,20),(5,5),(20,70)", 1.4082, 0),
        ("[[50, 20], [30, 30], [20, 70]]", 0.6667, 0),
        ("[[50, 20]]", 0, 0),
        ("no idea", -1, None),
        ("[[5, 5], [90, 1], [20, 20], [30, 30]]", -1, 1),
        ("[[5, 5], [5, 5], [90, 1]]", -1, 1),
        (Frame(3, 7).to_pixels("[[1, 1], [101, 201], [202, 403]]"), -1, 1),
        (str([[n, n * n] for n in range(21)]), -1, 1),
    ],
)
def test_several_guesses_get_infigui_totals_in_training(response, total, plain):
    assert point(response, BOX, several=True, progress=0) == pytest.approx(total, abs=1e-4)
    assert point(response, BOX, several=True) == plain


ON_PAGE_2 = {"page": 2, "box": [10, 20, 50, 60]}


@pytest.mark.parametrize("name", ["iou", "point", "detection"])
@pytest.mark.parametrize(
    ("response", "score"),
    [
        ("Page 2: [10, 20, 50, 60]", 1),
        ('{"box": [10, 20, 50, 60], "page": 2}', 1),
        ("It is at [10, 20, 50, 60] on page 2.", 1),
        ("<think>Page 1 has none.</think><answer>**Page 2**: [10, 20, 50, 60]</answer>", 1),
        ("Page 1: [10, 20, 50, 60]", 0),
        ('{"page": 1, "box": [10, 20, 50, 60]}', 0),
        ("<think>It is on page 2.</think><answer>[10, 20, 50, 60]</answer>", 0),
    ],
)
def test_a_box_counts_only_on_the_labels_page(name, response, score):
    assert VERIFIERS[name].score(response, ON_PAGE_2) == score
    assert VERIFIERS[name].score(response, ON_PAGE_2["box"]) == 1


@pytest.mark.parametrize(("name", "most"), [("iou", 0), ("point", 0), ("detection", 0.5)])
def test_naming_every_page_is_a_hedge(name, most):
    response = "Page 1: [10, 20, 50, 60], page 2: [10, 20, 50, 60]"
    assert (VERIFIERS[name].score(response, ON_PAGE_2) or 0) == most


@pytest.mark.parametrize("name", ["iou", "point", "detection"])
def test_demonstrations_and_constant_guesses_name_the_page(name):
    verifier = VERIFIERS[name]
    for syntax in SYNTAXES:
        assert verifier.score(write_shapes(verifier.write(ON_PAGE_2), syntax), ON_PAGE_2) == 1
    guesses = verifier.guesses([{"page": 1, "box": [0, 0, 5, 5]}, ON_PAGE_2, ON_PAGE_2])
    assert max(verifier.score(guess, ON_PAGE_2) for guess in guesses) == 1
