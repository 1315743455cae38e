"""Builds the sampler that a recipe names."""

from contextlib import ExitStack

from mmrl.config.schema import Config
from mmrl.models.device import choose_device, choose_dtype
from mmrl.models.language_policy import LanguagePolicy
from mmrl.models.loading import load_on_meta
from mmrl.models.memory import NO_LIMITS, BatchLimits
from mmrl.models.policy import Policy
from mmrl.ranks import Ranks
from mmrl.rollout.sampler import LocalSampler, ReplicaSampler, Sampler
from mmrl.rollout.vllm.client import Client
from mmrl.rollout.vllm.launch import check_engine, check_family, start_engine
from mmrl.rollout.vllm.memory import Placement
from mmrl.rollout.vllm.messages import Endpoint
from mmrl.rollout.vllm.sampler import VllmSampler


def check_sampler(config: Config, ranks: Ranks) -> None:
    """Refuses, before any weights are read, a model or a GPU that it could not sample with. For all ranks together."""
    if config.rollout.sampler != "vllm":
        return
    check_family(config, family := load_on_meta(config))
    if config.vllm.url is None:
        device = choose_device(config.model.device)
        dtype = choose_dtype(config.model.dtype, device, config.model.name)
        check_engine(config, family, Placement(device, dtype, ranks))


def open_sampler(
    policy: Policy, config: Config, ranks: Ranks, will_shard: bool = False, limits: BatchLimits = NO_LIMITS
) -> Sampler:
    """Builds the recipe's sampler. Call it before the policy is sharded."""
    if config.rollout.sampler == "vllm":
        return _open_vllm(policy, config, ranks, will_shard, limits.trainer_bytes)
    if will_shard or config.rollout.staleness:
        return ReplicaSampler(policy, will_shard, limits, ranks.count)
    return LocalSampler(policy, limits=limits)


def _open_vllm(policy: Policy, config: Config, ranks: Ranks, will_shard: bool, trainer_bytes: int) -> Sampler:
    assert isinstance(policy, LanguagePolicy)
    check_family(config, policy.family)  # again, as loading it may have shown more
    engine: Endpoint
    if config.vllm.url:
        engine = Client(config.vllm.url, config.vllm.timeout, config.run.link_timeout)
    else:
        placement = Placement(policy.device, policy.dtype, ranks, trainer_bytes=trainer_bytes)
        engine = start_engine(config, policy.family, placement)
    with ExitStack() as on_failure:
        on_failure.callback(engine.close)
        sampler = VllmSampler(policy, config, engine, ranks, will_shard)
        on_failure.pop_all()
    return sampler
