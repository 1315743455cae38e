import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mmrl.errors import InvalidAction
from mmrl.syntax.calls import read_call
from mmrl.syntax.commands import SCREEN_ACTIONS, Screen, read_command
from mmrl.syntax.thoughts import ends_in_thought, outside_thought, split_thought
from mmrl.types import Tool

ZOOM = Tool("zoom", "", {"type": "object", "properties": {"size": {"type": "integer"}}}, (), "", 1.0)
PIECES = st.lists(st.sampled_from(["<think>", "</think>", "a", " ", "\n", "'", '"', "=", ")", "\\"])).map("".join)


@pytest.mark.parametrize(
    ("text", "thought", "said"),
    [
        ("red", None, "red"),
        (" <THINK>blue?</THINK>red", "blue?", "red"),
        ("blue?</think>red", "blue?", "red"),
        ("<think>It is red", "It is red", ""),
        ("<think>a<think>b</think>red", "a<think>b", "red"),
        ("red<think>or blue</think>", None, "red"),
        ("<answer>red</answer><think>But wait", None, ""),
        ("<think>a</think>red<think>But wait", "a", ""),
        ("<think>f(x='a</think>b')", "f(x='a", "b')"),
        ("<thinking>a</think>b</thinking>red", "<thinking>a", "red"),
        ("<reasoning>It is red", None, ""),
        ("type(content='<think>')", None, "type(content='<think>')"),
        ('<think>a</think>{"text": "</think>"}', "a", '{"text": "</think>"}'),
    ],
)
def test_thought_is_told_from_what_is_said(text, thought, said):
    assert (split_thought(text)[0], outside_thought(text).strip()) == (thought, said)


@settings(derandomize=True, max_examples=200)
@given(PIECES)
def test_nothing_in_a_thought_is_said(text):
    thought = "<think>secret" + text.replace("</think>", "")
    assert ends_in_thought(thought)
    assert outside_thought(thought) == ""
    assert outside_thought(f"{thought}</think>red").strip() == "red"
    assert "secret" not in outside_thought(f"{thought}</think>{text}")


@pytest.mark.parametrize("form", ["<think>I could\n{} but", "{} is wrong</think>No.", "{}\n<think>But wait"])
def test_a_thought_takes_no_action_and_calls_no_tool(form):
    with pytest.raises(InvalidAction, match="No action"):
        read_command(form.format("click(point=[9,9])"), SCREEN_ACTIONS, Screen((99, 99)))
    for call in ("zoom(2)", '<tool_call>{"name": "zoom", "arguments": {"size": 2}}</tool_call>'):
        assert read_call(call, [ZOOM])
        assert read_call(form.format(call), [ZOOM]) is None
