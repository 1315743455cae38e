"""Sources that own their environment, tools, rewards, prompts and limits."""

import json
import shutil

import pytest

import mmrl
from mmrl.config.recipes import config_from
from mmrl.config.stages import plan_stages
from mmrl.data.loading import load_splits
from mmrl.envs.tools.definition import load_tools
from mmrl.errors import InputError
from mmrl.rollout.sampler import LocalSampler
from tests.support.rollouts import env_named, live, roll_out, runner_for
from tests.support.rows import picture, read_rows, write_rows
from tests.support.runs import metrics, outcome

NOISE = {"name": "noise", "weight": 0.1}  # so that a random model's groups have a gradient


@pytest.fixture
def rows(colours, tmp_path):
    """Writes a share of the coloured pictures, which no other share has, with some columns changed."""

    def write(name, share, **columns):
        own = [row | {"images": [str(colours.with_name(row["images"][0]))]} for row in read_rows(colours)]
        return str(write_rows(tmp_path / f"{name}.jsonl", [row | columns for row in own[8 * share : 8 * share + 8]]))

    return write


@pytest.fixture
def requests(monkeypatch):
    """Every request that is sampled from here on."""
    seen, sample = [], LocalSampler.sample
    monkeypatch.setattr(LocalSampler, "sample", lambda self, own, *rest: seen.extend(own) or sample(self, own, *rest))
    return seen


def text_of(request):
    return " ".join(turn.text for turn in request.context.turns)


def groups_of(run, *steps):
    return [group for step in steps for group in read_rows(run / f"rollouts/step_{step:06}.jsonl")]


@pytest.mark.slow
def test_one_run_mixes_questions_boxes_tools_and_a_browser_and_resumes_exactly(settings, rows):
    browser = {"name": "miniwob", "options": {"page": "click-test"}, "workers": 1, "max_steps": 2}
    settings |= {
        "data.train": [
            {"path": rows("questions", 0), "rewards": ["match", NOISE]},
            {"path": rows("boxes", 1, prompt="Where?", answer=[8, 8, 40, 40]), "rewards": ["iou", NOISE]},
            {
                "path": rows("details", 2, evidence=[8, 8, 24, 40]),
                "tools": ["zoom"],
                "rewards": ["match", "evidence", NOISE],
            },
            {"name": "clicks", "env": browser | {"deterministic": True}, "rewards": ["success", NOISE]},
        ],
        "stages": [{"steps": 1, "algorithm": "sft"}, {}],
        "data.holdout": 0.25,
        "rollout.prompts_per_step": 4,
        "rollout.group_size": 2,
        "rollout.max_new_tokens": 64,
        "eval.limit": 8,
        "train.steps": 3,
    }
    whole = mmrl.train("image_qa", settings | {"run.dir": settings["run.dir"] + "-whole"})

    shown = {group["source"]: group["demonstration"] for group in groups_of(whole.dir, 1)}
    assert shown["details"].startswith("zoom(")
    assert json.loads(shown["clicks"])["action"] == "click"
    groups = groups_of(whole.dir, 2, 3)
    assert {(group["source"], *group["episodes"][0]["scores"]) for group in groups} == {
        ("questions", "match", "noise"),
        ("boxes", "iou", "noise"),
        ("details", "match", "evidence", "noise"),
        ("clicks", "success", "noise"),
    }
    assert all(len(one["steps"]) == 2 for group in groups if group["source"] == "clicks" for one in group["episodes"])
    assert all(step["grad_norm"] > 0 and not step.get("lost_episodes") for step in metrics(whole.dir))
    by_source = whole.summary["by_source"]
    assert by_source.keys() == shown.keys()
    assert by_source["clicks"]["eval_after"]["count"] <= 3  # its 2,000 seeds crowd out no file's rows
    assert all(own["verdict"]["headline"] for own in by_source.values())

    mmrl.train("image_qa", settings | {"train.steps": 2})
    assert outcome(mmrl.train(f"{settings['run.dir']}/config.yaml", {"train.steps": 3}).dir) == outcome(whole.dir)


