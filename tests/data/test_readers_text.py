"""JSON, JSONL, CSV and TSV."""

import csv
import io
import json
import tracemalloc
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mmrl.data.readers import read_records, records
from mmrl.data.readers.records import MAX_DEPTH, MAX_ROW_SIZE, Record
from mmrl.errors import InputError, Problem

ROWS = [
    {"prompt": "Qu'est-ce que c'est, “ça”?", "images": "a.png", "answer": "007"},
    {"prompt": 'Two lines;\nand a "quote"', "images": None, "answer": "NA"},
]
FIRST, SECOND = (json.dumps(row, ensure_ascii=False) for row in ROWS)
seeded = settings(derandomize=True, database=None, deadline=None)


def read(folder, name, text, encoding="utf-8", split=""):
    (folder / name).write_bytes(text.encode(encoding))
    return list(read_records(f"{folder / name}{split}", encoding=encoding if encoding == "cp1252" else None))


def fields(items):
    return [item.fields if isinstance(item, Record) else item.message for item in items]


def table(delimiter=",", rows=ROWS, **style):
    text = io.StringIO()
    writer = csv.DictWriter(text, rows[0], delimiter=delimiter, lineterminator="\n", **style)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


SAVED = {
    "rows.jsonl": f"{FIRST}\n{SECOND}\n",
    "BLANK.JSONL": f"\n{FIRST}\n \n\n  {SECOND}",
    "lines.json": f"{FIRST}\n{SECOND}\n",
    "lines.txt": f"{FIRST}\n{SECOND}\n",
    "commas.jsonl": f"{FIRST},\n{SECOND},\n",
    "array.jsonl": json.dumps(ROWS),
    "pretty.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "wrapped.jsonl": "\n".join(json.dumps(row, separators=(",\n  ", ": ")) for row in ROWS),
    "wrapped_later.jsonl": f"{FIRST}\n{json.dumps(ROWS[1], indent=2)}\n",
    "joined.jsonl": "".join(json.dumps(row, indent=2) for row in ROWS),
    "rows.json": json.dumps(ROWS, indent=1),
    "last_comma.json": f"[{FIRST},\n{SECOND},\n]",
    "wrapped.json": json.dumps({"version": 1, "authors": [{"name": "x"}], "data": ROWS, "tags": ["a"]}, indent=1),
    "pasted.json": f"```json\n// checked\n[{FIRST},\n# next\n{SECOND}]\n```\n",
    "pasted.csv": f"```csv\n{table()}```\n",
    "rows.csv": table(),
    "QUOTED.CSV": table(quoting=csv.QUOTE_ALL),
    "rows.tsv": table("\t"),
    "tabs.csv": table("\t"),
    "unicode.txt": table("\t"),
    "semicolons.csv": table(";"),
    "declared.csv": "sep=;\n" + table(";"),
    "title.csv": "Questions, March\nSource,lab,2\n,,\n\n" + table(),
    "empty_rows.csv": table().replace("007\n", "007\n,,\n\n") + ",,\n",
    "empty_columns.csv": table(rows=[row | {"": None, " ": None} for row in ROWS]),
    "padded.csv": table().replace("prompt,images,answer", " prompt , images,answer\xa0"),
    "joined.csv": table(rows=ROWS[:1]) + table(rows=ROWS[1:]),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_as_people_save_it_gives_the_clean_rows(tmp_path, name):
    for encoding, end in [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("cp1252", "\r")]:
        items = read(tmp_path, name, SAVED[name].replace("\n", end), encoding)
        assert fields(items) == ROWS
        assert [(item.row, item.folder) for item in items] == [(1, tmp_path), (2, tmp_path)]


@pytest.mark.parametrize(
    ("name", "places"),
    [
        ("BLANK.JSONL", ["line 2", "line 5"]),
        ("rows.json", ["row 1", "row 2"]),
        ("pretty.jsonl", ["line 1", "line 6"]),
        ("title.csv", ["line 6", "line 7"]),
    ],
)
def test_an_origin_says_where_the_row_begins(tmp_path, name, places):
    assert [item.origin for item in read(tmp_path, name, SAVED[name])] == [f"{name} {place}" for place in places]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"prompt": "a"', "Expecting ',' delimiter at column 15"),
        ('{"prompt": "a', "Unterminated string"),
        ("{'prompt': 'a'}", "double quotes at column 2"),
        ('{"images": "C:\\data"}', "Write a backslash as"),
        ('{"prompt": "a"} and more', "column 17"),
        ('{"a": [1, ]}', "comma before the closing bracket"),
        ("some words", "not valid JSON"),
        ("[1, 2]", "expected an object, found list"),
        ('{"answer": "a", "answer": "b"}', "`answer` is given twice"),
        ('{"a": ' + "9" * 5000 + "}", "thousands of digits"),
        ('{"a": ' + "[" * MAX_DEPTH + "]" * MAX_DEPTH + "}", f"more than {MAX_DEPTH} levels"),
        ('{"a": ' + "[" * 100_000, f"more than {MAX_DEPTH} levels"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_line_is_named_and_reading_goes_on(tmp_path, line, cause):
    items = read(tmp_path, "rows.jsonl", f"{line}\n{FIRST}\n\n{line}\n{SECOND}\n")
    assert fields(items[1::2]) == ROWS
    assert [item.row for item in items] == [1, 2, 3, 4]
    for problem, number in zip(items[::2], (1, 4), strict=True):
        assert problem.level == "error"
        assert problem.message.startswith(f"rows.jsonl line {number}: ")
        assert cause in problem.message


@pytest.mark.parametrize("between", ["\n", ""])
def test_a_broken_pretty_row_is_refused_by_line(tmp_path, between):
    first, second = (json.dumps(row, indent=2) for row in ROWS)
    broken = '{\n  "a": [\n    {"b": oops}\n  ]\n}'
    with pytest.raises(InputError, match=f"rows.jsonl line {7 + len(between)}: not valid JSON"):
        read(tmp_path, "rows.jsonl", between.join([first, broken, second]))


def test_a_repeated_key_costs_one_row_of_an_array(tmp_path):
    problem, row = fields(read(tmp_path, "rows.json", f'[{{"a": [{{"b": 1, "b": 2}}]}},\n{FIRST}]'))
    assert (problem.startswith("rows.json row 1: the key `b` is given twice"), row) == (True, ROWS[0])


def test_an_array_that_would_not_fit_in_memory_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=100))
    with pytest.raises(InputError, match=r"too large .* as JSON lines"):
        read(tmp_path, "rows.json", SAVED["rows.json"])
    assert fields(read(tmp_path, "lines.json", SAVED["lines.json"])) == ROWS


