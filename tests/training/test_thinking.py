"""Thinking models in whole runs, under their real chat templates."""

import json
import re
from functools import cache

import pytest
from transformers import AutoProcessor

import mmrl
from mmrl.config.tasks import EnvConfig
from mmrl.rollout.transcript import Interface
from mmrl.runs.prompting import Prompting
from mmrl.syntax.commands import SCREEN_ACTIONS
from mmrl.types import Observation
from tests.support import about_thoughts
from tests.support.policies import ask
from tests.support.rollouts import live, renderer_of, roll_out, runner_for
from tests.support.rows import picture, write_rows
from tests.support.runs import as_words
from tests.support.thinking import scripted

OWN = about_thoughts.__file__
TAGS = ("<think>", "</think>", "<answer>", "</answer>")
MODELS = {
    "wavers": (["Perhaps", " the answer is red", "\n\nBut wait", ", it may", " be blue"], "qwen3_5_think"),
    "thinks": (["It looks warm.", "</think>", "<answer>red</answer>"], "qwen3_5_think"),
    "switched": (["It looks warm.", "</think>", "<answer>red</answer>"], "qwen3_5_nothink"),
    "special": ([TAGS[0], "Not blue.", TAGS[1], TAGS[2], "red", TAGS[3]], "qwen2_5_vl", "qwen2_5_vl", TAGS),
}
ROW = {"prompt": "Which colour?", "images": ["a.png"], "answer": "red"}
WORKED = ROW | {"demonstration": "<think>Warm.</think><answer>red</answer>"}
ASKED = {"role": "user", "content": "Which colour?"}
BEGUN = ROW | {"prompt": [ASKED, {"role": "assistant", "content": "Let me look. <think>"}]}
FORMAT, ON = {"rewards": ["verifier", "format"]}, {"model.chat_template_kwargs.enable_thinking": True}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return cache(lambda name: scripted(tmp_path_factory.mktemp(name), *MODELS[name]))


@pytest.fixture
def recipe(settings, model, tmp_path):
    def overrides(name, rows=(ROW, ROW), more=None):
        picture().save(tmp_path / "a.png")
        own = {"model.name": model(name), "data.train": str(write_rows(tmp_path / "rows.jsonl", rows))}
        own |= {"rewards": ["verifier"], "rollout.group_size": 2, "rollout.max_new_tokens": 8, "train.steps": 1}
        return settings | own | (more or {})

    return overrides


def checked(cli, overrides):
    return json.loads(cli("check", "image_qa", overrides, "--json").out)


def errors(cli, overrides):
    return [problem["message"] for problem in checked(cli, overrides)["problems"] if problem["level"] == "error"]


def first_group(run):
    return json.loads(min((run / "rollouts").glob("*.jsonl")).read_text().splitlines()[0])


def first_episode(overrides):
    return first_group(mmrl.train("image_qa", overrides).dir)["episodes"][0]


def test_a_thought_that_the_template_opened_and_the_limit_cut_off_is_not_rewarded(recipe):
    episode = first_episode(recipe("wavers", more={"rollout.max_new_tokens": 4}))
    assert episode["response"] == "<think>\nPerhaps the answer is red\n\nBut wait, it may"
    assert (episode["reward"], episode["unparsable"]) == (0, True)


@pytest.mark.parametrize(
    ("name", "more", "response"),
    [
        ("thinks", {}, "<think>\nIt looks warm.</think><answer>red</answer>"),
        ("thinks", {"rewards": ["verifier", {"name": "format", "options": {"think_opened": True}}]}, None),
        ("special", {}, "<think>Not blue.</think><answer>red</answer>"),
    ],
)
def test_a_closed_thought_and_its_answer_get_both_rewards(recipe, name, more, response):
    episode = first_episode(recipe(name, more=FORMAT | more))
    assert episode["scores"] == {"verifier": 1, "format": 1}
    assert response in (None, episode["response"])