def test_each_source_has_its_own_prompt_and_limit_in_training_and_in_an_export(
    settings, rows, requests, tmp_path, capsys
):
    short = {"path": rows("short", 0), "max_new_tokens": 2, "prompt_template": "Briefly: {prompt}", "weight": 1}
    long = {"path": rows("long", 1), "system_prompt": "At length.", "tools": ["calculator"], "max_new_tokens": 4}
    run = mmrl.train(
        "image_qa", settings | {"data.train": [short, long], "train.steps": 1, "rollout.max_new_tokens": 3}
    )

    assert "reach the source's max_new_tokens (2)" in capsys.readouterr().err

    trained = {(own.context.tokens, own.max_new_tokens): text_of(own) for own in requests}
    assert {(text, limit) for (_, limit), text in trained.items()} == {
        ("Briefly: Colour?", 2),
        ("At length. Colour?", 4),
    }
    mmrl.export(run.dir, tmp_path / "export")
    assert json.loads((tmp_path / "export/generation_config.json").read_text())["max_new_tokens"] == 4
    for path in (run.dir, tmp_path / "export"):
        (agent := mmrl.load_agent(path)).answer("Colour?", picture())
        agent.for_source("long").answer("Colour?", picture())
        asked = [trained[own.context.tokens, own.max_new_tokens] for own in requests[-2:]]
        assert asked == ["Briefly: Colour?", "At length. Colour?"]
    with pytest.raises(InputError, match=r"no source lung\. Did you mean long"):
        agent.for_source("lung")


def test_a_stage_changes_a_sources_rewards_prompt_and_limit_and_evaluation_does_not(settings, rows, requests):
    changed = {"rewards": ["match", NOISE], "prompt_template": "Now: {prompt}", "max_new_tokens": 2}
    settings |= {"data.train": [{"path": rows("a", 0), "weight": 1}, rows("b", 1)], "eval.limit": 2, "train.steps": 3}
    settings |= {"stages": [{"steps": 1}, {"sources": {"a": changed}}]}
    whole = mmrl.train("image_qa", settings | {"run.dir": settings["run.dir"] + "-whole"}).dir

    def posed(step):
        return {own["source"]: (own["prompt"], *own["episodes"][0]["scores"]) for own in groups_of(whole, step)}

    assert posed(1) == {"a": ("Colour?", "noise"), "b": ("Colour?", "noise")}
    assert posed(2) == {"a": ("Now: Colour?", "match", "noise"), "b": ("Colour?", "noise")}
    kinds = {("Now" in text_of(own), own.max_new_tokens, own.phase) for own in requests}
    assert kinds == {(False, 4, "rollout"), (True, 2, "rollout"), (False, 4, "evaluation")}
    mmrl.train("image_qa", settings | {"train.steps": 2})
    assert outcome(mmrl.train("image_qa", settings).dir) == outcome(whole)


def test_a_stage_changes_the_environment(settings):
    settings |= {"env": env_named("Scripted"), "env.workers": 0, "data.train": [{"seed": 0, "length": 9}]}
    run = mmrl.train("image_qa", settings | {"env.max_steps": 1, "stages": [{"steps": 1}, {"env.max_steps": 3}]})
    assert [step["episode_steps"] for step in metrics(run.dir)] == [1, 3]


@pytest.mark.parametrize(
    ("stage", "reason"),
    [
        ({"sources": {"chart": {"rewards": ["match"]}}}, "no training source is named chart. Did you mean charts"),
        ({"sources": {"charts": {"path": "b.jsonl"}}}, "path cannot change"),
        ({"env.ray": "auto"}, "one Ray cluster"),
        ({"sources": {"charts": {"env": {"ray_options": {"num_cpus": 2}}}}}, "one Ray cluster"),
        ({"rewards": ["match"]}, "every source has its own value"),
    ],
)
def test_a_stage_that_could_not_act_is_refused(stage, reason):
    with pytest.raises(InputError, match=reason):
        plan_stages(config_from({"data.train": [{"path": "charts.jsonl", "rewards": "number"}], "stages": [stage]}))


def test_tools_work_in_an_environment_and_use_none_of_its_steps(tiny):
    script = ["calculator('6 * 7')", "go", "calculator('1 +')", "calculator('1')"]
    recipe = {"tools": ["calculator"], "tools.max_calls": 2}
    with runner_for(tiny(), env_named("Scripted"), recipe=recipe, workers=0, max_steps=2) as runner:
        ((solved,),) = roll_out(runner, [live(ending="success")], say=lambda one: [*script[:3], "go"][one.turn])
        ((greedy,),) = roll_out(runner, [live(ending="success")], say=lambda one: script[one.turn])
    assert [step.context.turns[-1].text for step in solved.steps[1:3]] == ["42", "Step 1."]
    assert ([step.invalid for step in solved.steps], solved.ending) == ([False, False, True, False], "success")
    assert (greedy.steps[-1].invalid, greedy.ending) == (True, "cut_off")


