"""Episodes go to the workers that have built their scenes."""

import pytest

from mmrl.envs.affinity import Affinity, KeptScenes, SceneOrder
from mmrl.errors import InputError
from mmrl.types import Ending
from tests.support.rollouts import ROOT, live, roll_out, runner_for

SCENES = f"{ROOT}/tests/support/scenes.py:Scenes"


def builds(log):
    """(pid, scene)"""
    return [tuple(line.split()) for line in log.read_text().splitlines()]


def in_scenes(*scenes):
    return [live(number, seed=number, scene=scene) for number, scene in enumerate(scenes)]


def test_waiting_episodes_follow_on_or_spread_out_and_others_keep_their_order():
    a, b, c = (Affinity(scene, 1) for scene in "abc")
    order = SceneOrder()
    assert order.take_order([a, a, b, b, c]) == [0, 2, 4, 1, 3]
    for own in (a, c, None):
        order.started(own)
    order.ended(c)
    order.ended(None)
    assert order.take_order([a, b, c, c]) == [2, 1, 0, 3]
    assert order.take_order([None, None, None]) == [0, 1, 2]


def test_a_worker_forgets_its_least_recent_scene():
    kept = KeptScenes()
    assert [kept.use(Affinity(scene, 2)) for scene in "abac"] == [True, True, False, False]
    assert [kept.cost(Affinity(scene, 2))[0] for scene in "abc"] == [False, True, False]


def test_scenes_in_turn_are_each_built_once_and_a_wrong_row_is_still_named(tiny, tmp_path):
    with runner_for(tiny(), SCENES, workers=0, options={"log": str(log := tmp_path / "log")}) as runner:
        groups = roll_out(runner, in_scenes(*"abcde" * 4), size=2)
        with pytest.raises(InputError, match="no such scene"):
            roll_out(runner, in_scenes("wrong"))
    assert [scene for _, scene in builds(log)] == list("abcde")
    for number, group in enumerate(groups):
        assert {own.steps[0].context.turns[0].text for own in group} == {f"Scene {'abcde'[number % 5]}, seed {number}."}


def test_a_mistaken_number_of_scenes_is_named(tiny, tmp_path):
    options = {"log": str(tmp_path / "log"), "kept": 0}
    with pytest.raises(InputError, match="kept_scenes"), runner_for(tiny(), SCENES, workers=0, options=options):
        pass


@pytest.mark.slow
def test_workers_keep_their_scenes_and_what_they_kept_changes_no_batch(tiny, tmp_path):
    options = {"log": str(log := tmp_path / "log"), "kept": 2, "megabytes": 40}
    with runner_for(tiny(), SCENES, workers=2, deterministic=True, max_growth_mb=20, options=options) as runner:

        def order_of(*scenes):
            asked = []
            groups = roll_out(runner, in_scenes(*scenes), say=lambda own: asked.append(own.task.id) or "go")
            assert {episode.ending for (episode,) in groups} == {Ending.SUCCESS}
            return asked

        first = order_of(*"abcd" * 2)
        order_of(*"dc")
        order_of(*"ba")
        order_of(*"cd")
        assert order_of(*"abcd" * 2) == first
    assert sorted(scene for _, scene in builds(log)) == list("abcd")
    assert len({pid for pid, _ in builds(log)}) == 2  # neither was taken to leak
