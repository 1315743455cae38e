import datetime
import json
from decimal import Decimal

import numpy as np
import PIL.Image
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mmrl.config.data import SourceConfig
from mmrl.data.fingerprints import fingerprint
from mmrl.data.layouts import KNOWN_KEYS, LAYOUTS
from mmrl.data.sources import load_source
from mmrl.errors import InputError
from mmrl.modalities.image import image_size, load_image
from tests.support.loading import load, picture, problem_of, shown, task_of
from tests.support.shared import shared_data

A, B = picture(1, (200, 100)), picture(2)


def sample(name, **options):
    return load_source(SourceConfig(path=str(shared_data(f"layout_{name}")), **options))


def chat(*contents, first="user"):
    roles = [first, *(["user", "assistant"] if first == "system" else ["assistant", "user"]) * len(contents)]
    return [{"role": role, "content": content} for role, content in zip(roles, contents, strict=False)]


def sharegpt(question, reply):
    return [{"from": "human", "value": question}, {"from": "gpt", "value": reply}]


@pytest.mark.parametrize(
    ("name", "owner", "rows", "roles", "images", "answer"),
    [
        ("easyr1/number_game.jsonl", "EasyR1", 6, "u", 1, "1"),
        ("verl/deepeyes.parquet", "verl", 7, "su", 1, "Yes, the sink is on the right side of the microwave."),
        ("verl/gsm8k.parquet", "verl", 8, "su", 0, "160"),
        ("llama_factory/mllm_demo.json", "LLaMA-Factory", 4, "uau", 1, "因为他正在双膝跪地滑行庆祝。"),
        ("llama_factory/mllm_video_demo.json", "LLaMA-Factory", 2, "u", 0, "She is cooking."),
        ("ms_swift/alpaca.csv", "ms-swift", 3, "u", 0, "CCCCC"),
        ("ms_swift/chatml.jsonl", "ms-swift", 3, "uau", 0, "DDDDD"),
        ("ms_swift/sharegpt.jsonl", "ms-swift", 3, "uauau", 0, "FFFFF"),
        ("ms_swift/swift_multi.json", "ms-swift", 3, "uauau", 0, "FFFFF"),
    ],
)
def test_real_samples_load_as_they_are(name, owner, rows, roles, images, answer):
    loaded = sample(name)
    assert (loaded.problems, loaded.rows, len(loaded.tasks)) == ([], rows, rows)
    assert owner in loaded.notes[0]
    last = loaded.tasks[-1]
    assert ("".join(turn.role[0] for turn in last.turns), last.answer, last.row) == (roles, answer, rows)
    assert [load_image(image.source).mode for image in last.images] == ["RGB"] * images
    assert not any("<image>" in line for task in loaded.tasks for line in shown(task))


@pytest.mark.parametrize(
    ("name", "failing", "reason"),
    [
        ("ms_swift/multi_modal_1.jsonl", [1, 2], "data.allow_urls"),
        ("ms_swift/multi_modal_2.jsonl", [1, 2, 3], "data.allow_urls"),
        ("vlm_r1/gui_multi-image.jsonl", [1], "layout_vlm_r1/images."),
        ("vlm_r1/gui_multi-image_rows_only.jsonl", [1, 2, 3, 4, 5, 6], "not found"),
    ],
)
def test_real_samples_fail_for_their_true_reason(name, failing, reason):
    problems = sample(name).problems
    assert [problem.row for problem in problems] == failing
    assert all(reason in problem.message for problem in problems)


def test_real_samples_keep_their_particulars():
    (task,) = sample("vlm_r1/gui_multi-image.jsonl", media_dir=shared_data("layout_vlm_r1/images")).tasks
    assert (task.id, task.answer, shown(task)[0][:11]) == ("139", "Operation No Response", "user: ##You")
    assert shown(sample("ms_swift/alpaca.csv").tasks[0]) == ["system: 00000", "user: 11111\n22222"]
    assert shown(sample("llama_factory/mllm_demo.json").tasks[0])[::2] == [
        "user: #Who are they?",
        "user: What are they doing?#",
    ]
    task = sample("verl/deepeyes.parquet").tasks[0]
    assert (task.source, task.columns["extra_info"]["index"], task.columns["images"][0]["bytes"]) == (
        "vstar",
        "0",
        None,
    )


def test_a_trl_data_set_loads_from_parquet(tmp_path):
    import datasets

    blocks = [{"type": "text", "text": "Is "}, {"type": "image"}, {"type": "text", "text": " an <image>?"}]
    row = {"prompt": chat(blocks), "images": [PIL.Image.new("RGB", (6, 3))], "solution": "<answer> yes </answer>"}
    datasets.Dataset.from_list([row]).to_parquet(tmp_path / "trl.parquet")
    loaded = load_source(SourceConfig(path=str(tmp_path / "trl.parquet")))
    (task,) = loaded.tasks
    assert loaded.notes[0] == "trl.parquet: read in TRL's layout"
    assert (shown(task), task.answer, task.demonstration) == (["user: Is # an <image>?"], "yes", None)
    assert (image_size(task.images[0].source), task.columns["solution"]) == ((6, 3), row["solution"])


