"""Users' rewards in each form, and what becomes of those that fail."""

import asyncio
import json
import threading
from dataclasses import replace
from pathlib import Path

import numpy as np
import PIL.Image
import pytest

import mmrl
from mmrl.config.data import SourceConfig
from mmrl.config.python_call import read_call
from mmrl.data.sources import load_source
from mmrl.errors import InputError, RunError
from mmrl.rewards.probes import probe_rewards
from mmrl.rewards.scoring import Scorer, Scorers
from mmrl.types import Action, Context, Ending, Episode, Observation, Step, Task, Text
from tests.support.rows import write_rows
from tests.support.shared import shared

EXAMPLES = Path(__file__).parents[2] / "rewards"


def scorer_of(*rewards, **overrides):
    config, given = read_call("image_qa", overrides, rewards)
    return Scorer(config.task_settings(), given.functions)


def task_of(answer="cat", verifier=None, **columns):
    return Task("1", Observation((Text("What is it?"),)), answer, verifier, columns=columns)


def scored(rewards, responses, task=None, progress=None):
    task, scorer = task or task_of(), scorer_of(*rewards)
    scorer.check(task)
    episodes = [Episode.written(task, response) for response in responses]
    scorer.apply(episodes, progress)
    return episodes


def rewards_of(*arguments, **options):
    return [None if e.ending is Ending.LOST else e.reward for e in scored(*arguments, **options)]


def plain(response, answer):
    return response == answer


async def awaited(response, answer):
    await asyncio.sleep(0)
    return float(response == answer)


def plural(responses, answers):
    return np.array(responses) == np.array(answers)


@mmrl.reward(batched=True)
async def marked(response, answer):
    return [int(said == label) for said, label in zip(response, answer, strict=True)]


class Callable:
    def __call__(self, episode, task):
        return np.float32(episode.response == task.answer)


@pytest.mark.parametrize("function", [plain, awaited, plural, marked, Callable()])
def test_each_form_of_function(function):
    episodes = scored([function], ["cat", "dog"])
    assert [(e.reward, e.solved, e.ending) for e in episodes] == [(1, True, "success"), (0, False, "failure")]


def test_async_rewards_overlap_also_inside_a_running_loop():
    arrived = []

    async def waits_for_the_others(response):
        arrived.append(response)
        async with asyncio.timeout(30):
            while len(arrived) < 4:
                await asyncio.sleep(0)
        return 1

    async def notebook():
        return rewards_of([waits_for_the_others], "abcd")

    assert asyncio.run(notebook()) == [1] * 4


def test_weights_parts_columns_options_and_progress():
    def parts(response, level, progress, scale=1):
        return {"level": level * scale, "progress": progress}

    rewards = ["match", {"name": parts, "weight": 0.5, "options": {"scale": 10}}]
    (episode,) = scored(rewards, ["cat"], task_of(level=3), progress=0.5)
    assert episode.scores == {"match": 1, "parts": 30.5, "parts/level": 30, "parts/progress": 0.5}
    assert (episode.score, episode.reward) == (1, 16.25)


def test_a_column_cannot_set_a_verifiers_option():
    assert rewards_of(["verifier"], ["104"], task_of("100", tolerance=0.5)) == [0]
    for options in ({"tolerance": 0.05}, {"number": {"tolerance": 0.05}}):
        assert rewards_of([{"name": "verifier", "options": options}], ["104"], task_of("100")) == [1]


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        (lambda respnse: 0, "Did you mean response?"),
        (lambda *anything: 0, "by name"),
        (Callable, "must be a function"),
        ({"name": plain, "options": {"answr": 1}}, "no option answr"),
        ({"name": "number", "options": {"tolerence": 1}}, "Did you mean tolerance?"),
        ({"name": "match", "timeout": 1}, "no timeout"),
        ({"name": "match", "weight": 1e308}, "at most 1e+12"),
        (lambda first, second: 0, "asks for `first`"),
        ("laser", "[verifier, laser]"),
    ],
)
def test_a_reward_that_cannot_be_called_is_refused(reward, message):
    with pytest.raises(InputError) as error:
        scored([reward], [])
    assert message in str(error.value)


def test_only_the_first_reward_takes_a_threshold():
    with pytest.raises(InputError, match="remove `success` from iou"):
        scorer_of("format", {"name": "iou", "success": 0.75})


