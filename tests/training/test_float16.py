"""Training in float16, as on a card without bfloat16: the loss scale, overflows, and forward passes that fail."""

import pytest
import torch

import mmrl
from mmrl.errors import RunError
from mmrl.models.language_policy import LanguagePolicy
from mmrl.training import loss_scaling
from mmrl.training.learner import Learner
from mmrl.training.loss_scaling import LossScale
from tests.support.policies import ask, configure, learn, make_groups, make_policy, relative_error
from tests.support.rows import colour_rows
from tests.support.runs import metrics, outcome

FLOAT16 = {"model.dtype": "float16"}


def update(policy, scale=None, faint=1.0, overrides=None):
    """One real update, with advantages times `faint`: the gradient that reaches Adam, statistics and the learner."""
    overrides = {"algorithm": "dr_grpo"} | (overrides or {})
    learner, seen = Learner(policy, configure("unused", overrides), steps=10), []
    groups = make_groups(policy, [ask("Why?")])
    learner.loss_scale = LossScale(scale) if scale else learner.loss_scale
    for episode in (episode for group in groups for episode in group.episodes):
        episode.reward *= faint
    weights = policy.trained.values()
    learner.backend.optimizer.register_step_post_hook(lambda *_: seen.extend(w.grad.flatten() for w in weights))
    stats = learn(policy, groups, overrides, learner)
    return torch.cat(seen) if seen else None, stats, learner


@pytest.mark.parametrize("max_norm", [None, pytest.param(1e-6, marks=pytest.mark.slow)])
def test_a_faint_gradient_needs_the_scale_and_reaches_adam_without_it(tiny, max_norm):
    clipping = {"train.max_grad_norm": max_norm}
    expected, exact, _ = update(make_policy(tiny()), faint=1e-3, overrides=clipping)
    found, stats, _ = update(make_policy(tiny(), FLOAT16), faint=1e-3, overrides=clipping)
    unscaled, *_ = update(make_policy(tiny(), FLOAT16), scale=1, faint=1e-3, overrides=clipping)
    assert relative_error(found, expected) < 0.02 < 0.1 < relative_error(unscaled, expected)
    assert (stats.grad_norms, stats.overflows) == (pytest.approx(exact.grad_norms, rel=0.01), 0)


def test_an_update_that_overflows_is_repeated_at_a_lower_scale(tiny):
    found, stats, learner = update(make_policy(tiny(), FLOAT16), scale=2.0**32)
    assert stats.loss_scale == learner.loss_scale.value == 2.0**32 / 4**stats.overflows < 2.0**32
    expected, once, _ = update(make_policy(tiny(), FLOAT16), scale=stats.loss_scale)
    assert torch.equal(found, expected)
    assert (stats.skipped_updates, stats.trained_tokens, stats.losses) == (0, once.trained_tokens, once.losses)


def test_an_update_that_no_scale_mends_is_skipped_and_leaves_the_scale(tiny):
    policy = make_policy(tiny(), FLOAT16)
    next(iter(policy.trained.values())).register_hook(lambda gradient: gradient * torch.nan)
    applied, stats, _ = update(policy, scale=16)
    assert (applied, stats.skipped_updates, stats.overflows, stats.loss_scale) == (None, 1, 2, 16)


def test_the_scale_resumes_with_the_run_which_exports(settings, monkeypatch, tmp_path):
    monkeypatch.setattr(loss_scaling, "_GROWTH_INTERVAL", 2)
    settings |= FLOAT16 | {"train.steps": 3}
    unbroken = mmrl.train("image_qa", settings | {"run.dir": tmp_path / "unbroken"}).dir
    assert len({step["loss_scale"] for step in metrics(unbroken)}) > 1
    mmrl.train("image_qa", settings | {"train.steps": 1})
    resumed = mmrl.train("image_qa", settings | {"model.dtype": "auto"}).dir  # which keeps what the run had named
    assert outcome(resumed) == outcome(unbroken)
    assert mmrl.export(resumed, tmp_path / "out")  # in float32, from the same weights


@pytest.mark.parametrize("algorithm", ["grpo", pytest.param("sft", marks=pytest.mark.slow)])
def test_activations_beyond_float16_are_named_and_the_remedy_works(settings, monkeypatch, algorithm):
    """As in Gemma, a layer adds more to the stream than float16 holds, and the norms bring it back."""
    build = LanguagePolicy.__init__

    def with_large_activations(policy, *arguments, **options):
        build(policy, *arguments, **options)
        policy.layers[0].mlp.down_proj.base_layer.weight.data.normal_(0, 1).sign_().mul_(60_000)
        policy.layers[0].post_attention_layernorm.weight.data.mul_(30)

    monkeypatch.setattr(LanguagePolicy, "__init__", with_large_activations)
    settings |= {"algorithm": algorithm, "data.demonstrations": "labels", "train.steps": 1}
    with pytest.raises(RunError, match=r"not finite in float16.*model\.dtype=float32"):
        mmrl.train("image_qa", settings | FLOAT16)
    assert metrics(mmrl.train("image_qa", settings).dir)[0]["skipped_updates"] == 0


@pytest.mark.slow
def test_a_tiny_model_learns_in_float16(settings, tmp_path):
    settings |= FLOAT16 | {"data.train": str(colour_rows(tmp_path / "data", 100)), "rewards": ["match"]}
    settings |= {"rollout": {"prompts_per_step": 8, "group_size": 64, "max_new_tokens": 1, "batch_size": 512}}
    settings |= {"train.steps": 28, "train.learning_rate": 2e-3, "algorithm": "grpo", "algorithm.entropy": 0.05}
    run = mmrl.train("image_qa", settings | {"model.connector": "full", "eval.limit": 20})
    history = metrics(run.dir)
    assert history[0]["reward"] < 0.1 < 0.8 < history[-1]["reward"]
    assert (run.summary["eval_after"]["score"], sum(step["skipped_updates"] for step in history)) == (1, 0)
