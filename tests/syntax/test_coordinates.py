import json
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mmrl.errors import InputError
from mmrl.rewards.parsing.commitment import answer_span
from mmrl.syntax.coordinates import SYNTAXES, Frame, find_shapes, write_shapes

seeded = settings(derandomize=True, database=None, deadline=None)

BOX, POINT = (10, 20, 30, 40), (10, 20)
BOXES = [
    "[10, 20, 30, 40]",
    "10, 20, 30, 40",
    "It is at 10 20 30 40.",
    "10;20;30;40",
    "(10px, 20px, 30px, 40px)",
    '["10", "20", "30", "40"]',
    "[**10**, **20**, **30**, **40**]",
    "[\n  10,\n  20,\n  30,\n  40\n]",
    "<|box_start|>(10,20),(30,40)<|box_end|>",
    "cat(10,20),(30,40)",
    '```json\n[{"bbox_2d": [10, 20, 30, 40], "label": "route 66, 2 lanes"}]\n```',
    "<ref>3 4 cats</ref><box>[[10, 20, 30, 40]]</box>",
    "x1=10, y1=20, x2=30, y2=40",
    "x1:10 y1:20 x2:30 y2:40",
    '{"ymin": 20, "xmin": 10, "y_max": 40, "x_max": 30}',
    '{"x": 10, "y": 20, "width": 20, "height": 20}',
]
POINTS = [
    "10 20",
    "(10, 20)",
    "click(start_box='(10,20)')",
    "click(point='<point>10 20</point>')",
    '[{"point_2d": [10, 20], "label": "OK"}]',
    '{"y": 20, "x": 10}',
    '<point x="10" y="20">',
    "X = 10 and Y = 20",
]


def values(text):
    return [shape.values for shape in find_shapes(text)]


@pytest.mark.parametrize(("text", "shape"), [*((text, BOX) for text in BOXES), *((text, POINT) for text in POINTS)])
def test_each_syntax_is_found_and_rescaled_by_axis(text, shape):
    assert values(text) == [shape]
    scaled = Frame(2, 3).to_model(text)
    assert values(scaled) == [(20, 60, 60, 120)[: len(shape)]]
    assert Frame(2, 3).to_pixels(scaled) == text


@pytest.mark.parametrize(
    "text",
    [
        *["", "7", "1, 2, 3", "1, 2, 3, 4, 5", "[x1, y1, x2, y2]", "2024-01-05 10:30", "10%, 20%", "1.2.3 4"],
        *["[NaN, 1, 2, 3]", "[0, 0, 1e999, 5]", f"[0, 0, {'9' * 5000}, 5]", "width=3, height=4", "10\n\n20"],
    ],
    ids=lambda text: text[:20],
)
def test_other_numbers_are_left_alone(text):
    assert find_shapes(text) == []
    assert Frame(2, 3).to_pixels(text) == text


@pytest.mark.parametrize(
    ("text", "labels"),
    [
        ('[{"box": [1, 2, 3, 4], "label": "cat"}, {"Label": "dog", "bbox": [1, 2, 3, 4]}]', ["cat", "dog"]),
        ('[{"box": {"x1": 1, "y1": 2, "x2": 3, "y2": 4}, "class": 7}]', ["7"]),
        ("[{'name': 'cat', 'box': [1, 2, 3, 4]}]", ["cat"]),
        (r'{"label": "caf\u00e9 \"A\"", "box": [1, 2, 3, 4]}', ['café "A"']),
        ('[{"box": [1, 2, 3, 4]}, {"bbox_2d": [1, 2, 3, 4]}]', [None, None]),
        ('[{"label": "cat", "box": [1, 2, 3, 4]}, {"box": [1, 2, 3, 4]}]', ["cat", None]),
        ('{"cat": [[1, 2, 3, 4], [5, 6, 7, 8]], "dog": [[1, 2, 3, 4]]}', ["cat", "cat", "dog"]),
        ("red cat(1,2),(3,4)(5,6),(7,8)dog(1,2),(3,4)", ["red cat", "red cat", "dog"]),
        ("cat[[1, 2, 3, 4], [5, 6, 7, 8]]\ndog[[1, 2, 3, 4]]", ["cat", "cat", "dog"]),
        ("Found:\n1. **cat**: [1, 2, 3, 4]\n- dog: 5, 6, 7, 8 and bus (1, 2, 3, 4)", ["cat", "dog", "bus"]),
    ],
)
def test_labels_are_found(text, labels):
    assert [shape.label for shape in find_shapes(text)] == labels


def test_a_shape_knows_its_place():
    text = "From (1, 2) to (-3.5, 4)."
    assert [text[shape.start : shape.end] for shape in find_shapes(text)] == ["1, 2", "-3.5, 4"]


@pytest.mark.parametrize(
    ("width", "height", "said"), [(1000, 1000, "[250, 250]"), (1932, 1092, "[483, 273]"), (1316, 728, "[329, 182]")]
)
def test_a_point_of_a_full_hd_image_in_each_frame(width, height, said):
    frame = Frame(width / 1920, height / 1080)
    assert frame.to_model("[480, 270]") == said
    assert frame.to_pixels(said) == "[480, 270]"