def test_beside_questions_a_deterministic_environment_is_waited_for(tiny):
    """In bfloat16, which rollouts share a batch decides their rounding, and so whether a run resumes exactly."""
    asked = config_from({"tools": ["calculator"]}).task_settings()
    question, batches = live("q", prompt="Sum?", settings=asked).with_tools(load_tools(asked.tools)), []

    def act(ready):
        batches.append([(one.task.id, one.turn) for one in ready])
        texts = ["calculator('1')" if one.task.tools else "a1a"[one.turn] for one in ready]
        return list(map(runner.renderer.write, texts))

    slow = {"workers": 2, "deterministic": True, "options": {"median_seconds": 0.3}}
    with runner_for(tiny(), env_named("Lock"), **slow) as runner:
        tasks = [question, live("lock", settings=runner.settings)]
        runner.scheduler.run([[runner.new_rollout(task) for _ in range(2)] for task in tasks], act)
    assert [batch.count(("lock", 1)) for batch in batches if ("q", 1) in batch] == [2]


def test_a_question_beside_an_environment_does_not_become_its_task(settings, rows):
    settings |= {"env": "miniwob", "data.train": [rows("charts", 0), "builtin:seeds/train"]}
    with pytest.raises(InputError, match=r"looks like a question.*path: charts.jsonl, env: null"):
        mmrl.train("image_qa", settings)
    config = config_from({"env": "miniwob", "data.train": [{"path": "a.jsonl", "env": None}, "builtin:seeds/train"]})
    assert [(own.env.name, own.rewards[0].name) for own in config.source_settings()] == [
        (None, "verifier"),
        ("miniwob", "success"),
    ]


def test_test_rows_are_posed_as_the_training_source_of_their_name():
    train = [{"path": "a/charts.jsonl", "rewards": "number"}, {"path": "boxes.jsonl", "tools": ["zoom"]}]
    train[0]["prompt_template"] = "Count: {prompt}"
    config = config_from({"data.train": train, "data.eval": ["b/charts.csv", {"path": "c.csv", "name": "boxes"}]})
    posed = [config.task_settings(source) for source in config.data.sources("eval")]
    assert [(own.rewards[0].name, own.tools.use) for own in posed] == [("number", []), ("verifier", ["zoom"])]
    assert [own.prompt_template for own in posed] == ["Count: {prompt}", None]
    with pytest.raises(InputError, match=r"unclear how to evaluate test.*charts, boxes"):
        config_from({"data.train": train, "data.eval": "test.csv"})


def test_test_rows_take_what_the_sources_like_them_share_and_have_no_bearing_on_training():
    cart = {"name": "cart", "env": {"name": "CartPole-v1", "options": {"render": True}}, "rewards": "return"}
    harder = {"env": {"name": "CartPole-v1", "options": {"max_episode_steps": 9}}, "max_new_tokens": 99}
    config = config_from({"data.train": ["a.jsonl", cart], "data.eval": [harder]})
    tested = config.source_settings()[-1]
    assert (tested.rewards[0].name, tested.env.options) == ("return", {"render": True, "max_episode_steps": 9})
    assert plan_stages(config)[0].config.limits.max_new_tokens == 64  # which Dr.GRPO divides by

    train = [
        {"path": f"{name}.jsonl", "verifier": name, "system_prompt": "Hi", "tools": "zoom"} for name in ("iou", "vqa")
    ]
    config = config_from({"data.train": train, "data.eval": "c.csv", "stages": [{"sources": {"iou": {"tools": []}}}]})
    assert config.source_settings()[-1].system_prompt == "Hi"
    assert [own.tools.use for own in plan_stages(config)[0].config.source_settings()] == [[], ["zoom"]]


def test_a_stage_keeps_the_keys_of_a_source_that_it_does_not_name():
    source = {"env": {"name": "miniwob", "options": {"scale": 2}, "max_steps": 4}, "tools": {"max_calls": 7}}
    changes = [{"env": {"options": {"page": "enter-text"}}, "tools": ["zoom"]}, {"env": "CartPole-v1"}]
    stages = [{"steps": steps, "sources": {"miniwob": own}} for steps, own in zip((1, None), changes, strict=True)]
    plans = plan_stages(config_from({"data.train": [source], "stages": stages}))
    (first,), (second,) = (plan.config.source_settings() for plan in plans)
    assert (first.env.options, first.tools.max_calls) == ({"scale": 2, "page": "enter-text"}, 7)
    assert (second.env.options, second.env.max_steps) == ({}, 4)


