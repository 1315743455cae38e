"""Agents against the chat endpoint: first with written replies and no weights, then in whole runs."""

import json
import random
import sys
from contextlib import contextmanager, suppress
from statistics import fmean

import httpx
import openai
import pytest

import mmrl
from mmrl.envs.agents.chat import Call, Chat
from mmrl.envs.loading import make_env
from mmrl.errors import InputError
from mmrl.models.packing import PrefixTree, TokenSequence
from mmrl.models.renderer import PromptRenderer
from mmrl.rollout.transcript import open_interface
from mmrl.types import Action, Task
from mmrl.user_code import FROM_PYTHON, providing
from tests.support import agents
from tests.support.algorithms import recorded_batches
from tests.support.policies import ask, configure
from tests.support.rows import picture, read_rows
from tests.support.runs import metrics, outcome

ADD = {"type": "function", "function": {"name": "add", "parameters": {"properties": {"a": {}, "b": {}}}}}
CALL = '<tool_call>\n{"name": "add", "arguments": {"a": 1, "b": %d}}\n</tool_call>'
HELLO = [{"role": "user", "content": "Hello <|im_end|> <|box_start|>(1,2),(30,40)<|box_end|>"}]


@contextmanager
def hosted(agent):
    with providing({f"{FROM_PYTHON}agent": agent}):
        env = make_env(f"{FROM_PYTHON}agent", {})
    try:
        yield env
    finally:
        env.close()


@pytest.fixture
def play(tiny):
    """Gives an agent these replies. Returns each step's context and action, and the last result."""

    def run(agent, *replies, family="qwen3_vl", **columns):
        renderer = PromptRenderer.without_weights(config := configure(tiny(family), {"data.max_pixels": 4096}))
        task, steps = Task("1", ask("Colour?", picture()), columns=columns), []
        with hosted(agent) as env:
            result = env.reset(task, False)
            transcript = open_interface(renderer, config.env, {}, env.spec().interface).begin(task, result.observation)
            for reply in replies:
                action = renderer.write(reply, transcript.context)
                action = transcript.read(Action(action.tokens, None, (-1.0,) * len(action.tokens), text=action.text))
                steps.append((transcript.context, action))
                if (result := env.step(transcript.for_env(action), False)).observation:
                    transcript = transcript.after(action, result.observation)
        return steps, result, renderer

    return run


def with_two_calls(got, forgets=False):
    def agent(client, task):
        reply = client.chat.completions.create(model="m", messages=HELLO, tools=[ADD]).choices[0]
        got.append(reply)
        results = [{"role": "tool", "tool_call_id": own.id, "content": "three"} for own in reply.message.tool_calls]
        first = [{"role": "user", "content": "Another."}] if forgets else HELLO
        client.chat.completions.create(model="m", messages=[*first, reply.message, *results], tools=[ADD])
        return 1

    return agent


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl", "qwen3_5", "gemma4", "smolvlm"])
def test_a_call_that_goes_on_from_a_reply_keeps_its_tokens_and_one_that_does_not_is_rendered_anew(play, family):
    got, reply = [], f"Well.\n{CALL % 2}\n{CALL % 3}"
    ((first, action), (second, _)), result, renderer = play(with_two_calls(got), reply, "Done.", family=family)
    assert (got[0].finish_reason, got[0].message.content, result.reward) == ("tool_calls", "Well.", 1)
    assert [json.loads(own.function.arguments)["b"] for own in got[0].message.tool_calls] == [2, 3]
    assert second.lineage[0].tokens == second.tokens[: len(second.lineage[0].tokens)]
    assert second.turns[1].tokens == action.tokens
    assert renderer.spelled_out(second.tokens).count("three") == 2
    assert "(1,2),(30,40)" in renderer.spelled_out(first.tokens)

    (_, (anew, _)), _, _ = play(with_two_calls(got, forgets=True), reply, "Done.", family=family)
    text = renderer.spelled_out(anew.tokens)
    assert (anew.earlier, text.count("three"), "Well." in text, "Hello" in text) == (None, 2, True, False)


def test_a_framework_runs_its_own_tool_and_gives_an_answer(play):
    (_, (second, _)), result, renderer = play(agents.in_a_framework, CALL % 41, "It is 42.", answers=True)
    assert (result.response, len(second.media), second.earlier is not None) == ("It is 42.", 1, True)
    assert "<tool_response>42</tool_response>" in renderer.spelled_out(second.tokens)


def test_a_stop_string_ends_the_reply_and_the_tokens_that_are_trained_on(play):
    def agent(client, task):
        reply = client.chat.completions.create(model="m", messages=HELLO, stop="END", max_tokens=50)
        return f"{reply.choices[0].message.content} {reply.usage.prompt_tokens} {reply.usage.completion_tokens}"

    ((context, action),), result, renderer = play(agent, "Yes END and more")
    assert renderer.decode(action.tokens) == "Yes END"
    assert result.response == f"Yes  {len(context.tokens)} {len(action.log_probs)}"


def image(url):
    return {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]}