@pytest.mark.parametrize(
    ("row", "options", "expected"),
    [
        ({"prompt": "Q", "images": [A, B]}, {}, ["user: ##Q"]),
        ({"prompt": "<image> or <image>?", "images": [A, B]}, {}, ["user: # or #?"]),
        ({"prompt": chat("S", "Q", "R", "Q2", first="system"), "image": A}, {}, ["system: S", "user: #Q"]),
        ({"prompt": chat("Q <image>"), "image": A}, {}, ["user: Q #"]),
        ({"prompt": chat("Q <image>"), "image": A}, {"layout": "trl"}, ["user: #Q <image>"]),
        ({"prompt": chat([{"type": "text", "text": "Q"}, {"type": "image", "image": A}])}, {}, ["user: Q#"]),
        ({"conversations": sharegpt("Q<image>", "R"), "image": [A, B]}, {}, ["user: ##Q"]),
        ({"messages": chat("Use <image>.", "Q<image>", first="system"), "image": A}, {}, ["system: Use <image>."]),
        ({"prompt": "What do <video>, <img> and <image> do?"}, {}, ["user: What do <video>, <img> and <image> do?"]),
        ({"query": "Is <img>x</img> valid?", "videos": []}, {}, ["user: Is <img>x</img> valid?"]),
        ({"prompt": "Q", "system": "Own"}, {"system_prompt": "S"}, ["system: Own", "user: Q"]),
        ({"prompt": "Q", "image": A}, {"system_prompt": "<image>"}, ["system: <image>", "user: #Q"]),
        ({"messages": json.dumps(chat("Q", "R"))}, {}, ["user: Q"]),
        ({"prompt": '[{"from": "Paris"}]'}, {}, ['user: [{"from": "Paris"}]']),
    ],
)
def test_images_and_turns_find_their_places(row, options, expected):
    assert shown(task_of(row, **options))[: len(expected)] == expected


def test_images_keep_their_order_across_blocks():
    blocks = [{"type": "image"}, {"type": "image", "image": B}, {"type": "text", "text": "Q"}]
    assert [image.source.read_bytes() for image in task_of({"prompt": chat(blocks), "images": [A]}).images] == [A, B]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"problem": "<image><image>Q", "images": [A]}, "2 <image> markers for 1 images"),
        ({"conversations": sharegpt("<image>Q", "R"), "images": [A, B]}, "1 <image> markers for 2 images"),
        ({"prompt": chat([{"type": "image"}]), "images": [A, B]}, "1 empty image blocks for the 2 images"),
        ({"prompt": chat([{"type": "image"}])}, "1 empty image blocks for the 0 images"),
        ({"prompt": "Q", "images": [A], "image": B}, "both `images` and `image`"),
        ({"prompt": "Q", "Audio": "a.wav"}, "`audio` cannot be read"),
        ({"prompt": chat([{"type": "audio_url", "audio_url": {"url": "a.wav"}}])}, "block of audio cannot be read"),
        ({"query": "<audio>a.wav</audio>Q"}, "the audio a.wav cannot be read"),
        ({"prompt": "Q", "Prompt ": "Q2"}, "differ only in case"),
        ({"prompt": " ", "note": 1}, "`prompt` is empty"),
        ({"prompt": "\ud83d"}, "surrogate"),
        ({"messages": chat("S", first="system")}, "no user turn"),
        ({"messages": [{"role": "usr", "content": "Q"}]}, "Did you mean user?"),
        ({"prompt": ["Q", "Q2"]}, "must be text or a list of content blocks"),
        ({"messages": ["Q"]}, "must have a `role`"),
        ({"query": "Q", "history": ["a", "b", "c"]}, "pairs"),
        ({"prompt": "Q", "answer": b"7"}, "the answer holds binary data"),
    ],
)
def test_a_bad_row_is_named_with_its_cause(row, message):
    assert message in problem_of(row)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "<image>\nWhat is this?"}, "kept as text"),
        ({"prompt": "Which? A cat", "Choices": ["cat", "dog"]}, "options in `choices`"),
        ({"prompt": "Which?", "A": "cat", "B": "dog"}, "options in `A`"),
        ({"prompt": "Q", "image": A, "image_2": B}, "never sees `image_2`"),
    ],
)
def test_a_doubtful_row_loads_with_a_warning(row, message):
    assert message in problem_of(row, "warning")


