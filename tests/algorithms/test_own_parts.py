"""A user's own parts: their options, needs, state and metrics, through whole runs of a tiny model."""

import math
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

import mmrl
from mmrl.config.recipes import config_from, derive, load_config
from mmrl.config.stages import plan_stages, refuse_idle_settings, with_own_parts
from mmrl.errors import InputError, RunError
from mmrl.types import Action, Context, Episode, Group, Observation, Step, Task
from tests.support.algorithms import prepared, recorded_batches
from tests.support.runs import as_words, metrics, outcome

EXAMPLES = Path(__file__).parents[2] / "rewards"
RISK_SEEKING, ANCHORED = f"{EXAMPLES}/risk_seeking.py:risk_seeking", f"{EXAMPLES}/anchored.py:anchored"
PARTS = """
from dataclasses import dataclass
from typing import Annotated
from pydantic import Field
import mmrl

@dataclass
class Running:
    rate: Annotated[float, Field(gt=0, le=1)] = 0.5

    def __call__(self, rewards, memory, log):
        log("baseline", memory.get("mean", 0))
        return rewards - memory.get("mean", 0)

    def observe(self, metrics, memory):
        memory["mean"] = memory.get("mean", 0) * (1 - self.rate) + metrics["reward"] * self.rate

@mmrl.needs("entropy")
def curious(tokens, log):
    assert len(tokens.token_ids) == len(tokens.entropies) == len(tokens.mask) == sum(tokens.lengths)
    assert len(tokens.tasks) == len(tokens.lengths) and all(task.answer for task in tokens.tasks)
    log("entropy", tokens.entropies)
    return -tokens.advantages * tokens.log_probs

def by_step(episodes): return [[10 * e.reward + n for n in range(len(e.steps))] for e in episodes]
def by_token(episodes): return list(range(sum(e.tokens for e in episodes)))
def undeclared(tokens): return tokens.reference_log_probs - tokens.log_probs
def misnamed(tokens): return tokens.ref_log_probs - tokens.log_probs
def detached(tokens): return -tokens.advantages * tokens.old_log_probs
@mmrl.needs("reference")
@mmrl.needs("several_updates")
def stacked(tokens): return tokens.log_probs
class Plain:
    needs = ("group")
    rate: float = 0.5
    def __call__(self, rewards): return rewards
def discounted(rewards, gamma=0.5): return rewards * gamma
def required(rewards, *, scale: float): return rewards * scale
def clashing(rewards, clip: float = 3.0): return rewards.clamp(max=clip)
@mmrl.needs("referense")
def misspelt(rewards): return rewards
"""


@pytest.fixture
def own(tmp_path):
    (tmp_path / "own.py").write_text(PARTS)
    return f"{tmp_path}/own.py:"


def written(run):
    return yaml.safe_load((run / "config.yaml").read_text())["algorithm"]


def test_the_examples_train_with_their_options_and_list_them(settings, monkeypatch):
    batches = recorded_batches(monkeypatch)
    chosen = {"advantage": RISK_SEEKING, "loss": ANCHORED, "risk": 4, "anchor": 0.1}
    run = mmrl.train("image_qa", settings | {"algorithm": chosen}).dir
    assert written(run).items() >= (chosen | {"largest": 3}).items()
    assert "clip" not in written(run)

    best, *_, worst = sorted(batches[0].groups[0], key=lambda sample: -sample.advantage)
    odds = (4 * best.advantage + 1) / (4 * worst.advantage + 1)
    assert odds == pytest.approx(math.exp(4 * (best.episode.reward - worst.episode.reward)), rel=1e-4)
    first, second = (step["loss/drift"] for step in metrics(run))
    assert first < 1e-5 < 1e-2 < second

    with pytest.raises(InputError, match=r"algorithm\.anchor was 0\.1 and is now 0\.2"):
        mmrl.train(run / "config.yaml", {"algorithm.anchor": 0.2, "train.steps": 3})


def test_a_part_keeps_state_and_resumes_exactly_and_its_run_opens_without_it(settings, own, cli, tmp_path):
    stages = [{"steps": 1}, {"algorithm": {"advantage": own + "Running", "loss": own + "curious", "rate": 0.25}}]
    settings |= {"stages": stages, "train.steps": 3, "checkpoint.every": 2}
    run = mmrl.train("image_qa", settings).dir
    _, second, third = metrics(run)
    assert (second["advantage/baseline"], third["advantage/baseline"]) == pytest.approx((0, second["reward"] / 4))
    assert second["loss/entropy"] > 0

    expected = outcome(run)
    shutil.rmtree(run / "checkpoints/step_000003")
    assert outcome(mmrl.train(run / "config.yaml").dir) == expected

    (tmp_path / "own.py").write_text("raise SystemExit('imported')")
    assert cli("report", run).status == 0
    assert isinstance(mmrl.load_agent(run).answer("1?"), str)


