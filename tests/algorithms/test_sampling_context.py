"""What a user's `sampling` function is given."""

import numpy as np
import pytest

from mmrl.algorithms.sampling import SamplingContext
from mmrl.config.recipes import config_from
from mmrl.data.order import Mixture
from tests.support.rollouts import live


class Echo:
    def run(self, tasks, size, seed, progress, limit):
        return list(zip(size, limit, strict=True))


@pytest.fixture
def context():
    config, tasks = config_from({"rollout.prompts_per_step": 2, "rollout.group_size": 4}), [live(n) for n in range(3)]
    made = SamplingContext(config, tasks, [], {"tasks": Mixture([(1.0, tasks)], 0)}, Echo(), None, None, 1, 1)
    made.begin(1, 1)
    return made


def test_a_count_of_zero_draws_nothing(context):
    assert [len(context.draw(count)) for count in (0, 1, None)] == [0, 1, 2]


def test_counts_may_be_numpys(context):
    assert context.play(context.draw(), np.array([2, 3]), np.int64(5)) == [(2, 5), (3, 5)]
    assert context.play(context.draw()) == [(4, context.max_steps)] * 2
    assert context.play([]) == []
