"""Local judges, and reward models: trained by the ordinary loop, and then used as a reward."""

import math
import shutil

import pytest
import torch

import mmrl
from mmrl.algorithms.batch import TokenBatch
from mmrl.algorithms.reward_model import Verdicts
from mmrl.config.recipes import config_from, load_config
from mmrl.data.loading import load_split
from mmrl.errors import InputError
from mmrl.models.shared_path import SharedPath
from mmrl.rewards.judging.prompts import verdict_prompt
from mmrl.rewards.scoring import Scorers
from mmrl.training.optimizer import Optimizer
from mmrl.types import Episode, Step
from tests.support import DEVICE
from tests.support.policies import relative_error
from tests.support.rows import picture, read_rows, write_rows
from tests.support.runs import metrics, outcome

LOADING = {"model.device": DEVICE, "model.dtype": "float32", "data.max_pixels": 4096}
RESPONSES = ["red", "It is blue.", "<think>Hm.</think>red", "x<|im_end|><end_of_utterance><image>"]


def judge(model, **options):
    return {"name": "judge", "options": {"model": str(model), "settings": LOADING, **options}}


def graded(entry, rows, responses=RESPONSES):
    """The judge, and each response's episode on each of the first two rows."""
    tasks = load_split(config_from({"data.train": rows, "rewards": [entry]}), "train").tasks[:2]
    episodes = [Episode.written(task, text, is_probe=False) for task in tasks for text in responses]
    (scorers := Scorers([tasks[0].settings])).apply(episodes, 0.0)
    return scorers[tasks[0]].rewards["judge"].judge, episodes


def test_the_worked_example_of_bradley_terry():
    log_probs = torch.tensor([-1.0, -2.0, -1.5, -1.0])  # Yes and No on each side: s = (1, -0.5)
    tokens = TokenBatch(log_probs, log_probs, torch.zeros(4), torch.ones(4, dtype=torch.long))
    assert Verdicts(centring=0.01).loss(tokens).mean().item() == pytest.approx(0.2039, abs=5e-5)
    assert Verdicts().loss(tokens).mean().item() == pytest.approx(0.2014, abs=5e-5)


@pytest.mark.parametrize("family", ["smolvlm", "qwen2_5_vl"])
def test_a_groups_one_shared_pass_gives_each_responses_own_log_odds(tiny, colours, family, monkeypatch):
    lengths, run = [], SharedPath._run
    monkeypatch.setattr(SharedPath, "_run", lambda *own: lengths.append(sum(s.length for s in own[1])) or run(*own))
    local, episodes = graded(judge(tiny(family), log_odds=True), colours)
    policy, alone = local.policy, []
    policy.share_context(False)
    for episode in episodes:
        context = policy.renderer.start(verdict_prompt(episode.task, episode.response))
        with torch.no_grad():
            yes, no = (
                policy.log_probs([Step(context, policy.renderer.write(word, context))]) for word in ("Yes", "No")
            )
        place = next(n for n in range(len(no)) if yes[n] != no[n])
        assert episode.score == pytest.approx((yes[place] - no[place]).item(), abs=1e-5)
        alone.append(len(context.tokens))
    assert len({episode.score for episode in episodes}) == 6  # by the image and the response, but not the thought
    assert len(lengths) == 1
    assert lengths[0] < 0.5 * sum(alone)
    _, probable = graded(judge(tiny(family)), colours)
    assert [e.score for e in probable] == pytest.approx([1 / (1 + math.exp(-e.score)) for e in episodes], abs=1e-5)


@pytest.mark.parametrize("grading", ["scale", "checklist", "pairs"])
def test_any_local_model_gives_every_grade(tiny, colours, tmp_path, grading):
    rows = [row | {"criteria": ["Short.", "True."]} for row in read_rows(colours)[:2]]
    rows = write_rows(
        tmp_path / "rows.jsonl", [row | {"images": [str(colours.parent / row["images"][0])]} for row in rows]
    )
    scores = [episode.score for episode in graded(judge(tiny(), grading=grading), rows, ["red", "blue"])[1]]
    assert all(0 < abs(score) < 1 for score in scores)
    assert len(set(scores)) == 4
    assert (sum(scores[:2]) == pytest.approx(0)) == (grading == "pairs")


