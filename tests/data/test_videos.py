import base64
import json
import math
import shutil
from dataclasses import replace
from itertools import accumulate

import PIL.Image
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mmrl.config.data import SourceConfig
from mmrl.data.fingerprints import fingerprint, question_key
from mmrl.data.sources import load_source
from mmrl.data.units import overlapping
from mmrl.types import Text, Video
from tests.support.loading import held_out, load, picture, problem_of, task_of, write_rows
from tests.support.shared import shared_data

A, B = picture(1), picture(2)


def clip(number=0):
    """Only the start of an MP4 file, since loading decodes nothing."""
    return b"\0\0\0\x18ftypmp42" + number.to_bytes(40)


V, W = clip(1), clip(2)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "frames").mkdir()
    (tmp_path / "empty").mkdir()
    frames = {f"frames/f{number}.png": picture(number) for number in (1, 2, 10)}
    others = {"frames/notes.txt": b"", "frames/._f1.png": b"", "a.gif": b"GIF89a", "a.wav": b""}
    for name, data in {"a.mp4": V, "b.mp4": W, **frames, **others}.items():
        (tmp_path / name).write_bytes(data)
    return tmp_path


def user(content):
    return [{"role": "user", "content": content}]


def sharegpt(question):
    return [{"from": "human", "value": question}, {"from": "gpt", "value": "R"}]


def laid_out(task):
    """The turns, with # for an image and @ for a video."""
    return "|".join(
        "".join(part.text if isinstance(part, Text) else "@" if isinstance(part, Video) else "#" for part in turn.parts)
        for turn in task.turns
    )


def video_of(value, folder=None, **columns):
    (video,) = task_of({"prompt": "Q", "videos": value, **columns}, media_dir=folder).videos
    return video


def from_file(path, **options):
    loaded = load_source(SourceConfig(path=str(path), **options))
    assert not loaded.problems
    return loaded.tasks


def test_the_real_samples_load():
    tasks = from_file(shared_data("gmdcsa24/train.jsonl"))
    assert (len(tasks), len({task.videos[0].source for task in tasks})) == (35, 14)
    train, held = held_out(tasks, 0.2)
    assert {task.videos[0].source for task in train}.isdisjoint(task.videos[0].source for task in held)
    tasks = from_file(shared_data("layout_llama_factory/mllm_video_demo.json"))
    assert (laid_out(tasks[1]), tasks[1].videos[0].source.name) == ("@What is she doing?", "2.avi")


def test_every_spelling_gives_the_same_file(folder):
    text = base64.b64encode(V).decode()
    spellings = [
        *("a.mp4", [" a.mp4 "], folder / "a.mp4", (folder / "a.mp4").as_uri(), "['a.mp4']", '{"video": "a.mp4"}'),
        *(V, [V], text, f"data:video/mp4;base64,{text}"),
        *({"bytes": V, "path": "gone.mp4"}, {"bytes": None, "path": "a.mp4"}, {"Video": "a.mp4", "frames": 300}),
        {"type": "video", "video": "a.mp4", "frames": [], "times": [], "span": None, "fps": None},
    ]
    for spelling in spellings:
        video = video_of(spelling, folder)
        assert (video.source.read_bytes(), video.span, video.times, video.frames) == (V, None, (), None), spelling


def test_every_spelling_gives_the_same_frames(folder):
    names = [f"frames/f{number}.png" for number in (1, 2, 10)]
    data = [picture(number) for number in (1, 2, 10)]
    spellings = [
        *(names, [names], json.dumps([names]), "; ".join(names), "frames", ["frames\\"], {"path": "frames"}),
        *(data, [data], [{"bytes": frame, "path": None} for frame in data], [{"image": name} for name in names]),
        *({"frames": names}, [{"video": data}]),
    ]
    for spelling in spellings:
        assert [frame.source.read_bytes() for frame in video_of(spelling, folder).source] == data, spelling
    assert len(video_of([PIL.Image.new("RGB", (4, 4))] * 2).source) == 2


def test_a_list_of_files_is_several_videos(folder):
    videos = task_of({"prompt": "Q", "videos": "a.mp4|a.gif|frames"}, media_dir=folder).videos
    assert [videos[0].source.name, videos[1].source.name, len(videos[2].source)] == ["a.mp4", "a.gif", 3]


