"""Policies, and batches to put through them."""

import torch

from mmrl.algorithms.algorithm import Algorithm
from mmrl.config.recipes import config_from
from mmrl.models.language_policy import LanguagePolicy
from mmrl.models.request import Request
from mmrl.rollout.sampler import LocalSampler
from mmrl.training.learner import Learner
from mmrl.types import Action, Episode, Group, Image, Observation, Step, Task, Text
from tests.support import DEVICE
from tests.support.rows import picture

REAL_MODEL = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"


def configure(model, overrides=None):
    return config_from({"model.name": model, "model.dtype": "float32", "model.device": DEVICE, **(overrides or {})})


def make_policy(model, overrides=None, shared=True, trained=True):
    """A fresh LoRA layer changes nothing and hides half of its gradient, so by default they are perturbed."""
    policy = LanguagePolicy(configure(model, overrides))
    policy.share_context(shared)
    if trained:
        perturb(policy)
    return policy


@torch.no_grad()
def perturb(policy, scale=0.02):
    random = torch.Generator().manual_seed(0)
    for name, weight in policy.trained.items():
        if "lora_B" in name:
            weight.add_(torch.randn(weight.shape, generator=random, device="cpu").to(weight.device) * scale)


def ask(text, *images):
    return Observation((*map(Image, images), Text(text)))


def mixed_prompts():
    """Rows of one, no and three images, none of them square."""
    return [
        ask("What colour is this?", picture("red", (170, 60))),
        ask("Name a colour, any colour at all."),
        ask("And these?", picture("blue", (60, 115)), picture("red", (230, 140), 1), picture("blue", (40, 30), 2)),
    ]


def make_groups(policy, prompts=None, lengths=(1, 7, 3, 12)):
    """Groups of answers of unequal length and unequal reward."""
    groups = []
    for number, prompt in enumerate(prompts or mixed_prompts()):
        task, context = Task(str(number), prompt), policy.renderer.start(prompt)
        episodes = []
        for member, length in enumerate(lengths):
            tokens = policy.dummy_action(context, length + number, seed=10 * number + member).tokens
            action = Action(tokens, log_probs=(0.0,) * len(tokens), version=10**6)
            episodes.append(Episode(task, [Step(context, action)], reward=float((member + number) % 3)))
        groups.append(Group(task, episodes))
    return groups


def steps_of(groups):
    return [step for group in groups for episode in group.episodes for step in episode.steps]


def sample(policy, prompt, count=4, seed=0):
    context = policy.renderer.start(prompt)
    actions = LocalSampler(policy).sample([Request(context, seed + member) for member in range(count)])
    return [Step(context, action) for action in actions]


def learn(policy, groups, overrides=None, learner=None):
    """One real update. Returns its statistics."""
    config = configure("unused", overrides)
    learner = learner or Learner(policy, config, steps=10)
    return learner.update(Algorithm(config).prepare(groups))


def gradient(policy, groups, overrides=None, learner=None):
    """The gradient of an update, which is not applied, and the update's statistics."""
    learner = learner or Learner(policy, configure("unused", overrides), steps=10)
    policy.micro_batch.size = configure("unused", overrides).train.pass_tokens
    taken = []

    def take(*_):
        weights = policy.trained.values()
        taken.append(torch.cat([(torch.zeros_like(w) if w.grad is None else w.grad).flatten() for w in weights]))
        for weight in weights:
            weight.grad = None
        return 1.0

    learner.optimizer.step = take
    stats = learn(policy, groups, overrides, learner)
    policy.version -= 1
    return taken[0], stats


def relative_error(found, expected):
    assert expected.abs().max() > 0
    return ((found - expected).abs().max() / expected.abs().max()).item()
