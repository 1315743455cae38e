"""Runs the largest micro-batch that training can meet, so that a lack of memory shows before the first step."""

from dataclasses import replace

from mmrl.config.schema import Config, RolloutConfig
from mmrl.models.policy import Policy
from mmrl.types import Context, Step


def rehearse(policy: Policy, longest: Context, config: Config) -> None:
    policy.micro_batch.fit(lambda: _largest_pass(policy, longest, config.rollout))
    policy.clear_gradients()


def _largest_pass(policy: Policy, longest: Context, rollout: RolloutConfig) -> None:
    actions = [policy.arbitrary_action(longest, rollout.max_new_tokens, seed) for seed in range(rollout.group_size)]
    steps: list[Step] = []
    for _ in range(rollout.prompts_per_step):
        context = replace(longest)  # a new one, so that it is not shared
        for step in (Step(context, action) for action in actions):
            if not steps or policy.cost([*steps, step]) <= policy.micro_batch.size:
                steps.append(step)
    policy.micro_batch.spend(policy.cost(steps), divisible=len(steps) > 1)
    log_probs = policy.log_probs(steps)
    if log_probs.requires_grad:
        log_probs.mean().backward()
