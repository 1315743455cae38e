import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mmrl.errors import InvalidAction
from mmrl.modalities.image import load_image, png_bytes
from mmrl.modalities.screenshot import FORGOTTEN, windowed, with_marks
from mmrl.syntax.command_writing import describe_actions, write_command
from mmrl.syntax.commands import SCREEN_ACTIONS, Screen, read_command
from mmrl.syntax.coordinates import Frame
from mmrl.types import Command, Observation, Screenshot, Text
from tests.support.rows import picture

SCREEN = Screen((200, 100), Frame(5, 10))  # 0 to 1000
MARKED = Screen((200, 100), Frame(5, 10), [(0, 0, 100, 100), (10, 10, 30, 20)])
OWN = {**SCREEN_ACTIONS, "zoom": {"factor": "number", "how": "In|Out?"}}
CLICK = Command("click", {"point": (50, 75)})


@pytest.mark.parametrize(
    ("text", "command"),
    [
        ('{"action": "click", "point": [250, 750]}', CLICK),
        ('I will {maybe} click.\n```json\n{"action": "CLICK", "x": 250, "y": 750}\n```', CLICK),
        ('<tool_call>{"name": "computer_use", "arguments": {"action": "left_click", "coordinate": [250, 750]}}', CLICK),
        ("Thought: not wait() or click(start_box='(1,1)').\nAction: click(start_box='(250,750)')", CLICK),
        ("<think>wait()</think> click(start_box='<|box_start|>(250,750)<|box_end|>')", CLICK),
        ("click(point='<point>250 750</point>')", CLICK),
        ('click(start_box="[200, 700, 300, 800]")', CLICK),
        ("left_double(start_box='(1000,1000)')", Command("double_click", {"point": (199, 99)})),
        ("drag(start_box='(0,0)', end_box='(5,10)')", Command("drag", {"point": (0, 0), "to": (1, 1)})),
        (r"type(content='It\'s 250, 750 wait()\n')", Command("type", {"text": "It's 250, 750 wait()\n"})),
        ('{"action": "type", "text": 42}', Command("type", {"text": "42"})),
        ("hotkey(key='Control_L A')", Command("key", {"key": "ctrl+a"})),
        ('{"action": "key", "keys": ["Ctrl", "+"]}', Command("key", {"key": "ctrl++"})),
        ('{"action": "key", "key": "ArrowDown"}', Command("key", {"key": "down"})),
        ("scroll(direction='Down')", Command("scroll", {"direction": "down"})),
        ("finished()", Command("finish")),
        ("zoom(factor=1.5, how='out')", Command("zoom", {"factor": 1.5, "how": "Out"})),
    ],
)
def test_json_and_ui_tars_are_read(text, command):
    assert read_command(text, OWN, SCREEN) == command


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("", "No action"),
        ('{"action": "click", "point": [250, 7', "No action"),
        ("wait() wait()", "one action at a time"),
        ("__import__(name='os')", "no action __import__"),
        ('{"action": "click"}', "click needs point"),
        ("click(point='1001 5')", "outside the screen"),
        ('{"action": "click", "point": [NaN, 1e999]}', "must be a point"),
        ("click(mark=1)", "must be a point"),
        ("scroll(direction='in')", "one of: up, down"),
        ('{"action": "type", "text": ["a"]}', "must be text"),
        ("{" * 9_000, "No action"),
        ('{"a":' * 1_900, "No action"),
        ("x" * 10_001, "longer than"),
    ],
)
def test_what_cannot_be_done_is_explained(text, reason):
    with pytest.raises(InvalidAction, match=reason):
        read_command(text, OWN, SCREEN)


def test_a_mark_stands_for_the_middle_of_its_box():
    assert read_command("click(mark=2)", OWN, MARKED)["point"] == (20, 15)
    at = {"point": (12, 12)}
    commands = [Command("click", at), Command("click", at, (10, 10, 14, 14)), Command("drag", at | {"to": (28, 12)})]
    assert [write_command(command, OWN, "ui_tars", MARKED) for command in commands] == [
        "click(mark=2)",
        "click(start_box='(60,120)')",
        "drag(start_box='(60,120)', end_box='(140,120)')",
    ]
    with pytest.raises(InvalidAction, match="no mark 3"):
        read_command('{"action": "click", "mark": 3}', OWN, MARKED)


POINTS = st.tuples(st.integers(0, 199), st.integers(0, 99))
TEXTS = st.text() | st.lists(st.sampled_from(["</think>", "\nAction: ", "'", "\\", "n", "wait()", '"}'])).map("".join)
COMMANDS = st.one_of(
    st.builds(lambda a, b: Command("drag", {"point": a, "to": b}), POINTS, POINTS),
    st.builds(lambda text: Command("type", {"text": text}), TEXTS),
    st.builds(lambda key: Command("key", {"key": key}), st.sampled_from(["ctrl+a", "+", "ctrl++", "_", "pagedown"])),
)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(COMMANDS, st.sampled_from(["json", "ui_tars"]))
def test_what_is_written_is_read_back(command, syntax):
    assert read_command(write_command(command, OWN, syntax, SCREEN), OWN, SCREEN) == command


VALUES = st.recursive(
    st.none() | st.booleans() | st.floats() | st.integers() | st.text(max_size=5), st.lists, max_leaves=4
)
CALLS = st.fixed_dictionaries(
    {"action": st.sampled_from(list(OWN)) | VALUES},
    optional=dict.fromkeys(("point", "to", "text", "key", "direction", "mark", "factor", "arguments"), VALUES),
)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(CALLS.map(json.dumps) | st.text("click(='){}\"1,.- \\"))
def test_any_text_gives_a_command_on_the_screen_or_a_reason(text):
    try:
        x, y = read_command(text, OWN, MARKED).arguments.get("point", (0, 0))
    except InvalidAction as reason:
        x, y = 0, -(not str(reason))
    assert (0 <= x < 200, 0 <= y < 100) == (True, True)


@pytest.mark.parametrize("syntax", ["json", "ui_tars"])
@pytest.mark.parametrize("marks", [False, True])
def test_the_prompts_examples_are_valid_once_filled_in(syntax, marks):
    _, *lines, _ = describe_actions(OWN, syntax, "in pixels", marks).splitlines()
    filled = (line.replace("x,", "1,").replace("y]", "1]").replace("y)", "1)") for line in lines)
    filled = (line.replace("up|down|left|right", "up").replace("In|Out", "In") for line in filled)
    assert [read_command(line, OWN, MARKED).name for line in filled] == list(OWN)


def test_marks_are_drawn_on_a_copy():
    shot = Screenshot(png_bytes(picture()), ((10, 10, 50, 50),))
    (marked,) = with_marks(Observation((shot,))).images
    before, after = load_image(shot.source), load_image(marked.source)
    assert [before.getpixel(p) == after.getpixel(p) for p in ((50, 30), (12, 12), (40, 40), (5, 5))] == [0, 0, 1, 1]


@pytest.mark.parametrize(("history", "kept"), [(None, [0, 1, 2]), (5, [0, 1, 2]), (1, [1, 2]), (0, [2])])
def test_only_the_latest_screenshots_are_kept(history, kept):
    seen = [*(Observation((Screenshot(b""), Text(str(n)))) for n in range(3)), Observation((Text("Invalid."),))]
    shown = windowed(seen, history)
    assert [index for index, observation in enumerate(shown) if observation.images] == kept
    assert [observation.parts[-1] for observation in shown] == [observation.parts[-1] for observation in seen]
    assert sum(FORGOTTEN in observation.parts for observation in shown) == 3 - len(kept)
