"""Each file is read whole and as what it is, or is named."""

from pathlib import Path

import numpy as np
import PIL.Image
import pyarrow
import pyarrow.parquet
import pytest

from mmrl.config.data import SourceConfig
from mmrl.data.finder import MAX_FILES
from mmrl.data.readers import arrow, read_records
from mmrl.data.sources import load_source
from mmrl.errors import InputError
from mmrl.modalities.image import load_image
from mmrl.types import Image, Text
from tests.support.loading import load, picture, problem_of, task_of

PNG, MP4 = picture(), b"\0\0\0\x18ftypmp42" + bytes(40)
HEIC, DICOM = b"\0\0\0\x18ftypheic" + bytes(40), bytes(128) + b"DICM\2\0\0\0UL"
UNREADABLE = [
    ("a.HEIC", HEIC, "a HEIC photo.*Convert it to JPEG"),
    ("a.docx", b"PK", "an office document.*Convert it to PDF"),
    ("a.dcm", DICOM, "a DICOM file.*dcm2pnm"),
    ("IM0001", DICOM, "a DICOM file.*dcm2pnm"),
    ("a.nii.gz", b"\x1f\x8b", "a medical volume.*slices"),
    ("a.svg", b"<svg/>", "a vector drawing.*Render"),
    ("a.eps", b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n%%EndComments\n", "a PostScript document"),
]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write({"a.png": PNG, "a.mp4": MP4})


def write(files):
    for name, data in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(data)


def source(path, **settings):
    return load_source(SourceConfig(path=f"./{path}", **settings))


def laid_out(task):
    return "".join(p.text if isinstance(p, Text) else "#" if isinstance(p, Image) else "@" for p in task.prompt.parts)


def refused(cause):
    return pytest.raises(InputError, match=cause)


def raise_problem(row):
    raise InputError(problem_of(row))


@pytest.mark.parametrize("path", ["rows/a.csv", "rows/a.jsonl", "rows", "splits"])
def test_the_encoding_reaches_every_reader(path):
    texts = {"a.csv": "prompt,answer\nKde?,Plzeň\n", "a.jsonl": '\n{"prompt": "Kde?", "answer": "Plzeň"}'}
    write({f"{at}/{name}": text.encode("cp1250") for name, text in texts.items() for at in ("rows", "splits/train")})
    assert [task.answer for task in source(path, encoding="cp1250").tasks] == ["Plzeň"]
    with refused(r"a\.\w+ line 2: not valid utf-8 text.* data.encoding"):
        source(path)


@pytest.mark.parametrize(("name", "data", "cause"), UNREADABLE)
@pytest.mark.parametrize("column", ["photo", "images", "videos"])
def test_an_unreadable_format_is_named_in_any_column(column, name, data, cause):
    write({name: data})
    with refused(cause):
        raise_problem({"prompt": "Q", column: name})


@pytest.mark.parametrize(("data", "cause"), [(HEIC, "HEIC"), (DICOM, "DICOM")])
def test_an_unreadable_format_is_known_by_its_content(data, cause):
    assert cause in problem_of({"prompt": "Q", "scan": data})
    with refused(cause):
        load_image(data)


def test_a_readable_image_under_another_formats_name_is_read():
    write({"a.heic": PNG})
    assert load_image(task_of({"prompt": "Q", "image": "a.heic"}).images[0].source) == load_image(PNG)


def test_only_an_empty_list_marks_a_row_as_text():
    assert "never see the video in `clip`" in problem_of({"prompt": "Q", "image": None, "clip": "a.mp4"})
    for empty in ([], "[]"):
        assert laid_out(task_of({"prompt": "Q", "images": empty, "paper": "a.pdf"})) == "Q"


def test_frames_stop_the_loading_and_the_remedy_works():
    first, second = (PIL.Image.new("RGB", (8, 8), colour) for colour in ("red", "blue"))
    first.save("a.gif", save_all=True, append_images=[second])
    assert "List it under `videos`" in problem_of({"prompt": "Q", "image": "a.gif"})
    assert laid_out(task_of({"prompt": "Q", "videos": "a.gif"})) == "@Q"


def test_each_file_in_a_class_folder_is_a_row_or_an_error():
    write({"set/cat/1.heic": HEIC, "set/cat/2.png": PNG, "set/cat/2.txt": b"", "set/cat/3.xyz": b"", "set/dog/4": PNG})
    loaded = source("set", prompt_template="Q")
    assert ([(task.id, task.answer) for task in loaded.tasks], loaded.rows) == ([("1", "cat"), ("2", "dog")], 4)
    heic, unknown = (problem.message for problem in loaded.problems if problem.level == "error")
    assert heic.startswith("set/cat/1.heic: it is a HEIC photo")
    assert unknown.startswith("set/cat/3.xyz: it is not an image")


def test_class_folders_of_only_an_unreadable_format_name_it():
    write({"set/cat/1.dcm": DICOM, "set/dog/2.dcm": DICOM})
    assert ["a DICOM file" in problem.message for problem in source("set").problems] == [True, True]


@pytest.mark.parametrize(
    ("name", "data", "cause"), [("2.heic", HEIC, "HEIC"), ("more/2.png", PNG, "holds more"), ("b.mp4", MP4, "holds b")]
)
def test_a_folder_of_frames_loses_none(name, data, cause):
    write({"frames/1.png": PNG, f"frames/{name}": data})
    assert cause in problem_of({"prompt": "Q", "video": "frames"})


@pytest.mark.parametrize("other", ["part-2.csv", "part-2.jsonl.gz", "more.xlsx"])
def test_a_shard_that_would_be_left_out_is_refused(other):
    write({"set/part-1.jsonl": b'{"prompt": "Q"}', f"set/{other}": b""})
    with refused(f"{other} would be left out"):
        source("set")


@pytest.mark.parametrize(
    ("read", "other"), [("a.jsonl", "a.jsonl.gz"), ("a.jsonl", "old/b.jsonl"), ("metadata.jsonl", "b.csv")]
)
def test_other_files_of_rows_are_named(read, other):
    write({f"set/{read}": b'{"prompt": "Q"}', f"set/{other}": b""})
    loaded = source("set")
    assert (len(loaded.tasks), loaded.problems[0].message.endswith(f"not {other}.")) == (1, True)


@pytest.mark.parametrize("field", ["images", "videos"])
@pytest.mark.parametrize(
    ("image", "video"),
    [
        ("a.png", "a.mp4"),
        (PNG, MP4),
        ({"bytes": PNG}, {"bytes": MP4}),
        ({"path": "a.png"}, {"video": "a.mp4", "end": 2}),
        ("http://127.0.0.1/a.png", "http://127.0.0.1/a.mp4"),
    ],
)
def test_in_one_column_each_file_goes_by_what_it_is(field, image, video):
    marker = f"<{field[:-1]}>"
    cells = [("Q", image), ("Q", video), (f"Q{marker}", image), (f"Q{marker}", video)]
    cells += [(f"{marker}Q{marker}", [video, image])]
    loaded = load(*({"prompt": text, "path": cell} for text, cell in cells), columns={field: "path"}, allow_urls=True)
    assert (list(map(laid_out, loaded.tasks)), loaded.problems) == (["#Q", "@Q", "Q#", "Q@", "@Q#"], [])


@pytest.mark.parametrize("cells", [["1,234"], ["1.234"], ["1,5", "1.234"]])
def test_an_answer_that_may_be_thousands_is_refused_and_the_remedy_works(cells):
    def table(cells):
        Path("a.csv").write_text("prompt;answer\n" + "".join(f"Q;{cell}\n" for cell in cells))
        return source("a.csv")

    assert table(cells).problems[-1].message.count("Write 1234 or 1,2340") == 1
    assert [task.answer for task in table(["1234", "1,2340"]).tasks] == ["1234", "1.2340"]


def test_a_video_of_one_frame_is_a_list_in_a_list():
    assert laid_out(task_of({"prompt": "Q", "videos": [["a.png"]]})) == "@Q"


def test_a_cell_of_too_many_files_is_refused():
    assert "more than 10,000 files" in problem_of({"prompt": "Q", "images": "a.png;" * (MAX_FILES + 1)})


@pytest.mark.parametrize(
    ("column", "cause"),
    [
        (pyarrow.nulls(10_000_001), "more than 10,000,000 rows"),
        (pyarrow.DictionaryArray.from_arrays([0] * 100, ["x" * 1_000_000]), "more than 1,000 times its size"),
        (pyarrow.ListArray.from_arrays([0, 5_000_000], np.zeros(5_000_000, np.int8)), "more than 1,000 times"),
        (pyarrow.ListArray.from_arrays([0, 1, 1_100_000], np.zeros(1_100_000, np.int8)), "row 2: .*1,000,000 values"),
    ],
    ids=["rows", "dictionary", "run", "one row"],
)
def test_a_small_parquet_file_cannot_fill_the_memory(monkeypatch, column, cause):
    monkeypatch.setattr(arrow, "_SMALL_BYTES", 10_000_000)
    pyarrow.parquet.write_table(pyarrow.table({"a": column}), "a.parquet", compression="zstd", store_schema=False)
    with refused(cause):
        list(read_records("a.parquet"))