def test_a_users_reward_may_have_the_name_of_a_built_in_one():
    def success(response):
        return 1.0

    assert rewards_of([success], ["cat"]) == [1]
    (problem,) = probe_rewards(scorer_of(success), [task_of()])[1]
    assert "junk alike" in problem.message


@pytest.mark.parametrize(
    "bad",
    [
        float("nan"),
        float("inf"),
        "1.0",
        [1, 2],
        {},
        {"a": float("nan")},
        {"score": "x"},
        KeyError(),
        SystemExit(),
        1e308,
        {"a": -1e13},
    ],
)
@pytest.mark.parametrize("form", ["plain", "async", "batched"])
def test_a_failure_loses_one_episode_and_no_other(bad, form):
    def one(response):
        if response == "b" and isinstance(bad, BaseException):
            raise bad
        return bad if response == "b" else 1.0

    async def later(response):
        return one(response)

    function = {"plain": one, "async": later, "batched": lambda responses: [one(r) for r in responses]}[form]
    assert rewards_of([function], "abcd") == [1, None, 1, 1]


def test_failures_are_counted_and_stop_the_run_when_most_fail(settings, capsys):
    calls = []

    def one_in_four(response, progress):
        calls.extend([] if progress is None else [1])
        return len(response) / (1 if progress is None else len(calls) % 4)

    run = mmrl.train("image_qa", settings, rewards=[one_in_four])
    step = json.loads((run.dir / "metrics.jsonl").read_text().splitlines()[0])
    assert step["lost_episodes"] == 2
    assert step["grad_norm"] > 0
    assert "2 of 8 episodes could not be scored" in capsys.readouterr().err
    config, given = read_call("image_qa", {}, [lambda response: 1 / 0])
    task = replace(task_of(), settings=config.task_settings())
    with pytest.raises(RunError, match="ZeroDivisionError"):
        Scorers([task.settings], given.functions).score([Episode.written(task, "cat")])


def test_a_list_of_the_wrong_length_is_a_failure():
    assert "not a list of as many" in scored([lambda responses: [1.0]], "ab")[0].fault


def test_none_means_that_a_reward_does_not_apply():
    assert rewards_of(["match", lambda response: None], ["cat", "dog"]) == [1, 0]
    assert rewards_of(["match", lambda response: None if response == "dog" else 1], ["cat", "dog"]) == [2, None]
    assert rewards_of([lambda response: None], ["cat"]) == [None]


def test_maths_is_scored_off_the_main_thread():
    found = []
    thread = threading.Thread(target=lambda: found.extend(rewards_of(["math"], ["$2^{-1}$"], task_of("\\frac{1}{2}"))))
    thread.start()
    thread.join()
    assert found == [1]


def test_a_reward_that_hangs_is_killed_and_replaced(tmp_path):
    (tmp_path / "slow.py").write_text("def power(response): return int(response) ** int(response) ** int(response)")
    episodes = scored([{"name": f"{tmp_path}/slow.py:power", "timeout": 2}], ["2", "99", "1"])
    assert [episode.score for episode in episodes] == [16, None, 1]
    assert "the reward power" in episodes[1].fault


# Shaping


def of_length(rewards, lengths, response="cat", **overrides):
    task = task_of()
    episodes = [Episode(task, [Step(Context((), ()), Action((0,) * n))], response=response) for n in lengths]
    scorer_of(*rewards, **overrides).apply(episodes)
    return [episode.reward for episode in episodes]


def test_dapos_overlong_penalty():
    assert of_length(["overlong"], [16384, 18432, 20480], **{"rollout.max_new_tokens": 20480}) == [0, -0.5, -1]


def test_laser():
    rewards = ["verifier", {"name": "laser", "options": {"length": 4096}}]
    assert of_length(rewards, [4096, 4097]) == [1.5, 1]
    assert of_length(rewards, [5], "dog") + of_length(rewards, [5], "") == [-0.5, -1]


def test_format_and_accuracy_read_the_same_response():
    good = "<think>It has\nwhiskers, unlike a dog.</think>\n<answer>\ncat\n</answer>"
    responses = [good, "cat", good + "<answer>dog</answer>", "<think>cat</think>"]
    assert rewards_of(["verifier", {"name": "format", "weight": 0.5}], responses) == [1.5, 1, 0, 0]