def test_tags_that_are_special_tokens_are_those_tokens_in_prompts_and_targets(model):
    renderer = renderer_of(model("special"))
    tags = renderer._tokenizer.convert_tokens_to_ids(list(TAGS))
    asked = renderer.start(ask(f"Use {' '.join(TAGS)}."))
    for tokens in (asked.tokens, renderer.write(WORKED["demonstration"]).tokens):
        assert [token for token in tokens if token in tags] == tags


@pytest.mark.parametrize(
    ("row", "more", "target"),
    [(ROW, {}, "<think>\n\n</think>\n\nred"), (WORKED, FORMAT, "<think>\nWarm.</think><answer>red</answer>")],
)
def test_sft_closes_the_thought_that_the_template_opens(recipe, row, more, target):
    run = mmrl.train("image_qa", recipe("thinks", [row] * 2, more | {"algorithm": "sft"})).dir
    assert first_group(run)["demonstration"] == target


@pytest.mark.parametrize("reward", ["format", f"{OWN}:wants_a_thought"])
def test_a_reward_for_thinking_is_refused_until_thinking_is_switched_on(recipe, cli, reward):
    overrides = recipe("switched", more={"rewards": ["verifier", reward]})
    refused = cli("train", "image_qa", overrides)
    assert (refused.status, "Set model.chat_template_kwargs.enable_thinking=true" in refused.err) == (2, True)
    assert "closes the thought" in errors(cli, overrides)[0]
    assert first_episode(overrides | ON)["reward"] == 2


def test_a_reward_that_only_likes_length_is_not_taken_for_one_of_thinking(recipe, cli):
    assert errors(cli, recipe("switched", more={"rewards": [f"{OWN}:likes_length"]})) == []


def test_worked_demonstrations_do_not_lose_their_thoughts_in_silence(recipe, cli):
    overrides = recipe("switched", [WORKED] * 2, {"algorithm": "sft"})
    assert "its demonstration has a thought" in errors(cli, overrides)[0]
    assert errors(cli, overrides | ON) == []


@pytest.mark.parametrize(
    ("name", "more"),
    [
        ("thinks", {"algorithm": "sft"}),
        ("thinks", {"algorithm": "rise"}),
        ("thinks", {"algorithm": "sft", "rewards": [f"{OWN}:wants_a_thought"]}),
        ("special", {"algorithm.sft": "constant"}),
        ("special", {"stages": [{"steps": 1, "algorithm": "sft"}, {}], "train.steps": 2}),
    ],
)
def test_labels_teach_no_empty_thought_to_a_run_that_rewards_thinking(recipe, cli, name, more):
    (error,) = errors(cli, recipe(name, more=FORMAT | more))
    assert "SFT would teach the model to skip the thought" in error
    rl_alone = re.search("Or use RL alone, with (.*?)\\. Or", error)[1].replace("'", "").split()
    assert cli("check", "image_qa", *as_words(recipe(name, more=FORMAT | more)), *rl_alone).status == 0
    assert errors(cli, recipe(name, [WORKED] * 2, FORMAT | more)) == []


@pytest.mark.parametrize(("name", "mode"), [("thinks", "on"), ("switched", "off"), ("special", "left to the model")])
def test_check_names_the_mode_and_warns_of_too_few_tokens_to_think(recipe, cli, name, mode):
    def warns(report):
        return any("rollout.max_new_tokens is only" in problem["message"] for problem in report["problems"])

    report = checked(cli, recipe(name))
    assert any(note.startswith(f"Thinking is {mode}:") for note in report["notes"])
    assert warns(report) == (mode == "on")
    assert not warns(checked(cli, recipe(name, more={"rollout.max_new_tokens": 1024})))