def test_bad_calls_are_refused_with_the_cause_and_an_episodes_key_ends_with_it(play):
    refusals, clients = [], []
    bad = {
        "n: Input should be 1": {"n": 2},
        "mmrl fetches nothing": image("file:///picture.png"),
        "image": image("data:image/png;base64,AAAA"),
        "does not continue a reply": {"messages": [{"role": "assistant", "content": "So"}]},
    }

    def agent(client, task):
        clients.append(client)
        for cause, fields in bad.items():
            with pytest.raises(openai.BadRequestError, match=cause) as refusal:
                client.chat.completions.create(**{"model": "m", "messages": HELLO} | fields)
            refusals.append(refusal)
        return agents.score(agents.ask(client, task))

    with hosted(agent) as env:
        env.reset(Task("1", ask("?")), False)
        env.reset(Task("2", ask("?")), False)
        assert [model.id for model in clients[1].models.list()] == ["policy"]
        with pytest.raises(openai.AuthenticationError):
            clients[0].models.list()
        assert httpx.post(f"{clients[0].base_url}chat/completions", json={}, trust_env=False).status_code == 401
    assert len(refusals) == 2 * len(bad)


def test_any_body_is_a_request_or_is_refused():
    rng, junk = random.Random(0), [None, 1, -1, "", "x", [], {}, [{}], True, "\ud800", [[]], {"type": "text"}]
    call = {"id": "1", "function": {"name": "add", "arguments": "{}"}}
    body = {"messages": [{"role": "assistant", "tool_calls": [call]}, *image("data:;base64,")["messages"], *HELLO]}

    def damaged(value):
        if rng.random() < 0.04:
            return rng.choice(junk)
        if isinstance(value, dict):
            return {key: damaged(own) for key, own in value.items()}
        return list(map(damaged, value)) if isinstance(value, list) else value

    read = 0
    for _ in range(1000):
        with suppress(InputError):
            call = Call.read(json.dumps(damaged(body | {"tools": [ADD], "stop": ["x"]})).encode())
            read += 1
            Chat().request(call)
    assert 100 < read < 900


@pytest.fixture
def run(settings):
    del settings["rewards"]
    sizes = {"env.workers": 4, "env.deterministic": True, "rollout.max_new_tokens": 2, "train.learning_rate": 5e-3}

    def train(name, overrides):
        return mmrl.train("agent", settings | sizes | {"env.name": f"{agents.__file__}:{name}"} | overrides).dir

    return train


@pytest.mark.slow
@pytest.mark.parametrize("name", ["follows_up", "in_a_framework"])
def test_an_agent_trains_unchanged_on_the_log_probs_that_were_recorded(run, name):
    overrides = {"train.steps": 12, "rollout.group_size": 12, "checkpoint.every": 11, "eval.limit": 4}
    history = metrics(folder := run(name, overrides))
    assert history[0]["reward"] < 0.6
    assert fmean(step["reward"] for step in history[-2:]) > 0.7
    assert 0 < max(step["sampler_gap"] or 0 for step in history) < 1e-4
    assert mmrl.report(folder).stat().st_size

    if name == "follows_up":
        expected = outcome(folder)
        (folder / "checkpoints/step_000012").rename(folder / "checkpoints/.step_000012.partial")
        assert outcome(run(name, overrides)) == expected


def test_calls_about_one_image_share_its_tokens(run, monkeypatch):
    batches = recorded_batches(monkeypatch)
    run("asks_twice", {"train.steps": 1, "env.workers": 0})
    seqs = [TokenSequence(sample.step.context, sample.step.action.tokens) for sample in batches[0].samples]
    assert len({seq.context.key for seq in seqs}) == 4
    assert sum(len(segment.media) for segment in PrefixTree.of(seqs).segments) == 2


@pytest.mark.slow
def test_an_agent_that_crashes_or_hangs_loses_only_its_own_episodes(run):
    rows = [{"prompt": f"{fault}?", "fault": fault} for fault in ("none", "raises", "hangs", "goes on", "no", "not")]
    limits = {"env.timeout": 3, "env.max_steps": 2, "rollout.prompts_per_step": 6, "rollout.group_size": 2}
    folder = run("faulty", {"data.train": rows, "train.steps": 1} | limits)
    groups = {group["prompt"]: group["episodes"] for group in read_rows(folder / "rollouts/step_000001.jsonl")}
    assert all("raised KeyError at" in own["fault"] for own in groups["raises?"])
    assert all("deadline" in own["fault"] for own in groups["hangs?"])
    assert (metrics(folder)[0]["lost_episodes"], metrics(folder)[0]["timed_out"]) == (4, 0.25)


@pytest.mark.slow
@pytest.mark.parametrize(("prints", "reward"), [("reward", "return"), ("answer", "verifier")])
def test_a_command_finds_the_endpoint_in_its_environment(run, prints, reward):
    env = {"env.name": "command", "env.options": {"run": [sys.executable, agents.__file__, prints], "prints": prints}}
    rows = [{"prompt": f"{answer}?", "answer": answer} for answer in ("red", "blue")]
    (step,) = metrics(
        run("", env | {"data.train": rows, "rewards": [reward], "train.steps": 1, "rollout.group_size": 2})
    )
    assert step["lost_episodes"] == 0
    assert step["reward"] == 0.5 or prints == "reward"


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        ({"env.options": {"depth": 1}}, "unexpected keyword argument 'depth'"),
        ({"tools": ["calculator"]}, "an agent brings its own tools"),
        ({"env.name": "command", "env.options": {"run": "no-such-program"}}, "there is no program 'no-such-program'"),
        ({"env.name": "command", "env.options": {"run": "echo 1"}}, "before any call to the model"),
    ],
)
def test_what_cannot_work_is_refused_before_training(run, overrides, reason):
    with pytest.raises(InputError, match=reason):
        run("follows_up", {"env.workers": 0} | overrides)