def test_a_file_of_mostly_broken_rows_is_not_read_to_its_end(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "MAX_BROKEN_ROWS", 10)
    with pytest.raises(InputError, match=r"over 10 unreadable rows, such as rows.jsonl line 11: not valid JSON"):
        read(tmp_path, "rows.jsonl", "x\n" * 100)


def test_lists_are_counted_before_they_are_parsed(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "MAX_ROW_VALUES", 1000)
    problem, row = fields(read(tmp_path, "rows.jsonl", json.dumps({"prompt": [[]] * 50_000}) + f"\n{FIRST}"))
    assert (problem.startswith("rows.jsonl line 1: the row has over"), row) == (True, ROWS[0])


def test_nan_is_null_with_one_warning(tmp_path):
    warning, *rows = read(tmp_path, "rows.jsonl", '{"a": NaN, "a2": 1, "a2": 1}\n{"a": [-Infinity, 1.5]}')
    assert (warning.level, warning.row) == ("warning", 1)
    assert "`a` holds NaN" in warning.message
    assert fields(rows) == [{"a": None, "a2": 1}, {"a": [None, 1.5]}]


@pytest.mark.parametrize(
    ("name", "row"),
    [
        ("one.json", {"images": ["a.png"], "messages": [{"role": "user", "content": "Hi"}]}),
        ("one.json", {"answer": [{"label": "cat"}], "Prompt": "Find it."}),
        ("one.jsonl", {"ask": "Find it.", "objects": [{"label": "cat"}]}),
    ],
)
def test_a_single_row_is_not_mistaken_for_a_wrapper(tmp_path, name, row):
    assert fields(read(tmp_path, name, json.dumps(row))) == [row]


