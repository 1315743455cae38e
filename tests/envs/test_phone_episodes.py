"""UI-S1's recorded phone episodes and ScreenSpot's clicks, as published and by their own rules."""

import json
from dataclasses import replace
from functools import cache
from pathlib import Path

import PIL.Image
import pytest

import mmrl
from mmrl.config.recipes import config_from
from mmrl.data.loading import load_split
from mmrl.modalities.image import png_bytes
from mmrl.rewards.step_rules import MATCHED, READABLE, RIGHT_KIND, STEP_RULES, step_progress, type_accuracy
from mmrl.rewards.verifiers import VERIFIERS
from mmrl.syntax.commands import PHONE_ACTIONS, Screen, read_command, scroll_direction
from mmrl.types import Command, Observation, RecordedStep, Screenshot
from tests.support.rollouts import roll_out, runner_for
from tests.support.rows import picture, read_rows, write_rows
from tests.support.shared import shared_data

FILES = {"train": "android_control_train_example.jsonl", "eval": "android_control_evaluation_std.jsonl"}


@cache
def blank(size):
    return png_bytes(PIL.Image.new("L", size))


def load(path, **keys):
    return load_split(config_from({"data.train": str(path), **{f"data.{k}": v for k, v in keys.items()}}), "train")


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """Each file's tasks. The rows name screenshots on their authors' machine, and blank ones stand in for those."""
    (images := tmp_path_factory.mktemp("phone") / "images").mkdir()
    paths = {name: shared_data(f"layout_ui_s1/{file}") for name, file in FILES.items()}
    for row in (row for path in paths.values() for row in read_rows(path)):
        for step in row["steps"]:
            size = (1440, 3120) if row.get("episode_id") == 11217 else (1080, 2400)
            (images / Path(step["screenshot"]).name).write_bytes(blank(size))
    loaded = {name: load(path, media_dir=str(images.parent)) for name, path in paths.items()}
    assert [own.problems for own in loaded.values()] == [[], []]
    return {name: own.tasks for name, own in loaded.items()}


def test_both_layouts_load_as_published(published):
    assert [[len(task.recording) for task in own] for own in published.values()] == [[5, 7, 8], [3, 5, 5, 5, 6]]
    task = published["train"][0]
    assert task.prompt.text.startswith("Go to the mobile category")
    assert [step.command for step in task.recording[:2]] == [
        Command("button", {"button": "back"}),
        Command("click", {"point": (109.29, 505.17)}, (39, 440, 186, 638)),
    ]
    several = published["eval"][2].recording[0]
    assert (len(several.boxes), several.command.target) == (3, (1050, 383, 1421, 498))


def test_only_the_vertical_swipes_of_training_rows_are_reversed(published, tmp_path):
    def swipes(tasks):
        return [step.command for task in tasks for step in task.recording if step.command.name == "swipe"]

    assert {(own["point"], own["to"]) for own in swipes(published["train"])} == {((540, 1800), (540, 600))}
    assert list(map(scroll_direction, swipes(published["eval"]))) == ["left", "down", "down", "right", "right", "down"]
    picture().save(tmp_path / "0.png")
    step = {
        "screenshot": "/else/0.png",
        "action_content": {"action": "swipe", "coordinate": [9, 5], "coordinate2": [1, 6]},
    }
    loaded = load(write_rows(tmp_path / "rows.jsonl", [{"goal": "Go.", "is_successful": False, "steps": [step]}]))
    assert swipes(loaded.tasks)[0]["point"] == (9, 5)
    assert "not successful" in loaded.problems[0].message


def test_without_its_screenshots_a_row_says_what_to_set():
    assert "Set data.media_dir" in load(shared_data(f"layout_ui_s1/{FILES['train']}")).problems[0].message


@pytest.mark.parametrize("syntax", ["ui_s1", "ui_tars", "mobile_use_xml", "pyautogui"])
def test_the_demonstration_of_each_action_matches_when_the_policy_repeats_it(tiny, published, syntax):
    tasks = [published["train"][0], *published["eval"][1::3]]
    recipe = {"data.max_pixels": 4096}
    with runner_for(tiny("qwen3_vl"), None, recipe=recipe, syntax=syntax, history=0) as runner:
        groups = roll_out(
            runner, tasks, say=lambda one: one.transcript.write(one.task.recording[one.turn].command).text
        )
        assert runner.interface(groups[0][0].task).actions == PHONE_ACTIONS
    assert [episode.ending for (episode,) in groups] == ["success"] * 3


def test_an_episode_is_scored_as_ui_s1_scores_it(tiny, published):
    said = [
        "click(point='380 280')",
        "wait()",
        "click(point='560 960')",
        "scroll(direction='up')",
        "click(point='990 5')",
    ]
    settings = {"recipe": {"data.max_pixels": 4096}, "max_corrections": 0, "describe_actions": False, "history": 0}
    found = []
    for rule in ("ui_s1", "strict"):
        with runner_for(tiny("qwen3_vl"), None, step_rule=rule, **settings) as runner:
            ((episode,),) = roll_out(runner, published["eval"][4:], say=lambda one: said[one.turn])
        found.append((episode.ending, step_progress(episode), type_accuracy(episode)))
    assert found == [("failure", 4 / 6, 5 / 6), ("failure", 0, 0)]


