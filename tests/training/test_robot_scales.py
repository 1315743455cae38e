"""No demonstrated move is so far out in the policy's units that it swamps the cloning loss."""

import json

import numpy as np
import pytest

import mmrl
from mmrl.errors import InputError
from mmrl.robots.embodiment import Scale
from tests.support import DEVICE
from tests.support.runs import metrics
from tests.support.trajectories import make_demos, write_lerobot


@pytest.mark.parametrize(("jitter", "press"), [(0, 1), (1e-4, 1), (1e-2, -1), (1e-7, 1e-3)])
def test_a_rare_press_is_at_the_end_of_the_range(jitter, press):
    values = np.random.default_rng(0).normal(0, [jitter, 1], (1500, 2))
    values[::150, 0] = press
    found = Scale.by_quantiles(values).normalise(values)
    assert np.abs(found[:, 0]).max() == pytest.approx(1)
    assert found[0, 0] == pytest.approx(np.sign(press))
    assert np.quantile(found[:, 1], [0.01, 0.99]) == pytest.approx([-1, 1], abs=1e-6)


@pytest.fixture
def cloning(tiny, tmp_path):
    demos = make_demos((150, 150), ("top",))
    for demo in demos:
        demo.moves[:, 6] = np.random.default_rng(0).normal(0, 1e-4, 150)
        demo.moves[70, 6] = 1
    own = {"model.name": tiny(), "model.device": DEVICE, "data.max_pixels": 1024, "robot.head": "flow_sde"}
    own |= {"train.steps": 1, "rollout.prompts_per_step": 1, "run.dir": tmp_path / "run"}
    return own | {"data.train": str(write_lerobot(tmp_path / "demos", demos))}, demos


def test_it_is_cloned_with_an_ordinary_loss(cloning):
    assert 0.1 < metrics(mmrl.train("robot_cloning", cloning[0]).dir)[0]["sft_loss"] < 10


def test_stored_quantiles_that_span_only_its_jitter_are_refused(cloning, tmp_path):
    def quantiles(values):
        return dict(zip(("q01", "q99"), np.quantile(values, [0.01, 0.99], axis=0).tolist(), strict=True))

    own, (demo, _) = cloning
    (tmp_path / "stats.json").write_text(json.dumps({"state": quantiles(demo.states), "action": quantiles(demo.moves)}))
    with pytest.raises(InputError, match=r"value 6 of a move reaches \d{4} .* robot.statistics=demonstrations"):
        mmrl.train("robot_cloning", own | {"robot.statistics": str(tmp_path / "stats.json")})