def test_wrapped_lists_can_be_splits(tmp_path):
    text = json.dumps({"train": ROWS[:1], "test": ROWS[1:]})
    assert fields(read(tmp_path, "rows.json", text, split="@test")) == ROWS[1:]
    warning, record = read(tmp_path, "rows.json", text)
    assert (warning.level, record.fields) == ("warning", ROWS[0])


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("rows.jsonl", " \n\n", "has no rows"),
        ("rows.json", "[]", "has no rows"),
        ("rows.csv", "", "has no rows"),
        ("rows.csv", "prompt,answer\n,\n", "has no rows"),
        ("rows.json", f"[{FIRST},\n{SECOND}", "line 2: .*Expecting ','"),
        ("rows.json", f'{{"data": [{FIRST},\n{SECOND[:20]}', "line 2: .*Unterminated string"),
        ("rows.json", '{"prompt": {"0": "a"}, "answer": {"0": "b"}}', 'orient="records"'),
        ("rows.json", '{"images": [{"id": 1}], "annotations": [{"id": 1}]}', "data/coco.py"),
        ("rows.csv", "prompt,answer,answer\na,b,c\n", "line 1: two columns are called `answer`"),
        ("rows.csv", "ab\0cd", "line 1: not valid utf-8"),
        ("rows.csv", ",".join(map(str, range(5000))), "line 1: more than 4,096 columns"),
        ("rows.XLSX", "PK\3\4", "Save it as CSV"),
        ("rows.csv", "PK\3\4", "is a spreadsheet"),
        ("rows.zip", "PK\3\4", "Unpack it"),
        ("rows.parquet", "version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        ("rows.yaml", "a: b", r"Use one of: .*\.jsonl"),
    ],
    ids=lambda value: value[:20],
)
def test_a_file_that_cannot_be_read_says_why(tmp_path, name, text, cause):
    with pytest.raises(InputError, match=cause):
        read(tmp_path, name, text)


@pytest.mark.parametrize(
    ("text", "decimal_comma", "warned"),
    [
        ("q;a\nx;1,5\ny;1,234\n", True, False),
        ("q;a\nx;1.234,5\n", True, False),
        ("q\ta\nx\t0,125\n", True, False),
        ("q;a\nx;1.5\ny;1,234\n", False, False),
        ('q,a\nx,"1,5"\n', False, False),
        ("q;a\nx;1,234\n", True, True),
        ("q\ta\nx\t1,234\n", False, True),
    ],
)
def test_the_numbers_tell_the_decimal_mark(tmp_path, text, decimal_comma, warned):
    items = read(tmp_path, "rows.csv", text)
    assert (items[-1].decimal_comma, list(items[-1].fields)) == (decimal_comma, ["q", "a"])
    assert any(isinstance(item, Problem) and "line 2: 1,234 could be" in item.message for item in items) == warned


def test_a_guessed_header_comes_with_a_warning(tmp_path):
    warning, *rows = read(tmp_path, "rows.csv", "My export,,\n,q,a\n0,x,image\n1,y\n")
    assert (warning.level, warning.message[:16]) == ("warning", "rows.csv line 2:")
    assert fields(rows) == [{"column 1": "0", "q": "x", "a": "image"}, {"column 1": "1", "q": "y", "a": None}]


def test_a_row_that_reads_like_a_header_does_not_hide_the_rows_above_it(tmp_path):
    items = read(tmp_path, "rows.csv", "question,kind,output\nOne?,text,a\nTwo?,image,label\nThree?,text,c\n")
    assert [row["question"] for row in fields(items)] == ["One?", "Two?", "Three?"]


def test_rows_above_the_header_are_named(tmp_path):
    warning, _ = read(tmp_path, "rows.csv", "One?,a\nTwo?,b\nprompt,answer\nThree?,c\n")
    assert warning.message.startswith("rows.csv line 3: this line is read as the header")


