import shutil
from collections import Counter
from dataclasses import replace

import pytest

from mmrl.config.data import SourceConfig
from mmrl.data import unrecorded_split
from mmrl.data.fingerprints import fingerprint
from mmrl.data.sources import load_source
from mmrl.data.split import at_most
from mmrl.data.units import overlapping
from mmrl.errors import InputError
from mmrl.types import Image, Observation, Task, Text
from tests.support.loading import held_out, picture


def task(text, *images, **fields):
    return Task(text, Observation((*map(Image, images), Text(text))), **fields)


def ids(tasks):
    return {task.id for task in tasks}


def test_no_image_is_on_both_sides():
    tasks = [task(f"q{index}", picture(index // 2), picture(100 + index // 4)) for index in range(40)]
    train, held = held_out(tasks, 0.2)
    assert (len(train) + len(held), len(held) % 4, overlapping(train, held)) == (40, 0, [])
    assert 0 < len(held) < 20


def test_a_side_depends_neither_on_the_order_nor_on_other_rows():
    tasks = [task(str(index)) for index in range(3000)]
    held = ids(held_out(tasks, 0.2)[1])
    assert len(held) == pytest.approx(600, abs=60)
    assert ids(held_out(tasks[::-1], 0.2)[1]) == held
    for count in (40, 41, 200, 1001):
        assert ids(held_out(tasks[:count], 0.2)[1]) == held & ids(tasks[:count])


def test_rows_that_all_share_an_image_cannot_be_split():
    with pytest.raises(InputError, match="Nothing can be held out"):
        held_out([task("a", picture()), task("b", picture())], 0.2)


@pytest.mark.parametrize("share", [0.05, 0.2, 0.9])
def test_every_source_is_on_both_sides(share):
    sizes = {"large": 100, "a": 2, "b": 2, "c": 3}
    tasks = [task(f"{name}{index}", source=name) for name, size in sizes.items() for index in range(size)]
    train, held = held_out(tasks, share)
    assert {task.source for task in train} == set(sizes)
    assert {task.source for task in held} == {task.source for task in at_most(4, held)} == set(sizes)


def test_a_source_for_each_row_does_not_change_the_hold_out():
    apart, together = ([task(str(index), source=str(index % count)) for index in range(50)] for count in (50, 1))
    assert ids(held_out(apart, 0.2)[1]) == ids(held_out(together, 0.2)[1])


def test_a_run_without_a_record_keeps_the_hold_out_that_it_had():
    tasks = [task(str(index), source="ab"[index % 2]) for index in range(30)]
    held = unrecorded_split.hold_out(tasks, 0.2, lambda own: own.source)[1]
    assert [own.id for own in held] == ["1", "4", "6", "16", "22", "25"]


def test_the_limit_takes_a_fixed_mix_in_file_order():
    tasks = [task(f"{index:03}", answer=index // 50) for index in range(100)]
    chosen = at_most(20, tasks)
    assert chosen == at_most(20, tasks) == sorted(chosen, key=lambda task: task.id)
    assert (len(chosen), len(Counter(task.answer for task in chosen))) == (20, 2)


def test_overlap_looks_at_every_turn():
    def asked(*earlier, role="user"):
        return task("Why?", history=(Observation(earlier, role),))

    train = [asked(Image(picture(1))), asked(Text("One")), task("Why?")]
    leaked = [task("Other", picture(1)), asked(Text("One")), asked(Text("Be brief."), role="system")]
    assert overlapping(train, [*leaked, asked(Text("Two")), asked(Image(picture(2)))]) == leaked


def test_damaged_and_missing_images_stop_nothing(tmp_path):
    (tmp_path / "bad.png").write_text("<html>")
    tasks = [task("a", tmp_path / "bad.png"), task("b", tmp_path / "gone.png"), task("c", picture())]
    assert [len(side) for side in held_out(tasks, 0.01)] == [2, 1]
    before = fingerprint(tasks)
    (tmp_path / "bad.png").write_bytes(picture())
    assert fingerprint(tasks) != before


def test_the_fingerprint_covers_all_that_a_task_says():
    base = task("Q", picture(), answer="1")
    changes = [
        {"id": "2"},
        {"prompt": Observation((Image(picture(1)), Text("Q")))},
        {"prompt": Observation((Text("Q"), Image(picture())))},
        {"history": (Observation((Text("S"),), "system"),)},
        {"history": (Observation((Text("S"),), "user"),)},
        {"answer": 1},
        {"verifier": "match"},
        {"demonstration": "D"},
        {"source": "other"},
        {"spatial": True},
        {"columns": {"mine": {1: object(), "a": 2}}},
    ]
    prints = {fingerprint([replace(base, **change)]) for change in [{}, *changes]}
    assert len(prints) == len(changes) + 1
    assert fingerprint([replace(base, columns={"mine": {1: object(), "a": 2}})]) in prints


@pytest.mark.parametrize(
    ("suffix", "text"),
    [
        ("jsonl", '{"prompt": "Café?\\nSay.", "image": "a.png", "answer": "007"}\n{"prompt": "B", "answer": "NA"}\n'),
        ("csv", 'prompt,image,answer\n"Café?\nSay.",a.png,007\nB,,NA\n'),
    ],
)
def test_the_fingerprint_survives_moving_and_saving_again(tmp_path, suffix, text):
    def print_of(path, data):
        path.write_bytes(data)
        loaded = load_source(SourceConfig(path=str(path)))
        assert [task.answer for task in loaded.tasks] == ["007", "NA"]
        return fingerprint(loaded.tasks)

    (tmp_path / "old").mkdir()
    (tmp_path / "old" / "a.png").write_bytes(picture())
    clean = print_of(tmp_path / "old" / f"clean.{suffix}", text.encode())
    shutil.move(tmp_path / "old", tmp_path / "new")
    for encoding in ("utf-8-sig", "utf-16"):
        saved = f"\n{text}".replace("\n", "\r\n").encode(encoding)
        assert print_of(tmp_path / "new" / f"{encoding}.{suffix}", saved) == clean
