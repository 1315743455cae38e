import json
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mmrl.config.recipes import DEFAULTS, build_config, load_config, parse_overrides, shipped_recipes
from mmrl.errors import InputError

quick = settings(derandomize=True, database=None, deadline=None, max_examples=200)
RECIPE = "data:\n  train: rows.jsonl\n  system_prompt: Café\nrewards: [mine.py:score]\ntrain:\n  learning_rate: 1e-5\n"


@pytest.mark.parametrize("name", shipped_recipes())
def test_shipped_recipes_load_and_round_trip(name):
    config = load_config(name)
    assert build_config(config.flat()) == config
    assert config.run.dir.parts[-2:] == ("runs", f"{name}-seed0")


def test_paths_are_relative_to_what_holds_them(tmp_path, monkeypatch):
    (tmp_path / "recipes").mkdir()
    (tmp_path / "recipes/r.yaml").write_text(RECIPE)
    monkeypatch.chdir(tmp_path)
    config = load_config("recipes/r.yaml", parse_overrides(["data.eval=[e.csv, org/name@test]", "run.dir=007"]))
    assert config.data.train == str(tmp_path / "recipes/rows.jsonl")
    assert config.rewards[0].name == f"{tmp_path}/recipes/mine.py:score"
    assert [source.path for source in config.data.eval] == [str(tmp_path / "e.csv"), "org/name@test"]
    assert config.run.dir == tmp_path / "007"
    assert config.train.learning_rate == 1e-5


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_recipe_saved_on_windows_is_the_same(tmp_path, encoding):
    (path := tmp_path / "r.yaml").write_text(RECIPE, encoding="utf-8")
    clean = load_config(path)
    path.write_bytes(RECIPE.replace("\n", "\r\n").encode(encoding))
    assert load_config(path) == clean


def test_a_source_inherits_what_it_does_not_set():
    words = ["data.train=[a.csv, {path: b.csv, verifier: anls}]", "data.verifier=match", "data.columns.prompt=q"]
    config = build_config(load_config("image_qa", parse_overrides(words)).flat())
    found = [(source.verifier, source.columns) for source in config.data.sources("train")]
    assert found == [("match", {"prompt": "q"}), ("anls", {"prompt": "q"})]


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("train.step=3", "Did you mean train.steps?"),
        ("steps=3", "Did you mean train.steps?"),
        ("train.steps", "Write key=value"),
        ("train.steps=0", "train.steps: Input should be greater than 0"),
        ("model.coordinates=coarsets", "for 0 to N. Did you mean coarsest? (got 'coarsets')"),
        ("model.coordinates=0", "Choose from: auto, coarsest, pixels, resized"),
        ("train.steps=yes", "should be a number"),
        ("train.learning_rate=.nan", "finite"),
        ("rollout.min_new_tokens=999", "above max_new_tokens"),
        ("model={language: frozen, connector: frozen}", "all frozen"),
        ("rewards=[{name: match, wieght: 2}]", "Did you mean weight?"),
        ("data.train=[{path: a, wieght: 2}]", "Did you mean weight?"),
        ("rewards=[match", "not valid YAML"),
        ("rewards=!!python/object/apply:os.getcwd []", "not valid YAML"),
    ],
)
def test_a_mistake_is_named(word, message):
    with pytest.raises(InputError) as error:
        load_config("image_qa", parse_overrides([word]))
    assert message in str(error.value)


def test_a_key_given_twice_is_refused(tmp_path):
    (tmp_path / "r.yaml").write_text("train:\n  steps: 1\ntrain:\n  steps: 2\n")
    with pytest.raises(InputError, match="line 3: train is given twice"):
        load_config(tmp_path / "r.yaml")


@pytest.mark.parametrize(
    ("text", "key"),
    [
        ("model:\n  name:\xa0org/model", "model.name"),
        ("model:\n  name\xa0:\u202forg/model", "model.name"),
        ("env:\n  options: {my-key:\xa03}", "my-key"),
    ],
)
def test_a_no_break_space_does_not_join_a_key_to_its_value(tmp_path, text, key):
    (tmp_path / "r.yaml").write_text(text, encoding="utf-8")
    with pytest.raises(InputError, match=rf"no plain space follows {key}\. .* no-break spaces"):
        load_config(tmp_path / "r.yaml")


def test_a_prompt_keeps_its_no_break_space_without_quotes_as_a_run_saves_it(tmp_path):
    (tmp_path / "r.yaml").write_text("data:\n  system_prompt: Note:\xa0be brief\n", encoding="utf-8")
    assert load_config(tmp_path / "r.yaml").data.system_prompt == "Note:\xa0be brief"


values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=12),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from(["name", "path", "weight", "options", "x"]), inner, max_size=2)
    ),
    max_leaves=4,
)


@quick
@given(st.sampled_from(sorted(DEFAULTS)), values.map(json.dumps) | st.text(max_size=12))
def test_any_override_is_accepted_or_refused_in_words(key, text):
    with suppress(InputError):
        config = load_config("quickstart", parse_overrides([f"{key}={text}"]))
        assert build_config(config.flat()) == config


@pytest.mark.parametrize(
    ("given", "names"), [(None, []), ([], []), ("frames", ["frames"]), ({"max_calls": 2}, ["zoom"])]
)
def test_tools_are_named_in_short_or_turned_off(given, names):
    assert load_config("visual_tools", {"tools": given}).tools.use == names
