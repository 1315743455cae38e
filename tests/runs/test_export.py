"""Adapters, model cards and the chat template that serves an export."""

import json
import shlex

import pytest
import torch
import yaml
from peft import PeftModel
from transformers import AutoModelForImageTextToText, AutoProcessor

import mmrl
from mmrl.runs.prompting import Prompting
from tests.support.policies import make_groups, steps_of
from tests.support.rows import picture, write_rows

SYSTEM = 'Be "brief". {{ 7 * 7 }} {% if %} \\n é ```'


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
    state = torch.zeros(agents[0]._policy._robot.settled.state_size).numpy()
    seen = [mmrl.Camera(picture(size=(32, 32)), agents[0]._policy._robot.settled.cameras[0]), mmrl.RobotState(state)]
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

    manifest, processor = json.loads((out / "mmrl.json").read_text()), AutoProcessor.from_pretrained(out)
    prompt, image = "Where is {{ it }}, in absolute pixels?", picture(size=(900, 700))
    task = Prompting(**manifest["prompting"]).task({"prompt": prompt, "images": [image], "unit": "nucleus"})
    asked = [{"role": "user", "content": [{"type": "text", "text": prompt}, {"type": "image"}]}]
    template = (out / words[words.index("--chat-template") + 1]).read_text()
    text = processor.apply_chat_template(asked, chat_template=template, add_generation_prompt=True, unit="nucleus")
    served = processor(text=[text], images=[image], add_special_tokens=False)["input_ids"][0]
    assert tuple(served) == mmrl.load_agent(out)._policy.encoder.task_context(task).tokens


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
