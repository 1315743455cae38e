"""Plants a secret in each kind of place, and searches all that the commands print and write."""

import io
import json
import os
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import yaml

import mmrl
from mmrl.caches import cache_file
from tests.runs.test_tracking import wandb_records
from tests.support.offline import run_offline
from tests.support.rows import picture, read_rows, write_rows
from tests.support.runs import command, outcome

SECRET, ROTATED = "s3cr3t-one", "s3cr3t-two"
CODE = """
import mmrl

class App(mmrl.Env):
    def __init__(self, url, instance, fails=True):
        assert "s3cr3t" in url and "s3cr3t" in instance
        self.url, self.fails = url, fails
        print("Connecting to", instance)

    def reset(self, task):
        assert "token=s3cr3t" in task.prompt.text
        self.task = task
        return f"You are at {self.url}" if self.fails else "Welcome"

    def step(self, action):
        if self.fails and self.task.columns["fails"] and action.tokens and action.tokens[0] % 2:
            password = self.url.split(":")[2].partition("@")[0]
            raise OSError(f"{self.url} refused the password {password}, says {__file__}")
        return mmrl.Transition(ending="success")

def judged(response, url):
    assert "s3cr3t" in url
    return len(response) % 3 / 2
"""


def holding(text, *paths):
    files = [file for path in paths for file in (path, *path.rglob("*")) if file.is_file()]
    assert files
    return [str(file) for file in files if str(text).encode() in file.read_bytes()]


@pytest.fixture
def planted(settings, tmp_path):
    (own := tmp_path / "my private files").mkdir()
    (own / "code.py").write_text(CODE)
    shutil.copytree(settings["model.name"], own / "model")
    row = {"prompt": f"Open http://shop.test/?token={SECRET}", "source": f"http://shop.test/?key={SECRET}"}
    rows = [row | {"id": f"http://shop.test/?n={n}&token={SECRET}", "seed": n, "fails": n > 0} for n in range(4)]
    return settings | {
        "model.name": str(own / "model"),
        "data.train": str(write_rows(own / "rows.jsonl", rows)),
        "data.eval": str(write_rows(own / "test.jsonl", [each | {"seed": each["seed"] + 9} for each in rows])),
        "data.system_prompt": f"Read http://shop.test/guide?page=2&key={SECRET}",
        "env.name": f"{own}/code.py:App",
        "env.options": {"url": f"http://me:{SECRET}@shop.test/"},
        "env.instances": [f"http://shop.test/?user={SECRET}"],
        "rewards": [{"name": f"{own}/code.py:judged", "options": {"url": f"http://judge.test/v1?key={SECRET}"}}],
        "eval.limit": 4,
        "train.steps": 1,
    }


@pytest.mark.slow
def test_no_secret_is_printed_or_stored_and_no_folder_is_shared(planted, cli, tmp_path):
    run, export, other = Path(planted["run.dir"]), tmp_path / "export", tmp_path / "other"
    logged = planted | {"run.loggers": ["wandb", "tensorboard"]}
    trained = run_offline(command("train", "image_qa", logged), {"WANDB_MODE": "offline"})
    assert "Connecting to http://shop.test/?user=***" in trained.stderr
    assert "goes on without" not in trained.stderr
    shutil.copytree(run, other)
    (other / "config.yaml").write_text((run / "config.yaml").read_text().replace("rows.jsonl", "more.jsonl"))
    results = [
        cli("check", "image_qa", planted | {"env.workers": 0}, "--json"),
        cli("report", run),
        cli("report", run, other, "--out", tmp_path / "comparison.html"),
        cli("export", run, export, "--checkpoint", "last"),
    ]
    assert [result.status for result in results] == [0] * 4, results
    assert json.loads(results[0].out)["episode"]
    assert SECRET not in trained.stdout + trained.stderr + repr(results)
    assert not holding(SECRET, run, export, tmp_path / "comparison.html", Path(os.environ["XDG_CACHE_HOME"]))

    report = (run / "report.html").read_text()
    assert "http://***@shop.test/ refused the password ***, says .../code.py" in report
    assert len({row["id"] for row in read_rows(run / "evals/step_000000/predictions.jsonl")}) == 4
    (wandb,) = run.glob("wandb/offline-run-*")
    shared = [run / "report.html", tmp_path / "comparison.html", run / "tensorboard", wandb / "files", export]
    # An artifact's record tells wandb's own uploader where its files lie.
    sent = "".join(str(own) for own in wandb_records(next(wandb.glob("*.wandb"))) if not own.HasField("artifact"))
    for private in (tmp_path.parent, "private files", Path.cwd(), f"{Path.home()}/"):
        assert not holding(private, *shared)
        assert str(private) not in sent
    assert ".../rows.jsonl" in sent
    assert mmrl.load_agent(export).answer("Hello?") is not None
    assert "guide?page=2&key=***" in (export / "mmrl.json").read_text()


