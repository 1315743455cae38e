"""What follows a first run: branch with more rows, sweep, compare, merge, export and predict."""

import json
import shutil
import sys
from pathlib import Path

import pytest

import mmrl
from tests.support.offline import run_offline
from tests.support.rows import colour_rows, read_rows, write_rows

pytestmark = pytest.mark.slow
TEMPLATE = "{prompt} One word."


@pytest.fixture
def week(settings):
    """A recipe that learns colours, with few rows at first and more later."""
    rows = read_rows(colour_rows(Path("colours"), 110))
    write_rows(Path("colours/few.jsonl"), rows[:30])
    changes = {"data.train": "colours/few.jsonl", "data.prompt_template": TEMPLATE, "data.near_copies": False}
    changes |= {
        "algorithm": "sft",
        "rewards": ["verifier"],
        "train.steps": 30,
        "eval.limit": 40,
        "data.validation": 0.45,
    }
    return {key: value for key, value in (settings | changes).items() if key not in ("run.dir", "train.learning_rate")}


def check_week(first, branch, swept, compared, merged, predicted):
    splits = [json.loads((Path(run) / "split.json").read_text())["train"] for run in (first, branch)]
    assert not [key for key, (side, _) in splits[0].items() if side == "train" and splits[1][key][0] == "test"]
    summary = json.loads((Path(branch) / "summary.json").read_text())
    assert summary["parent"] == {"name": "first", "step": 30, "keeps_optimizer": True}
    assert summary["eval_before"]["score"] == 1  # the parent's

    assert [own["name"] for own in swept["setups"]] == ["learning_rate=1e-06", "learning_rate=0.01"]
    assert swept["best"] == "learning_rate=0.01"
    assert all(len(own["validation"]["scores"]) == 2 for own in swept["setups"])

    base, trained = compared["models"]
    assert (base["score"], trained["score"], trained["gain"]["score"]) == (0, 1, 1)
    assert trained["gain"]["interval"][0] > 0
    assert "Fixed <b>40</b>" in Path(compared["report"]).read_text()

    assert merged["score"] == 1
    assert merged["settings"]["data.prompt_template"] == TEMPLATE
    assert [(line["id"], line["response"]) for line in predicted] == [
        (f"{number}.png", ("red", "blue")[number % 2]) for number in range(6)
    ]
    assert {line["prompt"] for line in predicted} == {"Colour? One word."}


def new_pictures():
    colour_rows(Path("new"), 6).unlink()
    return "new"


def test_by_commands(week, cli):
    def run(*words):
        result = cli(*words)
        assert result.status == 0, result.err
        return result.out

    more, rate = {"data.train": "colours/rows.jsonl"}, "train.learning_rate=0.01"
    run("train", "image_qa", "run.dir=first", rate, week)
    run(
        "train",
        "image_qa",
        "--from",
        "first",
        "run.dir=branch",
        "train.learning_rate=1e-3",
        week | more | {"train.steps": 2},
    )
    over = ["--over", "train.learning_rate=[0.000001, 0.01]", "--over", "run.seed=[0, 1]"]
    swept = json.loads(run("sweep", "image_qa", *over, "--json", week | more))
    assert "*  0.01" in run("sweep", "image_qa", *over, week | more)
    rows = ["data.eval=colours/rows.jsonl", "eval.limit=40"]
    compared = json.loads(run("compare", week["model.name"], "branch", *rows, "rollout.max_new_tokens=4", "--json"))
    run("merge", "first", "branch:last", "--out", "merged")
    run("export", "branch", "adapter", "--adapter")
    run("predict", "adapter", new_pictures(), "--out", "answers.jsonl")
    merged = json.loads(run("eval", "merged", *rows, "--json"))
    check_week("first", "branch", swept, compared, merged, read_rows(Path("answers.jsonl")))


def test_in_python(week):
    more = {"data.train": "colours/rows.jsonl"}
    first = mmrl.train(week, {"run.dir": "first", "train.learning_rate": 0.01, "model.connector": "full"})
    branch = mmrl.train(week, more | {"train.steps": 2, "train.learning_rate": 1e-3}, parent=first)
    swept = mmrl.sweep(week, {"train.learning_rate": [1e-6, 0.01], "run.seed": [0, 1]}, more)
    rows = {"data.eval": "colours/rows.jsonl", "eval.limit": 40}
    compared = mmrl.compare([week["model.name"], branch], rows | {"rollout.max_new_tokens": 4})
    mmrl.merge([first, branch], "merged")
    mmrl.export(branch, "adapter", adapter=True)
    assert mmrl.predict("adapter", new_pictures(), "answers.jsonl")["rows"] == 6
    check_week(first, branch, swept, compared, mmrl.evaluate("merged", rows), read_rows(Path("answers.jsonl")))
    assert "Where this run branched" in mmrl.report(branch).read_text()


def test_the_notebook_runs(tiny, tmp_path):
    notebook = shutil.copy(Path(__file__).parents[1] / "notebooks/week.ipynb", tmp_path)
    execute = [Path(sys.executable).with_name("jupyter-execute"), "--inplace", notebook]
    run_offline(execute, {"MMRL_MODEL": tiny(), "JUPYTER_PATH": str(Path(sys.prefix, "share/jupyter"))}, cwd=tmp_path)
    assert all(cell["execution_count"] for cell in json.loads(Path(notebook).read_text())["cells"] if "outputs" in cell)
    assert (tmp_path / "exports/second/adapter_model.safetensors").is_file()
