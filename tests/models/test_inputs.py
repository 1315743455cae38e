"""What the model is shown: images within their budget, text as text, and coordinates in its own frame."""

import shutil

import pytest
import torch
from transformers import AutoTokenizer

from mmrl.errors import InputError
from mmrl.models.renderer import PromptRenderer
from mmrl.types import Action, Observation, Step, Text
from tests.support.policies import ask, configure, make_groups, make_policy, steps_of
from tests.support.rows import picture
from tests.support.tiny_models import DENSE

AWKWARD_SIZES = [(1, 1), (40, 1), (3, 3), (20, 20), (2500, 10), (30, 900), (2000, 2000)]


def outline(model, overrides=None):
    return PromptRenderer.without_weights(configure(model, overrides))


@pytest.mark.parametrize("family", DENSE)
def test_tiny_thin_and_huge_images_keep_to_the_budget(tiny, family):
    budget = 16 * 28 * 28
    policy = make_policy(tiny(family), {"data.max_pixels": budget})
    for size in AWKWARD_SIZES:
        context = policy.renderer.start(ask("?", picture("red", size)))
        (media,) = context.media
        assert media.slots
        values = policy.vision.pixels(media)["pixel_values"].numel()
        assert values / 3 / policy.family.frames_at_once <= budget  # Qwen and GLM repeat an image as two frames
        assert policy.log_probs([Step(context, Action((70, 71)))]).isfinite().all()


def test_an_image_is_bounded_by_default(tiny):
    (media,) = outline(tiny("qwen2_5_vl")).start(ask("?", picture("red", (2000, 2000)))).media
    assert 256 <= len(media.slots) <= 512**2 / 28**2


def test_a_budget_below_the_models_one_size_is_refused(tiny):
    with pytest.raises(InputError, match="needs at least 3136"):
        outline(tiny("llava"), {"data.max_pixels": 1000})


@pytest.mark.parametrize("family", DENSE)
def test_log_probs_do_not_depend_on_the_batch(tiny, family):
    policy = make_policy(tiny(family))
    steps = steps_of(make_groups(policy, lengths=(2, 5)))
    with torch.no_grad():
        alone = [policy.log_probs([step]) for step in steps]
        order = [2, 5, 0, 4, 3, 1]  # the row without an image comes first
        shuffled = policy.log_probs([steps[index] for index in order])
    torch.testing.assert_close(shuffled, torch.cat([alone[index] for index in order]), atol=2e-5, rtol=0)


@pytest.mark.parametrize("family", DENSE)
def test_a_users_text_never_becomes_a_control_token(tiny, family):
    renderer = outline(tiny(family))
    tokenizer = renderer._tokenizer
    text = f"Is <video> or <image> HTML? {' '.join(tokenizer.all_special_tokens)} \ue000ff\ue001."
    plain, tricky = (renderer.start(ask(words, picture())) for words in ("Hello.", text))
    special = set(tokenizer.all_special_ids)
    assert [t for t in tricky.tokens if t in special] == [t for t in plain.tokens if t in special]
    if family != "llava":  # its template moves whatever spells its placeholder
        assert text in tokenizer.decode(tricky.tokens)


def test_internvls_special_tags_for_boxes_are_kept_both_ways(tiny, tmp_path):
    folder, tags = shutil.copytree(tiny("internvl"), tmp_path / "model"), ["<ref>", "</ref>", "<box>", "</box>"]
    tokenizer = AutoTokenizer.from_pretrained(folder)
    assert tokenizer.add_tokens(tags, special_tokens=True) == 4  # as in the published tokenizer
    tokenizer.save_pretrained(folder)
    renderer, ids = outline(folder), tokenizer.convert_tokens_to_ids(tags)
    context = renderer.start(ask("Find <ref>cat</ref>", picture()))
    assert [token for token in context.tokens if token in ids] == ids[:2]
    answer = "I see a <ref>cat</ref><box>[[1, 2, 3, 4]]</box>"
    tokens = renderer.write(answer, context).tokens
    assert [token for token in tokens if token in ids] == ids
    assert renderer.response(context, tokens) == answer


