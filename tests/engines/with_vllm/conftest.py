"""Engines in the test's own process."""

from contextlib import closing
from functools import cache

import pytest

from mmrl.ranks import Ranks
from mmrl.rollout.samplers import check_sampler
from mmrl.rollout.vllm.launch import start_engine
from mmrl.rollout.vllm.memory import Placement
from mmrl.rollout.vllm.sampler import VllmSampler
from tests.engines.with_vllm.comparing import checkpoint, policy_of


class Engines:
    """A process holds one at a time. Starting one takes seconds, so policies of a family take turns on it."""

    def __init__(self, folders):
        self.model = cache(lambda family: checkpoint(family, folders.mktemp(family)))
        self.family = self.engine = None

    def sampler(self, family, overrides):
        overrides = ({"data.max_pixels": 4096} if family.startswith("gemma4") else {}) | overrides
        if family != self.family:
            self.close()
            policy, config = policy_of(self.model(family), {})
            check_sampler(config, Ranks())
            placement = Placement(policy.device, policy.dtype, Ranks())
            self.family, self.engine = family, start_engine(config, policy.family, placement)
        policy, config = policy_of(self.model(family), overrides)
        return policy, VllmSampler(policy, config, self.engine, Ranks())

    def close(self):
        if self.engine:
            self.engine.close()
        self.family = self.engine = None


@pytest.fixture(scope="module")
def engines(tmp_path_factory):
    with closing(Engines(tmp_path_factory)) as engines:
        yield engines
