import pytest
import torch

import mmrl
from mmrl.config.recipes import config_from
from mmrl.errors import InputError, RunError
from mmrl.models.lora import modules_by_part
from mmrl.ranks import Ranks
from mmrl.training.backends.base import Backend
from mmrl.training.learner import Learner
from mmrl.training.optimizer import Optimizer, rate_factor
from mmrl.types import Ending
from tests.support.policies import (
    ask,
    configure,
    gradient,
    learn,
    make_groups,
    make_policy,
    relative_error,
    steps_of,
)
from tests.support.runs import metrics


def count_passes(policy):
    passes = []
    policy.family.language.register_forward_hook(lambda *_: passes.append(1))
    return passes


@pytest.mark.parametrize("aggregation", ["token_mean", "response_mean"])
@pytest.mark.parametrize("shared", [True, False])
def test_the_gradient_is_the_same_for_every_split(tiny, aggregation, shared):
    policy = make_policy(tiny(), shared=shared)
    groups = make_groups(policy, [ask("Hi")], lengths=(1, 40, 3, 25))
    steps, passes = steps_of(groups), count_passes(policy)
    found = {}
    for budget in (10_000, policy.path.cost(steps[:2]), 1):
        passes.clear()
        result = gradient(policy, groups, {"algorithm.aggregation": aggregation, "train.micro_batch_tokens": budget})
        found[len(passes)] = result[0]
    assert sorted(found) == [1, 2, 4]
    assert max(relative_error(found[count], found[1]) for count in (2, 4)) < 1e-5


def test_rollouts_are_compared_within_their_group_only(tiny):
    policy = make_policy(tiny())
    groups = make_groups(policy, [ask("One"), ask("Two")], lengths=(2, 3))
    for group, reward in zip(groups, (0.0, 10.0), strict=True):
        for episode in group.episodes:
            episode.reward = reward
    passes = count_passes(policy)
    assert not gradient(policy, groups)[0].any()
    assert not passes


def test_a_skipped_group_still_counts_in_the_denominator(tiny):
    policy = make_policy(tiny())
    useful, flat = make_groups(policy, [ask("One"), ask("Two")])
    for episode in flat.episodes:
        episode.reward = 1.0
    assert relative_error(2 * gradient(policy, [useful, flat])[0], gradient(policy, [useful])[0]) < 1e-5


def test_a_lost_episode_is_as_if_never_run(tiny):
    policy = make_policy(tiny())
    (group,) = make_groups(policy, [ask("One")])
    group.episodes[3].ending = Ending.LOST
    with_lost = gradient(policy, [group])[0]
    del group.episodes[3]
    assert torch.equal(with_lost, gradient(policy, [group])[0])


def test_old_log_probs_cost_a_pass_only_with_several_updates(tiny):
    policy = make_policy(tiny())
    groups, passes = make_groups(policy), count_passes(policy)
    assert len(learn(policy, groups).grad_norms) == len(passes) == 1
    stats = learn(policy, groups, {"train.minibatches": 3, "train.update_epochs": 2})
    assert (len(stats.grad_norms), len(passes)) == (6, 1 + 1 + 6)


def test_small_updates_to_a_bfloat16_model_add_up(tiny):
    overrides = {"model.dtype": "bfloat16", "model.language": "full", "train.learning_rate": 1e-6}
    policy = make_policy(tiny(), overrides)
    weight = policy.family.language.norm.weight
    weight.data.fill_(1.0)
    optimizer = Optimizer(backend := Backend(policy, Ranks()), configure(tiny(), overrides).train)
    for _ in range(100):
        weight.grad = torch.ones_like(weight)
        optimizer.step(1.0)
    assert weight[0].item() == pytest.approx(1 - 1e-4, abs=5e-6)
    assert {tensor.dtype for tensor in [*policy.trained.values(), *dict(backend.state()).values()]} == {torch.float32}
    assert {parameter.dtype for parameter in policy.family.tower.parameters()} == {torch.bfloat16}


def test_a_gradient_that_is_not_finite_is_never_applied(tiny):
    policy = make_policy(tiny())
    before = policy.snapshot()
    next(iter(policy.trained.values())).register_hook(lambda grad: grad * torch.inf)
    assert learn(policy, make_groups(policy)).skipped_updates == 1
    assert all(torch.equal(before[name], weight) for name, weight in policy.trained.items())


