"""What the demo refuses before it loads a model."""

import sys
from dataclasses import replace

import pytest

from mmrl.errors import InputError
from mmrl.runs.checksums import write_checksums
from mmrl.runs.folder import RunFolder
from mmrl.runs.reopening import unusable_rewards
from mmrl.runs.trust import trust
from mmrl.ui.demo.opening import open_run
from mmrl.ui.demo.uploads import uploaded_task
from tests.support.rows import colour_rows, picture, write_rows
from tests.ui.made_up import begun


def run_with(path, settings=None):
    folder = begun(path / "run", settings)
    write_checksums(folder.checkpoint_dir(1))
    return folder.path


def test_a_missing_gradio_is_explained(cli, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "gradio", None)
    status, _, error = cli("demo", run_with(tmp_path))
    assert (status, "pip install gradio" in error) == (2, True)


@pytest.mark.parametrize(
    ("settings", "checkpoint", "message"),
    [
        ({}, "0", "always shows"),
        ({}, "7", "has no checkpoint 7"),
        ({"env": "own.py:World"}, "last", "name it again in env="),
        ({"tools": ["own.py:look"]}, "last", "Name its tools again"),
    ],
)
def test_wrong_checkpoints_and_unknown_code_are_refused(tmp_path, settings, checkpoint, message):
    with pytest.raises(InputError, match=message):
        open_run(run_with(tmp_path, settings), {}, checkpoint)


def test_an_unknown_reward_is_replaced_until_it_is_named(tmp_path):
    own = [f"{tmp_path}/own.py:reward"]
    run = run_with(tmp_path, {"rewards": own})
    opened = open_run(run, {}, "last")
    assert (opened.config.rewards[0].name, "name them again" in opened.notes[0]) == ("verifier", True)
    assert open_run(run, {"rewards": own}, "last").config.rewards[0].name == own[0]


def test_a_sources_judge_that_lost_its_key_is_replaced(tmp_path):
    judge = {"name": "judge", "options": {"url": "http://127.0.0.1:9/v1?key=s3cr3t-one", "model": "judge"}}
    run = run_with(tmp_path, {"data.train": [{"path": str(colour_rows(tmp_path / "rows", 2)), "rewards": [judge]}]})
    trust(config := RunFolder(run).config())
    assert not unusable_rewards(config, {})
    assert open_run(run, {}, "last").settings.rewards[0].name == "verifier"


def test_rows_that_the_run_did_not_evaluate_are_shown_only_if_named(tmp_path):
    rows = str(colour_rows(tmp_path / "private", 2))
    run = run_with(tmp_path, {"data.eval": rows})
    opened = open_run(run, {}, "last")
    assert (opened.examples, "not those that the run evaluated" in opened.notes[0]) == ([], True)
    assert len(open_run(run, {"data.eval": rows}, "last").examples) == 2


def test_a_folder_cannot_allow_its_own_downloads(cli, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": "?", "answer": "a"}])
    run = run_with(tmp_path, {"data.eval": str(rows), "data.allow_urls": True})
    assert "add data.allow_urls=true" in open_run(run, {}, "last").notes[0]
    assert "add data.allow_urls=true" in cli("eval", run).err


@pytest.mark.parametrize(
    ("prompt", "files", "message"),
    [(" ", 0, "Write a prompt"), ("?" * 20_001, 0, "20,000 characters"), ("?", 9, "takes 8"), ("?", 1, "not an image")],
    ids=["no prompt", "long prompt", "many files", "empty file"],
)
def test_an_upload_past_a_limit_is_refused(tmp_path, prompt, files, message):
    (tmp_path / "empty.png").touch()
    with pytest.raises(InputError, match=message):
        uploaded_task(open_run(run_with(tmp_path), {}, "last"), prompt, [tmp_path / "empty.png"] * files, {}, False)


@pytest.mark.parametrize(
    ("template", "is_jinja", "typed", "asked"),
    [
        ("Good or bent?", False, "", "Good or bent?"),
        ("{prompt} Be brief.", False, "Why?", "Why? Be brief."),
        ("Name its content.", True, "", "Name its content."),
        ("{{ content | trim }} Be brief.", True, "Why?", "Why? Be brief."),
    ],
)
def test_an_upload_needs_a_prompt_only_if_the_template_shows_one(tmp_path, template, is_jinja, typed, asked):
    picture().save(tmp_path / "part.png")
    run = open_run(run_with(tmp_path), {}, "last")
    prompting = run.model.manifest["prompting"] | {"template": template, "is_jinja": is_jinja}
    run = replace(run, model=replace(run.model, manifest={"prompting": prompting}))
    task = uploaded_task(run, typed, [tmp_path / "part.png"], {}, False)
    assert (task.prompt.text.strip(), len(task.images)) == (asked, 1)
    with pytest.raises(InputError, match="Write a prompt" if typed else "Upload a file"):
        uploaded_task(run, "", [], {}, False)
