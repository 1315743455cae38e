"""Demonstrations, and runs of several stages."""

import json
import os
import signal

import numpy as np
import pytest
import torch

import mmrl
from mmrl.config.recipes import config_from, load_config
from mmrl.data.augment import augmented
from mmrl.envs.pools import EnvPools
from mmrl.errors import Interrupted
from mmrl.modalities.image import load_image
from mmrl.rewards.scoring import Scorers
from mmrl.rollout.demonstrator import Demonstrator
from mmrl.rollout.runner import RolloutRunner
from mmrl.rollout.sampler import LocalSampler
from mmrl.types import Step, Task
from tests.models.test_inputs import outline
from tests.support.policies import ask, make_policy
from tests.support.rows import picture, read_rows, write_rows
from tests.support.runs import metrics, outcome
from tests.support.tiny_models import FAMILIES

STAGES = [
    {"steps": 2, "algorithm": "sft", "train.learning_rate": 3e-3},
    {"steps": 2, "algorithm": "mpo"},
    {"steps": 2, "algorithm": {"name": "grpo", "kl": 0.1}, "rollout.temperature": 1.3},
    {"algorithm": "rise"},
]


def groups_of(run, step):
    return read_rows(run / f"rollouts/step_{step:06}.jsonl")


def test_a_run_resumes_within_and_across_stages(settings, monkeypatch):
    settings |= {"stages": STAGES, "data.augment": ["flip", "crop"], "eval.limit": 2}
    whole = mmrl.train("image_qa", settings | {"train.steps": 7, "run.dir": settings["run.dir"] + "-whole"})
    history = metrics(whole.dir)
    assert [step["stage"] for step in history] == [1, 1, 2, 2, 3, 3, 4]
    assert [step["learning_rate"] for step in history[1:3]] == [3e-3, 1e-2]
    assert history[0]["reward"] is None
    assert history[4]["kl"] == 0 < history[5]["kl"]  # the reference is the policy that the stage began with
    assert [stage["last_step"] for stage in whole.summary["stages"] if stage["eval_after"]] == [2, 4, 6, 7]

    for steps in (1, 2, 3):
        mmrl.train("image_qa", settings | {"train.steps": steps})
    real = LocalSampler.sample

    def stopped_while_sampling_step_six(sampler, *arguments):
        if sampler._policy.version == 5:
            os.kill(os.getpid(), signal.SIGTERM)
        return real(sampler, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(LocalSampler, "sample", stopped_while_sampling_step_six)
        with pytest.raises(Interrupted):
            mmrl.train("image_qa", settings | {"train.steps": 7})
    assert outcome(mmrl.train(f"{settings['run.dir']}/config.yaml").dir) == outcome(whole.dir)


def test_a_cold_start_solves_what_rl_alone_cannot(settings):
    settings |= {"rewards": ["match"], "model.connector": "full", "eval.limit": 5, "rollout.prompts_per_step": 8}
    settings |= {"train.steps": 24, "train.learning_rate": 1e-3, "rollout.group_size": 2, "algorithm": "grpo"}
    stages = [{"steps": 22, "algorithm": "sft", "train.learning_rate": 3e-3}, {}]
    hybrid = mmrl.train("image_qa", settings | {"stages": stages})
    alone = mmrl.train("image_qa", settings | {"run.dir": settings["run.dir"] + "-alone"})
    assert (alone.summary["eval_after"]["score"], hybrid.summary["eval_after"]["score"]) == (0, 1)
    assert hybrid.summary["eval_after"]["cut_off"] == 0


def test_a_stage_that_is_never_reached_is_pointed_out(settings):
    problems = mmrl.check("extraction", settings)["problems"]
    assert "ends after step 2, before stage 2 begins" in problems[0]["message"]


def test_easy_to_hard(settings):
    rows = [{"prompt": f"{n}?", "answer": "x", "level": n % 3} for n in range(9)]
    stages = [{"steps": 2, "only": {"level": 0}}, {"only": {"level": [1, 2]}}]
    run = mmrl.train("image_qa", settings | {"data.train": rows, "stages": stages, "train.steps": 5}).dir
    levels = [
        {int(group["prompt"][0]) % 3 for step in steps for group in groups_of(run, step)}
        for steps in ((1, 2), (3, 4, 5))
    ]
    assert levels == [{0}, {1, 2}]


def test_naming_another_preset_keeps_what_the_recipe_chose(tmp_path):
    (tmp_path / "r.yaml").write_text(
        json.dumps({"algorithm": config_from({"algorithm.kl": 0.1}).algorithm.model_dump()})
    )
    algorithm = load_config(tmp_path / "r.yaml", {"algorithm": "dapo"}).algorithm
    assert (algorithm.sampling, algorithm.kl) == ("dynamic", 0.1)


# Where demonstrations come from

ROWS = [{"id": name, "prompt": f"{name}?", "answer": name} for name in "abcd"]


def imitated(settings, overrides):
    overrides = {
        "algorithm": "sft",
        "data.train": ROWS,
        "rewards": ["match"],
        "rollout.prompts_per_step": 8,
    } | overrides
    run = mmrl.train("image_qa", settings | {"train.steps": 1, "rollout.max_new_tokens": 40} | overrides).dir
    return {group["prompt"]: group["demonstration"] for group in groups_of(run, 1)}


@pytest.mark.parametrize(("setting", "others"), [("auto", {}), ("labels", {"b?": "b"})])
def test_from_rows_and_labels(settings, setting, others):
    rows = [ROWS[0] | {"demonstration": "The answer is a"}, ROWS[1]]
    assert imitated(settings, {"data.train": rows, "data.demonstrations": setting}) == {
        "a?": "The answer is a",
        **others,
    }


def test_from_a_file_by_id(settings, tmp_path):
    (tmp_path / "shown.csv").write_text("ID;Demonstration\nc;Answer: c\nz;unused\n")
    assert imitated(settings, {"data.demonstrations": tmp_path / "shown.csv"}) == {"c?": "Answer: c"}


@pytest.mark.parametrize(
    ("line", "message"),
    [('{"id": "b", "demo', "line 2"), ('{"id": "b"}', "give both"), ('{"id": "a", "demonstration": "x"}', "another")],
)
def test_a_bad_line_in_a_file_by_id_is_named(settings, tmp_path, line, message):
    (tmp_path / "shown.jsonl").write_text(f'{{"id": "a", "demonstration": "a"}}\n{line}\n')
    with pytest.raises(mmrl.InputError, match=message):
        imitated(settings, {"data.demonstrations": tmp_path / "shown.jsonl"})


def test_from_a_file_of_whole_rows_without_the_held_out_ones(settings, tmp_path, capsys):
    chats = [
        {"messages": [{"role": "user", "content": f"{name}?"}, {"role": "assistant", "content": f"Answer: {name}"}]}
        for name in "axy"
    ]
    overrides = {"data.demonstrations": write_rows(tmp_path / "shown.jsonl", chats), "eval.limit": 1}
    found = imitated(settings, overrides | {"data.eval": [{"prompt": "y?", "answer": "y"}]})
    assert found == {"a?": "Answer: a", "x?": "Answer: x"}
    assert "1 demonstrations are held-out rows" in capsys.readouterr().err


def test_a_demonstration_that_is_wrong_or_too_long_is_pointed_out(settings):
    rows = [ROWS[0] | {"demonstration": "It must surely be b"}]
    report = mmrl.check("image_qa", settings | {"algorithm": "sft", "data.train": rows, "rewards": ["match"]})
    messages = " ".join(problem["message"] for problem in report["problems"])
    assert "does not count as solved" in messages
    assert "longer than rollout.max_new_tokens (4)" in messages


def test_rows_own_preferences_need_no_sampling(settings):
    rows = [row | {"chosen": [{"role": "assistant", "content": "yes"}], "rejected": "no"} for row in ROWS]
    run = mmrl.train("image_qa", settings | {"algorithm": "dpo", "data.train": rows}).dir
    assert {(g["demonstration"], g["rejected"], len(g["episodes"])) for g in groups_of(run, 1)} == {("yes", "no", 0)}


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("style", ["answer", "boxed"])
def test_a_label_is_written_so_that_it_gets_every_reward(tiny, family, style):
    config = config_from({"rewards": ["verifier", {"name": "format", "options": {"style": style}}]})
    renderer, scorer = outline(tiny(family)), Scorers([settings := config.task_settings()])
    task = Task(
        "1", ask("Where?", picture(size=(1600, 400))), [400, 100, 800, 300], "iou", spatial=True, settings=settings
    )
    step = Demonstrator(RolloutRunner(renderer, EnvPools(), scorer), "auto", [task]).step(task)
    assert step.action.tokens[-1] in renderer._family.stop_token_ids()
    episode = mmrl.Episode(task, [step], response=renderer.to_pixels(step.context, renderer.decode(step.action.tokens)))
    scorer.apply([episode])
    assert episode.reward == pytest.approx(2, abs=0.07)
    assert ("bbox_2d" in episode.response) == family.startswith(("qwen2_5", "qwen3"))


@pytest.mark.parametrize("family", ["smolvlm", "qwen2_5_vl", "gemma3"])
def test_a_demonstration_is_scored_as_plain_sft_would(tiny, family):
    """With the chat template's own tokens, and whatever the sampling settings."""
    sampling = {"rollout.temperature": 0.5, "rollout.min_new_tokens": 30}
    policy = make_policy(tiny(family), sampling, shared=family != "gemma3")
    step = Step(policy.renderer.start(ask("Colour?")), policy.renderer.write("red, I think"))
    chat = [{"role": "user", "content": "Colour?"}, {"role": "assistant", "content": "red, I think"}]
    text = policy.family.processor.apply_chat_template(chat, tokenize=False)
    tokens = [*step.context.tokens, *step.action.tokens]
    assert policy.family.processor.tokenizer.encode(text, add_special_tokens=False)[: len(tokens)] == tokens
    found = policy.log_probs([step])
    policy.share_context(False)
    logits = policy.model(torch.tensor([tokens])).logits[0, len(step.context.tokens) - 1 : -1]
    expected = logits.index_fill(-1, policy.head.banned, -torch.inf).log_softmax(-1)[
        range(len(logits)), step.action.tokens
    ]
    torch.testing.assert_close(found, expected, atol=2e-5, rtol=0)


@pytest.mark.parametrize("seed", range(24))
def test_flips_and_crops_move_the_labels_with_the_pixels(seed):
    image = picture("blue", (90, 60))
    image.paste((255, 0, 0), box := (50, 5, 80, 25))
    task = Task(
        "1",
        ask(f"Is <box>{list(box)}</box> 3, 4?", image),
        [{"label": "red", "box": list(box)}],
        demonstration=f"It is at {list(box)}.",
        spatial=True,
        columns={"solution": [{"label": "red", "box": list(box)}], "rejected": str(list(box)), "augment": True},
    )
    moved = augmented(task, ["flip", "flip_vertical", "transpose", "crop"], seed)
    pixels = np.asarray(load_image(moved.images[0].source))
    rows, columns = np.nonzero(pixels[..., 0] == 255)
    red = [int(value) for value in (columns.min(), rows.min(), columns.max() + 1, rows.max() + 1)]
    assert len(rows) == 600
    assert pixels.size < 90 * 60 * 3 or seed
    assert moved.answer == [{"label": "red", "box": red}]
    assert moved.columns == {"solution": moved.answer, "rejected": str(red), "augment": True}
    assert (moved.demonstration, moved.prompt.text) == (f"It is at {red}.", f"Is <box>{red}</box> 3, 4?")