def test_options_that_are_shown_cause_no_warning():
    assert task_of({"prompt": "cat or dog?", "options": "cat|dog"})
    assert task_of({"prompt": "Which?", "options": ['"cat"', "dog"]}, prompt_template="{prompt} {options}")


WORKED = "<think>2 + 1</think> <answer> 3 </answer>"


@pytest.mark.parametrize(
    ("row", "answer", "demonstration"),
    [
        ({"messages": chat("Q", "3")}, "3", None),
        ({"messages": chat("Q", [{"type": "text", "text": "<answer>3</answer>"}])}, "3", None),
        ({"messages": chat("Q", WORKED)}, "3", WORKED),
        ({"messages": chat("Q", "So \\boxed{3}.")}, "3", "So \\boxed{3}."),
        ({"messages": chat("Q", "It is three."), "solution": "3"}, "3", "It is three."),
        ({"prompt": chat("Q"), "completion": chat("3", first="assistant")}, "3", None),
        ({"prompt": "Q", "solution": WORKED}, "3", WORKED),
        ({"prompt": "Q", "answer": "The answer is blowing", "demonstration": "D"}, "The answer is blowing", "D"),
        ({"question": "Q", "answer": "3", "text": "A passage"}, "3", None),
        ({"question": "Q", "text": "3"}, "3", None),
        ({"conversations": sharegpt("Q", [1, 2, 3, 4]), "image": A}, [1, 2, 3, 4], None),
        ({"conversations": sharegpt("Q", 0), "image": A}, 0, None),
        ({"conversations": sharegpt("Q", [{"text": "a", "box": [1]}])}, [{"text": "a", "box": [1]}], None),
        ({"prompt": "Q", "answer": False}, False, None),
        ({"prompt": "Q", "answer": np.array([[1, 2, 3, 4]])}, [[1, 2, 3, 4]], None),
        ({"prompt": "Q", "answer": [datetime.date(2026, 1, 2), Decimal("1.50")]}, ["2026-01-02", "1.50"], None),
        ({"prompt": "Q", "answer": ""}, None, None),
    ],
)
def test_the_answer_and_the_demonstration(row, answer, demonstration):
    task = task_of(row)
    assert (json.loads(json.dumps(task.answer)), task.demonstration) == (answer, demonstration)


@pytest.mark.parametrize(
    ("row", "options", "verifier", "spatial"),
    [
        ({"answer": "7"}, {}, "number", False),
        ({"answer": "7"}, {"verifier": "anls"}, "anls", False),
        ({"answer": "7", "verifier": " Unheard "}, {"verifier": "anls"}, "unheard", False),
        ({"answer": "7", "accu_reward_method": "mcq"}, {}, "choice", False),
        ({"answer": "7", "accu_reward_method": "default"}, {}, "number", False),
        ({"answer": [1, 2, 3, 4], "image": A, "verifier": "iou"}, {}, "iou", True),
        ({"answer": [1, 2, 3, 4], "verifier": "iou"}, {}, "iou", False),
        ({"answer": [1, 2, 3, 4], "image": A, "verifier": "iou"}, {"spatial": False}, "iou", False),
        ({"image": A}, {"spatial": True, "verifier": "iou"}, None, True),
    ],
)
def test_the_verifier_and_whether_it_is_spatial(row, options, verifier, spatial):
    task = task_of({"prompt": "Q", **row}, **options)
    assert (task.verifier, task.spatial) == (verifier, spatial)


def test_keys_in_any_case_give_the_same_task():
    clean = {"prompt": chat("Q"), "images": [A], "reward_model": {"ground_truth": "3"}, "data_source": "s", "Mine": 1}
    loud = {f" {key.upper()} " if key != "Mine" else key: value for key, value in clean.items()}
    assert task_of(loud).columns == task_of(clean).columns == {**clean, "images": [None]}
    assert fingerprint([task_of(loud)]) == fingerprint([task_of(clean)])


def test_mapped_columns_win_over_the_layout():
    row = {"prompt": "no", "answer": "no", "Ask": "Q", "meta": {"labels": ["3"], "photo": A}}
    task = task_of(row, columns={"prompt": "ask", "answer": "meta.labels.0", "images": "meta.photo"})
    assert (shown(task), task.answer) == (["user: #Q"], "3")


@pytest.mark.parametrize(("wrong", "nearest"), [("lable", "label"), ("meta.lable", "meta.label")])
def test_an_unknown_column_is_refused_with_the_nearest(wrong, nearest):
    with pytest.raises(InputError, match=f"data.columns.answer is `{wrong}`.* Did you mean {nearest}"):
        load({"prompt": "Q", "label": 1, "meta": {"label": 2}}, columns={"answer": wrong})


