"""Sweeps, and the mixtures of sources that are fitted over them."""

import json
from collections import Counter
from pathlib import Path

import pytest

import mmrl
from mmrl.api.mixtures import best_mixture, pilots
from mmrl.errors import InputError
from tests.support.rows import read_rows, write_rows


@pytest.fixture
def two_sources(settings):
    """Each source's prompts are answered by one word, which SFT on that source alone learns."""
    for word in ("red", "blue"):
        write_rows(Path(f"{word}.jsonl"), [{"prompt": f"{n} {word}", "answer": word} for n in range(50)])
    settings |= {"data.train": ["red.jsonl", "blue.jsonl"], "data.validation": 0.4, "eval.limit": 20}
    settings |= {"algorithm": "sft", "rewards": ["verifier"], "model.language": "full", "data.prompt_template": None}
    return settings | {"train.steps": 6, "rollout.prompts_per_step": 4, "eval.validate_every": 0}


def test_the_fit_gives_modomodos_worked_example():
    scores = {(0, 1): 0.5, (0.5, 0.5): 0.575, (1, 0): 0.4}
    weights, predicted = best_mixture(scores, ridge=0)
    assert (weights, predicted) == (pytest.approx((0.4, 0.6), abs=1e-3), pytest.approx(0.58, abs=1e-6))
    assert 0.579 < best_mixture(scores)[1] < predicted - 1e-5


def test_pilots_of_three_sources_find_the_peak_of_a_quadratic():
    assert pilots(2) == [(0.5, 0.5), (1, 0), (0, 1)]
    assert sorted(Counter(own.count(0) for own in pilots(3)).items()) == [(0, 1), (1, 3), (2, 3)]
    peak = 0.6, 0.1, 0.3
    scores = {own: 1 - sum((a - b) ** 2 for a, b in zip(own, peak, strict=True)) for own in pilots(3)}
    assert best_mixture(scores)[0] == pytest.approx(peak, abs=0.02)


@pytest.mark.slow
def test_a_mixture_is_fitted_and_confirmed_on_one_set_of_validation_tasks(two_sources, cli):
    result = mmrl.fit_mixture("image_qa", two_sources)
    *tried, confirming = setups = result["setups"]
    weights, predicted = best_mixture({tuple(own["weights"]): own["validation"]["score"] for own in tried})
    assert (confirming["weights"], result["fitted"]["predicted"]) == (list(weights), predicted)
    best = max(setups, key=lambda own: own["validation"]["score"])
    assert list(result["overrides"].values()) == best["weights"]

    validated = set()
    for setup in setups:
        run = Path(setup["runs"][0])
        drawn = Counter(row["answer"] for file in run.glob("rollouts/*") for row in read_rows(file))
        assert [drawn["red"], drawn["blue"]] == [round(24 * weight) for weight in setup["weights"]]
        rows = read_rows(next(run.glob("validation*/*0/predictions.jsonl")))
        validated.add(frozenset((row["id"], row["answer"]) for row in rows))
    assert [{answer for _, answer in own} for own in validated] == [{"red", "blue"}]

    for setup in setups:  # test scores that favour the worst on validation change nothing
        summary = json.loads((file := Path(setup["runs"][0], "summary.json")).read_text())
        summary["eval_after"]["score"] = 1 - summary["validation"]["score"]
        file.write_text(json.dumps(summary))
    again = cli("fit-mixture", "image_qa", two_sources)
    assert f"for {confirming['name']}." in again.out
    pasted = again.out.partition("To train with it, add ")[2].splitlines()[0].split()
    assert {key: float(value) for key, value in (word.split("=") for word in pasted)} == result["overrides"]
    assert cli("check", "image_qa", *pasted, two_sources).status == 0


@pytest.mark.parametrize(
    ("words", "changes", "reason"),
    [
        ((), {"data.train": "red.jsonl"}, "two or more sources"),
        ((), {"data.validation": 0}, "these rows give none"),
        ((), {"data.train.0.weight": 2}, "data.train.0.weight is both swept and set"),
        (("--seeds", "0,0"), {}, "each once"),
        (("--seeds", "a"), {}, "--seeds takes whole numbers"),
        (("--seeds", ",".join(map(str, range(17)))), {}, "at most 64 runs"),
    ],
)
def test_a_mixture_that_cannot_be_fitted_is_refused_before_any_run(two_sources, cli, words, changes, reason):
    assert reason in cli("fit-mixture", "image_qa", *words, two_sources | changes).err
    assert not Path(two_sources["run.dir"]).exists()


def test_a_swept_recipe_may_be_valid_only_with_its_overrides(settings):
    del settings["run.dir"]
    recipe, mended = settings | {"rollout.group_size": 0, "train.steps": 0, "run.dir": "home"}, {"train.steps": 1}
    with pytest.raises(InputError, match="group_size"):
        mmrl.sweep(recipe, {"run.seed": [3]}, mended)
    (setup,) = mmrl.sweep(recipe, {"rollout.group_size": [2]}, mended)["setups"]
    assert (setup["runs"], setup["failures"]) == ([str(Path("home/group_size=2-seed0").absolute())], [])
