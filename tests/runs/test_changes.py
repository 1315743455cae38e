"""What changed under a run is noticed, and what an error advises can be done."""

import json
import os
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
from safetensors.torch import load_file, save_file
from transformers import AutoModelForImageTextToText

import mmrl
from mmrl.config.recipes import config_from
from mmrl.data import file_digests
from mmrl.data.fingerprints import fingerprint, row_fingerprint
from mmrl.data.loading import load_splits
from mmrl.errors import InputError, RunError
from mmrl.runs.base_model import changed_parts, model_fingerprint
from mmrl.runs.imported_code import imported_by_name
from mmrl.runs.row_fingerprints import RowFingerprints
from mmrl.training.optimizer import Optimizer
from mmrl.types import Observation, Task, Video
from tests.support.rows import colour_rows, picture, read_rows, write_rows
from tests.support.runs import metrics
from tests.support.trajectories import make_demos, write_robomimic

FAILS_LATE = "def score(response, progress):\n    return 1 / 0 if (progress or 0) > 0.6 else 0.25\n"


def recorded(run):
    return [(change["step"], change["message"]) for change in read_rows(Path(run) / "changes.jsonl")]


def change_last_weight(model):
    weights = load_file(model / "model.safetensors")
    max(weights.values(), key=lambda weight: weight.numel()).view(-1)[-1] += 1
    save_file(weights, model / "model.safetensors", {"format": "pt"})


@pytest.fixture
def base(tiny, tmp_path):
    return shutil.copytree(tiny(), tmp_path / "models/base")


def test_each_part_of_a_model_is_fingerprinted_whole(base, tmp_path):
    before = model_fingerprint(str(base))
    (base / "README.md").write_text("Notes.")
    AutoModelForImageTextToText.from_pretrained(base).save_pretrained(tmp_path / "shards", max_shard_size="20KB")
    assert len(list((tmp_path / "shards").glob("*.safetensors"))) > 1
    assert model_fingerprint(str(tmp_path / "shards"))["weights"] == before["weights"]
    assert changed_parts(before, str(base)) == []

    change_last_weight(base)
    (base / "chat_template.jinja").write_text("{{ messages }}")
    for name in ("tokenizer.json", "processor_config.json"):
        (base / name).write_text(json.dumps(json.loads((base / name).read_text()) | {"other": 1}))
    expected = ["chat_template.jinja", "processor_config.json", "tokenizer.json", "weights"]
    assert sorted(changed_parts(before, str(base))) == expected


def test_a_base_model_may_move_and_may_not_change(settings, base, cli, tmp_path):
    settings |= {"model.name": str(base), "train.steps": 1, "data.eval": settings["data.train"], "eval.limit": 2}
    run, adapter, moved = (
        mmrl.train("image_qa", settings | {"rewards": ["verifier"]}).dir,
        tmp_path / "adapter",
        tmp_path / "renamed",
    )
    assert cli("export", run, adapter, "--adapter").status == 0
    assert json.loads((adapter / "mmrl.json").read_text())["base"] == "base"
    assert [file.name for file in adapter.iterdir() if bytes(tmp_path) in file.read_bytes()] == []
    answer = mmrl.load_agent(adapter).answer("Colour?", picture())

    base.rename(moved)
    for words in (("export", run, tmp_path / "out"), ("eval", run), ("train", run / "config.yaml")):
        status, _, error = cli(*words)
        assert (status, f"{base} does not exist" in error, "model.name=FOLDER" in error) == (2, True, True)
        assert cli(*words, {"model.name": str(moved)}).status == 0
    with pytest.raises(InputError, match=r"does not exist.*base=FOLDER"):
        mmrl.load_agent(adapter)
    assert mmrl.load_agent(adapter, base=moved).answer("Colour?", picture()) == answer

    with (moved / "chat_template.jinja").open("a") as template:
        template.write("Think.")
    assert "chat_template.jinja changed" in cli("train", run / "config.yaml", {"run.accept_changes": True}).err
    change_last_weight(moved)
    for path in (run, adapter):
        with pytest.raises(InputError, match=r"(?s)weights.*chat_template\.jinja changed"):
            mmrl.load_agent(path, base=moved)


