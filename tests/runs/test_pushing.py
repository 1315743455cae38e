"""The real huggingface_hub client, against a stand-in for a hub on loopback."""

import base64
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

import mmrl
from mmrl import InputError, RunError


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.answer([] if "/tree/" in self.path else {"id": "me/model", "private": self.server.private})

    def do_POST(self):
        body, hub = self.rfile.read(int(self.headers["Content-Length"])), self.server
        if hub.refuses:
            self.answer({"error": "Invalid credentials"}, 401)
        elif self.path == "/api/repos/create":
            asked = json.loads(body)
            hub.private = (
                asked.get("private", asked.get("visibility") == "private") if hub.private is None else hub.private
            )
            self.answer({"url": f"{hub.address}/me/model"})
        elif "/preupload/" in self.path:
            listed = json.loads(body)["files"]
            self.answer(
                {"files": [{"path": own["path"], "uploadMode": "regular", "shouldIgnore": False} for own in listed]}
            )
        elif "/commit/" in self.path:
            sent = (line["value"] for line in map(json.loads, body.splitlines()) if line["key"] == "file")
            hub.files |= {own["path"]: base64.b64decode(own["content"]) for own in sent}
            self.answer({"commitUrl": f"{hub.address}/me/model/commit/{'0' * 40}", "commitOid": "0" * 40})
        else:
            self.answer({})

    def answer(self, value, status=200):
        self.send_response(status)
        self.send_header("Content-Length", str(len(data := json.dumps(value).encode())))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch):
    server = HTTPServer(("127.0.0.1", 0), Hub)
    server.address, server.files, server.private, server.refuses = (
        f"http://127.0.0.1:{server.server_port}",
        {},
        None,
        False,
    )
    monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", server.address)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_XET", True)
    monkeypatch.setenv("HF_TOKEN", "for-the-test")
    threading.Thread(target=server.serve_forever, daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def test_an_export_goes_up_whole_with_its_card_and_nothing_else(settings, hub, cli, tmp_path):
    mmrl.export(run := mmrl.train("image_qa", settings | {"eval.limit": 4}), "export", checkpoint="last")
    written = {path.name: path.read_bytes() for path in Path("export").iterdir()}
    Path("export/rows.jsonl").write_text("Private.")
    assert cli("push", "export", "me/model").out == f"It is at {hub.address}/me/model\n"
    assert (hub.files, hub.private) == (written, True)
    card = written["README.md"].decode()
    assert "It was trained on ` rows.jsonl `" in card
    assert "train.learning_rate: 0.01" in card
    assert f"| This model | {run.summary['eval_after']['score']:.3f} |" in card
    assert str(tmp_path.parent) not in card

    hub.private = False
    with pytest.raises(InputError, match="exists and is public"):
        mmrl.push("export", "me/model")
    with pytest.raises(InputError, match="is not an export"):
        mmrl.push(run, "me/model")
    hub.private = hub.refuses = True
    with pytest.raises(RunError, match="hf auth login"):
        mmrl.push("export", "me/model")