def test_bad_table_rows_are_named_and_reading_goes_on(tmp_path):
    text = 'prompt,answer\nOne, or two?,1\n"Big" cat,2\n"a, b"  , 3\n"open,4\nlost,5\n'
    wide, stray, padded, unclosed = fields(read(tmp_path, "rows.csv", text))
    assert wide.startswith("rows.csv line 2: 3 cells under 2 headings. Put quotes around a cell that holds a comma")
    assert stray.startswith("rows.csv line 3: a cell goes on after its closing quote")
    assert padded == {"prompt": "a, b", "answer": "3"}
    assert unclosed.startswith("rows.csv line 5: a quote is never closed, and takes in the lines up to 6")


def test_an_open_quote_that_passes_the_limit_stops_the_reading(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "MAX_ROW_SIZE", 100)
    with pytest.raises(InputError, match="line 2: a quoted cell runs past the limit"):
        read(tmp_path, "rows.csv", 'prompt,answer\n"' + "a,b\n" * 30)


def test_a_tsv_without_quoting_keeps_its_quotes(tmp_path):
    items = read(tmp_path, "rows.tsv", 'prompt\tanswer\n"Big" means?\t{"a": 1}\n')
    assert fields(items) == [{"prompt": '"Big" means?', "answer": '{"a": 1}'}]


@pytest.mark.parametrize(
    ("name", "shape"), [("rows.jsonl", '{"images": "%s"}\n{"images": "b"}\n'), ("rows.csv", "id,images\n,%s\n,b\n")]
)
def test_a_photo_fits_in_a_row_and_a_larger_row_is_refused(tmp_path, name, shape):
    photo = "A" * 3_000_000
    assert [item.fields["images"] for item in read(tmp_path, name, shape % photo)] == [photo, "b"]
    problem, record = read(tmp_path, name, shape % ("A" * (MAX_ROW_SIZE + 200_000)))
    (tmp_path / name).unlink()
    assert "the row is over 64 MB" in problem.message
    assert (record.row, record.fields["images"]) == (2, "b")


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.csv"])
def test_a_file_is_streamed(tmp_path, name):
    rows = [{"prompt": "word " * 800, "answer": "1"}] * 2000
    (tmp_path / name).write_text(table(rows=rows) if name == "rows.csv" else "\n".join(map(json.dumps, rows)))
    tracemalloc.start()
    count = sum(isinstance(item, Record) for item in read_records(tmp_path / name))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert count == len(rows)
    assert peak < (tmp_path / name).stat().st_size / 3


values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=6,
)


@seeded
@given(
    rows=st.lists(st.fixed_dictionaries({"answer": values, "prompt": st.text()}), min_size=1, max_size=4),
    shape=st.sampled_from(["lines", "array", "wrapped"]),
    indent=st.sampled_from([None, 2]),
    escaped=st.booleans(),
)
def test_json_comes_back_in_every_shape(tmp_path_factory, rows, shape, indent, escaped):
    parts = {"lines": rows, "array": [rows], "wrapped": [{"version": 1.25, "data": rows}]}[shape]
    text = "\n".join(json.dumps(part, indent=indent, ensure_ascii=escaped) for part in parts)
    assert fields(read(tmp_path_factory.getbasetemp(), "rows.json", text)) == rows


cells = st.text('ab1 ,;\t|"\né', min_size=1, max_size=8).map(str.strip).filter(bool)


@seeded
@given(
    rows=st.lists(st.fixed_dictionaries({"prompt": cells, "answer": st.none() | cells}), min_size=1, max_size=4),
    delimiter=st.sampled_from(",;\t|"),
)
def test_cells_come_back_with_any_delimiter(tmp_path_factory, rows, delimiter):
    items = read(tmp_path_factory.getbasetemp(), "rows.csv", table(delimiter, rows))
    assert fields(item for item in items if isinstance(item, Record)) == rows


@seeded
@given(text=st.text('{}[]",:; \t\n\\a1/#`', max_size=40), name=st.sampled_from(["a.json", "a.jsonl", "a.csv", "a.txt"]))
def test_junk_gives_numbered_rows_or_an_input_error(tmp_path_factory, text, name):
    try:
        items = read(tmp_path_factory.getbasetemp(), name, text)
    except InputError:
        return
    rows = [item.row for item in items if isinstance(item, Record) or item.level == "error"]
    assert rows == list(range(1, max(rows) + 1))