@pytest.mark.parametrize(("progress", "expected"), [(0.05, 0.9), (0.2, 0), (None, 0.9)])
def test_a_schedule_follows_the_run_and_spares_evaluation(progress, expected):
    rewards = [{"name": "iou", "options": {"schedule": True}}]
    assert rewards_of(rewards, ["[0, 0, 10, 9]"], task_of([0, 0, 10, 10]), progress) == [pytest.approx(expected)]


# Other trainers' files

FOREIGN = {
    "trl with messages": """
def compute(completions, solution, **kwargs):
    return [float(c[0]["content"] == s) for c, s in zip(completions, solution)]
""",
    "trl with text": """
def compute(prompts, completions, completion_ids, trainer_state, log_metric, log_extra, label, **kwargs):
    log_metric("seen", len(prompts))
    log_extra("label", label)
    assert all(completion_ids) and trainer_state.global_step <= trainer_state.max_steps
    return [float(truth in c) for c, truth in zip(completions, label)]
""",
    "trl, async": """
async def compute(completions, **kwargs):
    return [float(c[-1]["content"] == s) for c, s in zip(completions, kwargs["label"])]
""",
    "verl": """
def compute(data_source, solution_str, ground_truth, extra_info=None):
    assert data_source == "default" and extra_info["index"] == 7 and extra_info["num_turns"] == 2
    return {"score": float(solution_str == ground_truth), "acc": True, "pred": solution_str}
""",
    "verl, batched": """
def compute(data_sources, solution_strs, ground_truths, extra_infos, **kwargs):
    return [float(s == t) for s, t in zip(solution_strs, ground_truths)]
""",
    "verl's own, by position": """
def compute(predict_str: str, ground_truth: str, use_boxed: bool = True):
    return float(predict_str == ground_truth)
""",
    "earlier easyr1, batched by position": """
def compute(predicts, ground_truths, format_weight=0.1):
    return [{"overall": float(said == truth)} for said, truth in zip(predicts, ground_truths)]
""",
    "by position, the label first": """
def compute(reference, prediction, /):
    return float(reference == "cat" and prediction == "cat")
""",
    "a response and a ground truth": """
def compute(response, ground_truth):
    return float(response == ground_truth)
""",
    "easyr1": """
def compute(reward_inputs, format_weight=0.1):
    assert all(item["response_length"] > 0 for item in reward_inputs)
    return [{"overall": float(item["response"] == item["ground_truth"]), "format": 1.0} for item in reward_inputs]
""",
    "easyr1, sequential whatever its parameter is called": """
REWARD_TYPE = "sequential"
def compute(reward_inputs):
    return {"overall": float(reward_inputs["response"] == reward_inputs["ground_truth"])}
""",
    "easyr1, batched whatever its parameter is called": """
REWARD_TYPE = "batch"
def compute(items):
    return [{"overall": float(item["response"] == item["ground_truth"])} for item in items]
""",
}


@pytest.mark.parametrize("style", FOREIGN)
def test_other_trainers_files_run_unchanged(tmp_path, style):
    (tmp_path / "reward.py").write_text(FOREIGN[style])
    task = task_of(label="cat", extra_info={"index": 7})
    assert rewards_of([f"{tmp_path}/reward.py:compute"], ["cat", "dog", ""], task) == [1, 0, 0]


def test_a_reward_that_is_called_by_position(cli):
    reward = f"{shared('cases/own_rewards.py')}:by_position"
    result = cli("score", shared("cases/two_responses.jsonl"), {"rewards": [reward]})
    assert [json.loads(line)["score"] for line in result.out.splitlines()] == [1, 0]


@pytest.mark.parametrize(("rows", "name"), [("colours", "answer_line"), ("tagged_truth", "both_tagged")])
def test_verls_rewards_accept_the_right_answer_before_training(rows, name):
    written = [json.loads(line) for line in shared(f"cases/{rows}.jsonl").read_bytes().splitlines()]
    tasks = load_source(
        SourceConfig(path="rows"), [row | {"images": [PIL.Image.new("RGB", (8, 8))]} for row in written]
    )
    scorer = scorer_of(f"{shared('cases/own_rewards.py')}:{name}")
    assert probe_rewards(scorer, tasks.tasks) == ({name: {"right": 1, "junk": 0}}, [])


