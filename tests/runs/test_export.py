"""Adapters, model cards and the chat template that serves an export."""

import json
import shlex

import pytest
import torch
import yaml
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from torch import nn
from transformers import AutoModelForImageTextToText, AutoProcessor, Qwen3VLConfig

import mmrl
from mmrl.models.sizes import GIB
from mmrl.runs.export.fitting import fit_server, server_bytes
from mmrl.runs.export.rounding import share_lost
from mmrl.runs.prompting import Prompting
from tests.support.policies import make_groups, steps_of
from tests.support.rows import picture, write_rows
from tests.support.tiny_models import build

SYSTEM = 'Be "brief". {{ 7 * 7 }} {% if %} \\n é ```'


def flag(words, name):
    return words[words.index(name) + 1]


def log_probs(agent):
    return agent._policy.log_probs(steps_of(make_groups(agent._policy))).detach()


@pytest.mark.parametrize("family", ["smolvlm", "qwen3_vl"])
def test_an_adapter_alone_is_the_trained_model(settings, tiny, cli, tmp_path, family):
    run = mmrl.train("image_qa", settings | {"model.name": tiny(family), "model.connector": "full"}).dir
    assert cli("export", run, tmp_path / "adapter", "--adapter").status == 0
    assert cli("export", run, tmp_path / "merged").status == 0
    assert not (tmp_path / "adapter/model.safetensors").exists()
    torch.testing.assert_close(
        *(log_probs(mmrl.load_agent(path)) for path in (tmp_path / "adapter", run)), atol=1e-4, rtol=0
    )

    base, merged = (AutoModelForImageTextToText.from_pretrained(path) for path in (tiny(family), tmp_path / "merged"))
    torch.testing.assert_close(
        PeftModel.from_pretrained(base, tmp_path / "adapter").merge_and_unload().state_dict(), merged.state_dict()
    )


def test_a_robots_adapter_comes_with_its_head_and_statistics(reach, cli, tmp_path):
    trained = {"model.language": "lora", "robot.reads": ["language"], "model.tower_layers": None, "train.steps": 2}
    run = mmrl.train("robot_reach", reach | trained).dir
    assert cli("export", run, tmp_path / "out", "--adapter").out.count("vllm") == 0
    agents = [mmrl.load_agent(path) for path in (run, tmp_path / "out")]
    state = torch.zeros(agents[0]._policy._embodiment.state_size).numpy()
    seen = [mmrl.Camera(picture(size=(32, 32)), agents[0]._policy._embodiment.cameras[0]), mmrl.RobotState(state)]
    found, expected = (agent.reset("Reach.") or agent.act(seen).controls for agent in agents)
    assert expected.any()
    assert found == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("overrides", "cause"), [({"model.language": "full"}, "no LoRA layer"), ({"model.tower": "full"}, "or the tower")]
)
def test_an_adapter_that_would_not_be_the_model_is_refused(settings, cli, tmp_path, overrides, cause):
    run = mmrl.train("image_qa", settings | overrides | {"train.steps": 1}).dir
    result = cli("export", run, tmp_path / "out", "--adapter")
    assert (result.status, cause in result.err, (tmp_path / "out").exists()) == (2, True, False)


@pytest.mark.parametrize("family", ["smolvlm", "qwen3_vl", "llava"])
def test_the_serving_template_asks_as_training_did(settings, tiny, cli, tmp_path, family):
    picture().save(tmp_path / "a.png")
    rows = [{"prompt": "Box it.", "images": ["a.png"], "answer": [1, 2, 30, 40], "verifier": "iou", "unit": "cell"}] * 2
    settings |= {"model.name": tiny(family), "data.train": str(write_rows(tmp_path / "rows.jsonl", rows))}
    settings |= {"data.system_prompt": SYSTEM, "data.prompt_template": "Find the {unit}.\n{prompt} Answer in pixels."}
    run, out = mmrl.train("image_qa", settings | {"train.steps": 1}).dir, tmp_path / "my model"
    words = shlex.split(cli("export", run, out).out.splitlines()[-1])
    assert words[:3] == ["vllm", "serve", str(out)]
    assert int(flag(words, "--max-model-len")) <= 4096 + 4

    manifest, processor = json.loads((out / "mmrl.json").read_text()), AutoProcessor.from_pretrained(out)
    prompt, image = "Where is {{ it }}, in absolute pixels?", picture(size=(900, 700))
    task = Prompting(**manifest["prompting"]).task({"prompt": prompt, "images": [image], "unit": "nucleus"})
    asked = [{"role": "user", "content": [{"type": "text", "text": prompt}, {"type": "image"}]}]
    template = (out / words[words.index("--chat-template") + 1]).read_text()
    text = processor.apply_chat_template(asked, chat_template=template, add_generation_prompt=True, unit="nucleus")
    served = processor(text=[text], images=[image], add_special_tokens=False)["input_ids"][0]
    assert tuple(served) == mmrl.load_agent(out)._policy.renderer.task_context(task).tokens


