"""`vllm serve`, started with the command that `mmrl export` prints."""

import base64
import io
import json
import shlex
import sys
from urllib.request import ProxyHandler, Request, build_opener

import PIL.Image
import pytest
from PIL.ExifTags import Base as ExifTag
from sklearn.datasets import load_sample_image

import mmrl
from mmrl.rollout import sampler
from tests.engines.with_vllm.servers import serving
from tests.support import LONG
from tests.support.rows import picture, write_rows
from tests.support.vllm_cpu import FLAGS

# vLLM ignores `suppress_tokens`, and this random Qwen2.5-VL would write one of them. So its request bans them.
CASES = [("qwen3_vl", False), *[("qwen2_5_vl", True), ("smolvlm", False)] * LONG]
QUESTION = "What is in this picture?"


def photograph(orientation):
    """Twelve million pixels, stored on their side."""
    upright = PIL.Image.fromarray(load_sample_image("china.jpg")).resize((4000, 3000))
    exif, file = PIL.Image.Exif(), io.BytesIO()
    exif[ExifTag.Orientation] = orientation
    upright.transpose(PIL.Image.Transpose.ROTATE_90).save(file, "JPEG", exif=exif)
    return file.getvalue()


def ask(image, banned):
    """The command and the export supply the prompts, the pixel budget, the temperature and the length."""
    url = "data:image/jpeg;base64," + base64.b64encode(image).decode()
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": QUESTION}]
    body = {"messages": [{"role": "user", "content": content}], "chat_template_kwargs": {"reader": "a child"}}
    body |= {"return_token_ids": True, "logit_bias": dict.fromkeys(banned, -100) or None}
    headers = {"Content-Type": "application/json"}
    request = Request("http://127.0.0.1:8000/v1/chat/completions", json.dumps(body).encode(), headers)
    with build_opener(ProxyHandler({})).open(request, timeout=300) as response:
        return json.load(response)


@pytest.mark.parametrize(("family", "bans"), CASES)
def test_it_answers_as_the_agent_does_on_a_large_turned_photograph(settings, tiny, cli, tmp_path, family, bans):
    picture().save(tmp_path / "a.png")
    rows = [{"prompt": "Colour?", "images": ["a.png"], "answer": "red", "reader": "me"}] * 2
    settings |= {"model.name": tiny(family), "data.train": str(write_rows(tmp_path / "rows.jsonl", rows))}
    settings |= {"data.system_prompt": "Be brief.", "data.prompt_template": "{prompt} Tell {reader}."}
    settings |= {"data.max_pixels": 200**2, "rollout.max_new_tokens": 12, "model.connector": "full", "train.steps": 1}
    printed = cli("export", mmrl.train("image_qa", settings).dir, tmp_path / "my model").out.splitlines()[-1]
    program, *words = shlex.split(printed)
    assert program == "vllm"
    suppressed = json.loads((tmp_path / "my model/generation_config.json").read_text())["suppress_tokens"]
    turned, sideways = photograph(6), photograph(1)
    launch = [sys.executable, "-m", "vllm.entrypoints.cli.main", *words, *FLAGS]
    with serving(launch, tmp_path / "log", "Application startup complete"):
        served = ask(turned, suppressed if bans else [])

    agent, (choice,) = mmrl.load_agent(tmp_path / "my model", device="cpu"), served["choices"]
    answers = [choice["message"]["content"], *(agent.answer(QUESTION, i, reader="a child") for i in (turned, sideways))]
    found, expected, unturned = (text.rstrip("\ufffd") for text in answers)  # vLLM drops a character that was cut off
    assert found == expected != unturned

    task = agent._prompting.task({"prompt": QUESTION, "images": [turned], "reader": "a child"})
    context = agent._policy.renderer.task_context(task)
    assert tuple(served["prompt_token_ids"]) == context.tokens
    (action,) = sampler.LocalSampler(agent._policy).sample([sampler.Request(context)])
    assert tuple(choice["token_ids"]) == action.tokens
