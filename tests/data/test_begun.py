import pytest

from mmrl.config.data import SourceConfig
from mmrl.data.sources import load_source
from tests.support.rows import write_rows


def chat(reply):
    return [{"role": "user", "content": "Which colour?"}, {"role": "assistant", "content": reply}]


@pytest.mark.parametrize(
    ("row", "begun", "demonstration"),
    [
        ({"prompt": chat("Look. <think>"), "reward_model": {"ground_truth": "red"}}, "Look. <think>", None),
        ({"prompt": chat([{"type": "text", "text": "It is "}]), "answer": "red"}, "It is ", None),
        ({"prompt": chat('{"colour": "'), "answer": "red"}, '{"colour": "', None),
        ({"prompt": chat("It is"), "completion": chat("red")[1:]}, "It is", None),
        ({"messages": chat("<think>Is it red"), "answer": "red"}, "<think>Is it red", None),
        ({"messages": chat("A warm one."), "answer": "red"}, "", "A warm one."),
        ({"prompt": chat("It is red."), "answer": "red"}, "", "It is red."),
        ({"prompt": chat("<answer>crimson</answer>"), "answer": "red"}, "", "<answer>crimson</answer>"),
        ({"prompt": chat("red")}, "", None),
    ],
)
def test_a_begun_reply_is_told_from_a_demonstration(tmp_path, row, begun, demonstration):
    (task,) = load_source(SourceConfig(path=str(write_rows(tmp_path / "rows.jsonl", [row])))).tasks
    assert (task.prompt.text, task.answer) == ("Which colour?", "red")
    assert (task.reply_start, task.demonstration) == (begun, demonstration)
