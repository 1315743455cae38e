"""The cache on disk: its bound, its permissions, and what it does with damage."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from mmrl.caches import DiskCache

MB = 2**20


def size_of(folder):
    return sum(path.stat().st_size for path in folder.iterdir())


def age(folder, seconds):
    for path in folder.iterdir():
        os.utime(path, (path.stat().st_mtime - seconds,) * 2)


def test_entries_are_private_and_belong_to_their_scope(tmp_path, monkeypatch):
    DiskCache(folder := tmp_path / "cache", MB, "one").write("key", b"value")
    assert [DiskCache(folder, MB, scope).read("key") for scope in ("one", "other")] == [b"value", None]
    assert [path.stat().st_mode & 0o777 for path in (folder, *folder.iterdir())] == [0o700, 0o600]
    monkeypatch.setattr(os, "getuid", lambda: os.geteuid() + 1)
    assert DiskCache(folder, MB, "one").read("key") is None


@pytest.mark.parametrize("damage", [lambda _: b"", lambda whole: whole[:-1], lambda whole: whole[:-1] + b"?"])
def test_a_damaged_entry_is_a_miss_and_is_replaced(tmp_path, damage):
    (cache := DiskCache(tmp_path, MB, "")).write("key", b"value")
    (path,) = tmp_path.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert cache.read("key") is None
    cache.write("key", b"value")
    assert cache.read("key") == b"value"


def test_a_folder_that_cannot_be_made_keeps_nothing(tmp_path):
    (tmp_path / "file").touch()
    (cache := DiskCache(tmp_path / "file/cache", MB, "")).write("key", b"value")
    assert cache.read("key") is None


def test_the_entries_that_were_used_longest_ago_make_room_and_other_files_stay(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for key in "abc":
        DiskCache(tmp_path, 7 * MB, "").write(key, bytes(2 * MB))
        age(tmp_path, 10)
    cache = DiskCache(tmp_path, 7 * MB, "")
    assert cache.read("a")
    cache.write("d", bytes(2 * MB))
    assert [key for key in "abcd" if cache.read(key)] == ["a", "c", "d"]
    cache.write("e", bytes(2 * MB))  # all three are in use, and evicting them in turn would leave no hit
    assert [key for key in "abcde" if cache.read(key)] == ["a", "c", "d"]
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_it_leaves_a_nearly_full_disk_to_the_checkpoints(tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=25 * MB - size_of(tmp_path)))
    cache = DiskCache(tmp_path, 1000 * MB, "")
    for key in "abcd":
        cache.write(key, bytes(MB))
    assert [key for key in "abcd" if cache.read(key)] == ["a", "b"]


def test_writers_that_share_a_folder_read_whole_entries_and_stay_near_the_bound(tmp_path):
    def work(writer):
        cache = DiskCache(tmp_path, 8 * MB, "")
        for number in range(100):
            for key in (number % 5, 5 + 100 * writer + number):
                cache.write(str(key), content := str(key).encode() * 20_000)
                assert cache.read(str(key)) in (content, None)
        return cache.read("0")

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(work, range(4))) == [b"0" * 20_000] * 4
    assert 4 * MB < size_of(tmp_path) < 9 * MB
