"""A model whose layers are read one at a time, against transformers' own loader. tests/engines shards it."""

import shutil
from unittest.mock import patch

import peft
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

from mmrl.errors import InputError
from mmrl.models.architecture import Architecture
from mmrl.models.language_policy import LanguagePolicy
from mmrl.models.precision import low_precision_weights
from tests.support import LONG, other_models
from tests.support.policies import ask, configure, make_groups, steps_of
from tests.support.tiny_models import FAMILIES

BFLOAT16 = {"model.dtype": "bfloat16"}


def load_both(model, overrides=None):
    config = configure(str(model), {"data.max_pixels": 4096, **(overrides or {})})
    return LanguagePolicy(config, will_shard=True), by_transformers(config)


def by_transformers(config):
    with patch.object(Architecture, "converts_to", return_value=False):
        return LanguagePolicy(config)


def assert_same(deferred, whole):
    for layer in deferred.layers:
        deferred.deferred.read(layer)
    found, expected = ({**dict(p.model.named_parameters()), **dict(p.model.named_buffers())} for p in (deferred, whole))
    torch.testing.assert_close(found, expected, atol=0, rtol=0)
    assert (deferred.fingerprint, list(deferred.trained)) == (whole.fingerprint, list(whole.trained))
    assert deferred.model.generation_config == whole.model.generation_config


def assert_deferred(policy):
    matrices = [w for name, w in policy.layers[0].named_parameters() if w.dim() > 1 and "lora_" not in name]
    assert matrices
    assert all(weight.untyped_storage().nbytes() <= 4 for weight in matrices)


def with_weights(model, folder, change):
    shutil.copytree(model, folder)
    save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.mark.parametrize("family", FAMILIES if LONG else ["qwen2_5_vl", "gemma4_moe"])
def test_it_has_the_weights_and_fingerprint_of_the_whole_model(tiny, family):
    deferred, whole = load_both(tiny(family), BFLOAT16 | {"data.max_pixels": None})
    assert_deferred(deferred)
    assert_same(deferred, whole)


@pytest.mark.parametrize("name", [*other_models.TEXT_MODELS, *other_models.OTHERS] if LONG else ["qwen3_moe"])
def test_so_has_a_model_without_a_family_of_its_own(tmp_path, name):
    deferred, whole = load_both(other_models.build(name, tmp_path), BFLOAT16 | {"data.max_pixels": None})
    assert_deferred(deferred)
    assert_same(deferred, whole)


def test_experts_are_joined_across_files_and_routers_stay_in_float32(tiny, tmp_path):
    shutil.copytree(tiny("glm4v_moe"), tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    model = hf.AutoModelForImageTextToText.from_pretrained(tiny("glm4v_moe"))
    model.save_pretrained(tmp_path / "model", max_shard_size="30KB")
    assert ".experts.1.up_proj" in (tmp_path / "model/model.safetensors.index.json").read_text()
    deferred, whole = load_both(tmp_path / "model", BFLOAT16)
    assert_same(deferred, whole)
    mlp, narrow = deferred.layers[-1].mlp, low_precision_weights(deferred.family, torch.bfloat16)
    assert (mlp.gate.weight.dtype, mlp.experts.down_proj.dtype) == (torch.float32, torch.bfloat16)
    assert (mlp.gate.weight in narrow, mlp.experts.down_proj in narrow) == (False, True)


def test_an_adapter_is_merged_at_each_reading_and_the_model_scores_meanwhile(tiny, tmp_path):
    settings = peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    peft.get_peft_model(hf.AutoModelForImageTextToText.from_pretrained(tiny()), settings).save_pretrained(tmp_path)
    deferred, whole = load_both(tiny(), BFLOAT16 | {"model.adapter": str(tmp_path), "model.language": "full"})
    steps = steps_of(make_groups(whole, [ask("Name a colour.")]))
    with torch.no_grad():
        assert torch.equal(deferred.log_probs(steps), whole.log_probs(steps))
    assert_deferred(deferred)
    assert_same(deferred, whole)


def test_an_adapter_that_replaces_a_layers_part_is_loaded_whole(tiny, tmp_path, caplog):
    settings = peft.LoraConfig(r=2, target_modules=["q_proj"], modules_to_save=["down_proj"], init_lora_weights=False)
    peft.get_peft_model(hf.AutoModelForImageTextToText.from_pretrained(tiny()), settings).save_pretrained(tmp_path)
    assert_same(*load_both(tiny(), {"model.adapter": str(tmp_path)}))
    assert "Each rank loads the whole model" in caplog.text


@pytest.mark.parametrize("scale", [1, 2])
def test_an_output_layer_that_was_saved_too_is_tied_only_if_it_is_equal(tiny, tmp_path, scale):
    def with_output_layer(weights):
        (embeddings,) = (weight for name, weight in weights.items() if name.endswith("embed_tokens.weight"))
        return weights | {"lm_head.weight": embeddings * scale}

    deferred, whole = load_both(with_weights(tiny("qwen2_5_vl"), tmp_path / "model", with_output_layer))
    assert (deferred.model.lm_head.weight is deferred.model.get_input_embeddings().weight) == (scale == 1)
    assert_same(deferred, whole)


@pytest.mark.parametrize("family", FAMILIES if LONG else ["smolvlm"])
def test_weights_that_change_their_dtype_are_read_one_at_a_time_and_are_the_same(tiny, family):
    config = configure(tiny(family), BFLOAT16)
    policy = LanguagePolicy(config)
    assert "lm_head.weight" in policy.deferred.stored or policy.model.all_tied_weights_keys
    assert_same(policy, by_transformers(config))


def test_a_missing_weight_is_refused(tiny, tmp_path):
    model = with_weights(tiny(), tmp_path / "model", lambda own: {k: v for k, v in own.items() if "1.mlp.up" not in k})
    with pytest.raises(InputError, match=r"lacks 1 weights, such as .*up_proj"):
        LanguagePolicy(configure(str(model)), will_shard=True)


def test_float16_leaves_the_fingerprint_as_it_is(tiny):
    found, expected = (LanguagePolicy(configure(tiny(), {"model.dtype": own})) for own in ("float16", "float32"))
    assert found.fingerprint == expected.fingerprint
