import contextlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mmrl.config.tasks import ToolsConfig
from mmrl.envs.tools.definition import load_tools
from mmrl.errors import InvalidAction
from mmrl.syntax.calls import read_call, write_plain, write_tagged
from mmrl.types import Command

TOOLS = list(load_tools(ToolsConfig(use=["zoom", "frames", "calculator"])))
ZOOM = Command("zoom", {"box": [1, 2, 3, 4]})
quick = settings(max_examples=200, derandomize=True, deadline=None, database=None)


@pytest.mark.parametrize(
    "text",
    [
        '<tool_call>\n{"name": "zoom", "arguments": {"box": [1, 2, 3, 4]}}\n</tool_call>',
        '<tool_call>{"name": "zoom", "parameters": {"box": [1, 2, 3, 4]}}',
        '<tool_call>{"name": "zoom", "arguments": "{\\"box\\": [1, 2, 3, 4]}"}</tool_call> Now I wait.',
        "<tool_call>\n<function=zoom>\n<parameter=box>\n[1, 2, 3, 4]\n</parameter>\n</function>\n</tool_call>",
        "zoom([1, 2, 3, 4])",
        "zoom(1, 2, 3, 4).\nThen I answer (maybe).",
        "`zoom(box=[1,2,3,4])`",
    ],
)
def test_every_spelling_is_read(text):
    assert read_call(text, TOOLS) == ZOOM


def test_text_may_go_without_its_quotes():
    assert read_call("calculator(2^(3 + 1))", TOOLS) == Command("calculator", {"expression": "2^(3 + 1)"})


def test_reasoning_is_kept_and_is_not_searched_for_calls():
    thought = "<think>\nzoom([9, 9, 9, 9]) would miss.</think>\nCloser:"
    assert read_call(f"{thought}\nzoom([1, 2, 3, 4])", TOOLS) == Command("zoom", ZOOM.arguments, thought=thought)


@pytest.mark.parametrize("answer", ["7", "I could zoom(in), but it is 7.", "f(3)", "<think>\nzoom(1)</think>7", ""])
def test_an_answer_is_no_call(answer):
    assert read_call(answer, TOOLS) is None


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("<tool_call>{name: zoom}</tool_call>", "cannot be read"),
        ("<tool_call>[1]</tool_call>", "A call is"),
        ('<tool_call>{"name": "zom", "arguments": {}}</tool_call>', "Did you mean zoom"),
        ('<tool_call>{"name": "zoom", "arguments": [1]}</tool_call>', "must be named"),
        ('<tool_call>{"name": "zoom", "arguments": {"box": [1, 2, 3, NaN]}}</tool_call>', "cannot be read"),
        ("zoom([1, 2, 3])", "four numbers"),
        ("zoom([1, 2, 3, 1e300])", "four numbers"),
        ("zoom([1, 2, 3, 4]", "cannot be read"),
        ("zoom([1, 2, 3, 4], 5)", "Too many"),
        ("zoom([1, 2, 3, 4])\nzoom([1, 2, 3, 4])", "one call at a time"),
        ("frames(print('run'))", "cannot be read"),
        ("calculator(" + "[" * 5000 + ")", "cannot be read"),
        ("calculator('" + "1" * 30_000 + "')", "up to 20000"),
    ],
)
def test_a_malformed_call_says_how_to_mend_it(text, reason, capsys):
    with pytest.raises(InvalidAction, match=reason):
        read_call(text, TOOLS)
    assert not capsys.readouterr().out


@quick
@given(st.text(max_size=30))
def test_what_is_written_is_read_back(expression):
    call = Command("calculator", {"expression": expression})
    assert read_call(write_tagged(call), TOOLS) == read_call(write_plain(call, TOOLS[2]), TOOLS) == call


PIECES = "<tool_call> </tool_call> <function=zoom> <parameter=box> </parameter> zoom( frames( ) [ ] { } , : = * 1"
PIECES = [*PIECES.split(), '"name"', '"zoom"', '"arguments"', "box", "\n", "\0", "\\", "'", "\ud800", "1e999", "b''"]


@quick
@given(st.lists(st.sampled_from(PIECES), max_size=14).map("".join))
def test_any_text_is_an_answer_a_call_or_an_invalid_call(text):
    with contextlib.suppress(InvalidAction):
        assert isinstance(read_call(text, TOOLS), Command | None)


@pytest.mark.parametrize(
    "form", ['calculator("""{}""")', '<tool_call>{{"name": "calculator", "arguments": {{"expression": "{}"}}}}']
)
def test_a_text_argument_may_be_a_long_program(form):
    code = "print(abs(-1), 'a')\n" * 60
    assert read_call(form.format(code), TOOLS)["expression"] == code