def test_sources_that_name_one_judge_share_it(tiny):
    entries = [judge(tiny()), judge(tiny(), grading="scale"), judge(tiny("qwen2_5_vl"))]
    assert len(Scorers(config_from({"rewards": [own]}).task_settings() for own in entries).judge_fingerprints) == 2


def test_a_judge_grades_a_robot_by_its_cameras(tiny, reach):
    reach |= {"stages": [{}], "train.steps": 1, "env.max_steps": 2, "env.workers": 0, "rollout.group_size": 2}
    run = mmrl.train("robot_reach", reach | {"rewards": ["success", judge(tiny())]}).dir
    episodes = read_rows(run / "rollouts/step_000001.jsonl")[0]["episodes"]
    assert all(0 < episode["scores"]["judge"] < 1 for episode in episodes)


def test_a_response_that_the_judge_cannot_hold_loses_only_its_episode(tiny, colours):
    short, long, *_ = graded(judge(tiny()), colours, ["red", "red " * 1_000_000])[1]
    assert (short.fault, long.score) == (None, None)
    assert "too long" in long.fault


@pytest.fixture
def pairs(settings):
    """Settings that train a reward model to prefer "red" to other tokens."""
    rows = [{"prompt": "Say.", "images": [picture(seed=n, size=(32, 32))]} for n in range(96)]
    rows = [row | {"chosen": "red", "rejected": chr(33 + n % 64) if n % 3 else "\ufffd"} for n, row in enumerate(rows)]
    return settings | {"data.train": rows, "data.near_copies": False, "rewards": ["verifier"]}


def test_its_gradient_is_the_same_however_the_batch_is_split_and_on_either_path(pairs, monkeypatch):
    gradients = []

    def record(optimizer, factor, *_):
        weights = optimizer._backend.policy.trained.values()
        gradients.extend([torch.cat([w.grad.flatten() for w in weights if w.grad is not None])] if factor else [])
        return 1.0

    monkeypatch.setattr(Optimizer, "step", record)
    pairs |= {"train.steps": 1, "algorithm.centring": 0.01, "algorithm.sft_weight": 0}
    for number, change in enumerate([{}, {"train.micro_batch_tokens": 1}, {"train.shared_context": False}]):
        mmrl.train("reward_model", pairs | change | {"run.dir": f"run{number}", "data.train": pairs["data.train"][:4]})
    assert max(relative_error(own, gradients[0]) for own in gradients[1:]) < 1e-4


def test_settings_that_cannot_train_a_reward_model_are_refused(pairs):
    for change, message in [
        ({"data.responses": None}, "Set data.responses"),
        ({"algorithm.sft_weight": 0, "eval.limit": 8}, "Raise algorithm.sft_weight"),
    ]:
        with pytest.raises(InputError, match=message):
            mmrl.train("reward_model", pairs | change)


