"""The verdict on simulated policies, by the code that judges real ones."""

import random
from dataclasses import replace

import pytest

from mmrl.config.recipes import config_from
from mmrl.modalities.image import png_bytes
from mmrl.rewards.baseline import best_constants
from mmrl.rewards.scoring import Scorer
from mmrl.rollout.exchange import Exchange
from mmrl.runs.changes import paired
from mmrl.runs.records import identify
from mmrl.runs.statistics import estimate, mean_gain
from mmrl.runs.summary import assess
from mmrl.runs.verdict import source_verdict, verdict
from mmrl.types import Action, Context, Episode, Image, Media, Observation, Step, Task, Text
from tests.support.rows import picture

SIMULATIONS = 200
PICTURE = Image(png_bytes(picture(size=(2, 2))))
SCORER = Scorer(config_from({}).task_settings())
OTHER = {"yes": "no", "no": "yes"}


def tasks_on(images, each, draw, prompt="Is lamp {} lit?"):
    labels = [draw.choice(["yes", "yes", "no"]) for _ in range(images)]
    return [
        Task(str(n), Observation((Text(prompt.format(n)),)), labels[n // each], "match", unit=str(n // each))
        for n in range(images * each)
    ]


def context_of(task):
    return Context(task.turns, (), (Media(PICTURE, task.unit, ()),))


def row(task, score, **fields):
    return {**identify(task), "score": float(score), "unparsable": False, "ending": "failure", "fault": None, **fields}


def judged(tasks, shown, constants, untrained, trained):
    """A policy answers a task, given the unit whose picture it is shown."""
    before = [row(task, untrained(task, task.unit) == task.answer) for task in tasks]
    after = [
        row(t, trained(t, t.unit) == t.answer, exchanged_score=float(trained(t, shown[t]) == t.answer)) for t in tasks
    ]
    return source_verdict(
        assess(before, after, [row(t, score, response=text) for t, (text, score) in constants.items()])
    )


def share_told_it_learned(images, each, policies):
    tasks = tasks_on(images, each, random.Random(0))
    constants, labels = best_constants(SCORER, tasks), {task.unit: task.answer for task in tasks}
    exchange = Exchange([Episode(task, [Step(context_of(task), Action())]) for task in tasks])
    shown = {task: exchange.context(context_of(task), task.id, 0).media[0].key for task in tasks}
    verdicts = [judged(tasks, shown, constants, *policies(random.Random(seed), labels)) for seed in range(SIMULATIONS)]
    share = sum(own.headline == "It learned" for own in verdicts) / SIMULATIONS
    print(f'"It learned" in {share:.1%} of {SIMULATIONS} simulations')
    return share


def seeing(draw, labels, skill):
    """Reads each picture rightly or wrongly, for all of its questions at once."""
    read = {unit: label if draw.random() < skill else OTHER[label] for unit, label in labels.items()}
    return lambda task, shown: read[shown]


def test_a_policy_that_ignores_the_media_is_rarely_told_that_it_learned():
    def policies(draw, labels):
        def from_the_prompt(task, shown):  # well above any constant, and noisy, so that exchanging changes its score
            return task.answer if draw.random() < 0.9 else OTHER[task.answer]

        return (lambda task, shown: "maybe"), from_the_prompt

    assert share_told_it_learned(100, 1, policies) <= 0.05


def test_an_unchanged_policy_on_twenty_images_is_rarely_told_that_it_learned():
    assert share_told_it_learned(20, 10, lambda *known: (seeing(*known, 0.8), seeing(*known, 0.8))) <= 0.05


def test_a_policy_that_learned_to_see_is_told_so():
    assert share_told_it_learned(100, 1, lambda *known: (seeing(*known, 0.5), seeing(*known, 0.95))) >= 0.95


def test_questions_on_one_image_are_worth_one():
    tasks = tasks_on(20, 10, random.Random(0))
    result = estimate([row(task, int(task.unit) % 2) for task in tasks])
    assert (result["count"], result["units"]) == (200, 20)
    assert result["interval"] == pytest.approx([0.299, 0.701], abs=1e-3)

    def gain(own):
        return mean_gain(paired([row(t, 0.5) for t in own], [row(t, int(t.unit) / 20) for t in own]))["interval"]

    assert gain(tasks) == pytest.approx(gain(tasks[::10]))


def test_five_units_that_all_improve_could_be_chance():
    for count, is_clear in ((5, False), (6, True)):
        tasks = tasks_on(count, 4, random.Random(0))
        gain = mean_gain(paired([row(task, 0) for task in tasks], [row(task, 1) for task in tasks]))
        assert (gain["interval"][0] > 0) == is_clear


def test_constants_are_for_each_source_and_prompt():
    def asked(n, prompt, answer, source="a"):
        return Task(str(n), Observation((Text(prompt),)), answer, "match", source, unit=str(n))

    colours = {"Banana?": "yellow", "Grass?": "green", "Sky?": "blue"}
    train = [asked(n, *pair) for n, pair in enumerate([*colours.items()] * 3)]
    tasks = [asked(100 + n, *pair) for n, pair in enumerate(colours.items())]
    tasks += [asked(200 + n, f"{n}?", "seven" if n else "six", "b") for n in range(10)]
    found = best_constants(SCORER, tasks, train)
    assert [found[task][0] for task in tasks] == [*colours.values(), *["seven"] * 10]
    alone = best_constants(SCORER, tasks[:3])  # its own answer is no constant
    assert sorted(score for _, score in alone.values()) == [0, 0, 1]


def summary_of(before, after, constants):
    return {"steps": 1, "trained_tokens": 1, **assess(before, after, constants)}


def test_each_source_has_its_own_verdict():
    tasks = [replace(t, source="seen" if int(t.id) < 40 else "guessed") for t in tasks_on(60, 1, random.Random(0))]
    after = [row(task, 1, exchanged_score=float(task.source == "guessed")) for task in tasks]
    summary = summary_of([row(t, 0) for t in tasks], after, [row(t, 0, response="no") for t in tasks])
    headlines = {name: source_verdict(own).headline for name, own in summary["by_source"].items()}
    assert headlines == {"seen": "It learned", "guessed": "It may only have learned to guess"}
    assert verdict(summary).headline == "Only some sources were learned"
    assert "guessed" in verdict(summary).reason


def test_a_small_source_that_collapsed_is_in_the_headline():
    tasks = [replace(t, source="large" if int(t.id) < 60 else "small") for t in tasks_on(64, 1, random.Random(0))]
    before = [row(task, task.source == "small") for task in tasks]
    after = [row(task, task.source == "large", exchanged_score=0.0) for task in tasks]
    summary = summary_of(before, after, [row(task, 0, response="no") for task in tasks])
    assert verdict(summary).headline == "Only some sources were learned"


@pytest.mark.parametrize(
    ("before", "after", "headline", "remark"),
    [
        ({"content_score": 0.0}, {}, "It learned", ""),
        ({"content_score": 1.0}, {}, "It gained only in format or length", "right answers in any form"),
        ({"content_score": 0.0, "ending": "cut_off"}, {}, "It learned", "may be one of format or length"),
        ({"fault": "a time-out"}, {}, "No clear change", "faults"),
        ({}, {"trained_on": True}, "It may only have memorised", "training rows"),
    ],
)
def test_a_gain_is_explained(before, after, headline, remark):
    tasks = tasks_on(30, 1, random.Random(0))
    found = verdict(
        summary_of(
            [row(task, 0, **before) for task in tasks],
            [row(task, 1, content_score=1.0, exchanged_score=0.0, **after) for task in tasks],
            [row(task, 0, response="no") for task in tasks],
        )
    )
    assert (found.headline, remark in found.reason) == (headline, True)
    assert remark or "format" not in found.reason
