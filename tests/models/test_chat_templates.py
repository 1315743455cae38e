"""Prompts, targets and later turns under the real chat templates, compared with what each renders itself."""

import json
import shutil
from dataclasses import replace
from functools import cache

import peft
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

from mmrl.errors import InputError
from mmrl.models.loading import load_model, load_on_meta
from mmrl.models.renderer import PromptRenderer, TooLong
from mmrl.syntax.thoughts import mode_of
from mmrl.types import Observation, Step, Text
from tests.support.policies import ask, configure, make_policy
from tests.support.real_templates import real_template
from tests.support.rows import picture
from tests.support.thinking import FAMILY_OF, with_template

ON, OFF = {"enable_thinking": True}, {"enable_thinking": False}
TEMPLATES = [
    ("qwen2_5_vl", {}, "none"),
    ("qwen3_vl", {}, "none"),
    ("gemma3", {}, "none"),
    ("qwen3_5_think", {}, "open"),
    ("qwen3_5_think", OFF, "closed"),
    ("qwen3_5_nothink", {}, "closed"),
    ("qwen3_5_nothink", ON, "open"),
    ("qwen3_6", {}, "open"),
    ("qwen3_6", {"preserve_thinking": True}, "open"),
    ("qwen3_6", {"preserve_thinking": True} | OFF, "closed"),
    ("qwen3_8", {}, "open"),
    ("qwen3_8", {"preserve_thinking": False, "reasoning_effort": "low"}, "open"),
]
QUESTION, WORKED = {"role": "user", "content": "Colour?"}, "<think>\nWarm.\n</think>\n\nred"


@pytest.fixture(scope="module")
def checkpoint(tiny, tmp_path_factory):
    @cache
    def folder(name):
        base = tiny(FAMILY_OF.get(name, "qwen3_vl"))
        return with_template(base, tmp_path_factory.mktemp(name) / "model", real_template(name))

    return folder


@pytest.fixture(scope="module")
def renderer_for(checkpoint):
    made = cache(lambda name, options: PromptRenderer.without_weights(configure(checkpoint(name), json.loads(options))))
    return lambda name, options=None: made(name, json.dumps({"model.chat_template_kwargs": options or {}}))


def shown(renderer, tokens):
    return renderer._tokenizer.decode(tokens)


def rendered(renderer, chat, **options):
    return renderer._processor.apply_chat_template(chat, **renderer.template.options, **options)


def reply(mode):
    """A response as the policy gives it, and as the template is given it."""
    if mode == "open":
        return WORKED, {"role": "assistant", "content": "red", "reasoning_content": "Warm."}
    return "red", {"role": "assistant", "content": "red"}


@pytest.mark.parametrize(("name", "options", "mode"), TEMPLATES)
def test_a_target_is_the_reply_that_the_template_renders(renderer_for, name, options, mode):
    renderer = renderer_for(name, options)
    context = renderer.start(ask("Colour?"))
    assert mode_of(context.begun) == mode
    for text, message in (reply(mode), reply("none")):
        action = renderer.write(text, context)
        assert shown(renderer, context.tokens + action.tokens) + "\n" == rendered(renderer, [QUESTION, message])
        assert action.text == renderer.response(context, action.tokens[:-1])
        assert action.text.count("<think>") == action.text.count("</think>") == (mode == "open")


@pytest.mark.parametrize(("name", "options", "mode"), TEMPLATES)
def test_earlier_thoughts_are_kept_or_dropped_as_the_template_does(renderer_for, name, options, mode):
    renderer, (text, message) = renderer_for(name, options), reply(mode)
    roles = ["user", "tool"] if renderer.tool_syntax.is_native else ["user"]
    for role in roles:
        context, chat = renderer.start(ask("Colour?")), [QUESTION]
        for words in ("Sure?", "Quite sure?"):
            context = renderer.extend(context, renderer.write(text, context), Observation((Text(words),), role))
            chat += [message, {"role": role, "content": words}]
            assert shown(renderer, context.tokens) == rendered(renderer, chat, add_generation_prompt=True)
            assert context.tokens[: len(context.earlier.tokens)] == context.earlier.tokens
            assert mode_of(context.begun) == mode
    given = renderer.start(ask("Colour?"), Observation((Text(text),), "assistant"), ask("Colour?"))
    assert shown(renderer, given.tokens) == rendered(
        renderer, [QUESTION, message, QUESTION], add_generation_prompt=True
    )