@pytest.mark.parametrize("family", ["smolvlm", "qwen3_vl"])
@pytest.mark.parametrize("part", ["language", "connector", "tower"])
@pytest.mark.parametrize("tuning", ["lora", "full"])
def test_only_the_chosen_part_is_trained(tiny, family, part, tuning):
    policy = make_policy(tiny(family), {"model.language": "frozen", f"model.{part}": tuning})
    before = {name: weight.clone() for name, weight in policy.model.named_parameters()}
    learn(policy, make_groups(policy))
    parts = {name: part for part, name, _ in modules_by_part(policy.family)}
    moved = [name for name, weight in policy.model.named_parameters() if not torch.equal(weight, before[name])]
    assert {parts[name.rpartition(".")[0]] for name in moved} == {part}
    assert all(("lora_" in name) == (tuning == "lora") for name in moved)


@pytest.fixture
def adapter(tiny, tmp_path):
    policy = make_policy(tiny("qwen2_5_vl"))
    policy._lora.save_pretrained(tmp_path / "adapter")
    return policy, str(tmp_path / "adapter")


def test_training_starts_from_an_adapter_which_is_also_the_reference(tiny, settings, adapter):
    original, folder = adapter
    start = {"model.name": tiny("qwen2_5_vl"), "model.adapter": folder}
    policy = make_policy(tiny("qwen2_5_vl"), start, trained=False)
    steps = steps_of(make_groups(policy))
    torch.testing.assert_close(policy.log_probs(steps), original.log_probs(steps), atol=1e-4, rtol=0)
    first, second = metrics(mmrl.train("image_qa", settings | start | {"algorithm.kl": 0.1}).dir)
    assert first["kl"] == 0
    assert second["kl"] > 1e-4


def test_another_models_adapter_is_refused(tiny, adapter):
    with pytest.raises(InputError, match=r"model\.adapter"):
        make_policy(tiny("smolvlm"), {"model.adapter": adapter[1]})


def test_the_kl_term_pulls_towards_the_start(tiny):
    overrides = {"algorithm.kl": 1.0, "train.learning_rate": 1e-3}
    policy = make_policy(tiny(), trained=False)
    learner, groups = Learner(policy, configure(tiny(), overrides), 10), make_groups(policy)
    learn(policy, groups, {"train.learning_rate": 1e-2})
    for episode in (episode for group in groups for episode in group.episodes):
        episode.reward = 0.0
    divergences = [learn(policy, groups, overrides, learner).losses["kl"] for _ in range(6)]
    assert divergences[-1] < divergences[0] / 2


def test_a_missing_weight_is_an_error(tiny):
    policy = make_policy(tiny())
    with pytest.raises(RunError, match="1 saved weights do not match"):
        policy.load_weights(dict(list(policy.snapshot().items())[1:]))


def test_gradient_clipping_and_weight_decay(tiny):
    policy = make_policy(tiny())
    config = configure(tiny(), {"train.max_grad_norm": 0.5, "train.weight_decay": 0.5, "train.learning_rate": 0.1})
    optimizer, before = Optimizer(backend := Backend(policy, Ranks()), config.train), policy.snapshot()
    (name, weight), (other_name, other) = list(policy.trained.items())[:2]
    weight.grad = torch.zeros_like(weight)
    weight.grad[0, 0] = 4.0
    assert optimizer.step(1.0) == 4.0
    assert dict(backend.state())[f"{name}/exp_avg"][0, 0].item() == pytest.approx(0.1 * 0.5)
    torch.testing.assert_close(other.data, 0.95 * before[other_name])


@pytest.mark.parametrize(
    ("schedule", "factors"),
    [
        ("constant", [0.5, 1, 1, 1, 1, 1]),
        ("linear", [0.5, 1, 1, 0.75, 0.5, 0.25]),
        ("cosine", [0.5, 1, 1, 0.8536, 0.5, 0.1464]),
    ],
)
def test_schedules(schedule, factors):
    config = config_from({"train.schedule": schedule, "train.warmup_steps": 2}).train
    assert [rate_factor(config, step, 6) for step in range(1, 7)] == pytest.approx(factors, abs=1e-4)