def test_one_byte_of_a_large_video_changes_its_row(tmp_path, monkeypatch):
    monkeypatch.setattr(file_digests, "_CLOCK_TICK", 0)  # as for a file that has lain there for a while
    (path := tmp_path / "a.avi").write_bytes(np.random.default_rng(0).bytes(8 << 20))
    task, status = Task("1", Observation((Video(path),))), path.stat()
    before = fingerprint([task]), row_fingerprint(task)
    with path.open("r+b") as file:
        file.seek(100_000)  # between the first two blocks that are sampled
        file.write(b"changed")
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert fingerprint([task]) == before[0]
    assert row_fingerprint(task) != before[1]

    reads = []
    for _ in range(2):
        file_digests.cached_digest(path, lambda path: reads.append(path) or "0" * 64)
    assert reads == [path]


def test_the_users_own_imports_are_found_and_libraries_are_not(tmp_path):
    sources = {
        "reward.py": "import json, numpy, mmrl\ndef f():\n    from shapes.boxes import area\n    __import__('late')",
        "shapes/__init__.py": "raise SystemExit",
        "shapes/boxes.py": "from . import units\nimport reward",
        "shapes/units.py": "",
        "shapes/unused.py": "",
        "late.py": "",
    }
    (tmp_path / "shapes").mkdir()
    for name, text in sources.items():
        (tmp_path / name).write_text(text)
    found = imported_by_name(f"{tmp_path}/reward.py:f")
    assert sorted(found) == ["late", "reward", "shapes", "shapes.boxes", "shapes.units"]


def test_a_healthy_runs_reward_changes_only_when_asked(settings, tmp_path):
    (tmp_path / "sign_of_reward.py").write_text("SIGN = 1")
    (tmp_path / "r.py").write_text("from sign_of_reward import SIGN\ndef score(response): return SIGN * len(response)")
    run = mmrl.train("image_qa", settings | {"rewards": [f"{tmp_path}/r.py:score"], "train.steps": 1}).dir
    (tmp_path / "sign_of_reward.py").write_text("SIGN = -1")
    with pytest.raises(InputError, match=r"(?s)module sign_of_reward.*run\.accept_changes=true"):
        mmrl.train(run / "config.yaml")
    mmrl.train(run / "config.yaml", {"run.accept_changes": True})
    assert recorded(run) == [(1, "the module sign_of_reward, which the code in rewards uses, changed")]
    (run / "config.yaml").write_text((run / "config.yaml").read_text().replace(" weight: 1.0", " weight: -1.0"))
    with pytest.raises(InputError, match="rewards was"):
        mmrl.train(run / "config.yaml")


def test_a_mended_reward_goes_on_and_scores_the_start_again(settings, cli, tmp_path):
    (code := tmp_path / "r.py").write_text(FAILS_LATE)
    settings |= {"rewards": [f"{code}:score"], "eval.limit": 2}
    with pytest.raises(RunError, match="Make the reward return a number"):
        mmrl.train("image_qa", settings)
    code.write_text("def score(response): return 0.75")
    run = mmrl.train("image_qa", settings)
    assert [step["reward"] for step in metrics(run.dir)] == [0.25, 0.75]
    assert recorded(run.dir) == [(1, "the code of the reward score changed")]
    assert (run.summary["eval_before"]["score"], run.summary["eval_after"]["score"]) == (0.75, 0.75)
    assert json.loads((run.dir / "set_aside/1/evals/step_000000/result.json").read_text())["score"] == 0.25
    cli("report", run.dir)
    assert "the code of the reward score changed" in (run.dir / "report.html").read_text()

    code.write_text("def score(response): return -1")
    with pytest.raises(InputError, match="code of the reward score changed"):
        mmrl.train("image_qa", settings)


def test_a_mended_environment_goes_on(settings, tmp_path):
    source = (
        "import mmrl\n"
        "class Quiz(mmrl.Env):\n"
        "    def reset(self, task): return 'Say it.'\n"
        "    def step(self, action): return mmrl.Transition(ending='success') if {} else 1 / 0\n"
    )
    (code := tmp_path / "quiz.py").write_text(source.format("action.version < 1"))
    settings |= {"env.name": f"{code}:Quiz", "env.workers": 0, "data.train": [{"seed": n} for n in range(8)]}
    settings |= {"rollout.group_size": 2, "checkpoint.every": 1}
    with pytest.raises(ZeroDivisionError):
        mmrl.train("image_qa", settings)
    code.write_text(source.format("True"))
    assert recorded(mmrl.train("image_qa", settings).dir) == [(1, "the code of the environment changed")]


