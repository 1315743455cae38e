"""Every dialect of actions on a screen: read, written, and described in the prompt."""

import json
import re
from dataclasses import replace
from typing import get_args

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mmrl.config.tasks import Syntax
from mmrl.errors import InvalidAction
from mmrl.syntax.command_writing import describe_actions, write_command
from mmrl.syntax.commands import (
    ALL_ACTIONS,
    CLICKS,
    DESKTOP_ACTIONS,
    DIRECTIONS,
    PHONE_ACTIONS,
    SCREEN_ACTIONS,
    Screen,
    read_command,
    scroll_direction,
)
from mmrl.syntax.coordinates import Frame
from mmrl.syntax.dialects import DIALECTS, FORMS
from mmrl.types import Command
from tests.support.rollouts import ROOT, live, roll_out, runner_for
from tests.support.rows import read_rows
from tests.support.shared import shared

SCREEN = Screen((200, 100), Frame(5, 10))  # 0 to 1000
POINTED = replace(SCREEN, pointer=(8, 9))
OWN = {**ALL_ACTIONS, "zoom": {"factor": "number", "how": "In|Out?"}}
AT = {"point": (50, 75)}


def qwen(action, **arguments):
    return (
        f"<tool_call>{json.dumps({'name': 'computer_use', 'arguments': {'action': action, **arguments}})}</tool_call>"
    )


def xml(action, **arguments):
    listed = "".join(f"<parameter={key}>\n{own}\n</parameter>" for key, own in {"action": action, **arguments}.items())
    return f"<tool_call><function=computer_use>{listed}</function></tool_call>"


def test_the_published_examples_are_read():
    cases = read_rows(shared("cases/gui_actions.jsonl"))
    assert len(cases) == 28
    for case in cases:
        size, unit = case["screen"], case["coordinates"]
        extent = {"pixels": size, "resized": case.get("resized")}.get(unit, [unit, unit])
        screen = Screen(size, Frame(extent[0] / size[0], extent[1] / size[1]), pointer=case.get("pointer"))
        command = read_command(case["response"], ALL_ACTIONS, screen)
        found = {"kind": command.name, **command.arguments}
        found |= {"direction": scroll_direction(command)} if command.name == "swipe" else {}
        assert found == {k: pytest.approx(v, abs=2) if isinstance(v, list) else v for k, v in case["action"].items()}


