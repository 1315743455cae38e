"""Measures the gap between a sampler's log-probs and the trainer's."""

import torch
from transformers import AutoConfig, AutoTokenizer

from mmrl.models.language_policy import LanguagePolicy
from mmrl.models.request import Request
from mmrl.types import Image, Observation, Step, Text, Video
from tests.support import other_models, tiny_models
from tests.support.policies import ask, configure, mixed_prompts
from tests.support.rows import picture
from tests.support.vllm_cpu import UNSIZED

TOLERANCE = 1e-3
VLLM = {"rollout.sampler": "vllm", "vllm.options": UNSIZED, "model.device": "cpu"}
SAMPLING = {"rollout.max_new_tokens": 6, "rollout.temperature": 0.7, "data.max_pixels": 150**2, "video.frames": 8}
ALL_FULL = {"model.language": "full", "model.connector": "full", "model.tower": "full"}


def checkpoint(name, folder):
    """A tiny one, with what vLLM takes for granted in a real Gemma."""
    if name not in tiny_models.SPECS:
        return str(other_models.build(name, folder))
    tiny_models.build(name, folder, vocab_size=384)
    if name == "gemma4":  # the token that stands for an image in each layer's inputs
        config = AutoConfig.from_pretrained(folder)
        config.text_config.pad_token_id = 0
        config.save_pretrained(folder)
    if name == "gemma3":  # tokens for runs of newlines
        tokenizer = AutoTokenizer.from_pretrained(folder)
        tokenizer.add_tokens(["\n" * count for count in range(1, 5)])
        tokenizer.save_pretrained(folder)
    return str(folder)


def policy_of(model, overrides):
    config = configure(model, VLLM | SAMPLING | overrides)
    return LanguagePolicy(config), config


def contexts_of(policy):
    """No, one and three images, the same frames at two sets of uneven times, and an episode's third step."""
    if not policy.family.sees_images:
        return [policy.renderer.start(ask("Name a colour, any colour at all. " * count)) for count in (1, 3)]
    frames = tuple(Image(picture("blue", (60, 40), seed)) for seed in range(8))
    clips = [Video(frames, times=(0, 0.2, early, early + 0.2, 6, 7, 9, 9.5)) for early in (1, 4)]
    asked = [*mixed_prompts(), *(Observation((clip, Text("What happens in it, and when?" * 2))) for clip in clips)]
    contexts = [policy.renderer.start(observation) for observation in asked]
    episode = contexts[0]
    for turn, role in enumerate(["tool", "user"]):
        result = Observation((Image(picture("blue", (50, 90), turn)), Text("And now?")), role)
        episode = policy.renderer.extend(episode, policy.dummy_action(episode, 5, turn), result)
    return [*contexts, episode]


def roll_out(sampler, contexts, count=2):
    requests = [Request(context, 10 * place + n) for place, context in enumerate(contexts) for n in range(count)]
    return [Step(own.context, action) for own, action in zip(requests, sampler.sample(requests), strict=True)]


@torch.no_grad()
def gap(policy, steps):
    """The largest, over all tokens."""
    sampled = torch.tensor([log_prob for step in steps for log_prob in step.action.log_probs])
    return (policy.log_probs(steps) - sampled).abs().max().item()


def update(policy, only="", scale=0.05):
    """A large change to the trained weights that have `only` in their names."""
    random = torch.Generator().manual_seed(policy.revision)
    changed = {
        name: weight + (only in name) * scale * torch.randn(weight.shape, generator=random)
        for name, weight in policy.gathered().items()
    }
    policy.load_weights(changed)
    policy.version += 1


def report(label, before, after, missed):
    print(f"\nGap, {label}: {before:.1e} before an update, {after:.1e} after it, {missed:.1e} without a sync")


def follows_an_update(policy, sampler, label, only="", scale=0.05):
    """Before and after. Had the engine missed the update, it would be outside the tolerance a hundredfold."""
    contexts = contexts_of(policy)
    sampler.refresh()
    earlier = roll_out(sampler, contexts)
    before = gap(policy, earlier)
    sampler.sleep()
    update(policy, only, scale)
    missed = gap(policy, earlier)
    sampler.refresh()
    later = roll_out(sampler, contexts)
    after = gap(policy, later)
    report(label, before, after, missed)
    assert max(before, after) < TOLERANCE < missed / 100
    assert {step.action.version for step in later} == {policy.version}
