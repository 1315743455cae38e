"""Objects in the place of names: recipes, models, rows, environments, parts and callbacks."""

import json
from pathlib import Path

import datasets
import PIL.Image
import pytest
import torch
import transformers

import mmrl
from mmrl import InputError, RunError
from mmrl.config.python_call import read_call
from tests.support.rows import picture, read_rows
from tests.support.runs import metrics, outcome


def test_a_loaded_model_trains_as_its_folder_does_and_comes_back(settings):
    model = transformers.AutoModelForImageTextToText.from_pretrained(settings["model.name"])
    processor = transformers.AutoProcessor.from_pretrained(settings["model.name"])
    before = {name: weight.clone() for name, weight in model.state_dict().items()}
    run = mmrl.train(settings | {"model.name": "unused/name", "run.dir": "given"}, model=model, processor=processor)
    assert outcome(run.dir) == outcome(mmrl.train(settings).dir)
    assert all(torch.equal(weight, before[name]) for name, weight in model.state_dict().items())

    trained, processor = run.load_model(device="cpu")
    mmrl.export(run, "export")
    exported = transformers.AutoModelForImageTextToText.from_pretrained("export")
    inputs = processor(text=f"{processor.image_token}Colour?", images=[picture()], return_tensors="pt")
    assert torch.equal(trained(**inputs).logits, exported(**inputs).logits)
    assert not torch.equal(trained(**inputs).logits, model(**inputs).logits)
    with pytest.raises(InputError, match="Pass both"):
        mmrl.train(settings, model=model)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("is_class", [True, False])
def test_an_environment_is_a_class_or_an_object(settings, is_class, workers):
    class Lamp(mmrl.Env):
        def __init__(self, pay=0.25):
            self.pay = pay

        def reset(self, task):
            return "Switch every lamp off."

        def step(self, action):
            return mmrl.Transition(reward=self.pay, ending="failure")

    changes = {"env": Lamp if is_class else Lamp(0.5), "env.workers": workers, "rewards": ["return"]}
    changes |= {"data.train": [{"prompt": "Is the sum even?"}], "train.steps": 1}
    assert metrics(mmrl.train(settings | changes).dir)[0]["reward"] == (0.25 if is_class else 0.5)
    assert "Switch every lamp off.\nIs the sum" in mmrl.check(settings | changes)["episode"]["prompt"]
    with pytest.raises(InputError, match="Lamp was given from Python"):
        mmrl.train(Path(settings["run.dir"], "config.yaml"), {"data.train": changes["data.train"]})


def test_a_part_and_several_data_sets_are_objects(settings):
    def doubled(rewards, factor: float = 1.0):
        return [factor * own for own in rewards]

    def rows(prompt):
        return datasets.Dataset.from_list([{"prompt": prompt, "answer": "a"}] * 2)

    sources = [rows("First?"), {"path": rows("Second?"), "name": "second", "weight": 2}]
    run = mmrl.train(
        settings, {"algorithm.advantage": doubled, "algorithm.factor": 2, "data.train": sources, "train.steps": 3}
    )
    groups = [group for file in (run.dir / "rollouts").iterdir() for group in read_rows(file)]
    assert {group["prompt"] for group in groups} == {"First?", "Second?"}
    assert all(own["advantage"] == pytest.approx(2 * own["reward"], abs=1e-5) for g in groups for own in g["episodes"])


class Watcher(mmrl.Callback):
    def __init__(self):
        self.events = []

    def on_start(self, training):
        self.events.append(("start", training.step))

    def on_step(self, training, metrics):
        training.log("twice", 2 * metrics["reward"])
        if training.step == 1:
            training.save()
        if training.step == 3:
            training.stop()

    def on_evaluation(self, training, result):
        self.events.append((result["split"], training.step))

    def on_end(self, training):
        self.events.append(("end", training.step))


def test_a_callback_logs_saves_and_stops(settings):
    changes = {"train.steps": 9, "eval.limit": 4, "checkpoint.every": 2, "checkpoint.keep": 1}
    run = mmrl.train("image_qa", settings | changes, callbacks=[watcher := Watcher()])
    assert watcher.events == [("start", 0), ("test", 0), ("test", 3), ("end", 3)]
    assert [step["twice"] for step in metrics(run.dir)] == [2 * step["reward"] for step in metrics(run.dir)]
    assert sorted(path.name[-1] for path in (run.dir / "checkpoints").iterdir()) == ["1", "3"]
    assert (run.summary["steps"], bool(run.summary["exchanged"])) == (3, True)
    assert mmrl.train("image_qa", settings | changes).summary["steps"] == 3


