"""The worked examples of DAgger, DigiRL and RECAP, and how a robot's expert labels a chunk."""

import numpy as np
import pytest

from mmrl.algorithms.cloning import Dagger, DigiRl, Recap, among_best
from mmrl.robots.envs.reach import Reach
from mmrl.robots.envs.wrapper import RobotEnvWrapper
from mmrl.robots.observations import state_of
from mmrl.types import Action, Context, Step
from tests.support.robots import Slider
from tests.support.rollouts import live

CREEP = np.full((3, 2), 0.25, np.float32)


def near(expected):
    return pytest.approx(expected, abs=1e-4)


def kept(chunks, solved):
    return {"steps": [Step(Context((), ()), Action(chunk=np.zeros((n, 2)))) for n in chunks], "solved": solved}


def test_the_experts_chance_decays_to_its_floor():
    assert [Dagger().expert_chance(rounds) for rounds in (0, 50, 500)] == near([1, 0.3642, 0.05])


def test_digirl_keeps_a_step_whose_value_falls_only_near_the_reward():
    assert DigiRl().advantages([0.4, 0.3, 0.3])[0] == near(0.1)
    assert DigiRl().advantages([0.4, 0.3, 0.3, 0.3])[0] == near(-0.025)


def test_the_best_share_includes_its_ties():
    assert among_best(list(range(20)), 0.1).nonzero()[0].tolist() == [18, 19]
    assert among_best([0, 1, 1, 0, 1], 0.1).tolist() == [False, True, True, False, True]


def test_recaps_returns_are_the_time_to_success_within_minus_one_and_zero():
    success, failure = kept([4, 4, 3], True), kept([100, 101], False)
    assert Recap().scale([success, failure]) == 500
    won, lost = Recap().targets([success, failure], [success, failure])
    assert (won, lost) == (near([-0.02, -0.012, -0.004]), near([-1, -0.8]))


@pytest.mark.parametrize("chunk", [1, 5])
def test_recaps_advantage_looks_ten_moves_ahead_and_no_further_than_the_end(chunk):
    values = [-0.4] * (10 // chunk) + [-0.3] * (10 // chunk)
    advantages = Recap().advantages(kept([chunk] * len(values), True), values, 500)
    assert (advantages[0], advantages[-1]) == near((0.08, 0.3 - (chunk - 1) / 500))


class Counting(Slider):
    """Its expert counts its calls, says where the robot is, and knows nothing at its fifth call."""

    time_limit = 9

    def start(self, task):
        super().start(task)
        self.calls = 0

    def expert(self):
        self.calls += 1
        return None if self.calls == 5 else [self.calls / 4, self.place / 8]


@pytest.mark.parametrize(("by_expert", "places"), [(False, [0, 0.25, 0.5, 0.75]), (True, [0, 0.25, 0.75, 1.5])])
def test_the_expert_is_asked_once_before_each_move_in_the_state_that_was_reached(by_expert, places):
    host = RobotEnvWrapper(env := Counting())
    host.reset(live(), True)
    first = host.step(Action(controls=CREEP, by_expert=by_expert), False)
    assert first.expert_moves.tolist() == [[(n + 1) / 4, place / 8] for n, place in enumerate(places[:3])]
    assert state_of(first.observation)[0] == places[3]
    second = host.step(Action(controls=CREEP, by_expert=by_expert), False)
    assert (second.expert_moves.tolist(), env.calls) == ([[1, places[3] / 8]], 6)
    assert state_of(second.observation)[0] == places[3] + (1.5 if by_expert else 0.75)

    host.reset(live(), False)
    assert (host.step(Action(controls=CREEP), False).expert_moves, env.calls) == (None, 0)


def test_each_slot_of_a_batch_gets_its_own_experts_moves():
    host = RobotEnvWrapper(Reach(slots=2))
    host.reset_slots({slot: (live(seed=slot), True, False) for slot in range(2)})
    replies = host.step_slots(dict.fromkeys(range(2), (Action(controls=CREEP, by_expert=True), False)))
    for slot, reply in replies.items():
        assert reply.expert_moves == near(RobotEnvWrapper(Reach()).record(live(seed=slot), 1)[1].moves[:3])