@pytest.mark.parametrize(
    ("row", "options", "expected"),
    [
        ({"prompt": "Q", "video": V, "image": A}, {}, "#@Q"),
        ({"prompt": "<video>, <image>, <video>?", "videos": [V, W], "image": A}, {}, "@, #, @?"),
        ({"problem": "Q<image>", "videos": [V], "images": [A]}, {}, "@Q#"),
        ({"prompt": user("Q<video>"), "videos": [V], "images": None, "reward_model": {}}, {}, "Q@"),
        ({"prompt": user("Q<video>"), "videos": [V]}, {}, "Q@"),
        ({"prompt": user("Q<video>"), "videos": [V]}, {"layout": "trl"}, "@Q<video>"),
        ({"prompt": user([{"text": "Q"}, {"type": "video"}, {"type": "image"}]), "video": V, "image": A}, {}, "Q@#"),
        ({"prompt": user([{"text": "Q"}, {"type": "video_url", "video_url": {"url": V}}])}, {}, "Q@"),
        ({"prompt": user([{"type": "text", "text": "Q"}, {"video": [A, B], "fps": 2}])}, {}, "Q@"),
        ({"conversations": sharegpt("Q<video>"), "video": V}, {}, "Q@"),
        ({"conversations": sharegpt("Q<video>"), "video": V}, {"layout": "vlm_r1"}, "@Q"),
        ({"conversations": sharegpt("<image>\nQ"), "video": V}, {}, "@\nQ"),
        ({"query": "Q<video>a.mp4</video><img>frames/f1.png</img>"}, {}, "Q@#"),
        ({"query": "And <video>?", "history": [["<video>Q", "R"]], "videos": [V, W]}, {}, "@Q|R|And @?"),
        ({"prompt": "Q", "video": V}, {"prompt_template": "{prompt} in <video>"}, "Q in @"),
        ({"prompt": "Q", "video": V}, {"system_prompt": "<video>"}, "<video>|@Q"),
        ({"prompt": "Q", "clip": V, "video": "an id"}, {"columns": {"videos": "clip"}}, "@Q"),
        ({"prompt": "<video>", "video": V}, {}, "@"),
        ({"prompt": "Is <video> HTML?", "image": A}, {}, "#Is <video> HTML?"),
        ({"query": "Is <video>Sorry</video> in <video>?", "video": V}, {}, "Is <video>Sorry</video> in @?"),
        ({"query": '<video>\n<source src="a.mp4">\n</video>'}, {}, '<video>\n<source src="a.mp4">\n</video>'),
    ],
)
def test_videos_find_their_places(folder, row, options, expected):
    assert laid_out(task_of(row, media_dir=folder, **options)) == expected


@pytest.mark.parametrize(
    ("entry", "span", "times", "frames"),
    [
        ({"video": V, "start": 1, "end": "2.5"}, (1, 2.5), (), None),
        ({"video": V, "video_start": "1:15.5"}, (75.5, math.inf), (), None),
        ({"video": V, "end": "1:00:01", "nframes": 4.0}, (0, 3601), (), 4),
        ({"video": V, "span": [0, 2]}, (0, 2), (), None),
        ({"video": V, "span": [1, None]}, (1, math.inf), (), None),
        ({"video": V, "start": 0}, None, (), None),
        ({"frames": [A, B], "times": [0, 0.25]}, None, (0, 0.25), None),
        ({"frames": [A, B, A], "fps": 2, "start": 0.5}, (0.5, math.inf), (0, 0.5, 1), None),
    ],
)
def test_a_video_may_say_what_to_show(entry, span, times, frames):
    video = video_of(entry)
    assert (video.span, video.times, video.frames) == (span, times, frames)


