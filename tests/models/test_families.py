import json
import subprocess
import sys

import pytest
import torch
from transformers import AutoModelForImageTextToText, AutoProcessor
from transformers.models.qwen2_5_vl import modeling_qwen2_5_vl

import mmrl
from mmrl.models.loading import load_on_meta
from mmrl.runs.folder import RunFolder
from mmrl.runs.policies import open_policy
from mmrl.types import Action, Step
from tests.support.policies import ask, configure, make_policy
from tests.support.real_settings import build_real
from tests.support.rows import picture
from tests.support.runs import metrics
from tests.support.tiny_models import FAMILIES

ANSWER = (70, 71, 72, 73)


def native_inputs(processor, image):
    chat = [{"role": "user", "content": [{"type": "image", "image": image}, {"type": "text", "text": "Colour?"}]}]
    options = {"tokenize": True, "return_dict": True, "return_tensors": "pt"}
    return processor.apply_chat_template(chat, add_generation_prompt=True, **options)


@pytest.mark.parametrize("family", FAMILIES)
def test_sample_update_export_and_reload(tiny, settings, cli, tmp_path, family):
    result = cli("train", "image_qa", settings | {"model.name": tiny(family), "data.max_pixels": 64 * 64})
    assert result.status == 0, result.err
    folder = RunFolder.existing(tmp_path / "run")
    assert folder.manifest()["shared_context"]
    assert "takes the plain path" not in result.err
    for step in metrics(folder.path):
        assert step["grad_norm"] > 0
        assert step["sampler_gap"] < 1e-5

    assert cli("export", folder.path, tmp_path / "export").status == 0
    image = picture("blue", (150, 150))  # past the pixel budget, which the export must remember
    trained, untrained = (open_policy(folder, folder.config(), step) for step in (2, 0))
    context = trained.renderer.start(ask("Colour?", image))
    inputs = native_inputs(AutoProcessor.from_pretrained(tmp_path / "export"), image)
    assert tuple(inputs["input_ids"][0].tolist()) == context.tokens
    model = AutoModelForImageTextToText.from_pretrained(tmp_path / "export")
    assert model.dtype == torch.float32
    with torch.no_grad():
        exported = model(**inputs).logits[0, -1].index_fill(-1, trained.head.banned, -torch.inf).log_softmax(-1)
        steps = [Step(context, Action((token,))) for token in ANSWER]
        torch.testing.assert_close(exported[list(ANSWER)], trained.log_probs(steps), atol=1e-4, rtol=0)
        untrained.renderer.start(ask("Colour?", image))
        assert (exported[list(ANSWER)] - untrained.log_probs(steps)).abs().max() > 0.01

    generated = model.generate(**inputs, do_sample=False)[0, len(context.tokens) :]
    for path in (folder.path, tmp_path / "export"):
        assert mmrl.load_agent(path).answer("Colour?", images=[image]) == trained.renderer.decode(generated.tolist())


@pytest.mark.parametrize("family", FAMILIES)
def test_the_answer_depends_on_the_image(tiny, family):
    policy = make_policy(tiny(family))
    contexts = [policy.renderer.start(ask("Colour?", picture(colour))) for colour in ("red", "blue")]
    assert contexts[0].tokens == contexts[1].tokens
    red, blue = (policy.log_probs([Step(context, Action(ANSWER))]) for context in contexts)
    assert (red - blue).abs().max() > 0.01


@pytest.mark.slow
def test_an_export_opens_in_a_process_without_mmrl_or_peft(settings, cli, tmp_path):
    cli("train", "image_qa", settings | {"model.dtype": "bfloat16"})
    cli("export", tmp_path / "run", tmp_path / "export")
    program = """
import json, sys
sys.modules["mmrl"] = sys.modules["peft"] = None
import torch, transformers
model, report = transformers.AutoModelForImageTextToText.from_pretrained(sys.argv[1], output_loading_info=True)
assert not any(report.values()) and model.dtype == torch.float32
print(json.dumps(model(torch.tensor([json.loads(sys.argv[2])])).logits[0, -1, :256].tolist()))
"""
    folder = RunFolder.existing(tmp_path / "run")
    policy = open_policy(folder, folder.config({"model.dtype": "float32"}), 2)
    tokens = policy.renderer.start(ask("Colour?")).tokens
    printed = subprocess.check_output([sys.executable, "-c", program, tmp_path / "export", json.dumps(tokens)])
    expected = policy.model(torch.tensor([tokens])).logits[0, -1, :256]
    torch.testing.assert_close(torch.tensor(json.loads(printed)), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("shared", [True, False])
@pytest.mark.parametrize("family", ["smolvlm", "qwen2_5_vl", "qwen3_vl"])
def test_no_tensor_is_made_on_the_default_device(tiny, settings, monkeypatch, family, shared):
    """With the model elsewhere, as on a GPU, such a tensor would crash the step."""
    tower = modeling_qwen2_5_vl.Qwen2_5_VisionTransformerPretrainedModel
    real = tower.forward

    def with_its_own_host_tensors(*arguments, **options):
        with torch.device("cpu"):
            return real(*arguments, **options)

    monkeypatch.setattr(tower, "forward", with_its_own_host_tensors)
    overrides = {"model.name": tiny(family), "algorithm.kl": 0.1, "model.connector": "full", "eval.limit": 2}
    overrides["train.shared_context"] = shared
    with torch.device("meta"):
        run = mmrl.train("image_qa", settings | overrides | {"rollout.top_p": 0.9, "train.minibatches": 2})
    assert all(step["grad_norm"] > 0 for step in metrics(run.dir))


@pytest.mark.slow
def test_internvl_gets_its_own_tiles_but_a_run_of_the_first_release_keeps_its_one(tiny, settings, cli, tmp_path):
    own = load_on_meta(configure(tiny("internvl")))
    assert own.describe_images() == "at most 40768 pixels an image, in up to 12 tiles of 56 x 56 and a thumbnail"

    settings |= {"model.name": build_real("internvl", tmp_path / "model"), "train.steps": 1}
    assert "in one tile of 448 x 448" in cli("train", "image_qa", settings | {"data.max_pixels": 512**2}).err
    folder = RunFolder.existing(tmp_path / "run")
    # As the first release left a run that had no data.max_pixels.
    (folder.path / ".trained_config.yaml").unlink()
    folder.config_file.write_text(folder.config_file.read_text().replace("max_pixels: 262144", "max_pixels: null"))
    assert open_policy(folder, folder.config(), 1).family.max_pixels == 512**2
    for steps in (2, 3):
        resumed = cli("train", "image_qa", settings | {"data.max_pixels": None, "train.steps": steps})
        assert resumed.status == 0, resumed.err
        assert "in one tile" in resumed.err
