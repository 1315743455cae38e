"""Runs the largest micro-batch that training can meet, so that a lack of memory shows before the first step."""

from dataclasses import replace

from mmrl.config.schema import Config
from mmrl.config.stages import all_settings
from mmrl.config.tasks import Limits
from mmrl.models.policy import Policy
from mmrl.training.backends.base import Backend
from mmrl.training.optimizer import Optimizer
from mmrl.types import Context, Step


class DryRun:
    """One forward and backward pass at the largest size, which changes no weight."""

    def __init__(self, policy: Policy, longest: Context, config: Config) -> None:
        """Call it before a backend shards the policy, since a sharded one cannot act."""
        self._policy, self._longest, self._config, rollout = policy, longest, config, config.rollout
        length = Limits.of(all_settings(config)).max_new_tokens
        self._actions = [policy.dummy_action(longest, length, n) for n in range(rollout.group_size)]

    def run(self, backend: Backend) -> None:
        optimizer = Optimizer(backend, self._config.train)
        backend.run_passes(lambda: self._largest_pass(backend))
        optimizer.step(0.0)

    def _largest_pass(self, backend: Backend) -> None:
        policy = self._policy
        steps: list[Step] = []
        for _ in range(self._config.rollout.prompts_per_step):
            context = replace(self._longest)  # a new one, so that it is not shared
            for step in (Step(context, action) for action in self._actions):
                if not steps or policy.cost([*steps, step]) <= policy.micro_batch.size:
                    steps.append(step)
        policy.micro_batch.spend(policy.cost(steps), divisible=len(steps) > 1)
        found = policy.score(steps)
        backend.backward(found.log_probs.mean(), found)
