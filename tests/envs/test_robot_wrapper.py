import numpy as np
import pytest

from mmrl.errors import InputError
from mmrl.robots.envs.reach import Reach
from mmrl.robots.envs.wrapper import RobotEnvWrapper
from mmrl.robots.observations import state_of
from mmrl.types import Action, Ending
from tests.support.robots import Crashing
from tests.support.rollouts import live

CREEP = Action(controls=np.full((4, 2), 0.01, np.float32)), False


class Lockstep(Reach):
    """As in a GPU simulator, every slot moves, whether or not it was given a move."""

    def move_slots(self, moves):
        return super().move_slots({slot: moves.get(slot, np.ones(2)) for slot in range(2)})


def test_a_slot_that_runs_out_of_time_within_a_chunk_is_seen_as_it_was_then():
    host = RobotEnvWrapper(Lockstep(time_limit=6, slots=2))
    host.reset_slots({0: (live(seed=0), False, False)})
    host.step_slots({0: CREEP})
    host.reset_slots({1: (live(seed=1), False, False)})
    early, late = host.step_slots({0: CREEP, 1: CREEP}).values()
    assert [(own.ending, len(own.move_rewards)) for own in (early, late)] == [(Ending.CUT_OFF, 2), (None, 4)]
    assert state_of(early.observation) == pytest.approx(state_of(late.observation) * 6 / 4)


def test_a_refused_task_gets_its_error_and_the_others_start():
    host = RobotEnvWrapper(Crashing(slots=2))
    replies = host.reset_slots({0: (live(seed=13), False, False), 1: (live(seed=1), False, False)})
    assert isinstance(replies[0], InputError)
    assert replies[1].observation
    with pytest.raises(InputError, match="no such scene"):
        host.reset(live(seed=13), False, False)