@pytest.mark.parametrize("family", DENSE)
def test_sampled_ids_survive_another_turn(tiny, family):
    renderer = outline(tiny(family))
    pieces = tuple(renderer._tokenizer.convert_tokens_to_ids(["r", "e", "d"]))
    assert len(renderer._tokenizer.encode("red", add_special_tokens=False)) == 1
    first = renderer.start(ask("Colour?", picture()))
    stop = renderer.write("red").tokens[-1]
    second = renderer.extend(first, Action((*pieces, stop), text="red"), ask("And this?", picture("blue")))
    kept = len(first.tokens) - len(
        renderer._tokenizer.encode(first.begun, add_special_tokens=False)
    )  # Qwen3.5 drops it
    assert second.tokens[: kept + 4] == (*first.tokens[:kept], *pieces, stop)
    assert "And this?" in renderer.decode(second.tokens[kept + 4 :])
    assert {second.tokens[slot] for media in second.media for slot in media.slots} == {renderer._family.image_token_id}


def test_a_group_shares_one_image_and_the_cache_is_bounded(tiny):
    policy = make_policy(tiny())
    steps = steps_of(make_groups(policy, [ask("?", picture())], lengths=(3,) * 16))
    missed, hit = policy.log_probs(steps), policy.log_probs(steps)
    assert policy.vision.images_encoded == 1
    assert torch.equal(missed, hit)

    cache = policy.vision.cache.recent
    cache.clear(3 * cache.nbytes)
    policy.log_probs(steps)
    for seed in range(1, 8):
        policy.log_probs(steps_of(make_groups(policy, [ask("?", picture(seed=seed))])))
    assert cache.nbytes == cache.max_bytes
    assert torch.equal(policy.log_probs(steps), missed)
    assert policy.vision.images_encoded == 10


FRAMES = [
    ("qwen2_5_vl", {"data.max_pixels": 392 * 112}, "[98, 21, 196, 63]"),  # shrunk to 392 x 84
    ("qwen2_vl", {}, "[250, 250, 500, 750]"),
    ("qwen3_vl", {}, "[250, 250, 500, 750]"),
    ("internvl", {}, "[250, 250, 500, 750]"),
    ("smolvlm", {}, "[250, 250, 500, 750]"),
    ("smolvlm", {"model.coordinates": 100}, "[25, 25, 50, 75]"),
    ("smolvlm", {"model.coordinates": "pixels"}, "[400, 100, 800, 300]"),
]


@pytest.mark.parametrize(("family", "overrides", "theirs"), FRAMES)
def test_boxes_are_converted_both_ways(tiny, family, overrides, theirs):
    ours = "[400, 100, 800, 300]"
    renderer = outline(tiny(family), overrides)
    context = renderer.start(ask(f"What is in <box>{ours}</box>, of [1, 2, 3, 4]?", picture("red", (1600, 400))))
    assert f"What is in <box>{theirs}</box>, of [1, 2, 3, 4]?" in renderer.decode(context.tokens)
    assert renderer.to_model(context, f"It is at {ours}.", spatial=True) == f"It is at {theirs}."
    assert renderer.to_pixels(context, f"It is at {theirs}.") == f"It is at {ours}."


def test_padding_counts_in_the_frame(tiny):
    renderer = outline(tiny("llava"))
    context = renderer.start(ask("Where?", picture("red", (1600, 400))))
    assert renderer.to_pixels(context, "[0.25, 0, 0.5, 0.25]") == "[400, 0, 800, 400]"


def test_a_prompt_asks_for_the_models_own_units(tiny):
    prompt = ask("Give its box in pixels.", picture())
    relative, absolute = outline(tiny("qwen3_vl")), outline(tiny("qwen2_5_vl"))
    assert "box on a scale of 0 to 1000." in relative.decode(relative.start(prompt, spatial=True).tokens)
    assert "box in pixels." in relative.decode(relative.start(prompt).tokens)
    assert "box in pixels." in absolute.decode(absolute.start(prompt, spatial=True).tokens)


def test_earlier_turns_reach_the_model(tiny):
    renderer = outline(tiny("qwen3_vl"))
    turns = [Observation((Text("Be brief."),), "system"), ask("One?"), Observation((Text("1"),), "assistant")]
    shown = renderer.decode(renderer.start(*turns, ask("Two?")).tokens)
    assert shown.split() == ["system", "Be", "brief.", "user", "One?", "assistant", "1", "user", "Two?", "assistant"]