def test_a_users_own_reward_is_shown_labels_in_their_own_spelling():
    box = task_of("[{'Position': [1, 2, 30, 40]}]", "detection")
    assert scorer_of(plain).right_answer(box) == box.answer
    assert scorer_of("verifier").right_answer(box) == '[{"box": [1, 2, 30, 40]}]'
    assert scorer_of(plain).right_answer(task_of('["cat", "kitten"]', "match")) == "cat"
    assert scorer_of(plain).right_answer(task_of("[0, 0, 10, 10]", "point")) == "[5, 5]"


def test_a_label_that_was_moved_is_not_given_as_it_was_written():
    task = replace(task_of("[5, 0, 9, 9]"), written_answer="<answer>[0, 0, 4, 9]</answer>")
    assert rewards_of([lambda solution_str, ground_truth: solution_str == ground_truth], [task.answer], task) == [1]


def test_a_chat_row_gives_trls_rewards_messages():
    task = task_of(prompt=[{"role": "user", "content": "What is it?"}])
    assert rewards_of([lambda completions: [len(c) for c in completions]], ["a long reply"], task) == [1]


@pytest.mark.trl
def test_trls_own_rewards_run():
    rewards = ["trl.rewards:accuracy_reward", "trl.rewards:think_format_reward"]
    responses = ["<think>Half.</think> \\boxed{\\frac{1}{2}}", "\\boxed{3}"]
    assert rewards_of(rewards, responses, task_of("$\\frac{1}{2}$")) == [2, 0]


# The shipped examples


def test_the_examples():
    assert rewards_of([f"{EXAMPLES}/short_and_right.py:short_and_right"], ["Cat.", "cat or dog", ""]) == [1.1, 0, 0]
    assert rewards_of([f"{EXAMPLES}/majority.py:agreement"], ["a", "A", "b", ""]) == [0.5, 0.5, 0.25, 0]
    assert rewards_of([f"{EXAMPLES}/abstention.py:abstention"], ["Cat.", "Unsure.", "dog", ""]) == [1, 0, -3, -3]
    receipts = [json.dumps({"items": [{"price": 1.1}, {"price": 2.2}], "total": total}) for total in (3.3, 4)]
    add_up = f"{EXAMPLES}/valid_total.py:items_add_up"
    assert rewards_of([add_up], [*receipts, "none"]) == [1, 0, 0]
    assert scored(["match", add_up], ["cat"], task_of(kind="form"))[0].scores == {"match": 1}


# mmrl score


def test_score_prints_a_row_for_each_row(cli, tmp_path):
    rows = [
        {"response": "<think>7</think>It is twelve.", "answer": "12", "verifier": "number"},
        {"response": "A or B", "answer": "A", "verifier": "choice"},
        {"Response": "[0, 0, 10, 5]", "Answer": "[0, 0, 10, 10]"},
        {"response": "cat", "answer": "cat", "verifier": "mtch"},
        {"answer": "cat", "verifier": "match"},
        {"response": "2 to 6 s", "answer": [4, 8], "verifier": "temporal_iou"},
    ]
    result = cli("score", write_rows(tmp_path / "rows.jsonl", rows))
    printed = [json.loads(line) for line in result.out.splitlines()]
    assert [row["score"] for row in printed] == [1, 0, 0.5, None, None, pytest.approx(1 / 3)]
    assert printed[1]["unparsable"]
    assert result.status == 2
    assert "rows.jsonl line 4: there is no verifier mtch. Did you mean match?" in result.err


def test_score_takes_rewards(cli, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [{"response": "104", "answer": "100"}])
    result = cli("score", rows, "rewards=[{name: number, options: {tolerance: 0.05}}]")
    assert (result.status, json.loads(result.out)["score"]) == (0, 1)


def test_score_keeps_its_output_clean_and_fails_loudly(cli, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [{"response": "1", "meta": {"label": "1"}}])
    (tmp_path / "r.py").write_text("def noisy(response): print('debug'); return 1\ndef broken(response): 1 / 0")

    def score(reward):
        return cli("score", rows, {"rewards": [reward], "data.columns.answer": "meta.label"})

    assert json.loads(score("number").out)["score"] == json.loads(score(f"{tmp_path}/r.py:noisy").out)["score"] == 1
    assert score(f"{tmp_path}/r.py:broken").status == 1
    assert score({"name": "format", "options": {"style": "x"}}).status == 2