def test_a_changed_frame_of_a_robots_demonstration_is_noticed(tmp_path):
    config = config_from({"data.train": str(write_robomimic(tmp_path / "demos.hdf5", make_demos())), "eval.limit": 0})
    before = RowFingerprints(config, load_splits(config), {}).digests
    with h5py.File(tmp_path / "demos.hdf5", "r+") as file:
        file["data/demo_0/obs/agentview_image"][1, 0, 0, 0] ^= 1
    changes, _ = RowFingerprints(config, load_splits(config), {}).compare({"digests": before, "skipped": {}})
    assert list(map(str, changes)) == ["the file of source 1 was changed"]


def test_limits_may_be_raised(settings, tmp_path):
    (code := tmp_path / "r.py").write_text("def score(response): return len(response)")
    settings |= {"rewards": [{"name": f"{code}:score", "timeout": 30}], "train.steps": 1}
    mmrl.train("image_qa", settings)
    raised = {"data.max_damaged": 0.5, "data.max_prompt_tokens": 5000, "rollout.max_new_tokens": 5, "env.timeout": 99}
    run = mmrl.train("image_qa", settings | raised | {"rewards": [{"name": f"{code}:score", "timeout": 90}]}).dir
    keys = [change["key"] for change in read_rows(run / "changes.jsonl")]
    assert sorted(keys) == sorted([*raised, "the time limits, retries and probes of rewards"])


def test_a_lower_rate_goes_on_after_gradients_that_are_not_finite(settings, monkeypatch):
    settings |= {"train.steps": 3, "checkpoint.every": 1}
    with monkeypatch.context() as patch:
        patch.setattr(Optimizer, "step", lambda *_: float("nan"))
        with pytest.raises(RunError, match=r"Lower train\.learning_rate"):
            mmrl.train("image_qa", settings)
    run = mmrl.train("image_qa", settings | {"train.learning_rate": 0.001})
    assert recorded(run.dir) == [(2, "train.learning_rate was 0.01 and is now 0.001")]


def test_rows_that_went_bad_are_skipped_and_other_rows_are_refused(settings, tmp_path):
    first, second = (colour_rows(tmp_path / name, 5) for name in ("first", "second"))
    write_rows(second, [row | {"prompt": "Which colour?"} for row in read_rows(second)])
    settings |= {"data.train": [str(first), str(second)], "algorithm.replay": 4, "rollout.prompts_per_step": 10}
    settings |= {"rollout.group_size": 2, "train.steps": 1}
    run = mmrl.train("image_qa", settings).dir
    deleted = (first.parent / "1.png").rename(tmp_path / "kept.png")
    (first.parent / "3.png").write_bytes((first.parent / "3.png").read_bytes()[:200])
    with pytest.raises(InputError, match=r"set data\.skip_bad_rows=true"):
        mmrl.train("image_qa", settings)
    settings |= {"data.skip_bad_rows": True, "train.steps": 2}
    assert len(metrics(mmrl.train("image_qa", settings).dir)) == 2
    assert recorded(run)[1][1].endswith("the row with the id 2 and 1 more were skipped")

    picture(seed=77).save(first.parent / "1.png")
    with pytest.raises(InputError, match=r"first/rows\.jsonl line 2 was changed"):
        mmrl.train("image_qa", settings)
    deleted.replace(first.parent / "1.png")
    mmrl.train("image_qa", settings)
    assert [message.rpartition(": ")[2] for _, message in recorded(run)[2:]] == ["first/rows.jsonl line 2 was restored"]
    write_rows(second, read_rows(second)[:-1])
    with pytest.raises(InputError, match="was removed"):
        mmrl.train("image_qa", settings)


def test_held_out_rows_keep_their_side_when_one_is_skipped_and_never_change(settings, tmp_path):
    rows = colour_rows(tmp_path / "data", 12)
    settings |= {"data.train": str(rows), "data.holdout": 0.4, "eval.limit": 3, "train.steps": 1}
    run = mmrl.train("image_qa", settings).dir
    gone, *others = (row["id"] for row in read_rows(run / "evals/step_000000/predictions.jsonl"))
    (rows.parent / f"{int(gone) - 1}.png").unlink()
    assert mmrl.evaluate(str(run), {"data.skip_bad_rows": True})["count"] == len(others)
    mmrl.train("image_qa", settings | {"data.skip_bad_rows": True})
    for step in (0, 1):
        assert [row["id"] for row in read_rows(run / f"evals/step_{step:06}/predictions.jsonl")] == others
    picture(seed=77).save(rows.parent / f"{int(others[0]) - 1}.png")
    with pytest.raises(InputError, match=rf"evaluation rows.*line {others[0]} was changed"):
        mmrl.train(run / "config.yaml", {"run.accept_changes": True})