def test_an_advantage_may_be_given_for_each_step_or_token(own):
    task = Task("1", Observation(()))
    steps = [[Step(Context((), ()), Action((0,) * length)) for length in lengths] for lengths in ([1, 2], [2])]
    group = Group(task, [Episode(task, own_steps, reward=reward) for reward, own_steps in enumerate(steps)])
    assert [sample.advantage for sample in prepared([group], advantage=own + "by_step").samples] == [0, 1, 10]
    by_token = prepared([group], advantage=own + "by_token").samples
    assert [sample.token_advantages for sample in by_token] == [(0,), (1, 2), (3, 4)]


def test_the_loss_gets_each_tokens_own_advantage(settings, own, tmp_path):
    (tmp_path / "loss.py").write_text(
        "def loss(tokens, log):\n"
        "    log('spread', tokens.advantages.max() - tokens.advantages[0])\n"
        "    assert tokens.advantages[: tokens.lengths[0]].diff().eq(1).all()\n"
        "    return -tokens.advantages * tokens.log_probs\n"
    )
    chosen = {"advantage": own + "by_token", "loss": f"{tmp_path}/loss.py:loss"}
    assert metrics(mmrl.train("image_qa", settings | {"algorithm": chosen, "train.steps": 1}).dir)[0]["loss/spread"] > 0


@pytest.mark.parametrize(
    ("loss", "reason"),
    [
        ("undeclared", r'Mark it with @mmrl\.needs\("reference"\)'),
        ("misnamed", "has no ref_log_probs. It has .* reference_log_probs"),
        ("detached", "has no gradient"),
    ],
)
def test_a_loss_that_could_not_train_is_told_why(settings, own, loss, reason):
    with pytest.raises(RunError, match=reason):
        mmrl.train("image_qa", settings | {"algorithm.loss": own + loss})


def test_check_takes_a_step_with_the_users_parts(settings, own):
    stages = [{"steps": 1, "algorithm.loss": ANCHORED}, {"algorithm.loss": own + "undeclared"}]
    problems = mmrl.check("image_qa", settings | {"stages": stages}, rollouts=True)["problems"]
    (error,) = (problem["message"] for problem in problems if problem["level"] == "error")
    assert "reads the reference" in error


def test_needs_add_up_and_several_updates_are_enforced(own):
    config = with_own_parts(config_from({"algorithm.loss": own + "stacked"}))
    assert (config.algorithm.needs("reference"), config.updates) == (True, (2, 1))
    with pytest.raises(InputError, match="would do nothing with one update"):
        refuse_idle_settings(derive(config, {"train.minibatches": 1, "train.update_epochs": 1}))


@pytest.mark.parametrize(
    ("part", "keys", "reason"),
    [
        ("Running", {"algorithm.rate": 2}, r"algorithm\.rate: Input should be less than or equal to 1"),
        ("Running", {"algorithm.rates": 1}, r"Unknown key algorithm\.rates\. Did you mean rate"),
        ("required", {}, r"algorithm\.scale has no default"),
        ("clashing", {}, r"algorithm\.clip means something else"),
        ("Plain", {"algorithm.rate": 1}, "Add @dataclass"),
        ("Plain", {"rollout.group_size": 1}, "needs two or more rollouts of each task"),
        ("misspelt", {}, "Did you mean reference"),
        (None, {"rollout.group_size": 1}, "needs two or more rollouts of each task"),
    ],
)
def test_what_a_part_declares_is_checked(own, part, keys, reason):
    with pytest.raises(InputError, match=reason):
        plan_stages(with_own_parts(config_from({"algorithm.advantage": own + part if part else RISK_SEEKING, **keys})))


def test_a_part_in_a_run_of_the_first_release_keeps_its_own_defaults(own, tmp_path):
    """That release listed every built-in option, `gamma` among them, and passed none to a user's part."""
    run = shutil.copytree(Path(__file__).parents[1] / "fixtures/format_1/language", tmp_path / "old")
    assert written(run)["gamma"] == 0.99
    config = load_config(run / "config.yaml", {"algorithm.advantage": own + "discounted"})
    assert with_own_parts(config).flat()["algorithm.gamma"] == 0.5


def test_a_wrong_option_is_refused_before_torch_is_imported():
    code = "import sys; from mmrl.cli import main\ntry: main()\nfinally: print('torch' in sys.modules)"
    words = as_words("train", "quickstart", {"algorithm": "cispo", "algorithm.clip": 0.1})
    result = subprocess.run([sys.executable, "-c", code, *words], capture_output=True, text=True, check=False)
    assert "algorithm.clip does nothing" in result.stderr
    assert result.stdout.split() == ["False"]
