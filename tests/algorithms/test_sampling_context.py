"""What a user's `sampling` function is given."""

import pytest

import mmrl
from mmrl.algorithms.sampling import SamplingContext
from mmrl.config.recipes import config_from
from mmrl.data.order import Mixture
from tests.support.rollouts import env_named, live
from tests.support.rows import read_rows


@pytest.fixture
def context():
    config, tasks = config_from({"rollout.prompts_per_step": 2, "rollout.group_size": 4}), [live(n) for n in range(3)]
    made = SamplingContext(config, tasks, [], {"tasks": Mixture([(1.0, tasks)], 0)}, None, None, None, 1, 1)
    made.begin(1, 1)
    return made


def test_a_count_of_zero_draws_nothing(context):
    assert [len(context.draw(count)) for count in (0, 1, None)] == [0, 1, 2]


def test_counts_may_be_numpys(settings, tmp_path):
    (tmp_path / "own.py").write_text(
        "import numpy as np\n"
        "def uneven(context, memory):\n"
        "    return context.play([]) + context.play(context.draw(), np.array([2, 3]), np.int64(2))\n"
    )
    settings |= {"env": env_named("Scripted"), "env.workers": 0, "data.train": [{"length": 9}], "train.steps": 1}
    run = mmrl.train("image_qa", settings | {"algorithm.sampling": f"{tmp_path}/own.py:uneven"}).dir
    groups = read_rows(run / "rollouts/step_000001.jsonl")
    assert [[len(episode["steps"]) for episode in group["episodes"]] for group in groups] == [[2, 2], [2, 2, 2]]