def test_numbers_are_rounded_and_nothing_else_changes():
    assert Frame(3, 3).to_pixels("Box 2 of 7:  [10,20], 0.9") == "Box 2 of 7:  [3.33,6.67], 0.9"
    assert Frame(1 / 640, 1 / 480, decimals=3).to_model("(100, 480)") == "(0.156, 1)"
    assert Frame().to_model("(-0.2, 1e2)") == "(0, 100)"


def test_in_a_prompt_only_tagged_shapes_change():
    prompt = "Of rows [1, 2], is <point>{}</point> in <box>[{}]</box>?"
    changed = Frame(2, 3).to_model(prompt.format("1 2", "1, 2, 3, 4"), tagged_only=True)
    assert changed == prompt.format("2 6", "2, 6, 6, 12")


def test_bad_settings_are_refused():
    with pytest.raises(ValueError, match="positive"):
        Frame(0, 1)
    with pytest.raises(InputError, match="Did you mean qwen2"):
        write_shapes("[1, 2]", "qwen")


def test_each_family_has_its_spelling():
    label = '[{"label": "cat", "box": [1, 2, 3, 4]}]'
    assert {syntax: write_shapes(label, syntax) for syntax in SYNTAXES} == {
        "gemma4": '[{"box_2d": [1, 2, 3, 4], "label": "cat"}]',
        "glm": '<|begin_of_box|>[{"bbox_2d": [1, 2, 3, 4], "label": "cat"}]<|end_of_box|>',
        "plain": label,
        "qwen2": "<|object_ref_start|>cat<|object_ref_end|><|box_start|>(1,2),(3,4)<|box_end|>",
        "qwen_json": '[{"bbox_2d": [1, 2, 3, 4], "label": "cat"}]',
        "internvl": "<ref>cat</ref><box>[[1, 2, 3, 4]]</box>",
    }
    assert {write_shapes("[]", syntax) for syntax in SYNTAXES} == {"[]"}


coordinate = st.integers(0, 4000)
box = st.lists(coordinate, min_size=4, max_size=4)
name = st.sampled_from(["cat", "traffic light", "猫", 'a "b"', "3 4", "<5 mm", "x=1, y=2", "box"])
labels = (
    box | st.lists(coordinate, min_size=2, max_size=2) | st.lists(st.fixed_dictionaries({"label": name, "box": box}))
)


@seeded
@given(labels, st.sampled_from(SYNTAXES), st.floats(0.1, 10), st.floats(0.1, 10))
def test_a_label_survives_the_way_to_the_model_and_back(label, syntax, scale_x, scale_y):
    frame = Frame(scale_x, scale_y)
    items = label if not label or isinstance(label[0], dict) else [{"label": None, "box": label}]
    shapes = find_shapes(frame.to_pixels(frame.to_model(write_shapes(json.dumps(label), syntax))))
    assert [shape.label for shape in shapes] == [item["label"] for item in items]
    for shape, item in zip(shapes, items, strict=True):
        for got, wanted, scale in zip(shape.values, item["box"], [scale_x, scale_y] * 2, strict=False):
            assert got == pytest.approx(wanted, abs=0.5 / scale + 0.006)


FRAGMENTS = [
    *["<think>", "</think>", "<answer>", "</answer>", r"\boxed{", "Answer: ", "reason:", '"label": ', "<ref>", "<box>"],
    *["10", "2.5", "10, 20", "(1,2),", "x=1", "y=2", "x=1,", ", ", "**", "\n\n", "cat", *"{}[]()\"',.- \n"],
]


@settings(seeded, max_examples=500)
@given(st.lists(st.sampled_from(FRAGMENTS), max_size=14).map("".join))
def test_every_shape_that_a_verifier_sees_has_been_rewritten(response):
    before = values(answer_span(response, verbatim=True) or "")
    after = values(answer_span(Frame(0.5, 0.5).to_pixels(response), verbatim=True) or "")
    assert not before or after == [tuple(2 * value for value in shape) for shape in before]


@pytest.mark.parametrize("fragment", [*FRAGMENTS, '"label": "', "1 ", "{1 2", '{"label": "a", 1 2', "x=1 y=2 "])
def test_long_texts_do_not_hang(fragment):
    start = time.process_time()
    Frame(2, 2).to_model(Frame(2, 2).to_pixels(fragment * (50_000 // len(fragment))), tagged_only=True)
    assert time.process_time() - start < 3


def test_each_shape_is_converted_by_the_frame_of_its_page():
    frame = Frame(2, 2, pages={1: Frame(2, 2), 2: Frame(10, 5)})
    pixels = 'page 1: <box>[1, 2, 3, 4]</box>, page 2: <box>[1, 2, 3, 4]</box>, {"point": [1, 2], "page": 1}'
    model = 'page 1: <box>[2, 4, 6, 8]</box>, page 2: <box>[10, 10, 30, 20]</box>, {"point": [2, 4], "page": 1}'
    assert (frame.to_model(pixels), frame.to_pixels(model)) == (model, pixels)
    assert frame.to_model(pixels, tagged_only=True) == model.replace("[2, 4], ", "[1, 2], ")
