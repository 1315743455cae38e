import base64
import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import PIL.Image
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mmrl.config.data import SourceConfig
from mmrl.data import downloads
from mmrl.data.fingerprints import fingerprint
from mmrl.data.media import stow
from mmrl.data.sources import load_source
from mmrl.errors import InputError
from mmrl.modalities.image import load_image
from tests.support.loading import load, picture, problem_of, task_of, write_rows

DATA = picture(7)
BASE64 = base64.b64encode(DATA).decode()
URI = f"data:image/png;base64,{BASE64}"
MP4 = b"\0\0\0\x18ftypmp42" + bytes(40)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "photos").mkdir()
    for name in ("photos/new.png", "photos/a b.png", "a;b.png"):
        (tmp_path / name).write_bytes(DATA)
    return tmp_path


def test_every_spelling_gives_the_same_image(folder):
    path = folder / "photos" / "a b.png"
    spellings = [
        *("photos/a b.png", " photos\\a b.png ", str(path), path, path.as_uri(), "a;b.png"),
        *(DATA, URI, BASE64, base64.encodebytes(DATA).decode(), base64.urlsafe_b64encode(DATA).decode().rstrip("=")),
        *({"bytes": DATA, "path": "gone.png"}, {"bytes": None, "path": str(path)}, {"image": URI}, {"url": URI}),
        load_image(DATA),
    ]
    for spelling in spellings:
        (image,) = task_of({"prompt": "Q", "image": spelling}, media_dir=folder).images
        assert load_image(image.source) == load_image(DATA), spelling


@pytest.mark.parametrize(
    "cell",
    [
        '["photos/new.png", "photos/a b.png"]',
        "['photos/new.png', 'photos/a b.png']",
        r'["photos\new.png", "photos\a b.png"]',
        r"['photos\\new.png', 'photos\\a b.png']",
        "[photos/new.png, photos/a b.png]",
        "photos/new.png; photos/a b.png;",
        r"photos\new.png|photos\a b.png",
    ],
)
def test_a_cell_may_list_images(folder, cell):
    images = task_of({"prompt": "Q", "images": cell}, media_dir=folder).images
    assert [image.source.name for image in images] == ["new.png", "a b.png"]


def test_paths_start_beside_the_rows(folder):
    path = write_rows(folder / "photos" / "rows.jsonl", [{"prompt": "Q", "image": "new.png"}])
    assert load_source(SourceConfig(path=path)).tasks[0].images[0].source == folder / "photos" / "new.png"


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Q", "images": [DATA], "extra_info": {"mask": URI}},
        {"prompt": "Q", "image": BASE64},
        {"prompt": "Q", "images": json.dumps([URI])},
        {"prompt": "Q", "images": f"{URI};{URI}"},
        {"query": f"<img>{URI}</img>Q"},
        {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": URI}}]}]},
    ],
)
def test_embedded_images_are_neither_decoded_nor_kept_in_the_columns(monkeypatch, row):
    monkeypatch.setattr(PIL.Image, "open", lambda *_: pytest.fail("opened"))
    task = task_of(row)
    assert not isinstance(task.images[0].source, bytes)
    assert task.images[0].source.read_bytes() == DATA
    assert BASE64 not in json.dumps(task.columns)


@pytest.mark.parametrize(
    ("image", "message"),
    [
        ("b.png", "b.png not found (looked in"),
        ("x" * 5000, "not found"),
        ("a\0.png", "not found"),
        ("data:image/png;base64,!!", "not valid base64"),
        ("s3://bucket/a.png", "only http and https"),
        ("http://127.0.0.1/a.png", "data.allow_urls"),
        (7, "must be a path"),
        ({"name": "a.png"}, "no value under any of bytes"),
    ],
)
def test_an_image_that_cannot_be_had_is_named(folder, image, message):
    assert message in problem_of({"prompt": "Q", "image": image}, media_dir=folder)


@pytest.mark.parametrize("value", ["a.JPG", ["a.png"], "['a.png']", DATA, URI, {"bytes": DATA}, load_image(DATA)])
def test_an_image_that_the_model_would_never_see_is_refused(value):
    assert "Set data.columns.images=photo" in problem_of({"prompt": "Q", "photo": value})
    assert not task_of({"prompt": "Q", "photo": value, "images": []}).images


def test_other_columns_are_not_mistaken_for_media():
    assert not task_of({"prompt": "Open a.png", "answer": "a.png", "hash": b"\1\2", "code": "A" * 80}).images
    assert "the video in `clip`" in problem_of({"prompt": "Q", "clip": "a.mp4"})


@settings(derandomize=True, database=None, deadline=None, max_examples=50)
@given(st.binary(min_size=3, max_size=60), st.from_regex(r"[A-Za-z ]{0,80}", fullmatch=True))
def test_data_uris_round_trip_and_text_stays_text(data, text):
    stowed = stow([f"data:image/png;base64,{base64.b64encode(data).decode()}", text], "row 1")
    assert [stowed[0].read_bytes(), stowed[1]] == [data, text]


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        self.server.logins.append(self.headers["Authorization"])
        body = {"/page": b"<html>", "/a.mp4": MP4}.get(self.path, DATA)
        target = {"/moved": "/a.png", "/ftp": f"ftp://127.0.0.1:{self.server.server_port}/a.png"}.get(self.path)
        target = f"http://localhost:{self.server.server_port}/a.png" if self.path.startswith("/away") else target
        with contextlib.suppress(OSError):
            if self.server.faults:
                if status := self.server.faults.pop(0):  # None drops the connection
                    self.send_response(status)
                    self.send_header("Retry-After", self.server.retry_after)
                    self.end_headers()
                return
            if self.path == "/drip":
                self.wfile.write(b"HTTP/1.0 200 OK\r\nX-Slow: ")
                while not self.server.closing.wait(0.02):
                    self.wfile.write(b"x")
                return
            self.send_response(302 if target else 404 if self.path == "/gone" else 200)
            self.send_header("Location", target)
            if self.path != "/unmeasured":
                self.send_header("Content-Length", str(len(body) + (self.path == "/cut")))
            self.end_headers()
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(downloads, "FIRST_PAUSE", 0.001)
    monkeypatch.setattr(downloads, "_hosts_down", set())
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.faults, server.retry_after = [], ""
        server.requests, server.logins, server.closing = [], [], threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.closing.set()
        server.shutdown()