CLICK, OPEN = "click(point='200 1000')", "open_app(app_name='Nike Run')"
YES, NEARLY, NO = MATCHED, RIGHT_KIND, READABLE


@pytest.mark.parametrize(
    ("recorded", "said", "strict_evaluation_reward"),
    [
        (CLICK, "click(point='600 1000')", [YES, YES, YES]),
        (CLICK, "click(point='649 1000')", [NEARLY, YES, YES]),  # the box's 500 pixels grow by 50 on each side
        (CLICK, "click(point='651 1000')", [NEARLY, NEARLY, NEARLY]),
        (CLICK, "click(point='200 1079')", [NEARLY, YES, YES]),  # 0.04 of the height is 80 pixels
        (CLICK, "click(point='200 1081')", [NEARLY, NEARLY, NEARLY]),
        (CLICK, "long_press(point='200 1000')", [NO, NO, NO]),
        (OPEN, "open_app(app_name='nike')", [NEARLY, YES, YES]),
        (OPEN, CLICK, [NO, YES, NO]),
        (OPEN, "click(point='900 100')", [NO, NEARLY, NO]),
        ("type(content='shoes')", "type(content='')", [NEARLY, YES, YES]),
        ("type(content='shoes')", "type(content='socks')", [NEARLY, NEARLY, NEARLY]),
        ("mobile.swipe([5, 900], [5, 100])", "mobile.swipe([700, 600], [650, 400])", [YES, YES, YES]),
        ("mobile.swipe([5, 900], [5, 100])", "scroll(direction='up')", [NEARLY, YES, NEARLY]),
        ("press_back()", "press_home()", [NEARLY, NEARLY, NEARLY]),
        ("mobile.wait(2)", "mobile.wait(9)", [YES, YES, YES]),
        ("computer.terminate('success')", "finished()", [YES, YES, YES]),
        ("computer.terminate('success')", "call_user()", [NEARLY, YES, YES]),
    ],
)
def test_each_rule_has_its_own_tolerance(recorded, said, strict_evaluation_reward):
    size, box = (1000, 2000), (100, 990, 600, 1010)
    recorded, said = (read_command(text, PHONE_ACTIONS, Screen(size)) for text in (recorded, said))
    step = RecordedStep(Observation((Screenshot(blank(size)),)), replace(recorded, target=box), (box,))
    assert [rule(said, step) for rule in STEP_RULES.values()] == strict_evaluation_reward


@pytest.mark.slow
def test_the_recipe_trains_on_phone_episodes_and_its_agent_has_their_actions(tiny, settings, published):
    images = str(published["train"][0].images[0].source.parent)
    overrides = {f"data.{name}": str(shared_data(f"layout_ui_s1/{file}")) for name, file in FILES.items()}
    overrides |= {"data.media_dir": images, "data.max_pixels": 4096, "env.syntax": "ui_s1", "eval.limit": 2}
    overrides |= {"model.name": tiny("qwen3_vl"), "stages": [{"algorithm": "sft"}], "train.steps": 1}
    run = mmrl.train("gui_recorded", settings | overrides | {"rewards": ["step_accuracy"]})
    assert json.loads((run.dir / "run.json").read_text())["prompting"]["actions"] == PHONE_ACTIONS


@pytest.mark.parametrize(("key", "box"), [("data_type", [10, 20, 30, 25]), ("ui_type", [10, 20, 40, 45])])
def test_screenspots_rows_load_as_published(tmp_path, key, box):
    picture().save(tmp_path / "0.png")
    rows = [{"img_filename": "0.png", "bbox": box, "instruction": "close", "data_source": "ios"}] * 3
    rows = [
        row | own for row, own in zip(rows, [{key: "text"}, {key: "icon"}, {key: "icon", "bbox": [1]}], strict=True)
    ]
    (path := tmp_path / "screenspot_mobile.json").write_text(json.dumps(rows, indent=1))
    loaded = load(path, prompt_template="Click on: {prompt}")
    assert [(task.source, task.prompt.text, len(task.images)) for task in loaded.tasks] == [
        (kind, "Click on: close", 1) for kind in ("text", "icon")
    ]
    assert [problem.message.partition(": ")[2] for problem in loaded.problems] == ["`bbox` must be four numbers."]
    task = loaded.tasks[0]
    scores = [VERIFIERS[task.verifier].score(own, task.answer) for own in ("[40, 45]", "[41, 45]", "[0, 0, 60, 60]")]
    assert (scores, task.spatial) == ([1, 0, 1], True)