def test_steps_whose_thoughts_were_dropped_are_scored_alike_on_both_paths(checkpoint):
    policy, steps = make_policy(checkpoint("qwen3_5_think")), []
    renderer = policy.renderer
    context = renderer.start(ask("Colour?", picture()))
    for colour in ("blue", "red", "blue"):
        steps.append(Step(context, renderer.write(WORKED, context)))
        context = renderer.extend(context, steps[-1].action, ask("And this?", picture(colour)))
    with torch.no_grad():
        shared = policy.log_probs(steps)
        policy.share_context(False)
        torch.testing.assert_close(shared, policy.log_probs(steps), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("name", "words", "end", "target", "written", "response"),
    [
        ("qwen3_vl", "Let me look. <think>", "\nLet me look. <think>", "<think>a</think>b", "a</think>b", None),
        ("qwen3_5_think", "<think>Hm", "assistant\n<think>Hm", "<think>Hm, a</think>b", ", a</think>b", None),
        ("qwen3_5_nothink", "<think>", "assistant\n<think>", "a</think>b", "a</think>b", "<think>a</think>b"),
        ("qwen3_5_think", "It is", "<think>\n\n</think>\n\nIt is", "red", " red", "red"),
        ("qwen3_5_nothink", "<answer>", "</think>\n\n<answer>", "<answer>red</answer>", "red</answer>", None),
        ("gemma3", 'As JSON: {"a": ', 'model\nAs JSON: {"a": ', '{"a": 1}', "1}", None),
    ],
)
def test_a_begun_reply_ends_the_prompt_and_is_continued(renderer_for, name, words, end, target, written, response):
    renderer = renderer_for(name)
    context = renderer.start(ask("Colour?"), reply_start=words)
    action = renderer.write(target, context)
    assert shown(renderer, context.tokens).endswith(end)
    assert shown(renderer, action.tokens[:-1]) == written
    assert renderer.response(context, action.tokens[:-1]) == action.text == (response or target)


def test_a_tag_in_the_users_text_opens_no_thought(renderer_for):
    assert renderer_for("qwen3_vl").start(ask("Reason after <think>")).begun == ""


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("qwen3_6", {"enable_thinkng": True}, "Did you mean enable_thinking"),
        ("qwen3_5_think", {"preserve_thinking": True}, "preserve_thinking is no option"),
        ("gemma3", ON, "It has no options"),
        ("gemma3", {"messages": []}, "messages is no option"),
        ("qwen3_8", {"reasoning_effort": "some"}, "chat_template_kwargs.*Unexpected reasoning effort"),
    ],
)
def test_an_option_that_the_template_cannot_use_is_refused(renderer_for, name, options, cause):
    with pytest.raises(InputError, match=cause):
        renderer_for(name, options)


def test_enormous_text_never_reaches_the_tokenizer(renderer_for, monkeypatch):
    renderer, text = renderer_for("qwen3_vl"), "word " * 4_000_000
    context = renderer.start(ask("Colour?"))
    action = renderer.write("red", context)
    monkeypatch.setattr(renderer, "_tokenize", None)
    for attempt in (
        lambda: renderer.start(ask(text)),
        lambda: renderer.start(replace(ask(text), role="system"), ask("Colour?")),
        lambda: renderer.start(ask("Colour?"), reply_start=text),
        lambda: renderer.extend(context, action, ask(text)),
        lambda: renderer.write(text, context),
    ):
        with pytest.raises(TooLong, match="too long: 20,000,0"):
            attempt()


def test_a_template_that_only_the_tokenizer_has_is_used(tiny, tmp_path):
    folder = shutil.copytree(tiny("qwen2_5_vl"), tmp_path / "model")
    (folder / "chat_template.jinja").unlink()
    with pytest.raises(InputError, match="no chat template"):
        load_on_meta(configure(str(folder)))
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"chat_template": real_template("qwen2_5_vl")}))
    assert load_on_meta(configure(str(folder))).processor.chat_template == real_template("qwen2_5_vl")


@pytest.mark.parametrize(
    ("family", "old_names"),
    [
        ("qwen2_5_vl", {"model.language_model.": "model.", "model.visual.": "visual."}),
        (
            "llava",
            {"model.language_model.": "language_model.model.", "model.vision_tower": "vision_tower.vision_model"},
        ),
    ],
)
def test_an_adapter_with_the_layer_names_of_older_transformers_loads(tiny, tmp_path, family, old_names):
    model = hf.AutoModelForImageTextToText.from_pretrained(tiny(family))
    layers = [name for name, _ in model.named_modules() if name.endswith(("q_proj", "qkv"))]
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=layers, init_lora_weights=False))
    adapted.save_pretrained(tmp_path)

    def old(name):
        for now, then in old_names.items():
            name = name.replace(now, then)
        return name

    weights, settings = tmp_path / "adapter_model.safetensors", tmp_path / "adapter_config.json"
    save_file({old(name): weight.clone() for name, weight in load_file(weights).items()}, weights)
    settings.write_text(old(settings.read_text()))
    config = configure(tiny(family), {"model.adapter": str(tmp_path), "model.language": "full"})
    loaded = load_model(config, torch.float32).family.model
    torch.testing.assert_close(loaded.state_dict(), adapted.merge_and_unload().state_dict())
    with pytest.raises(InputError, match="do not match this model"):
        load_on_meta(configure(tiny("smolvlm"), {"model.adapter": str(tmp_path)}))
