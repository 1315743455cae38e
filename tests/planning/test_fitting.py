"""`train` and `check` on a card whose size is made up. The run itself is on the tests' device."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import yaml

import mmrl
from mmrl.errors import InputError
from mmrl.models.language_policy import LanguagePolicy
from mmrl.planning import fitting
from mmrl.planning.fitting import Card
from tests.support import DEVICE
from tests.support.rows import write_rows
from tests.support.runs import metrics
from tests.support.videos import write_video

pytestmark = pytest.mark.skipif(DEVICE != "cpu", reason="the made-up cards have no room for CUDA's context")
GB = 2**30
LONGER = {"rollout.max_new_tokens": 24, "rollout.min_new_tokens": 24, "rollout.prompts_per_step": 4}


@pytest.fixture
def card(monkeypatch):
    def insert(total, free=None):
        monkeypatch.setattr(Card, "find", lambda config: Card(int(total), int(free or total)))

    return insert


@pytest.fixture
def largest(monkeypatch):
    """The rows of the largest batch that was sampled, and the tokens of the largest pass."""
    seen, act, score = {}, LanguagePolicy.generate, LanguagePolicy.score

    def note(kind, size):
        seen[kind] = max(size, seen.get(kind, 0))

    monkeypatch.setattr(LanguagePolicy, "generate", lambda *given: note("rows", given[2].rows) or act(*given))
    monkeypatch.setattr(LanguagePolicy, "score", lambda own, s, *a: note("tokens", own.cost(s)) or score(own, s, *a))
    return seen


def test_batches_follow_the_card_and_the_run_does_not(settings, card, largest, tmp_path, capsys):
    settings |= LONGER | {"train.micro_batch_tokens": None}
    card(GB)
    phases = mmrl.check("image_qa", settings)["memory"]["phases"]
    roomy = mmrl.train("image_qa", settings | {"run.dir": tmp_path / "roomy"})
    whole, held = dict(largest), phases["saving"]["total_gb"] * GB
    assert whole["rows"] == 16

    largest.clear()
    card(GB, free=held + 0.7 * (phases["sampling"]["total_gb"] * GB - held))
    mmrl.train("image_qa", settings | {"train.steps": 1})
    assert largest["rows"] < whole["rows"]
    assert largest["tokens"] <= 256 < whole["tokens"]
    written = yaml.safe_load((Path(settings["run.dir"]) / "config.yaml").read_text())
    assert (written["rollout"]["batch_size"], written["train"]["micro_batch_tokens"]) == (None, None)

    card(GB)
    capsys.readouterr()
    moved = mmrl.train(Path(settings["run.dir"]) / "config.yaml", {"train.steps": 2})
    assert largest == whole
    assert "differs" not in capsys.readouterr().err
    for found, expected in zip(metrics(moved.dir), metrics(roomy.dir), strict=True):
        for key in ("reward", "trained_tokens", "grad_norm"):
            assert found[key] == pytest.approx(expected[key], rel=1e-3)


def test_given_sizes_win_and_a_run_that_may_fit_is_only_warned(settings, card, largest, capsys):
    settings |= LONGER | {"rollout.batch_size": 12, "train.micro_batch_tokens": 600, "train.steps": 1}
    card(GB)
    measured = mmrl.check("image_qa", settings)["memory"]
    size = 0.8 * measured["peak_gb"]
    assert mmrl.plan("image_qa", settings, gpu_memory=size)["peak_gb"] > 4 * size  # at data.max_prompt_tokens
    card(size * GB)
    mmrl.train("image_qa", settings)
    assert largest["rows"] == 12
    assert 400 < largest["tokens"] <= 600
    assert "may run out of" in capsys.readouterr().err


def test_a_run_that_cannot_fit_is_refused_before_its_weights_are_read(settings, card, cli, tmp_path):
    shutil.copytree(settings["model.name"], tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    config = json.loads((file := tmp_path / "model/config.json").read_text())
    file.write_text(json.dumps(config | {"text_config": config["text_config"] | {"num_hidden_layers": 16}}))
    settings |= {"model.name": str(tmp_path / "model"), "rollout.max_new_tokens": 2000}
    card(GB)
    alone = settings | {"train.micro_batch_tokens": 1, "rollout.batch_size": 1}
    card(0.8 * GB * mmrl.check("image_qa", alone)["memory"]["peak_gb"])
    with pytest.raises(InputError, match=r"(?s)cannot fit.*Activations.*train.activation_checkpointing=true"):
        mmrl.train("image_qa", settings)
    result = cli("check", "image_qa", settings, "--rollouts")
    assert (result.status, "Error: This run cannot fit" in result.out) == (1, True)

    def levels(overrides, **options):
        problems = mmrl.check("image_qa", settings | overrides, **options)["problems"]
        return [problem["level"] for problem in problems if "GPU" in problem["message"]]

    assert levels({"train.activation_checkpointing": True}) == []
    assert levels({"train.backend": "fsdp2"}, rollouts=True) == ["warning"] * 2  # it may be given more GPUs


@pytest.mark.parametrize("auto", [torch.float32, torch.float16])
def test_auto_is_suggested_only_where_it_gives_16_bits(auto, settings, card, monkeypatch):
    monkeypatch.setattr(fitting, "choose_dtype", lambda *_: auto)
    settings |= {"train.micro_batch_tokens": 1, "rollout.batch_size": 1, "model.lora_rank": 1}
    card(GB)
    card(0.9 * GB * mmrl.check("image_qa", settings)["memory"]["peak_gb"])
    advice = "".join(problem["message"] for problem in mmrl.check("image_qa", settings)["problems"])
    assert "does not fit" in advice
    assert ("model.dtype=auto" in advice) == (auto == torch.float16)


def test_eval_decodes_as_many_rows_as_the_card_has_room_for(settings, card, largest):
    def rows(total):
        card(total)
        largest.clear()
        asked = {"data.eval": settings["data.train"], "eval.limit": 24, "eval.cache_gb": 0}
        result = mmrl.evaluate("image_qa", settings | LONGER | asked)
        return largest["rows"], result["score"]

    weights = Path(settings["model.name"], "model.safetensors").stat().st_size
    (roomy, score), (tight, same) = rows(GB), rows(weights)
    assert (roomy, tight, same) == (24, 1, score)


def test_the_plan_has_room_for_the_frames_that_calls_return(settings, card, tiny, tmp_path):
    write_video(tmp_path / "a.mp4", size=(128, 128))
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": "When?", "videos": ["a.mp4"], "answer": 1}])
    settings |= {"model.name": tiny("qwen3_vl"), "data.train": str(rows), "data.max_pixels": 128**2}
    settings |= {"tools": ["frames"], "tools.max_calls": 2, "video.frames": 2, "video.max_pixels": 64**2}
    card(GB)
    usual, zoomed = (
        mmrl.check("image_qa", settings | {"video.zoom_pixels": pixels, "video.max_tokens": 100})["memory"]["lengths"]
        for pixels in (None, 128**2)
    )
    assert (usual["image"], zoomed["image"]) == (4, 16)
    assert 4 + 2 * 8 * 4 <= usual["images"] < zoomed["images"] == 4 + 2 * 100
