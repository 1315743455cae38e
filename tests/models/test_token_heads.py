"""Actions as the language model's own tokens."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from mmrl.config.stages import refuse_idle_settings
from mmrl.errors import InputError
from mmrl.robots.embodiment import Embodiment, Scale
from mmrl.robots.policy.policy import RobotPolicy
from mmrl.robots.policy.tokens import action_tokens, level_of
from mmrl.types import Action, Image, Observation, Step, Text
from tests.support.policies import configure, perturb
from tests.support.robots import TOKEN_HEADS
from tests.support.rows import picture

UNIT = Scale.between([-1, -1], [1, 1])
ARM = Embodiment(cameras=["a"], state_size=2, state=UNIT, actions=UNIT, low=[-1, -1], high=[1, 1])


def token_policy(model, head, settings=None, shared=True):
    policy = RobotPolicy(configure(model, {"robot.head": head, "robot.chunk": 3, **(settings or {})}), ARM)
    policy.share_context(shared)
    perturb(policy, 0.1)
    return policy


def contexts_of(policy):
    shown = [("red", "Lift it.", [0.3, -0.6]), ("blue", "Put the bowl down, slowly.", [-0.21, 3.0])]
    return [
        policy.renderer.observe(Observation((Image(picture(colour, (64, 64))), Text(text))), state)
        for colour, text, state in shown
    ]


def sampled(policy):
    contexts = [context for context in contexts_of(policy) for _ in range(2)]
    actions = policy.act(contexts, range(4))
    return [
        Step(*pair, move_rewards=(0.0,) * (1 + n % 3)) for n, pair in enumerate(zip(contexts, actions, strict=True))
    ]


def gap(policy, steps):
    return (policy.log_probs(steps).cpu() - torch.tensor([p for step in steps for p in step.log_probs])).abs().max()


def tokens_read(policy, action):
    """The tokens that go through the language model's last norm in each pass."""
    counts = []
    with policy.family.language.norm.register_forward_hook(lambda _, __, out: counts.append(out.shape[:-1].numel())):
        action()
    return counts


@pytest.mark.parametrize("head", TOKEN_HEADS)
@pytest.mark.parametrize(
    ("family", "shared"),
    [("smolvlm", True), ("smolvlm", False), ("qwen3_vl", True), ("qwen3_5", True), ("gemma3", True)],
)
def test_the_sampling_log_prob_is_the_training_log_prob(tiny, family, shared, head):
    policy = token_policy(tiny(family), head, {"rollout.temperature": 0.2}, shared)
    steps = sampled(policy)
    assert max(gap(policy, steps[::-1]), gap(policy, steps[1:2])) < 1e-4
    assert gap(policy, [replace(step, context=steps[-1].context) for step in steps]) > 1e-2
    assert np.array_equal(policy.act([steps[3].context], [3])[0].chunk, steps[3].action.chunk)


@pytest.mark.parametrize("head", TOKEN_HEADS)
def test_the_logits_are_the_models_own_with_all_other_tokens_masked(tiny, head):
    policy = token_policy(tiny(), head, {"rollout.temperature": 1.6}, shared=False)
    context, tokenizer = contexts_of(policy)[1], policy.family.processor.tokenizer
    ids = torch.tensor(action_tokens(tokenizer))
    assert not set(ids.tolist()) & {*tokenizer.all_special_ids, policy.family.image_token_id}
    assert context.tokens[-2:] == (ids[100], ids[255])  # the state, which is clipped
    (action,) = policy.act([context], [0])
    chosen = ids[action.trace["levels"].ravel().astype(int)]
    tokens = torch.tensor([[*context.tokens, *(chosen if head == "tokens" else ids[:6])]], device=policy.device)
    pixels = policy.vision.pixels(context.media[0])["pixel_values"].to(policy.device)
    logits = policy.model(input_ids=tokens, pixel_values=pixels).logits[0, -7:-1].detach().cpu()
    masked = torch.full_like(logits, -torch.inf).index_copy(1, ids, logits[:, ids])
    assert action.log_probs == pytest.approx((masked / 1.6).log_softmax(-1)[range(6), chosen].tolist(), abs=1e-5)


@pytest.mark.parametrize("head", TOKEN_HEADS)
def test_samples_follow_the_distribution_that_is_scored(tiny, head):
    policy = token_policy(tiny(), head, {"rollout.temperature": 0.1, "robot.chunk": 1})
    context = contexts_of(policy)[0]
    steps = [Step(context, action) for action in policy.act([context] * 600, range(600))]
    with torch.no_grad():
        scores = policy.score(steps, entropies=True)
    assert scores.entropies.mean() < 5  # far from uniform, or any sampler would pass
    assert -scores.log_probs.mean().item() == pytest.approx(scores.entropies.mean().item(), abs=0.15)


def test_levels_are_those_of_numpys_digitize():
    values = np.r_[np.random.default_rng(0).uniform(-1.2, 1.2, 500), -1, 0, 1].astype(np.float32)
    assert (
        level_of(torch.tensor(values)).tolist()
        == (np.digitize(values.clip(-1, 1), np.linspace(-1, 1, 256)) - 1).tolist()
    )


@pytest.mark.parametrize("head", TOKEN_HEADS)
def test_cloning_is_the_cross_entropy_of_the_chunks_tokens(tiny, head):
    policy = token_policy(tiny(), head)
    step = sampled(policy)[2]
    assert step.action.trace["levels"].max() < 255  # the one level that its chunk does not tell
    cloned = policy.log_probs([Step(step.context, Action(chunk=step.action.chunk[:2]))])
    assert cloned.tolist() == pytest.approx(step.action.log_probs[:4], abs=1e-5)


@pytest.mark.parametrize(("head", "steps"), [("tokens", [2] * 5), ("parallel_tokens", [])])
def test_the_prompt_is_read_once(tiny, head, steps):
    policy = token_policy(tiny(), head)
    policy.path._fused_in = None  # so that each step of decoding goes through the model's own modules
    context, taken = contexts_of(policy)[0], []
    counts = tokens_read(policy, lambda: taken.extend(policy.act([context] * 2, [0, 1])))
    assert counts == [len(context.tokens) + (0 if steps else 5), *steps]
    counts = tokens_read(policy, lambda: policy.log_probs([Step(context, action) for action in taken]))
    assert counts == [len(context.tokens) + (10 if steps else 5)]


@pytest.mark.parametrize("head", TOKEN_HEADS)
def test_a_critic_and_a_residual_read_the_prompts_last_state(tiny, head):
    policy = token_policy(tiny(), head, {"algorithm": "ppo", "robot.residual": 0.1})
    steps = sampled(policy)
    assert gap(policy, steps) < 1e-4
    (states,) = policy.path.context_states([steps[0].context])
    assert torch.allclose(policy._reader.read([steps[0].context]).features[0], states[-1], atol=1e-5)
    policy.critic[-1].weight.data.fill_(1)
    policy.score(steps).values.sum().backward()
    assert policy.critic[0].from_features.grad.any()
    assert all(weight.grad is None for weight in policy.model.parameters())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model.language": "frozen"}, "no weights of its own"),
        ({"robot.noise": 0.2}, "noise does nothing"),
        ({"robot.reads": ["tower", "language"]}, "reads does nothing"),
    ],
)
def test_settings_that_would_do_nothing_are_refused(settings, message):
    with pytest.raises(InputError, match=message):
        refuse_idle_settings(configure("unused", {"robot.head": "tokens", **settings}))
