"""The policy that a recipe describes."""

from mmrl.config.schema import Config
from mmrl.models.language_policy import LanguagePolicy
from mmrl.models.policy import Policy
from mmrl.robots.policy.policy import RobotPolicy


def build_policy(config: Config, will_shard: bool = False) -> Policy:
    """A robot's policy has no layers that run once a pass, and so none that a backend shards apart."""
    return RobotPolicy(config) if config.robot.head else LanguagePolicy(config, will_shard)