def test_a_run_is_given_its_secrets_again_and_they_may_have_changed(planted, cli, tmp_path, monkeypatch):
    planted |= {"env.workers": 0, "env.options.fails": False, "data.system_prompt": None, "algorithm": "arpo"}
    run, whole = Path(planted["run.dir"]), tmp_path / "whole"
    assert cli("train", "image_qa", planted).status == 0
    for words in (("train", run / "config.yaml"), ("eval", run, "--checkpoint", "last")):
        refused = cli(*words)
        assert (refused.status, "Give it again, as in env.options.url=..." in refused.err) == (2, True)

    urls = [planted["env.options"]["url"], *planted["env.instances"], planted["rewards"][0]["options"]["url"]]
    monkeypatch.setenv("MMRL_URLS", " ".join(urls).replace(SECRET, ROTATED))
    assert cli("eval", run, "--checkpoint", "last").status == 0
    assert cli("train", run / "config.yaml", {"train.steps": 2}).status == 0
    assert cli("train", "image_qa", planted | {"train.steps": 2, "run.dir": str(whole)}).status == 0
    assert outcome(run) == outcome(whole)
    assert not holding("s3cr3t", run)

    moved = cli("train", "image_qa", planted | {"train.steps": 3, "env.options.url": f"http://me:{SECRET}@b.test/"})
    assert "http://***@b.test/" in moved.err


def test_a_run_that_the_first_release_stored_with_its_secrets_opens_and_resumes(planted, cli):
    planted |= {"env.workers": 0, "env.options.fails": False, "data.system_prompt": None}
    run = Path(planted["run.dir"])
    assert cli("train", "image_qa", planted).status == 0
    (run / "config.yaml").write_text(
        (run / "config.yaml").read_text().replace("***@", f"me:{SECRET}@").replace("***", SECRET)
    )
    shutil.rmtree(cache_file("trusted", "").parent)
    stored, reward = yaml.safe_load((run / "config.yaml").read_text())["env"], planted["rewards"][0]
    cache_file("trusted", "").parent.mkdir()
    for risk in ([stored["name"], stored["options"], stored["instances"]], reward["options"], reward["name"]):
        cache_file("trusted", risk if isinstance(risk, str) else json.dumps(risk, sort_keys=True)).touch()
    assert cli("eval", run, "--checkpoint", "last").status == 0
    assert cli("train", run / "config.yaml", {"train.steps": 2}).status == 0
    assert not holding(SECRET, run)


@pytest.fixture
def pictures():
    """The address of a server that has the pictures `/N.png` for whoever gives a login or a token."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            name = self.path[1:].partition(".")[0]
            if not (name.isdecimal() and ("s3cr3t" in self.path or self.headers["Authorization"])):
                self.send_error(403)
                return
            picture(seed=int(name)).save(file := io.BytesIO(), "PNG")
            self.send_response(200)
            self.end_headers()
            self.wfile.write(file.getvalue())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


def test_pictures_that_are_signed_anew_keep_their_side_and_their_run(settings, pictures, cli, tmp_path):
    def sign(secret, *more):
        urls = [f"http://{pictures}/{n}.png?Expires={ord(secret[-1])}&token={secret}" for n in range(20)]
        urls += [f"http://me:{secret}@{pictures}/20.png", *more]
        rows = [{"prompt": "Colour?", "images": [url], "answer": "red"} for url in urls]
        content = [{"type": "image_url", "image_url": {"url": urls[0]}}, {"type": "text", "text": "Which colour?"}]
        rows.append({"messages": [{"role": "user", "content": content}], "answer": "red"})
        return settings | {"data.train": str(write_rows(tmp_path / "rows.jsonl", rows)), "data.allow_urls": True}

    checked = cli("check", "image_qa", sign(SECRET, f"http://{pictures}/gone.png?token={SECRET}"), "--json")
    (error,) = (own["message"] for own in json.loads(checked.out)["problems"] if own["level"] == "error")
    assert "gone.png?token=*** could not be downloaded" in error
    results = [
        cli("train", "image_qa", sign(secret) | {"train.steps": steps, "eval.limit": 8})
        for steps, secret in enumerate((SECRET, ROTATED), start=1)
    ]
    assert [result.status for result in results] == [0, 0], results
    assert "the run differs" not in results[1].err
    run = Path(settings["run.dir"])
    assert len({tuple(row["id"] for row in read_rows(file)) for file in run.glob("evals/*/predictions.jsonl")}) == 1
    assert "s3cr3t" not in repr([checked, results])
    assert not holding("s3cr3t", run)
