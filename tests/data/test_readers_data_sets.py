"""Parquet, folders, `datasets` and rows from Python."""

import datetime
import io
import json
import socket
from decimal import Decimal

import datasets
import huggingface_hub.constants
import numpy as np
import PIL.Image
import pyarrow
import pyarrow.parquet
import pytest

from mmrl.data.readers import read_records
from mmrl.data.readers.records import MAX_ROW_SIZE, Record
from mmrl.errors import InputError, Problem
from tests.support.shared import shared_data


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    """What HF_HUB_OFFLINE=1 sets on import. Any attempt to reach a host fails the test."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / ".cache")
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: pytest.fail("looked up a host"))
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("opened a connection"))


def png():
    file = io.BytesIO()
    PIL.Image.new("RGB", (2, 2), "red").save(file, "PNG")
    return file.getvalue()


def make(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return folder


def read(source, **options):
    items = list(read_records(source, **options))
    records = [item for item in items if isinstance(item, Record)]
    return records, [item.message for item in items if isinstance(item, Problem)]


def column(records, key):
    return [record.fields[key] for record in records]


@pytest.fixture
def pets():
    names = datasets.ClassLabel(names=["cat", "dog"])
    features = {"image": datasets.Image(), "label": names, "objects": datasets.List({"kind": names})}
    rows = [
        {"image": {"bytes": png(), "path": None}, "label": label, "objects": [{"kind": 1}], "extra": {"n": label}}
        for label in (1, 0, -1)
    ]
    return datasets.Dataset.from_list(rows, features=datasets.Features(features | {"extra": datasets.Json()}))


@pytest.mark.parametrize("form", ["object", "formatted", "iterable", "saved", "parquet"])
def test_a_data_set_keeps_images_encoded_and_names_its_classes(tmp_path, pets, form):
    pets.save_to_disk(tmp_path / "saved")
    pets.to_parquet(tmp_path / "parquet.parquet")
    objects = {"object": pets, "formatted": pets.with_format("numpy"), "iterable": pets.to_iterable_dataset()}
    records, problems = read(objects[form] if form in objects else next(tmp_path.glob(f"{form}*")))
    assert (column(records, "label"), problems) == (["dog", "cat", None], [])
    assert records[0].fields["objects"] == [{"kind": "dog"}]
    assert records[0].fields["extra"] == {"n": 1}
    assert records[1].fields["image"]["bytes"].read_bytes() == png()
    assert str(records[1].fields["image"]["bytes"]).endswith("row 2")


def test_a_data_sets_order_and_transform_are_kept(pets):
    assert column(read(pets.select([1, 0]))[0], "label") == ["cat", "dog"]
    doubled = pets.with_transform(lambda batch: {"twice": [2 * label for label in batch["label"]]})
    assert column(read(doubled)[0], "twice") == [2, 0, -2]


def test_real_parquet_has_its_images_set_aside():
    path = shared_data("layout_verl/deepeyes.parquet")
    records, problems = read(path)
    stored = [images[0]["bytes"].read_bytes() for images in column(records, "images")]
    assert stored == [images[0]["bytes"] for images in pyarrow.parquet.read_table(path)["images"].to_pylist()]
    assert (records[-1].origin, problems) == ("deepeyes.parquet row 7", [])


def test_parquet_rows_are_plain_values_counted_across_groups(tmp_path):
    columns = {"n": range(200), "day": [datetime.date(2024, 2, 1)] * 200, "price": [Decimal("1.50")] * 200}
    pyarrow.parquet.write_table(pyarrow.table(columns), tmp_path / "rows.PARQUET", row_group_size=90)
    records, _ = read(tmp_path / "rows.PARQUET")
    assert [(record.row, record.fields["n"]) for record in records] == [(n + 1, n) for n in range(200)]
    assert records[0].fields == {"n": 0, "day": "2024-02-01", "price": "1.50"}


def test_cut_off_parquet_is_refused(tmp_path):
    path = tmp_path / "rows.parquet"
    pyarrow.parquet.write_table(pyarrow.table({"n": range(9)}), path)
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(InputError, match=r"rows\.parquet cannot be read as Parquet"):
        read(path)


@pytest.fixture(params=["saved", "shards", "folders", "hub"])
def divided(request, tmp_path, monkeypatch):
    """A source whose splits `train` and `validation` each hold their own name."""
    rows = {name: {"answer": name} for name in ("train", "validation")}
    if request.param == "saved":
        splits = {name: datasets.Dataset.from_list([row]) for name, row in rows.items()}
        datasets.DatasetDict(splits).save_to_disk(tmp_path / "set")
        return str(tmp_path / "set")
    pattern = "{}/metadata.jsonl" if request.param == "folders" else "data/{}-00000-of-00001.jsonl"
    folder = make(tmp_path / "org/name", {pattern.format(name): row for name, row in rows.items()})
    monkeypatch.chdir(tmp_path)  # `load_dataset` takes a folder of a Hub name's spelling as that repository
    return "org/name" if request.param == "hub" else str(folder)


def test_a_split_is_named_or_chosen_aloud(divided):
    for hint, expected in [("train", "train"), ("eval", "validation")]:
        records, (warning,) = read(divided, purpose=hint)
        assert column(records, "answer") == [expected]
        assert f"{expected} is read" in warning
    records, problems = read(f"{divided}@val")
    assert (column(records, "answer"), problems) == (["validation"], [])
    with pytest.raises(InputError, match=r"no split trian\. Did you mean train"):
        read(f"{divided}@trian")


def test_evaluation_never_takes_training_rows_silently(tmp_path):
    _, (warning,) = read(make(tmp_path, {"train.jsonl": {"a": 1}}), purpose="eval")
    assert "its only split, train, is used for evaluation" in warning
    with pytest.raises(InputError, match=r"several splits \(extra, train\)"):
        read(make(tmp_path, {"extra.jsonl": {"a": 2}}), purpose="eval")


def test_a_file_has_no_split_but_its_own(tmp_path):
    make(tmp_path, {"test.jsonl": {"a": 1}, "me@home/b@2.jsonl": {"a": 1}})
    for name in ("test.jsonl@train", "test.jsonl@test", "me@home/b@2.jsonl"):
        assert column(read(f"{tmp_path}/{name}")[0], "a") == [1]
    with pytest.raises(InputError, match="Remove @validation"):
        read(f"{tmp_path}/test.jsonl@validation")


def test_a_hub_name_takes_a_config(tmp_path, monkeypatch):
    configs = "".join(f"- config_name: {name}\n  data_files: {name}.jsonl\n" for name in "ab")
    make(
        tmp_path / "org/name", {"README.md": f"---\nconfigs:\n{configs}---\n", "a.jsonl": {"n": 1}, "b.jsonl": {"n": 2}}
    )
    monkeypatch.chdir(tmp_path)
    assert column(read("org/name:b@train")[0], "n") == [2]


def test_a_data_sets_script_is_never_run(tmp_path, monkeypatch):
    make(tmp_path / "org/name", {"name.py": "open('ran', 'w')"})
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match="scripts are no longer supported"):
        read("org/name")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("name", "cause"),
    [("org/absent", "org/absent cannot be loaded from the Hugging Face Hub"), ("data/absent.jsonl", "not found")],
)
def test_an_absent_source_is_named(name, cause):
    with pytest.raises(InputError, match=cause):
        read(name)


def test_shards_are_read_in_order_and_in_one_format(tmp_path):
    files = {f"part-{n}.jsonl": {"n": n} for n in (10, 2, 9)} | {"part-2.csv": "n\n2", "._part-2.jsonl": "junk"}
    records, (warning,) = read(make(tmp_path, files))
    assert [(record.row, record.fields["n"]) for record in records] == [(1, 2), (2, 9), (3, 10)]
    assert "not part-2.csv" in warning


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
def test_an_image_folders_file_name_becomes_images(tmp_path, suffix):
    row = {"file_name": "a.png", "text": "a cat"}
    path = make(tmp_path, {f"metadata.{suffix}": "file_name,text\na.png,a cat" if suffix == "csv" else row})
    if suffix == "parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), path / "metadata.parquet")
    (record,), _ = read(path)
    assert (record.fields, record.folder) == ({"images": "a.png", "text": "a cat"}, tmp_path)


def test_metadata_above_split_folders_is_divided_by_them(tmp_path):
    make(tmp_path, {"metadata.csv": "file_name,n\ntrain/a.png,1\ntest/b.png,2", "train/a.png": "", "test/b.png": ""})
    assert column(read(f"{tmp_path}@test")[0], "images") == ["test/b.png"]


def test_class_folders_give_images_and_answers(tmp_path):
    names = ["train/1.JPG", "car/old/2.png", "car/notes.txt", "car/.DS_Store", "__MACOSX/car/3.png"]
    records, (warning,) = read(make(tmp_path, dict.fromkeys(names, "")))
    assert column(records, "images") == [["car/old/2.png"], ["train/1.JPG"]]
    assert column(records, "answer") == ["car", "train"]
    assert warning.endswith("not car/notes.txt.")


def test_class_folders_may_lie_in_split_folders(tmp_path):
    make(tmp_path, {f"{split}/{label}/1.png": "" for split in ("train", "val") for label in ("cat", "dog")})
    records, _ = read(tmp_path, purpose="eval")
    assert [(record.folder.name, record.fields["answer"]) for record in records] == [("val", "cat"), ("val", "dog")]


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        ([], "one folder a class"),
        (["images/a.png"], "one folder a class"),
        (["en/train.jsonl", "fr/train.jsonl"], "such as .*en"),
        (["a/1.png", "a/metadata.csv", "b/1.png"], "no rows of its own"),
    ],
)
def test_a_folder_without_rows_says_what_it_lacks(tmp_path, names, cause):
    with pytest.raises(InputError, match=cause):
        read(make(tmp_path, dict.fromkeys(names, "")))


def test_python_rows_are_copied_as_plain_values():
    image = PIL.Image.new("RGB", (2, 2))
    row = {"images": (image, b"raw"), "answer": np.array([1, 2]), "weight": np.float32(0.5)}
    (record,), _ = read(iter([row]))
    assert record.fields["images"][0] is image
    assert record.fields["images"][1].read_bytes() == b"raw"
    assert json.dumps([record.fields["answer"], record.fields["weight"]]) == "[[1, 2], 0.5]"
    assert row["images"][1] == b"raw"


def test_python_rows_past_a_limit_are_refused_one_by_one():
    circular, exploding = {}, [0]
    circular["self"] = circular
    for _ in range(5):
        exploding = [exploding] * 1000
    rows = [circular, {"a": exploding}, {"a": bytes(MAX_ROW_SIZE + 1)}, "text", {"a": 1}]
    (record,), problems = read(rows)
    assert (record.row, record.origin) == (5, "row 5")
    causes = ["holds itself", "over 1,000,000 values", "over 64 MB", "found str"]
    for number, (problem, cause) in enumerate(zip(problems, causes, strict=True), start=1):
        assert problem.startswith(f"row {number}: ")
        assert cause in problem


@pytest.mark.parametrize(("source", "cause"), [([], "has no rows"), ({"prompt": ["a"]}, "Pass a list of dicts")])
def test_python_data_that_is_not_rows_is_refused(source, cause):
    with pytest.raises(InputError, match=cause):
        read(source)