def test_a_template_that_computes_is_not_passed_off_as_served(settings, cli, tmp_path):
    (tmp_path / "prompt.jinja").write_text("{{ content | lower }}")
    run = mmrl.train("image_qa", settings | {"data.prompt_template": str(tmp_path / "prompt.jinja")}).dir
    result = cli("export", run, tmp_path / "out")
    assert ("vllm serve" in result.out, "only `load_agent` can apply it" in result.err) == (False, True)


def test_the_card_gives_the_results_and_no_path(settings, cli, tmp_path):
    run = mmrl.train("image_qa", settings | {"eval.limit": 4, "data.system_prompt": SYSTEM})
    cli("export", run.dir, tmp_path / "out")
    card = (tmp_path / "out/README.md").read_text()
    assert yaml.safe_load(card.split("---")[1])["library_name"] == "transformers"
    assert f"| This model | {run.summary['eval_after']['score']:.3f} |" in card
    assert f"````text\n{SYSTEM}\n````" in card
    assert "vllm serve . " in card
    assert str(tmp_path.parent) not in card


@pytest.mark.parametrize(("changes", "lost"), [((0.4, 0.4), 1), ((1, 2), 0), ((0.4, 2), 0.16 / 4.16)])
def test_the_share_of_an_update_that_rounds_away(changes, lost):
    """From 1 to 2, bfloat16's values lie 1/128 apart. The changes are in such steps."""
    model = get_peft_model(nn.Sequential(nn.Linear(1, 2)), LoraConfig(r=1, lora_alpha=1, target_modules=["0"]))
    layer = model.base_model.model[0]
    layer.base_layer.weight.data.fill_(1.5)
    layer.lora_A["default"].weight.data.fill_(1 / 128)
    layer.lora_B["default"].weight.data[:, 0] = torch.tensor(changes)
    assert share_lost(model, torch.bfloat16) == pytest.approx(lost, abs=1e-4)
    assert share_lost(model, torch.float32) == 0


@pytest.fixture(scope="module")
def as_published(tmp_path_factory):
    """A checkpoint in bfloat16, as Qwen's and Gemma's are, whose language model dwarfs its connector as theirs do."""
    folder = build("qwen3_vl", tmp_path_factory.mktemp("published") / "model", text={"intermediate_size": 2048})
    AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.bfloat16).save_pretrained(folder)
    return str(folder)


def mark_as_trained_on_a_gpu(run):
    on_gpu = {"device": "cuda", "dtype": "bfloat16", "card_bytes": 24 * 10**9}
    (run / "run.json").write_text(json.dumps(json.loads((run / "run.json").read_text()) | on_gpu))


def dtypes(folder):
    return {weight.dtype for weight in load_file(folder / "model.safetensors").values()}


def test_a_large_update_is_merged_into_bfloat16(settings, as_published, cli, tmp_path):
    run, out = mmrl.train("image_qa", settings | {"model.name": as_published}).dir, tmp_path / "out"
    words = shlex.split(cli("export", run, out, "--dtype", "bfloat16").out.splitlines()[-1])
    assert (words[2], flag(words, "--dtype"), dtypes(out)) == (str(out), "bfloat16", {torch.bfloat16})
    agents = mmrl.load_agent(out), mmrl.load_agent(run), mmrl.load_agent(run, checkpoint=0)
    found, expected, untrained = map(log_probs, agents)
    assert (found - expected).abs().mean() < 0.1 * (untrained - expected).abs().mean()
    for options, cause in ((["--dtype", "int8"], "Choose from"), (["--dtype", "float16", "--adapter"], "Leave out")):
        result = cli("export", run, tmp_path / "refused", *options)
        assert (result.status, cause in result.err, (tmp_path / "refused").exists()) == (2, True, False)


def test_linear_attention_in_float32_is_said_not_to_serve_on_a_gpu(settings, tiny, cli, tmp_path):
    run = mmrl.train("image_qa", settings | {"model.name": tiny("qwen3_5"), "train.steps": 1}).dir
    assert "cannot run linear attention" in cli("export", run, tmp_path / "whole").err
    assert "cannot run linear attention" not in cli("export", run, tmp_path / "half", "--dtype", "bfloat16").err


def test_glm_is_refused_in_float16_and_its_routers_stay_float32_in_bfloat16(settings, tiny, tmp_path):
    run = mmrl.train("image_qa", settings | {"model.name": tiny("glm4v_moe"), "train.steps": 1}).dir
    with pytest.raises(mmrl.InputError, match="outgrow float16"):
        mmrl.export(run, tmp_path / "out", dtype="float16")
    mmrl.export(run, out := tmp_path / "out", dtype="bfloat16")
    before, after = (AutoModelForImageTextToText.from_pretrained(path) for path in (tiny("glm4v_moe"), out))
    assert after.dtype == torch.bfloat16
    routers = (model.get_decoder().layers[1].mlp.gate.state_dict() for model in (before, after))
    torch.testing.assert_close(*routers, atol=0, rtol=0)