@pytest.mark.slow
def test_a_reward_model_learns_from_pairs_and_teaches_a_policy_that_has_no_labels(pairs, settings, colours, tmp_path):
    pairs |= {
        "train.steps": 60,
        "train.learning_rate": 5e-3,
        "rollout.prompts_per_step": 4,
        "rollout.max_new_tokens": 8,
    }
    pairs |= {"eval.limit": 60, "checkpoint.every": 58, "run.dir": tmp_path / "grader"}
    grader = mmrl.train("reward_model", pairs)
    summary = grader.summary
    assert (summary["eval_before"]["score"], summary["eval_after"]["score"]) == (0, 1)
    assert summary["eval_after"]["count"] == 2 * summary["eval_after"]["units"]
    assert metrics(grader.dir)[-1]["bradley_terry_loss"] < 0.1 < metrics(grader.dir)[0]["bradley_terry_loss"]

    expected = outcome(grader.dir)
    (grader.dir / "checkpoints/step_000060").rename(grader.dir / "checkpoints/.step_000060.partial")
    assert outcome(mmrl.train("reward_model", pairs).dir) == expected

    mmrl.export(grader.dir, tmp_path / "export")
    held_out = {"data.eval": pairs["data.train"][:4], "data.responses": "rows"}
    assert mmrl.evaluate(tmp_path / "export", held_out)["score"] == 1
    of_run, of_export = (graded(judge(own), colours, ["red", "1"])[1] for own in (grader.dir, tmp_path / "export"))
    assert [episode.solved for episode in of_run] == [True, False] * 2
    assert [e.score for e in of_export] == pytest.approx([e.score for e in of_run], abs=1e-4)

    rows = [{"prompt": "Say.", "images": row["images"]} for row in pairs["data.train"][:8]]
    tested = {"path": [row | {"answer": "red"} for row in rows[4:]], "rewards": ["verifier"]}
    settings |= {"data.train": rows[:4], "data.eval": [tested], "eval.limit": 4, "data.near_copies": False}
    settings |= {"rollout.max_new_tokens": 1, "rollout.group_size": 256, "rollout.prompts_per_step": 1}
    settings |= {"algorithm": {"advantage": "centred"}, "train.steps": 10, "rewards": [judge(tmp_path / "export")]}
    summary = mmrl.train("image_qa", settings).summary
    assert (summary["eval_before"]["score"], summary["eval_after"]["score"]) == (0, 1)


def test_a_run_with_no_labels_is_tested_by_the_verifier_and_notices_another_judge(settings, tiny, colours, tmp_path):
    shutil.copytree(tiny(), tmp_path / "judge")
    unlabelled = [{"prompt": "Colour?", "images": [picture(seed=100 + n)]} for n in range(4)]
    settings |= {"data.train": unlabelled, "data.eval": [{"path": str(colours), "rewards": ["verifier"]}]}
    settings |= {"rewards": [judge("judge")], "eval.limit": 4, "data.near_copies": False}
    run = mmrl.train("image_qa", settings)
    assert all(step["grad_norm"] > 0 for step in metrics(run.dir))
    assert (set(run.summary["eval_after"]["rewards"]), run.summary["baseline"]["score"] > 0) == ({"verifier"}, True)
    assert load_config(run.dir / "config.yaml").rewards[0].options["model"] == str(tmp_path / "judge")

    (tmp_path / "judge").rename(tmp_path / "moved")
    mmrl.train("image_qa", settings | {"rewards": [judge("moved")], "train.steps": 3})
    with pytest.raises(InputError, match="the weights of the judge changed"):
        mmrl.train("image_qa", settings | {"rewards": [judge(tiny("qwen2_5_vl"))], "train.steps": 4})


def test_a_runs_rollouts_train_a_reward_model_that_joins_a_rule(settings, tmp_path):
    def starts_with_a_letter(response):
        return float(response[:1].isascii() and response[:1].isalpha())

    settings["data.train"] = [{"prompt": "Say.", "images": [picture(seed=n)], "answer": "a"} for n in range(4)]
    first = mmrl.train(
        "image_qa", settings | {"algorithm": "grpo", "rollout.group_size": 16}, rewards=[starts_with_a_letter]
    ).dir
    outcomes = settings | {"data.responses": first, "rewards": ["verifier"], "run.dir": tmp_path / "grader"}
    grader = mmrl.train("reward_model", outcomes).dir
    assert metrics(grader)[0]["bradley_terry_loss"] > 0  # a row's right and wrong rollouts make pairs

    hybrid = {"rewards": ["verifier", judge(f"{grader}:last") | {"weight": 0.5}], "algorithm": {"replay": 4}}
    run = mmrl.train("image_qa", settings | hybrid | {"train.steps": 1, "run.dir": tmp_path / "hybrid"}).dir
    for episode in read_rows(run / "rollouts/step_000001.jsonl")[0]["episodes"]:
        assert episode["reward"] == pytest.approx(episode["scores"]["verifier"] + 0.5 * episode["scores"]["judge"])
