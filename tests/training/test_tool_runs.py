"""Whole runs with tools that have options and state, and the models that they leave."""

import json

import pytest

import mmrl
from mmrl.agent import open_agent
from mmrl.errors import InputError
from mmrl.runs import trust
from mmrl.runs.named_models import NamedModel
from mmrl.ui.demo.opening import open_run
from tests.support.rollouts import needs_sandbox
from tests.support.rows import read_rows, write_rows
from tests.support.runs import metrics, outcome
from tests.support.tools import Counter


@needs_sandbox
@pytest.mark.slow
def test_sources_learn_their_own_tools_and_the_model_keeps_them(settings, cli, tmp_path, monkeypatch):
    notes = write_rows(tmp_path / "notes.jsonl", [{"text": "sky blue"}, {"text": "rose red"}])
    search = {"name": "search", "options": {"path": str(notes), "results": 1}}
    python = {"name": "python", "options": {"memory_mb": 300}}

    def rows(name, *demonstration):
        row = {"answer": demonstration[-1], "demonstration": demonstration}
        return str(write_rows(tmp_path / f"{name}.jsonl", [row | {"prompt": f"{n} {name}"} for n in range(4)]))

    sources = [
        {"path": rows("facts", "search('sky')", "blue"), "tools": [search, "memory"], "rewards": ["match", "ikea"]},
        {"path": rows("sums", "python('3+4')", "7"), "tools": [python], "rewards": ["match", "retool"]},
    ]
    settings |= {"data.train": sources, "tools.describe": False, "tools.history": 1, "env.workers": 1}
    settings |= {"model.language": "full", "rollout.max_new_tokens": 20, "train.learning_rate": 5e-3, "eval.limit": 0}
    stages = [{"steps": 40, "algorithm": "sft"}, {"algorithm": "iter_research", "train.learning_rate": 1e-5}]
    settings |= {"stages": stages, "train.steps": 42}
    settings |= {"rollout.prompts_per_step": 4, "rollout.group_size": 2, "checkpoint.every": 41}
    assert mmrl.check("image_qa", settings)["usable"] == 8
    run = mmrl.train("image_qa", settings)
    calls = {name: value for name, value in metrics(run.dir)[-2].items() if name.startswith("tool_calls/")}
    assert min(calls["tool_calls/facts/search"], calls["tool_calls/sums/python"]) > calls["tool_calls/facts/recall"]
    assert metrics(run.dir)[-2]["sampler_gap"] < 1e-4

    expected = outcome(run.dir)
    (run.dir / "checkpoints/step_000042").rename(run.dir / "checkpoints/.step_000042.partial")
    assert outcome(mmrl.train("image_qa", settings).dir) == expected

    def results(agent, prompt):
        (episode,) = agent.episodes([agent._prompting.task({"prompt": prompt}, agent._settings)])
        agent.close()
        return [step.context.turns[-1].text for step in episode.steps[1:]]

    agent = mmrl.load_agent(run.dir, checkpoint="last")
    assert (results(agent, "1 facts"), results(agent.for_source("sums"), "1 sums")) == (["[1] sky blue"], ["7"])

    demo = open_run(run.dir, {}, "last")
    assert demo.toolsets.attach(demo.prompting.task({"prompt": "?"}, demo.settings)).tools[0].name == "search"

    assert cli("export", run.dir, tmp_path / "out", "--checkpoint", "last").status == 0
    assert "notes.jsonl" not in (tmp_path / "out/mmrl.json").read_text()
    monkeypatch.setattr(trust, "is_trusted", lambda risk: False)  # as on another machine
    for model in (tmp_path / "out", run.dir):
        with pytest.raises(InputError, match=r'Pass tools=\[\{"name": "search"'):
            mmrl.load_agent(model, checkpoint="last")
    assert "calls the tool search with" in cli("eval", f"{run.dir}:42").err
    mmrl.predict(tmp_path / "out", [{"prompt": "1 facts"}], tmp_path / "said.jsonl", tools=[search])
    assert read_rows(tmp_path / "said.jsonl")[0]["response"] == "blue"

    notes.write_text(json.dumps({"text": "sky grey"}))
    with pytest.raises(InputError, match="tool search, or what it reads, changed"):
        mmrl.train("image_qa", settings | {"train.steps": 43})


def test_an_agents_tools_keep_their_state_until_the_next_reset(tiny, tmp_path, monkeypatch):
    counter = {"name": Counter, "options": {"closings": tmp_path / "closed"}}
    model = NamedModel.find(tiny())
    agent = open_agent(model, model.config({"tools": ["<python>:Counter"], "env.workers": 1}), [counter])
    said = iter(["count(2)", "go", "answer", "count(3)", "go", "count()", "go"])
    monkeypatch.setattr(agent._runner.sampler, "sample", lambda *_: [agent._policy.renderer.write(next(said))])
    agent.reset("?")
    agent.act("a")
    agent.answer("Another question, in between.")
    agent.act("b")
    agent.reset("?")
    agent.act("a")
    agent.close()
    assert sorted((tmp_path / "closed").read_text().split()) == ["0", "1", "5"]  # the first was the check's