def test_a_failing_callback_loses_no_step(settings):
    Path("own.py").write_text("import mmrl\nclass Bad(mmrl.Callback):\n    def on_step(self, training, metrics): 1 / 0")
    with pytest.raises(RunError, match=r"(?s)Bad.on_step failed.*ZeroDivisionError"):
        mmrl.train("image_qa", settings | {"run.callbacks": ["own.py:Bad"]})
    assert [path.name for path in Path("run/checkpoints").iterdir()] == ["step_000001"]
    assert mmrl.train("image_qa", settings).summary["steps"] == 2


def test_watched_rows_are_asked_plainly_and_stay_out_of_the_verdict(settings, cli):
    watched = [{"prompt": f"Sum {number}?", "answer": "red"} for number in range(7)]
    changes = {"eval.limit": 8, "data.prompt_template": "{prompt} Now!"}
    run = mmrl.train("image_qa", settings | changes | {"data.watch": [{"path": watched, "name": "sums"}]})
    plain = mmrl.train("image_qa", settings | changes | {"run.dir": "plain"})
    assert (outcome(run.dir), run.summary["verdict"]) == (outcome(plain.dir), plain.summary["verdict"])
    assert run.summary["watched"]["sums"]["gain"]["count"] == 7
    first = read_rows(run.dir / "watched/step_000002/predictions.jsonl")[0]
    assert (first["prompt"], list(first["scores"])) == ("Sum 0?", ["verifier"])
    assert "Watched, outside the verdict" in mmrl.report(run).read_text()


def test_a_reward_is_given_pictures_its_sources_name_and_real_ids(settings, colours, capsys):
    seen = []

    def looking(response, image, images, source, episode):
        seen.append((type(image), len(images), source, response, episode.steps[0].action.tokens))
        return len(response)

    def idle(source):
        return 1 if source == "other" else None

    rows = [{"prompt": "Colour?", "images": [picture()], "answer": "red", "source": "own"}] * 2
    mmrl.train(settings, {"data.train": [{"path": rows, "name": "qa"}]}, rewards=[looking, idle])
    assert {own[:3] for own in seen} == {(PIL.Image.Image, 1, "qa")}
    tokenizer = transformers.AutoTokenizer.from_pretrained(settings["model.name"])
    assert {tokenizer.decode(own[4][:-1]).strip() for own in seen if own[3] == "I do not know."} == {"I do not know."}
    said = capsys.readouterr().err
    assert "Trying the reward looking on made-up responses" in said
    assert "The reward idle applies to none" in said


@pytest.mark.parametrize("probes", [0, 10])
def test_probes_can_be_limited(settings, probes):
    made_up = []

    def paid(response, episode):
        made_up.extend([response] * episode.steps[0].action.written)
        return len(response)

    run = mmrl.train("image_qa", settings | {"eval.limit": 4}, rewards=[{"name": paid, "probes": probes}])
    assert probes // 2 <= len(made_up) <= probes
    assert run.summary["baseline"] is None


@pytest.mark.parametrize(
    ("overrides", "key", "expected"),
    [
        ({"rewards": ["match", "format"], "rewards.1.weight": 0.5}, "rewards.1.weight", 0.5),
        ({"rewards.0.options.tolerance": 2}, "rewards.0.options.tolerance", 2),
        ({"stages.0.train.learning_rate": 0.5}, "stages.0.train.learning_rate", 0.5),
        ({"data.train": ["builtin:a", "builtin:b"], "data.train.1.weight": 3}, "data.train.1.weight", 3),
        (
            {"data.train": [{"path": "builtin:a", "rewards": ["match"]}], "data.train.0.rewards.0.weight": 2},
            "data.train.0.rewards.0.weight",
            2,
        ),
    ],
)
def test_an_entry_of_a_list_is_set_by_its_place(overrides, key, expected):
    from mmrl.config.list_entries import leaves

    assert leaves(read_call("grounding", overrides, None)[0].flat())[key] == expected


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"data.train": [{"path": "a.jsonl", "wieght": 3}]}, "Did you mean weight"),
        ({"data.train": [{"path": "a.jsonl", "xyz": 3}]}, "Unknown key data.train.0.xyz"),
        ({"rewards.1.weight": 1}, "rewards has 1, and they count from 0"),
        ({"rewards.0.wieght": 1}, "Did you mean weight"),
        ({"rewards.weight": 1}, "as in rewards.0.weight"),
    ],
)
def test_mistakes_in_a_list_are_named(cli, overrides, message):
    assert message in cli("check", "image_qa", *(f"{key}={json.dumps(own)}" for key, own in overrides.items())).err
