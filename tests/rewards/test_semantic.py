import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mmrl.errors import InputError
from mmrl.rewards.verifiers.semantic import MAX_CHARACTERS, _load, semantic, stretch

seeded = settings(derandomize=True, database=None, deadline=None)


def scores(responses, label, **options):
    return semantic(responses, [label] * len(responses), **options)


def test_stretch_gives_the_worked_example():
    assert stretch([0.90, 0.91, 0.94]) == pytest.approx([0, 0.25, 1])
    assert stretch([0.7, 0.7 + 1e-9]) == [0.7, 0.7 + 1e-9]
    assert stretch([]) == []


@seeded
@given(st.lists(st.floats(0, 1)))
def test_stretch_keeps_order_and_range(values):
    stretched = stretch(sorted(values))
    assert stretched == sorted(stretched)
    assert all(0 <= value <= 1 for value in stretched)


@pytest.mark.parametrize(
    ("response", "label", "score"),
    [
        ("<think>a cyst?</think> The **Fracture**.", "fracture", 1),
        ("break", ["fracture", "break"], 1),
        ("no fracture", "No fracture", 1),
        ("Yes, it is.", "yes", 1),
        ("yes", "no", 0),
        ("No", True, 0),
        ("no fracture", "fracture", 0),
        ("The bone isn't broken", "fracture", 0),
        ("fracture is absent", "fracture", 0),
        ("fracture", "no fracture", 0),
        ("swelling without fracture", "fracture with swelling", 0),
        ("abnormal heart", "normal heart", 0),
        ("stable", "unstable", 0),
        ("", "fracture", None),
        ("...", "fracture", None),
        ("<think>fracture</think>", "fracture", None),
        ("fracture or cyst", "fracture", None),
        ("yes or no", "yes", None),
        pytest.param("fracture " * MAX_CHARACTERS, "fracture", None, id="too long"),
    ],
)
def test_clear_cases_need_no_encoder(response, label, score, tmp_path):
    for progress in (None, 0.5):
        assert semantic([response], [label], progress=progress, model=str(tmp_path)) == [score]


@pytest.mark.parametrize("label", [None, "", "?", [], ["cat", ""], {"a": 1}, float("nan")])
def test_an_unusable_label_raises(label):
    with pytest.raises(ValueError, match="semantic verifier cannot use the label"):
        semantic([""], [label])


def test_mistakes_in_the_call_are_named():
    with pytest.raises(ValueError, match="text_weight"):
        semantic(["a"], ["a"], text_weight=2)
    with pytest.raises(ValueError, match="one answer for each"):
        semantic(["a"], [])


@pytest.mark.slow
def test_an_encoder_that_cannot_load_is_named(tmp_path):
    with pytest.raises(InputError, match="option `model`"):
        semantic(["dog"], ["cat"], model=str(tmp_path))


@pytest.mark.slow
def test_nearer_meanings_score_higher():
    exact, reworded, synonym, unrelated = scores(
        ["broken bone", "The bone is broken", "fracture", "sky"], "broken bone"
    )
    assert 1 == exact > reworded > 0.9 > synonym > 0.25 > unrelated >= 0
    assert scores(["automobile"], ["sky", "car"]) == scores(["automobile"], "car")


@pytest.mark.slow
@pytest.mark.parametrize("progress", [None, 0.0])
def test_listing_classes_scores_no_more_than_guessing(progress):
    lists = ["cat, dog", "cat/dog", "cat cat", "cat dog bird fish", "a cat, a dog, a bird and a fish"]
    for score, guesses in zip(scores(lists, "cat", progress=progress), [2, 2, 2, 4, 4], strict=True):
        assert score < 1 / guesses


@pytest.mark.slow
def test_only_training_depends_on_the_batch():
    responses = ["automobile", "truck", "sky"]
    plain = scores(responses, "car", text_weight=0)
    assert plain == [scores([response], "car", text_weight=0)[0] for response in responses]
    assert scores(responses, "car", text_weight=0, progress=0.0) == stretch(plain) != plain
    assert scores([*responses, "car"], "car", text_weight=0, progress=0.0) == stretch([*plain, 1.0])


@pytest.mark.slow
def test_torchs_default_device_and_random_state_do_not_matter():
    import torch

    expected, state = scores(["automobile"], "car"), torch.get_rng_state()
    _load.cache_clear()
    with torch.device("meta"):
        assert scores(["automobile"], "car") == expected
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.slow
@settings(seeded, max_examples=40)
@given(st.lists(st.text(max_size=20), max_size=3), st.none() | st.just(0.5))
def test_any_text_scores_within_range(responses, progress):
    assert all(score is None or 0 <= score <= 1 for score in scores(responses, "a red car", progress=progress))


def test_an_opposite_scores_nothing():
    assert semantic(["the right lung", "a benign mass"], ["the left lung", "a malignant mass"]) == [0, 0]