@pytest.mark.parametrize(
    ("text", "name", "arguments"),
    [
        ("pyautogui.click(0.25, .75)", "click", AT),
        ("import pyautogui\npyautogui.click((250, 750), duration=0.5)", "click", AT),
        ("pyautogui.click(1, 1)", "click", {"point": (0.2, 0.1)}),
        ("pyautogui.click(y=750, x=250, button='right')", "right_click", AT),
        ("pyautogui.click(250, 750, 2)", "double_click", AT),
        ('{"action": "click", "point": [250, 750], "button": "middle"}', "middle_click", AT),
        ("pyautogui.click()", "click", {"point": (8, 9)}),
        ("pyautogui.moveTo(0.25, 0.75); pyautogui.hscroll(3)", "scroll", {"direction": "right", **AT}),
        ("pyautogui.typewrite('''it's (so)\n\\u00e9''', 0.1)", "type", {"text": "it's (so)\né"}),
        ("pyautogui.hotkey(['Command', ' '])", "key", {"key": "meta+space"}),
        ("pyautogui.press(keys=['enter'])", "key", {"key": "enter"}),
        ("time.sleep(0.5)", "wait", {"seconds": 0.5}),
        ("computer.terminate(status='fail')", "finish", {"status": "failure"}),
        ("Action: call_user()", "finish", {"status": "failure"}),
        ("Action: press_back()", "button", {"button": "back"}),
        ("hover(point='<point>250 750</point>')", "move", AT),
        ("scroll(start_box='(250,750)', end_box='(0,0)')", "swipe", {**AT, "to": (0, 0)}),
        (qwen("left_click", text="Shift"), "click", {"point": (8, 9), "hold": "shift"}),
        (qwen("left_click_drag", coordinate=[250, 750], coordinate2=[0, 0]), "drag", {**AT, "to": (0, 0)}),
        (f"Action: no wait() but\n{qwen('key', text='KEYCODE_VOLUME_UP')}", "key", {"key": "volumeup"}),
        ('{"action": "double_click", "point": [250, 750], "text": "the icon"}', "double_click", AT),
        (xml("key", keys='["ctrl", "c"]'), "key", {"key": "ctrl+c"}),
        (xml("type", text="\n[1]\nAction: wait()\n"), "type", {"text": "\n[1]\nAction: wait()\n"}),
    ],
)
def test_what_each_dialect_leaves_implicit_is_read(text, name, arguments):
    assert read_command(text, OWN, POINTED) == Command(name, arguments)


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("pyautogui.click()", "needs point"),
        (qwen("left_click_drag", coordinate=[1, 1]), "drag needs point"),
        (qwen("scroll", pixels=0), "other than 0"),
        ("pyautogui.click(5, 5, button='right', clicks=2)", "Click once"),
        ("pyautogui.press(['down', 'down'])", "one key at a time"),
        ("pyautogui.press('down', presses=3)", "one key at a time"),
        ("for _ in range(3):\n    pyautogui.press('down')", "not run"),
        ("pyautogui.keyDown('shift'); pyautogui.click(5, 5)", "one action at a time"),
        ("pyautogui.moveTo(5, 5); pyautogui.write('a')", "one action at a time"),
        (qwen("wait") + qwen("wait"), "one action at a time"),
        ("pyautogui.drag(30, 0)", "no action pyautogui.drag"),
        ("pyautogui.click(1 + 1, width)", "plain numbers"),
        (f"pyautogui.click(0x{'f' * 5000}, 1)", "plain numbers"),
    ],
)
def test_nothing_that_was_said_is_dropped(text, reason):
    with pytest.raises(InvalidAction, match=reason):
        read_command(text, OWN, SCREEN)


def test_code_is_never_run(tmp_path):
    with pytest.raises(InvalidAction, match="cannot be read"):
        read_command(f"pyautogui.write(open('{tmp_path}/ran', 'w').name)", OWN, SCREEN)
    assert not list(tmp_path.iterdir())


def test_an_environment_refuses_only_what_it_lacks():
    swipe = read_command("mobile.swipe([0.25, 0.75], [0.25, 0.1])", SCREEN_ACTIONS, SCREEN)
    assert swipe == Command("scroll", {"direction": "down", **AT})
    assert read_command(qwen("system_button", button="Enter"), SCREEN_ACTIONS, SCREEN)["key"] == "enter"
    assert read_command("drag(start_box='(0,0)', end_box='(250,750)')", PHONE_ACTIONS, SCREEN).name == "swipe"
    for direction in DIRECTIONS:
        for point in ("", ", point='0 0'", ", point='1000 1000'"):
            scroll = f"scroll(direction='{direction}'{point})"
            assert scroll_direction(read_command(scroll, PHONE_ACTIONS, SCREEN)) == direction
    with pytest.raises(InvalidAction, match="no action button"):
        read_command("press_home()", DESKTOP_ACTIONS, SCREEN)
    with pytest.raises(InvalidAction, match="No keys can be held"):
        read_command(qwen("left_click", coordinate=[1, 1], text="ctrl"), SCREEN_ACTIONS, SCREEN)


@pytest.mark.parametrize("syntax", DIALECTS)
def test_an_environments_own_action_keeps_its_name(syntax):
    own = {"swipe": {"way": "in|out"}, "answer": {"text": "text"}, "finish": {"text": "text?"}}
    own |= {"click": {"point": "point", "button": "a|b"}}
    commands = [Command("swipe", {"way": "in"}), Command("answer", {"text": "1"}), Command("finish", {"text": "2"})]
    for command in [*commands, Command("click", {**AT, "button": "b"})]:
        assert read_command(write_command(command, own, syntax, SCREEN), own, SCREEN) == command


