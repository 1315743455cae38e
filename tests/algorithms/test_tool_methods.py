"""The worked examples of the methods for tools."""

import math
from dataclasses import replace
from functools import partial

import pytest

from mmrl.algorithms.branching import Branching, graft
from mmrl.algorithms.step_advantages import Discounted
from mmrl.config.recipes import load_config
from mmrl.envs.pools import EnvPools
from mmrl.rewards.scoring import Scorers
from mmrl.rollout.runner import RolloutRunner
from mmrl.types import Action, Command, Context, Episode, Observation, Step, Task, Text
from tests.support.rollouts import results, rolled_out

CONTEXT = Context((), ())


def scored(recipe, answer, *calls, **overrides):
    """A call is a tool's name, with a `!` if it failed."""
    settings = load_config(recipe, overrides).task_settings()
    episode = Episode.written(Task("a", Observation((Text("?"),)), "7", "number", settings=settings), answer, False)
    actions = {call: Action(command=Command(call.strip("!")), is_call=True) for call in calls}
    episode.steps[:0] = [Step(CONTEXT, actions[call], invalid="!" in call) for call in calls]
    Scorers([settings]).score([episode])
    return episode


def test_retool():
    cases = ("7", 0), ("7", 3), ("8", 0), ("8", 2), ("8", 6)
    rewards = [scored("retool", answer, *["python"] * calls).reward for answer, calls in cases]
    assert rewards == pytest.approx([1, 1, -1, -0.8, -0.6])


def test_ikea():
    cases = ("7", 0), ("7", 1), ("7", 3), ("8", 1), ("8", 0), ("Who knows?", 1), ("", 4)
    rewards = [scored("ikea", answer, *["search"] * calls).reward for answer, calls in cases]
    assert rewards == pytest.approx([1.6, 1.4, 1, 0.05, 0, -1, -1])


def test_artist_rewards_calls_that_work_and_tool_star_a_right_answer_by_two_tools():
    cases = (
        ("7", "search", "python"),
        ("8", "search", "python"),
        ("7", "search", "search", "python!", "python!"),
        ("7",),
    )
    episodes = [scored("tapo", *case, rewards=["verifier", "tool_validity", "tool_variety"]) for case in cases]
    assert [(own.scores["tool_validity"], own.scores["tool_variety"]) for own in episodes] == [
        (1, 1),
        (1, 0),
        (0.5, 0),
        (0, 0),
    ]


def test_iter_research_discounts_earlier_turns_and_compares_all_of_a_groups():
    episodes = [scored("iter_research", "7", "search", "search"), scored("iter_research", "8")]
    advantage = Discounted(load_config("iter_research").algorithm.option("gamma"))
    assert advantage(episodes, lambda returns: returns).tolist() == pytest.approx([0.9900, 0.995, 1, 0], abs=1e-4)
    assert advantage(episodes).tolist() == pytest.approx([0.4899, 0.4999, 0.5100, -1.4999], abs=1e-3)


def test_agentic_rpo_branches_more_where_entropy_has_risen():
    def turn(entropy):
        return Step(CONTEXT, Action(log_probs=(-entropy * math.log(100) / 20,) * 30))

    chances = [Branching().chance([turn(3), turn(9), turn(last)], 100) for last in (3.5, 3, 9, 0)]
    assert chances == pytest.approx([0.6, 0.5, 1, 0])


def test_a_branch_has_its_trunks_state_and_is_refused_if_it_saw_anything_else(tiny):
    scripts = ["remember('k', 'plum')", "remember('k', 'fig')", "a"], ["recall()", "a"]
    renderer, (trunk, other) = rolled_out(tiny(), ["memory"], [], *scripts)

    def act(ready, script):
        return [own.given[0] if own.turn == 0 else renderer.write(script[own.turn - 1]) for own in ready]

    with EnvPools() as envs:
        runner = RolloutRunner(renderer, envs, Scorers([]))
        rollout = runner.new_rollout(trunk.task, given=[trunk.steps[0].action])
        runner.scheduler.run([[rollout]], partial(act, script=["recall('k')", "b"]))
    branch = graft(rollout.episode, trunk.steps[:2])
    assert results(branch)[1].text == "plum"
    assert branch.steps[-1].context.lineage[:2] == trunk.steps[1].context.lineage
    assert graft(rollout.episode, [trunk.steps[0], replace(trunk.steps[1], context=other.steps[1].context)]) is None