def test_a_small_update_is_kept_unmerged_in_bfloat16_and_for_a_server(settings, as_published, tmp_path):
    run = mmrl.train("image_qa", settings | {"model.name": as_published, "train.learning_rate": 1e-5}).dir
    expected, untrained = (log_probs(mmrl.load_agent(run, checkpoint=step)) for step in ("last", 0))
    words = shlex.split(mmrl.export(run, out := tmp_path / "a,b=c", dtype="bfloat16"))
    assert (words[2], dtypes(out / "base")) == (str(out / "base"), {torch.bfloat16})
    assert json.loads(flag(words, "--lora-modules")) == {"name": "trained", "path": str(out)}
    moved = out.rename(tmp_path / "moved")
    assert (log_probs(mmrl.load_agent(moved)) - expected).abs().max() < 0.02 * (untrained - expected).abs().max()

    # The same run, had it been in bfloat16 on a card of 24 GB. Its merged model is float32, and is not what is served.
    mark_as_trained_on_a_gpu(run)
    words = shlex.split(mmrl.export(run, out := tmp_path / "merged"))
    assert (dtypes(out), flag(words, "--dtype"), flag(words, "--max-num-seqs")) == ({torch.float32}, "bfloat16", "256")
    base = AutoModelForImageTextToText.from_pretrained(words[2], dtype=torch.float32)
    served = PeftModel.from_pretrained(base, json.loads(flag(words, "--lora-modules"))["path"]).merge_and_unload()
    merged = AutoModelForImageTextToText.from_pretrained(out)
    torch.testing.assert_close(served.state_dict(), merged.state_dict(), atol=1e-8, rtol=0)
    assert not any(str(tmp_path.parent).encode() in file.read_bytes() for file in out.rglob("*") if file.is_file())


def test_a_server_gets_the_connectors_lora_merged_unless_that_loses_the_update(settings, as_published, tmp_path):
    def exported(name, changes):
        tuning = {"model.name": as_published, "model.connector": "lora", "train.learning_rate": 1e-5}
        run = mmrl.train("image_qa", settings | tuning | changes | {"run.dir": tmp_path / f"{name}-run"}).dir
        mark_as_trained_on_a_gpu(run)
        return shlex.split(mmrl.export(run, tmp_path / name))

    words = exported("mostly-connector", {"model.lora_targets": ["k_proj", "linear_fc1", "linear_fc2"]})
    assert (flag(words, "--dtype"), "--enable-lora" in words) == ("float32", False)

    words = exported("mostly-language", {"model.lora_targets": r".*language_model.*|.*\.merger\.linear_fc2"})
    adapter = json.loads(flag(words, "--lora-modules"))["path"]
    assert all("language_model" in name for name in load_file(f"{adapter}/adapter_model.safetensors"))
    base = AutoModelForImageTextToText.from_pretrained(words[2], dtype=torch.float32)
    served = PeftModel.from_pretrained(base, adapter).merge_and_unload().state_dict()
    for name, weight in AutoModelForImageTextToText.from_pretrained(tmp_path / "mostly-language").state_dict().items():
        expected = weight.bfloat16().float() if "merger" in name else weight
        torch.testing.assert_close(served[name], expected, atol=1e-8, rtol=0)


def test_a_server_of_qwen3_vl_4b_fits_the_card_that_trained_it():
    text = {"hidden_size": 2560, "intermediate_size": 9728, "num_hidden_layers": 36, "vocab_size": 151_936}
    text |= {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}
    config = Qwen3VLConfig(text_config=text, vision_config={"hidden_size": 1024, "intermediate_size": 4096})
    weights, length, card, half = 4_437_815_808, 4096 + 512, 24 * 10**9, torch.bfloat16
    size = fit_server(config, weights, half, length, card, most_gpus=8)
    assert size.flags == ["--max-num-seqs", "256"]
    assert 2 * weights + length * 144 * 1024 < size.needed < 0.9 * card  # a token's keys and values take 144 KiB
    assert server_bytes(config, weights, torch.float32, 262_144, 8) > 80 * GIB  # with neither limit nor dtype

    large = 32 * 10**9  # sharded among eight cards, or in 4 bits on one
    assert flag(fit_server(config, large, half, length, card, most_gpus=8).flags, "--tensor-parallel-size") == "4"
    offloaded = int(flag(fit_server(config, large, half, length, card, most_gpus=1).flags, "--cpu-offload-gb"))
    assert 0.7 * card < 2 * large - offloaded * GIB < 0.9 * card
