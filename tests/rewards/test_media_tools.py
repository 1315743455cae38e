import pytest

from mmrl.errors import InputError
from mmrl.models.renderer import PromptRenderer
from mmrl.rewards.scoring import Scorers
from mmrl.rewards.tool_use import evidence
from mmrl.types import Action, Command, Context, Episode, Image, Observation, Step, Task, Text, Tool, Video
from tests.support.policies import configure
from tests.support.rollouts import scripted
from tests.support.rows import picture

VIDEO = Video(tuple(Image(picture("blue", seed=seed)) for seed in range(10)))


def scored(model, rewards, *scripts, ask=None, **columns):
    settings = {"tools": ["zoom", "frames"], "rewards": rewards, "model.coordinates": "pixels", "env.workers": 1}
    config = configure(model, settings | {"data.max_pixels": 64**2, "video.frames": 2})
    task = Task("a", Observation((Image(picture()), VIDEO, Text("How many?"))), "7", "number", columns=columns)
    episodes = scripted(PromptRenderer.without_weights(config), config, task, *scripts)
    scorers = Scorers([config.task_settings()])
    scorers.use_policy(ask)
    scorers[episodes[0].task].check(episodes[0].task)
    scorers.score(episodes)
    return episodes


def test_a_call_is_rewarded_only_with_a_right_answer_and_always_costs(tiny):
    call, rewards = "zoom([0, 0, 9, 9])", ["verifier", "tool_success", {"name": "tool_cost", "weight": 0.1}]
    episodes = scored(tiny(), rewards, [call, call, "7"], [call, "8"], ["7"], ["zoom(", "7"])
    assert [episode.scores["tool_success"] for episode in episodes] == [1, 0, 0, 0]
    assert [episode.reward for episode in episodes] == pytest.approx([1.8, -0.1, 1, 0.9])


def test_evidence_is_the_best_overlap_of_what_was_looked_at(tiny):
    scripts = (
        ["zoom([0, 0, 64, 64])", "zoom([0, 0, 10, 9])", "frames([4, 8])", "1"],
        ["zoom([0, 0, 64, 64])", "7"],
        ["7"],
    )
    boxes, spans, none = (
        scored(tiny(), ["verifier", "evidence"], *scripts, evidence=e)
        for e in ([0, 0, 10, 10], "[2, 6]", "See page 2, line 6.")
    )
    assert [episode.scores["evidence"] for episode in boxes] == pytest.approx([0.9, 100 / 64**2, 0])
    assert [episode.scores["evidence"] for episode in spans] == pytest.approx([1 / 3, 0, 0])
    assert "evidence" not in none[0].scores
    with pytest.raises(InputError, match="`evidence` is"):
        scored(tiny(), ["verifier", "evidence"], ["7"], evidence=[6, 2])


def test_evidence_purity_gives_earls_worked_example(tiny):
    rewards = ["verifier", {"name": "evidence_purity", "weight": 0.5}]
    calls = "frames([2, 6], 2)", "frames([6, 10], 2)", "frames([5, 7], 2)"  # the last shows nothing new
    episodes = scored(tiny(), rewards, [*calls, "7"], [*calls, "8"], [calls[2], "7"], ["7"], evidence=[4, 7])
    assert sorted(set(episodes[0].frame_times[2:])) == [2, 5, 6, 9]
    assert [episode.reward for episode in episodes] == [1.25, 0, 1.5, 1]


def test_evidence_may_be_several_spans_that_begin_between_frames(tiny):
    scripts = ["frames([1.5, 3])", "7"], ["frames([1.5, 3])", "frames([6, 10])", "7"]
    episodes = scored(tiny(), ["verifier", "evidence", "evidence_purity"], *scripts, evidence="[[1.5, 3], [8, 10]]")
    assert [episode.scores["evidence"] for episode in episodes] == pytest.approx([1 / 2, 3 / 4])
    assert [episode.scores["evidence_purity"] for episode in episodes] == pytest.approx([1, 4 / 6])
    assert episodes[0].frame_times == [0, 9, 1, 2]  # the call shows frames from between those of the prompt


def test_a_span_without_an_end_is_no_evidence():
    tool = Tool("frames", "", {"properties": {"span": {"format": "span"}}}, (), "", 1)
    task = Task("a", Observation((VIDEO,)), tools=(tool,), columns={"evidence": [2, 2.5]})
    actions = Action(command=Command("frames", {"span": [0, 1e10]})), Action(text="7")
    assert evidence(Episode(task, [Step(Context((), ()), action) for action in actions])) == 0


def test_self_verification_gives_timesearch_rs_worked_example(tiny):
    asked = []

    def ask(tasks):
        asked.extend(tasks)
        return [Episode.written(t, "7" if t.videos[0].span == (2, 4) else "I don't know.") for t in tasks]

    rewards = [{"name": name, "weight": 0.5} for name in ("verifier", "self_verification")]
    rewards.append({"name": "format", "options": {"style": "answer"}})
    right, wrong = "<answer>7</answer>", "<answer>8</answer>"
    scripts = ["I see 7.\nframes([2, 4])", right], ["frames([5, 9])", right], ["frames([2, 4])", wrong], [right]
    episodes = scored(tiny(), rewards, *scripts, ask=ask)
    assert [episode.reward for episode in episodes] == [2, 1.5, 1, 1.5]
    assert [(len(t.videos), t.images, t.tools, "7" in t.prompt.text) for t in asked] == [(1, (), (), False)] * 2


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"rewards": ["verifier", "tool_cost"]}, "no calls to judge"),
        ({"rewards": ["tool_success"], "tools": ["zoom"]}, "whether an answer is right"),
    ],
)
def test_rewards_that_could_never_be_given_are_refused(settings, reason):
    with pytest.raises(InputError, match=reason):
        Scorers([configure("unused", settings).task_settings()])