def test_a_horizon_does_not_raise_a_sources_own_limit(settings, tmp_path):
    def source(steps):
        path = write_rows(tmp_path / f"up-to-{steps}.jsonl", [{"seed": steps, "length": 9}])
        return {"path": str(path), "env": {"max_steps": steps}}

    settings |= {"env": env_named("Scripted"), "env.workers": 0, "data.train": [source(1), source(4)]}
    run = mmrl.train("image_qa", settings | {"algorithm.horizons": [3], "train.steps": 1})
    lengths = {own["source"]: len(own["episodes"][0]["steps"]) for own in groups_of(run.dir, 1)}
    assert lengths == {"up-to-1": 1, "up-to-4": 3}


def test_a_stage_that_changes_the_rewards_still_imitates_no_bare_labels(settings, rows):
    settings |= {"data.train": [rows("shown", 0, demonstration="It is red."), rows("labelled", 1)], "train.steps": 2}
    run = mmrl.train("image_qa", settings | {"stages": [{"algorithm": "sft", "rewards": ["match"]}]})
    assert {own["source"] for own in groups_of(run.dir, 1, 2)} == {"shown"}


def test_an_agent_has_the_first_sources_system_prompt_and_no_override_is_ignored(settings, rows, requests, cli):
    train = [{"path": rows(name, n), "system_prompt": f"Be {name}.", "rewards": "noise"} for n, name in enumerate("ab")]
    run = mmrl.train("image_qa", settings | {"data.train": train, "train.steps": 1}).dir
    mmrl.load_agent(run).answer("Colour?", picture())
    assert text_of(requests[-1]) == "Be a. Colour?"
    assert "Every source of this run has its own value" in cli("eval", run, "rewards=[match]").err


def test_seeds_in_the_recipes_environment_do_not_crowd_out_questions(rows):
    config = config_from({"env": "miniwob", "data.train": [{"name": "clicks"}, {"path": rows("a", 0), "env": None}]})
    assert [weight for weight, _ in load_splits(config).weights] == [1, 1]


def test_a_source_of_weight_zero_is_tested_but_neither_rolled_out_nor_imitated(settings, rows, cli):
    def sources(*weights):
        paths = rows("used", 0, prompt="Used?"), rows("idle", 1, prompt="Idle?", demonstration="red")
        return settings | {"data.train": [{"path": path, "weight": weights[n]} for n, path in enumerate(paths)]}

    changes = {"algorithm": "auto", "data.demonstrations": "rows", "train.steps": 2, "eval.limit": 4}
    run = mmrl.train("image_qa", sources(None, 0) | changes).dir
    assert {group["prompt"] for path in (run / "rollouts").iterdir() for group in read_rows(path)} == {"Used?"}
    assert not any(step["demonstrations"] for step in metrics(run))
    assert {row["prompt"] for row in read_rows(run / "evals/step_000002/predictions.jsonl")} == {"Used?", "Idle?"}
    assert "the weighting of data.train" in cli("train", "image_qa", sources(None, None) | changes).err
    assert "Every source of data.train has the weight 0" in cli("check", "image_qa", sources(0, 0)).out
    only = {"stages": [{"only": {"source": "idle"}}], "run.dir": str(run.with_name("other"))}
    assert "in sources whose weight is 0" in cli("train", "image_qa", sources(1, 0) | only).err


def test_a_sources_own_code_is_compared_on_resuming_and_needs_trust(settings, rows, cli, tmp_path, monkeypatch):
    (code := tmp_path / "own.py").write_text("def odd(response, url):\n    return len(response) % 2\n")
    reward = {"name": f"{code}:odd", "options": {"url": "http://user:s3cr3t@judge.test/"}}
    source = {"path": rows("charts", 0), "rewards": [reward]}
    settings |= {"data.train": [source], "eval.limit": 2, "train.steps": 1}
    run = mmrl.train("image_qa", settings).dir
    assert not [file for file in run.rglob("*") if file.is_file() and b"s3cr3t" in file.read_bytes()]

    settings["train.steps"] = 2
    with pytest.raises(InputError, match="rewards of charts was"):
        mmrl.train("image_qa", settings | {"data.train": [source | {"rewards": ["match"]}]})
    code.write_text("def odd(response, url):\n    return 1\n")
    with pytest.raises(InputError, match="the code of the reward"):
        mmrl.train("image_qa", settings)

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "someone else"))
    code.write_text(f"open({str(tmp_path / 'ran')!r}, 'w')\n")
    result = cli("eval", shutil.copytree(run, tmp_path / "copy"))
    assert "which you have not trained with" in result.err
    assert not (tmp_path / "ran").exists()
