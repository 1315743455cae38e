"""The sampler that a recipe describes."""

from pathlib import Path

from mmrl.config.schema import Config
from mmrl.models.policy import Policy
from mmrl.rollout.sampler import LocalSampler, ReplicaSampler, Sampler


def open_sampler(policy: Policy, config: Config, scratch: Path, will_shard: bool = False) -> Sampler:
    """Called while the policy is still whole. `scratch` is a folder that all ranks see, and may not exist yet."""
    if will_shard or config.rollout.staleness:
        return ReplicaSampler(policy, will_shard)
    return LocalSampler(policy)