def test_a_url_is_fetched_once_on_first_use(server, tmp_path):
    row = {"prompt": "Q", "image": f"{server.url}/é b.png"}
    tasks = load(row, row, allow_urls=True).tasks
    before = fingerprint(tasks)
    assert not server.requests
    assert [load_image(task.images[0].source) for task in tasks] == [load_image(DATA)] * 2
    assert (server.requests, fingerprint(tasks)) == (["/%C3%A9%20b.png"], before)
    assert [file.read_bytes() for file in (tmp_path / "mmrl" / "downloads").iterdir()] == [DATA]


def test_a_video_is_fetched_on_first_use_and_may_be_larger(server, monkeypatch):
    monkeypatch.setattr(downloads, "MAX_BYTES", 10)
    videos = [f"{server.url}/a.mp4", f"{server.url}/page", [f"{server.url}/1.png"]]
    task = task_of({"prompt": "Q", "videos": videos}, allow_urls=True)
    assert fingerprint([task])
    assert not server.requests
    assert task.videos[0].source.read_bytes() == MP4
    with pytest.raises(InputError, match="not a video"):
        task.videos[1].source.read_bytes()
    assert task.videos[2].source[0].source.kind == "image"


def test_a_redirect_is_followed_with_no_proxy_for_this_machine(server, monkeypatch):
    monkeypatch.setenv("http_proxy", server.url)  # which would be asked for whole URLs
    monkeypatch.setenv("no_proxy", "")
    assert downloads.Download(f"{server.url}/moved").read_bytes() == DATA
    assert server.requests == ["/moved", "/a.png"]


def test_a_login_goes_to_its_own_host_and_into_no_log(server, caplog):
    caplog.set_level("INFO", "httpx")
    url = server.url.replace("//", "//me:s3cr3t@") + "/away?token=s3cr3t"
    assert downloads.Download(url).read_bytes() == DATA
    assert server.logins == [f"Basic {base64.b64encode(b'me:s3cr3t').decode()}", None]
    assert "/away" in caplog.text
    assert "s3cr3t" not in caplog.text


@pytest.mark.parametrize(
    ("path", "limits", "cause"),
    [
        ("/gone", {}, "404"),
        ("/page", {}, "not an image"),
        ("/ftp", {}, "unsupported protocol 'ftp"),
        ("/a.png", {"MAX_BYTES": 10}, "larger than 10 bytes"),
        ("/unmeasured", {"MAX_BYTES": 10}, "larger than 10 bytes"),
    ],
)
def test_a_lasting_failure_is_named_and_neither_kept_nor_repeated(server, monkeypatch, tmp_path, path, limits, cause):
    for name, limit in limits.items():
        monkeypatch.setattr(downloads, name, limit)
    (image,) = task_of({"prompt": "Q", "image": server.url + path}, allow_urls=True).images
    for _ in range(2):
        with pytest.raises(InputError, match=f"^{server.url}{path} could not be downloaded .*{cause}"):
            load_image(image.source)
    assert len(server.requests) <= 1
    assert not (tmp_path / "mmrl").exists()


def test_a_download_outlasts_faults_that_pass(server):
    server.faults = [503, None, 429, 408, 500]
    assert downloads.Download(f"{server.url}/a.png").read_bytes() == DATA
    assert len(server.requests) == 6


@pytest.mark.parametrize(("retry_after", "tries"), [("", downloads.MAX_TRIES), ("100", 1)])
def test_a_busy_server_is_asked_again_at_the_next_use(server, retry_after, tries):
    server.faults, server.retry_after, download = [503] * tries, retry_after, downloads.Download(f"{server.url}/a.png")
    with pytest.raises(InputError, match=r"\(HTTP status 503\). Try again"):
        download.read_bytes()
    assert len(server.requests) == tries  # a pause that would pass the deadline is not begun
    assert download.read_bytes() == DATA


def test_a_host_that_is_down_gets_one_try_a_file_until_it_answers(server):
    server.faults = [None] * (downloads.MAX_TRIES + 1)
    for name in "ab":
        with pytest.raises(InputError, match="Try again"):
            downloads.Download(f"{server.url}/{name}.png").read_bytes()
    assert server.requests.count("/b.png") == 1
    assert downloads.Download(f"{server.url}/b.png").read_bytes() == DATA
    server.faults = [None]
    assert downloads.Download(f"{server.url}/a.png").read_bytes() == DATA


@pytest.mark.parametrize(
    ("path", "deadline", "cause"), [("/cut", 30, "without sending complete"), ("/drip", 0.3, "within 0.3 seconds")]
)
def test_a_part_of_a_file_is_never_kept(server, monkeypatch, tmp_path, path, deadline, cause):
    monkeypatch.setattr(downloads, "DEADLINE", deadline)
    with pytest.raises(InputError, match=cause):
        downloads.Download(server.url + path).read_bytes()
    assert not (tmp_path / "mmrl").exists()