DRAG, BACK = Command("drag", {**AT, "to": (1, 1)}), Command("button", {"button": "back"}, thought="Wrong page.")


@pytest.mark.parametrize(
    ("command", "syntax", "text"),
    [
        (DRAG, "pyautogui", "pyautogui.moveTo(x=250, y=750)\npyautogui.dragTo(x=5, y=10)"),
        (Command("key", {"key": "enter"}), "pyautogui", "pyautogui.press('enter')"),
        (Command("key", {"key": "ctrl+s"}), "pyautogui", "pyautogui.hotkey('ctrl', 's')"),
        (BACK, "ui_tars", "Thought: Wrong page.\nAction: press_back()"),
        (
            BACK,
            "ui_s1",
            '<think>\nWrong page.\n</think>\n<action>\n{"action": "system_button", "button": "Back"}\n</action>',
        ),
        (
            Command("scroll", {"direction": "down"}),
            "computer_use",
            '<tool_call>\n{"name": "computer_use", "arguments": {"action": "scroll", "pixels": -300}}\n</tool_call>',
        ),
        (
            Command("finish"),
            "mobile_use_xml",
            "<tool_call>\n<function=mobile_use>\n<parameter=action>\nterminate\n</parameter>\n"
            "<parameter=status>\nsuccess\n</parameter>\n</function>\n</tool_call>",
        ),
    ],
)
def test_commands_are_written_as_the_dialects_models_do(command, syntax, text):
    assert write_command(command, OWN, syntax, SCREEN) == text


POINTS = st.tuples(st.integers(0, 199), st.integers(0, 99))
PIECES = ["</think>", "\nAction: ", "'", '"', "\\", "n", ")", "wait()", '"}', "<tool_call>", "</parameter>", "\n", "{}"]
TEXTS = st.text() | st.lists(st.sampled_from(PIECES), max_size=5).map("".join)
KINDS = {"point": POINTS, "text": TEXTS, "number": st.integers(1, 9)}
KINDS["keys"] = st.sampled_from(["ctrl+a", "+", "ctrl++", "_", "pagedown", "volumeup", "'", "[", "ctrl+shift+t"])


def commands_of(name):
    def values(optional):
        kinds = {key: kind.removesuffix("?") for key, kind in OWN[name].items() if kind.endswith("?") == optional}
        return {key: KINDS[kind] if kind in KINDS else st.sampled_from(kind.split("|")) for key, kind in kinds.items()}

    arguments = st.fixed_dictionaries(values(False), optional=values(True))
    return st.builds(Command, st.just(name), arguments, thought=st.sampled_from(["", "Not wait() yet."]))


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.one_of([commands_of(name) for name in OWN]), st.booleans())
def test_what_is_written_in_any_dialect_is_read_back(command, marked):
    x, y = command.arguments.get("point", (0, 0))
    screen = replace(SCREEN, marks=[(x - 1, y - 1, x + 1, y + 1)] * marked)

    def essence(own):  # a dialect may have no word for these, or never leave them out
        return own.name, {key: value for key, value in own.arguments.items() if key not in ("seconds", "status")}

    for syntax in DIALECTS:
        if syntax.endswith("xml") and re.search("</think>|</parameter>", command.arguments.get("text", "")):
            with pytest.raises(InvalidAction, match="no way to hold"):
                write_command(command, OWN, syntax, screen)
        else:
            assert essence(read_command(write_command(command, OWN, syntax, screen), OWN, screen)) == essence(command)


EVERY_FORM = [form for dialects in FORMS.values() for forms in dialects.values() for form in forms]
VALUES = st.recursive(
    st.none() | st.booleans() | st.floats() | st.integers(-2, 1100) | st.text("a1+. ", max_size=3),
    st.lists,
    max_leaves=3,
)


