"""The tower's faster layers against transformers' own, and images in batches against images alone."""

import pytest
import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention

from mmrl.models import fast_tower
from mmrl.models import policy as policies
from tests.support import DEVICE
from tests.support.policies import ask, make_policy, relative_error
from tests.support.rows import picture
from tests.support.tiny_models import FAMILIES

on_a_cpu = pytest.mark.skipif(DEVICE != "cpu", reason="it is about the CPU's kernels")
SIZES = [(60, 60), (60, 60), (60, 60), (115, 60), (60, 90)]


def images_of(policy, sizes):
    pictures = [picture("red", size, seed) for seed, size in enumerate(sizes)]
    return policy.renderer.start(ask("?", *pictures)).media


def encoded(policy, images, together):
    """The images' features, joined, and the number of the tower's passes."""
    passes, vision = [], policy.vision
    vision.clear_cache()
    with policy.autocast(), policy.family.tower.register_forward_hook(lambda *_: passes.append(1)):
        found = vision.features_of(images) if together else {own.key: vision.features(own) for own in images}
    return torch.cat([found[own.key] for own in images], dim=1), len(passes)


@pytest.mark.parametrize("scores_at_once", [10**6, 2 * 23**2, 5 * 23])  # all heads, two, and a part of one
def test_attention_in_blocks_is_attention(monkeypatch, scores_at_once):
    monkeypatch.setattr(fast_tower, "_SCORES_AT_ONCE", scores_at_once)
    query, key, value = torch.randn(3, 3, 23, 5, 8, generator=torch.Generator().manual_seed(0)).transpose(2, 3)
    for mask in (None, (torch.arange(23) < 20).expand(3, 1, 23, 23)):
        found, _ = fast_tower.blocked_attention(nn.Module(), query, key, value, mask, scaling=0.3)
        expected = scaled_dot_product_attention(query, key, value, mask, scale=0.3)
        assert relative_error(found, expected.transpose(1, 2)) < 1e-5


@pytest.mark.parametrize("family", FAMILIES)
def test_the_faster_layers_are_as_near_to_float32_as_transformers_own(tiny, family, monkeypatch):
    def features(dtype):
        policy = make_policy(tiny(family), {"model.dtype": dtype})
        return encoded(policy, images_of(policy, SIZES[-2:]), together=False)[0].float()

    fast, fast_narrow = features("float32"), features("bfloat16")
    monkeypatch.setattr(policies, "speed_up_tower", lambda *_: None)
    own, own_narrow = features("float32"), features("bfloat16")
    assert relative_error(fast, own) < 1e-5
    assert (fast_narrow - own).norm() < 1.5 * (own_narrow - own).norm()


@pytest.mark.parametrize("family", FAMILIES)
def test_a_trained_tower_takes_images_together_and_each_gets_its_own_features(tiny, family):
    policy = make_policy(tiny(family), {"model.tower": "lora"})
    policy.vision._passes._most_values = 10**9
    images = images_of(policy, SIZES)
    (together, passes), (alone, _) = (encoded(policy, images, together) for together in (True, False))
    assert passes == 1
    assert relative_error(together, alone) < 1e-5


@on_a_cpu
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("connector", ["frozen", "full"])
def test_on_a_cpu_a_frozen_towers_batch_changes_no_bit(tiny, dtype, connector):
    policy = make_policy(tiny(), {"model.dtype": dtype, "model.connector": connector, "data.max_pixels": 4096})
    images = images_of(policy, SIZES)
    alone, _ = encoded(policy, images, together=False)
    for _ in ("the batch is compared", "and then used"):
        together, passes = encoded(policy, images, together=True)
        assert torch.equal(together, alone)
    assert passes == (2 if any(policy.vision._passes._is_exact.values()) else 5)  # four, and one


@on_a_cpu
def test_a_batch_that_rounds_otherwise_is_not_used(tiny):
    policy = make_policy(tiny(), {"data.max_pixels": 4096})
    images = images_of(policy, SIZES[:4])
    alone, _ = encoded(policy, images, together=False)
    policy.family.tower.post_layernorm.register_forward_hook(lambda _, __, out: out * (1 + 1e-6 * (len(out) > 1)))
    for _ in range(2):
        together, passes = encoded(policy, images, together=True)
        assert torch.equal(together, alone)
    assert passes == 4
