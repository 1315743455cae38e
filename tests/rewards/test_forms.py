"""Finding the form in which a reward wants its answers."""

import json
import re
from dataclasses import replace

import pytest

from mmrl.config.python_call import read_call
from mmrl.rewards.forms import best_form
from mmrl.rewards.probes import probe_rewards
from mmrl.rewards.scoring import Scorer
from mmrl.types import Episode, Observation, Task, Text


def scorer_of(*rewards):
    config, given = read_call("image_qa", {}, rewards)
    return Scorer(config.task_settings(), given.functions)


def tasks_of(prompt="Which colour?", demonstration="", source="default"):
    asked = Observation((Text(prompt),))
    return [
        Task(colour, asked, colour, "match", source, demonstration.replace("@", colour) or None)
        for colour in ("red", "green", "blue")
    ]


def wanting(pattern):
    return lambda response, answer: float(re.findall(pattern, response) == [answer])


@pytest.mark.parametrize(
    ("reward", "expected"),
    [
        ("verifier", "yes"),
        (wanting(r"^\w+$"), "yes"),
        (wanting(r"\\boxed\{(.*?)\}"), "\\boxed{yes}"),
        (wanting(r"Answer: (.*)"), "Answer: yes"),
        (wanting(r"Final answer: (.*)"), "Final answer: yes"),
        (wanting(r"answer is (\w+)\."), "The answer is yes."),
        (wanting(r"#### (.*)"), "#### yes"),
        (wanting(r"</think><answer>(.*)</answer>"), "<think>Let me look.</think><answer>yes</answer>"),
        (lambda response, answer: json.loads(response)["answer"] == answer, '{"answer": "yes"}'),
    ],
)
def test_the_usual_forms(reward, expected):
    scorer = scorer_of(reward)
    assert best_form(scorer, tasks_of())("yes") == expected
    table, problems = probe_rewards(scorer, tasks_of())
    assert table[scorer.main]["right"] == 1
    assert not any("junk alike" in problem.message for problem in problems)


@pytest.mark.parametrize(
    ("prompt", "pattern"),
    [
        ("Reason in <why></why>, then give <result>COLOUR</result>.", r"</why><result>(.*)</result>"),
        ('Reply as {"colour": "..."}.', r'"colour": "(.*)"'),
        ("End with 'Verdict: COLOUR'.", r"Verdict: (.*)"),
    ],
)
def test_a_form_that_the_prompt_asks_for(prompt, pattern):
    assert re.findall(pattern, best_form(scorer_of(wanting(pattern)), tasks_of(prompt))("yes")) == ["yes"]


def test_a_form_that_only_demonstrations_or_responses_show():
    scorer, tasks = scorer_of(wanting(r"\[\[(.*)\]\]")), tasks_of()
    assert best_form(scorer, tasks)("yes") == "yes"
    assert best_form(scorer, tasks_of(demonstration="So [[@]]"))("yes") == "So [[yes]]"
    assert best_form(scorer, tasks, [Episode.written(tasks[0], "[[red]]")])("yes") == "[[yes]]"


def test_each_source_is_probed_in_its_own_form():
    def by_source(response, answer, source):
        return wanting({"sums": r"#### (.*)", "figures": r"\\boxed\{(.*)\}"}[source])(response, answer)

    tasks = [*tasks_of(source="sums"), *(replace(task, source="figures") for task in tasks_of())]
    assert probe_rewards(scorer_of(by_source), tasks) == ({"by_source": {"right": 1, "junk": 0}}, [])