def test_a_mapped_column_may_be_absent_from_some_rows():
    tasks = load({"prompt": "Q", "answer": "no"}, {"prompt": "Q", "label": 1}, columns={"answer": "label"}).tasks
    assert [task.answer for task in tasks] == [None, 1]


def grounding(*contents, **objects):
    return {"messages": chat(*contents), "images": [A], "objects": objects}


def test_one_grounded_object_becomes_a_box():
    task = task_of(grounding("Find <ref-object>.", "<bbox>", ref=["cat"], bbox=[[0.1, 0.2, 0.5, 1]], bbox_type="norm1"))
    assert (shown(task), task.demonstration) == (["user: #Find cat."], "<box>[20, 20, 100, 100]</box>")
    assert (task.answer, task.verifier, task.spatial) == ([20, 20, 100, 100], "iou", True)


@pytest.mark.parametrize(
    ("contents", "refs", "names"),
    [
        (["Detect.", "<ref-object><bbox><bbox> and <ref-object><bbox>"], "ab", "aab"),
        (["Detect.", "<bbox> <ref-object>, <bbox> <ref-object>, <bbox> <ref-object>"], "abc", "abc"),
        (["Find <ref-object>.", "<bbox><bbox><bbox>"], "a", "aaa"),
        (["Find <ref-object>."], "a", "aaa"),
    ],
)
def test_several_grounded_objects_become_detections(contents, refs, names):
    boxes = [[index, 0, 9, 9] for index in range(3)]
    task = task_of(grounding(*contents, ref=list(refs), bbox=boxes))
    assert task.answer == [{"label": name, "box": box} for name, box in zip(names, boxes, strict=True)]
    assert task.verifier == "detection"


def test_a_point_in_the_question_becomes_markup():
    task = task_of(grounding("What is at <bbox>?", "<ref-object>", ref=["<bbox>"], bbox=[[3, 4.5]]))
    assert (shown(task), task.answer, task.spatial) == (["user: #What is at <point>[3, 4.5]</point>?"], "<bbox>", False)


@pytest.mark.parametrize(
    ("objects", "message"),
    [
        ({"bbox": []}, "1 <bbox> for 0"),
        ({"bbox": [[1, 2, 3]]}, "must list boxes"),
        ({"bbox": [[1, 2]], "image_id": [1]}, "later image"),
        ({"bbox": [[1, 2]], "bbox_type": "norm1000"}, "real or norm1"),
    ],
)
def test_bad_grounding_is_named(objects, message):
    assert message in problem_of(grounding("Q", "<bbox>", **objects))


def test_a_table_with_decimal_commas(tmp_path):
    cells = ["1,5", "1.234,50", '"[1,5; 2; 3; 4]"', "007", "NA", "10,20,30,40", "1,234"]
    (tmp_path / "rows.csv").write_text("prompt;solution\n" + "".join(f"Q;{cell}\n" for cell in cells))
    loaded = load_source(SourceConfig(path=str(tmp_path / "rows.csv")))
    answers = ["1.5", "1234.50", "[1.5, 2, 3, 4]", "007", "NA", "10,20,30,40", "1.234"]
    assert [task.answer for task in loaded.tasks] == [task.columns["solution"] for task in loaded.tasks] == answers
    assert [(p.level, p.row, "1,234 is read as 1.234" in p.message) for p in loaded.problems] == [("warning", 7, True)]


WORDS = ["user", "gpt", "system", "text", "image", "<image>", "<bbox>", "<ref-object>", "[]", "{}", "a|b", ";", "\0"]
INNER = ["role", "content", "from", "value", "type", "text", "image", "bbox", "ref", "human", "bytes", "ground_truth"]
VALUES = st.recursive(
    st.sampled_from([None, True, 0, 1.5, A, *WORDS, chat("Q", "<bbox>"), chat("<image>")])
    | st.text("[]{}'\"\\a,", max_size=6),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(INNER), inner, max_size=3),
    max_leaves=6,
)


@settings(derandomize=True, database=None, deadline=None, max_examples=150)
@given(
    st.dictionaries(st.sampled_from(["prompt", "messages", "query"]), VALUES, min_size=1, max_size=1),
    st.dictionaries(st.sampled_from([*sorted(KNOWN_KEYS), "options"]), VALUES, max_size=3),
    st.sampled_from(["auto", *LAYOUTS]),
)
def test_any_row_becomes_a_task_or_an_error(prompt, others, layout):
    loaded = load(prompt | others, layout=layout)
    assert len(loaded.tasks) + sum(problem.level == "error" for problem in loaded.problems) == loaded.rows == 1
    for task in loaded.tasks:
        json.dumps([task.answer, task.columns, shown(task)], ensure_ascii=False).encode()