@st.composite
def calls(draw):
    form = draw(st.sampled_from(EVERY_FORM))
    names = [*(name.strip("*") for name in form.parameters), "mark", "button", "hold"]
    named = draw(st.dictionaries(st.sampled_from(names), VALUES, max_size=3))
    listed = [*map(repr, draw(st.lists(VALUES, max_size=2))), *(f"{key}={value!r}" for key, value in named.items())]
    return draw(
        st.sampled_from([qwen(form.name, **named), xml(form.name, **named), f"{form.name}({', '.join(listed)})"])
    )


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.lists(calls(), min_size=1, max_size=2).map("\n".join), st.sampled_from([OWN, PHONE_ACTIONS, SCREEN_ACTIONS]))
def test_any_call_gives_one_of_the_environments_actions_or_a_reason(text, actions):
    try:
        command = read_command(text, actions, POINTED)
    except InvalidAction:
        return
    assert command.arguments.keys() <= actions[command.name].keys()
    assert all(0 <= x < 200 and 0 <= y < 100 for x, y in (command.arguments.get(k, (0, 0)) for k in ("point", "to")))


@pytest.mark.parametrize("marks", [False, True])
@pytest.mark.parametrize("syntax", ["json", "ui_tars", "ui_s1", "pyautogui"])
def test_the_prompt_has_a_valid_example_of_every_action(syntax, marks):
    lines = [line for line in describe_actions(OWN, syntax, "in pixels", marks).splitlines() if line[-1] in ")}>"]
    filled = (re.sub(r"\|\w+", "", re.sub(r"\b[xy]\b(?!=)", "1", line)) for line in lines)
    screen = replace(SCREEN, marks=[(0, 0, 9, 9)] * marks)
    assert list(dict.fromkeys(read_command(line, OWN, screen).name for line in filled)) == list(OWN)


def test_qwen_is_shown_a_function_with_its_own_actions():
    def schema(actions, syntax):
        return json.loads(describe_actions(actions, syntax, "in pixels", False).splitlines()[2])["function"]

    phone = schema(PHONE_ACTIONS, "mobile_use")["parameters"]["properties"]
    assert " ".join(sorted(phone["action"]["enum"])) == (
        "answer click key long_press open swipe system_button terminate type wait"
    )
    assert (phone["button"]["enum"], phone["time"]["type"]) == (["Back", "Home", "Menu", "Enter"], "number")
    desktop = schema(DESKTOP_ACTIONS, "computer_use_xml")
    assert desktop["name"] == "computer_use"
    assert {"left_click", "left_click_drag", "mouse_move", "hscroll", *CLICKS} - {"click"} <= set(
        desktop["parameters"]["properties"]["action"]["enum"]
    )


@pytest.mark.parametrize("syntax", get_args(Syntax))
def test_the_prompt_and_the_demonstrations_are_in_the_chosen_dialect(tiny, syntax):
    with runner_for(tiny("qwen3_vl"), f"{ROOT}/envs/lamps.py:Lamps", workers=0, syntax=syntax) as runner:
        task = live(seed=2, settings=runner.settings)
        (shown,) = runner.follow([task], [None])
        said = [runner.renderer.response(step.context, step.action.tokens) for step in shown.steps]
        ((repeated,),) = roll_out(runner, [task], say=lambda one: said[one.turn])
    assert (shown.ending, repeated.ending) == ("success", "success")
    word = {"json": '"point"', "ui_tars": "start_box", "ui_s1": "<action>"}.get(syntax, syntax.removesuffix("_xml"))
    assert word in said[-1]
    assert word in runner.renderer.decode(shown.steps[0].context.tokens)


def test_the_pointer_stays_where_the_last_action_left_it(tiny):
    said = [qwen("left_click", coordinate=[250, 250]), "?", qwen("left_click")]
    with runner_for(tiny("qwen3_vl"), f"{ROOT}/envs/lamps.py:Lamps", workers=0, max_steps=3) as runner:
        ((episode,),) = roll_out(runner, [live(seed=0)], say=lambda one: said[one.turn])
    assert episode.steps[2].action.command == Command("click", {"point": (32, 32)})