def test_an_empty_blocks_settings_apply_to_the_columns_video():
    blocks = [{"type": "video", "end": 2}, {"type": "video", "video": W}]
    videos = task_of({"prompt": user(blocks), "videos": [V]}).videos
    assert [(video.source.read_bytes(), video.span) for video in videos] == [(V, (0, 2)), (W, None)]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"video": "c.mp4"}, "c.mp4 not found"),
        ({"video": "http://127.0.0.1/a.mp4"}, "data.allow_urls"),
        ({"video": 7}, "a video must be a path"),
        ({"video": "empty"}, "holds no images"),
        ({"video": "a.wav"}, "is audio"),
        ({"videos": [[]]}, "list of frames is empty"),
        ({"video": {"video": [V, A]}}, "among single frames"),
        ({"videos": [V], "video": W}, "both `videos` and `video`"),
        ({"videos": [["a.mp4"]]}, "List it under `videos`"),
        ({"clip": V}, "data.columns.videos=clip"),
        ({"video": {"name": "a.mp4"}}, "no value under any of"),
        ({"video": {"video": [V, W]}}, "holds 2 videos"),
        ({"video": {"video": V, "start": 2, "end": 2}}, "starts at 2 s and ends at 2 s"),
        ({"video": {"video": V, "start": -1}}, "`start` holds -1"),
        ({"video": {"video": V, "end": "inf"}}, "`end` holds 'inf'"),
        ({"video": {"video": V, "end": True}}, "`end` holds True"),
        ({"video": {"video": V, "span": [1]}}, "Give [start, end]"),
        ({"video": {"video": V, "span": [1, 2], "end": 3}}, "both `span` and `end`"),
        ({"video": {"video": V, "nframes": 1.5}}, "`nframes` is 1.5"),
        ({"video": {"video": V, "times": [0]}}, "for a list of frames"),
        ({"video": {"frames": [A, B], "times": [0]}}, "1 `times` for 2 frames"),
        ({"video": {"frames": [A, B], "times": [1, 1]}}, "must increase"),
        ({"video": {"frames": [A, B], "fps": 0}}, "`fps` is 0"),
        ({"video": V, "video_end": "1,234"}, "`video_end` holds '1,234'"),
        ({"video": {"video": V, "end": 2}, "video_start": 1}, "two places"),
        ({"videos": [V, W], "video_start": 1}, "the row has 2"),
        ({"prompt": "<video><video>", "video": V}, "2 <video> markers for 1 videos"),
        ({"prompt": user([{"type": "video"}])}, "1 empty video blocks for the 0 videos"),
        ({"prompt": [*user("Q"), {"role": "assistant", "content": [{"video": V}]}]}, "video in the last assistant"),
    ],
)
def test_a_bad_video_is_named_with_its_cause(folder, row, message):
    assert message in problem_of({"prompt": "Q", **row}, media_dir=folder)


def test_doubtful_videos_load_with_a_warning():
    assert "<video> is kept as text" in problem_of({"prompt": "<video>\nWhat happens?"}, "warning")
    assert "never sees `video_2`" in problem_of({"prompt": "Q", "video": V, "video_2": W}, "warning")
    entries = [{"video": V, "fps": 2}, {"video": W, "max_pixels": 1000}]
    (warning,) = load({"prompt": "Q", "videos": entries}, {"prompt": "Q", "videos": entries[1]}).problems
    assert "video.frames, video.fps and video.max_pixels" in warning.message


@pytest.mark.parametrize(
    "table",
    [
        'prompt,video,video_start,video_end,evidence,verifier\nQ,a.mp4,0.5,4,"[1.5, 3]",choice',
        'Prompt;Video;Video Start;VideoEnd;Evidence;verifier\nQ;a.mp4;0,5;4;"[1,5; 3]";temporal_iou',
        "prompt;video;video_start;video_end;evidence\nQ;a.mp4;0,5;0:04;[1,5, 3]",
        "prompt;video;video_start;video_end;evidence\nQ;a.mp4;0,5;4;[1.5,3]",
    ],
)
def test_a_table_gives_spans_and_evidence(folder, table):
    (folder / "rows.csv").write_text(table)
    (task,) = from_file(folder / "rows.csv")
    assert (task.videos[0].span, task.columns["evidence"]) == ((0.5, 4), [1.5, 3])


def test_a_data_sets_video_column_stays_encoded(folder):
    import datasets
    import pyarrow

    by_path = {"path": str(folder / "b.mp4")}
    cells = pyarrow.table({"prompt": ["Q", "Q"], "video": [{"bytes": V, "path": "x.mp4"}, by_path]})
    features = datasets.Features({"prompt": datasets.Value("string"), "video": datasets.Video()})
    data = datasets.Dataset(cells, info=datasets.DatasetInfo(features=features))
    data.to_parquet(folder / "rows.parquet")
    passed = load_source(SourceConfig(path="<python>:train"), data).tasks
    for tasks in (passed, from_file(folder / "rows.parquet")):
        assert [task.videos[0].source.read_bytes() for task in tasks] == [V, W]
        assert tasks[0].columns["video"]["bytes"] is None


def test_metadata_may_name_clips_and_folders_of_frames(folder):
    (folder / "metadata.csv").write_text("file_name,prompt\na.mp4,Q\nframes,Q\nframes/f1.png,Q")
    assert list(map(laid_out, from_file(folder))) == ["@Q", "@Q", "#Q"]


