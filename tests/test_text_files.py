import codecs

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mmrl.errors import InputError
from mmrl.text_files import known_encoding, read_lines, read_text

TEXT = "name: café “au lait”\nprice: 3 €\n"


def saved(folder, data):
    path = folder / "file.txt"
    path.write_bytes(data)
    return path


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_every_way_of_saving_gives_the_same_text(tmp_path, encoding, end):
    assert read_text(saved(tmp_path, TEXT.replace("\n", end).encode(encoding))) == TEXT


@pytest.mark.parametrize("data", [b"", codecs.BOM_UTF8, codecs.BOM_UTF16_LE])
def test_an_empty_file_has_no_text(tmp_path, data):
    assert read_text(saved(tmp_path, data)) == ""


CODE_PAGES = [("Plzeň", "cp1250"), ("Muğla", "cp1254"), ("да", "cp1251"), ("café", "cp1252"), ("東京", "shift_jis")]


@pytest.mark.parametrize(("word", "encoding"), [*CODE_PAGES, ("plain", "utf-16-le")])
def test_another_encoding_is_read_only_when_it_is_named(tmp_path, word, encoding):
    path = saved(tmp_path, word.encode(encoding))
    assert "".join(read_lines(path, encoding, 100)) == word
    with pytest.raises(InputError, match=r"file.txt line 1: not valid utf-8 text.* data.encoding"):
        list(read_lines(path, None, 100))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32"])
def test_a_byte_order_mark_wins_over_the_named_encoding(tmp_path, encoding):
    assert "".join(read_lines(saved(tmp_path, TEXT.encode(encoding)), "cp1251", 100)) == TEXT


@pytest.mark.parametrize("name", ["cp9999", "base64", "rot13", "utf-16", "idna", ""])
def test_a_name_that_decodes_no_file_is_refused(name):
    with pytest.raises(ValueError, match="such as cp1252"):
        known_encoding(name)


@pytest.mark.parametrize(
    ("data", "line"),
    [
        ("é\nb\n".encode() + b"\xe9\n", 3),
        ("é\n".encode() + b"\r\n" * 70_000 + b"\xe9\n", 70_002),
        (b"a\rb\0", 2),
        ("a\nb\nc".encode("utf-16")[:-1], 3),
    ],
    ids=["mixed", "mixed far apart", "binary", "cut utf-16"],
)
def test_damaged_text_is_refused_by_line(tmp_path, data, line):
    with pytest.raises(InputError, match=f"line {line}: not valid .* Save it as UTF-8.$"):
        read_text(saved(tmp_path, data))


def test_nul_is_named(tmp_path):
    with pytest.raises(InputError, match="It holds NUL: remove that"):
        read_text(saved(tmp_path, b"a\0"))


def test_a_file_past_its_limit_is_refused(tmp_path):
    assert read_text(saved(tmp_path, b"abc"), limit=3) == "abc"
    with pytest.raises(InputError, match="more than 3 characters"):
        read_text(saved(tmp_path, b"abcd"), limit=3)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(InputError, match=r"Cannot read .*absent: No such file"):
        read_text(tmp_path / "absent")


def test_a_long_line_is_cut_and_the_next_is_whole(tmp_path):
    first, long, last = read_lines(saved(tmp_path, b"a\n" + b"x" * 1000 + b"\nb"), None, limit=100)
    assert (first, last) == ("a\n", "b")
    assert len(long) == 101


@settings(derandomize=True, database=None, deadline=None)
@given(
    lines=st.lists(st.text("ab é€😀\u2028\x0c", max_size=6), max_size=6),
    end=st.sampled_from(["\n", "\r\n", "\r"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]),
)
def test_lines_break_only_at_line_ends(tmp_path_factory, lines, end, encoding):
    path = saved(tmp_path_factory.getbasetemp(), "".join(line + end for line in lines).encode(encoding))
    assert list(read_lines(path, None, limit=100)) == [line + "\n" for line in lines]