@pytest.mark.parametrize(
    ("name", "row", "more", "end"),
    [("switched", ROW, ON, "assistant\n<think>\n"), ("thinks", BEGUN, {}, "assistant\nLet me look. <think>")],
)
def test_an_export_is_asked_as_training_did(recipe, cli, tmp_path, name, row, more, end):
    run, out, image = mmrl.train("image_qa", recipe(name, [row] * 2, FORMAT | more)).dir, tmp_path / "out", picture()
    assert first_group(run)["episodes"][0]["scores"] == {"verifier": 1, "format": 1}
    assert cli("export", run, out).status == 0
    agent, processor = mmrl.load_agent(out), AutoProcessor.from_pretrained(out)
    assert re.fullmatch(r"<think>\n?It looks warm.</think><answer>red</answer>", agent.answer("Which?", image))

    asked = [{"role": "user", "content": [{"type": "text", "text": "Which?"}, {"type": "image"}]}]
    template = (out / "serving.jinja").read_text()
    text = processor.apply_chat_template(asked, chat_template=template, add_generation_prompt=True)
    prompting = Prompting(**json.loads((out / "mmrl.json").read_text())["prompting"])
    trained = agent._policy.renderer.task_context(prompting.task({"prompt": "Which?", "images": [image]}))
    assert text.endswith(end)
    if "model.chat_template_kwargs" in str(more):
        assert processor.apply_chat_template(asked, add_generation_prompt=True).endswith(end)
    assert tuple(processor(text=[text], images=[image])["input_ids"][0]) == trained.tokens

    agent.reset("Play.")
    action = agent.act("Your move.")
    assert (action.thought, action.text) == ("It looks warm.", "<answer>red</answer>")
    for words in (2_000, 100_000):
        with pytest.raises(mmrl.InputError, match="too long"):
            agent.answer("word " * words)


def test_an_environment_is_given_what_is_said_and_no_unclosed_thought_or_enormous_text(model):
    script = ["<think>Left?</think>right", "<think>Perhaps left", "flood"]
    with runner_for(model("thinks"), f"{OWN}:Echo", max_steps=5, workers=0) as runner:
        (episode,), (flooded,) = roll_out(runner, [live(), live("b", length=10**6)], say=lambda own: script[own.turn])
    assert [step.invalid for step in episode.steps] == [False, True, False]
    assert episode.steps[1].context.turns[-1].text == "Left?|right"
    assert "never closed" in episode.steps[2].context.turns[-1].text
    assert (episode.ending, "too long" in flooded.fault) == ("cut_off", True)


@pytest.mark.parametrize("syntax", ["json", "ui_tars"])
def test_a_demonstrated_click_has_its_thought_in_the_block_that_the_template_opens(model, syntax):
    interface = Interface(renderer_of(model("thinks")), EnvConfig(syntax=syntax), SCREEN_ACTIONS)
    transcript = interface.begin(live(), Observation((mmrl.Screenshot(picture()),)))
    for given in (
        mmrl.Command("click", {"point": (9, 9)}, thought="There."),
        "<think>There.</think>click(point=[9,9])",
    ):
        assert re.fullmatch(r"<think>\nThere.</think>[^<]*click[^<]*", transcript.write(given).text)


def test_an_unknown_style_is_named(recipe, cli):
    rewards = ["verifier", {"name": "format", "options": {"style": "think_box"}}]
    refused = cli("train", "image_qa", recipe("thinks", more={"rewards": rewards}))
    assert (refused.status, "Did you mean think_boxed?" in refused.err) == (2, True)


def test_rows_that_the_template_refuses_or_the_model_cannot_hold_are_named(recipe, cli):
    twice = [{"role": "system", "content": "Colours."}, {"role": "developer", "content": "One word."}, ASKED]
    refused, long = errors(cli, recipe("thinks", [ROW, ROW | {"prompt": twice}, ROW | {"prompt": "word " * 100_000}]))
    assert re.search("line 2: the model's chat template refuses the turns system, system, user: System", refused)
    assert "line 3: its text is too long" in long