def test_class_folders_may_hold_clips(tmp_path):
    for name in ("fall/1.mp4", "fall/cover.jpg", "walk/2.AVI"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(V)
    loaded = load_source(SourceConfig(path=str(tmp_path), prompt_template="Q"))
    assert [(laid_out(task), task.answer) for task in loaded.tasks] == [("@Q", "fall"), ("@Q", "walk")]
    assert loaded.problems[0].level == "error"
    assert "fall/cover.jpg: the other files are videos" in loaded.problems[0].message


def test_a_video_stays_on_one_side_whatever_its_span():
    sources = [*map(clip, range(5)), *([A, picture(10 + number)] for number in range(5))]
    rows = [{"prompt": "Q", "video": {"video": source, "end": end}} for source in sources for end in (1, 2, 3)]
    tasks = load(*rows).tasks
    train, held = held_out(tasks, 0.2)
    assert (len(held), len({(task.row - 1) // 3 for task in held}), overlapping(train, held)) == (6, 2, [])
    assert overlapping(tasks[:1], tasks[1:]) == tasks[1:3]


def test_tasks_differ_by_all_that_decides_their_frames():
    entries = [
        *({"video": V}, {"video": W}, {"video": V, "start": 1}, {"video": V, "end": 1}, {"video": V, "nframes": 2}),
        *({"video": [A, B]}, {"video": [B, A]}, {"video": [A, B], "fps": 2}),
    ]
    tasks = [task_of({"prompt": "Q", "video": entry}) for entry in entries]
    assert len({fingerprint([task]) for task in tasks}) == len(set(map(question_key, tasks))) == len(entries)


def test_the_fingerprint_survives_a_move(folder):
    before = fingerprint(from_file(write_rows(folder / "rows.jsonl", [{"prompt": "Q", "videos": ["a.mp4", "frames"]}])))
    shutil.move(folder / "a.mp4", folder / "c.mp4")
    after = from_file(write_rows(folder / "rows.jsonl", [{"prompt": "Q", "videos": ["c.mp4", "frames"]}]))
    assert fingerprint(after) == before
    assert fingerprint([replace(after[0], prompt=task_of({"prompt": "Q"}).prompt)]) != before


QUICK = settings(derandomize=True, database=None, deadline=None, max_examples=60)


@QUICK
@given(
    st.lists(st.sampled_from(["<image>", "<video>", "a ", "\n", "<", "video>."]), min_size=1, max_size=8),
    st.lists(st.integers(1, 10**5), min_size=2, max_size=4),
    st.sampled_from(["{:.2f}".format, lambda time: f"{time:.2f}".replace(".", ","), float]),
)
def test_markers_and_times_round_trip(pieces, gaps, write):
    prompt, times = "Q" + "".join(pieces), [total / 100 for total in accumulate(gaps)]
    entry = {"frames": [A] * len(times), "times": list(map(write, times)), "start": write(times[0])}
    videos = [entry | {"nframes": number + 1} for number in range(prompt.count("<video>"))]
    task = task_of({"prompt": prompt, "images": [A] * prompt.count("<image>"), "videos": videos, "answer": "A"})
    assert laid_out(task) == prompt.replace("<image>", "#").replace("<video>", "@")
    for number, video in enumerate(task.videos, start=1):
        assert (video.frames, video.times, video.span) == (number, tuple(times), (times[0], math.inf))


KEYS = st.sampled_from(["video", "frames", "bytes", "path", "start", "end", "span", "times", "fps", "nframes"])
LEAVES = st.sampled_from([A, V, None, True, "", "1,5", "[1; 2]", "0:61", "nan", "1e999", "[", 0, -1, 2.5, 10**400])
VALUES = st.recursive(LEAVES, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3))


@QUICK
@given(st.sampled_from([V, [A, B]]) | VALUES, st.dictionaries(KEYS, VALUES, max_size=2))
def test_any_entry_is_a_sound_video_or_a_named_problem(source, others):
    loaded = load({"prompt": "Q", "videos": [{"video": source} | others]})
    assert loaded.tasks or loaded.problems[0].level == "error"
    for video in (video for task in loaded.tasks for video in task.videos):
        assert video.span is None or 0 <= video.span[0] < video.span[1]
        assert not video.times or len(video.source) == len(set(video.times))
        assert video.frames is None or video.frames >= 1
