"""Episodes on worker processes that hang, die, leak and lag."""

import signal
import subprocess
import time
from collections import Counter

import psutil
import pytest

from mmrl.errors import InputError, RunError
from mmrl.types import Ending
from tests.support.rollouts import env_named, live, roll_out, runner_for
from tests.support.rows import write_rows
from tests.support.runs import command

SCRIPTED = env_named("Scripted")
pytestmark = pytest.mark.slow


@pytest.fixture
def log(tmp_path):
    (path := tmp_path / "log.txt").touch()
    return path


def events(log):
    """(pid, instance, task, event)"""
    return [line.split(" ", 3) for line in log.read_text().splitlines()]


def test_in_the_deterministic_mode_a_group_takes_each_turn_in_one_batch(tiny):
    batches = []
    with runner_for(tiny(), SCRIPTED, workers=2, deterministic=True, max_steps=3) as runner:

        def act(ready):
            batches.append([rollout.turn for rollout in ready])
            return [runner.renderer.write("go") for _ in ready]

        runner.scheduler.run([[runner.new_rollout(live(settings=runner.settings)) for _ in range(2)]], act)
    assert batches == [[0, 0], [1, 1], [2, 2]]


@pytest.mark.parametrize(
    ("fault", "said"),
    [("hang", "passed its deadline of 1.5 s"), ("exit", "exited with status 3"), ("raise", "raised KeyError at")],
)
@pytest.mark.parametrize("place", ["reset", "step"])
def test_a_faulty_worker_is_named_and_replaced_and_nothing_is_scored_as_a_failure(
    tiny, tmp_path, capsys, fault, said, place
):
    tasks = [live(do=f"{fault} in {place}", once=str(tmp_path / "once"), ending="success"), live("b", ending="success")]
    with runner_for(tiny(), SCRIPTED, workers=2, timeout=1.5) as runner:
        endings = Counter(episode.ending for group in roll_out(runner, tasks, size=3) for episode in group)
    assert endings == ({Ending.SUCCESS: 6} if place == "reset" else {Ending.SUCCESS: 5, Ending.LOST: 1})
    assert f"The worker env-1 {said}" in capsys.readouterr().err


def test_a_task_that_never_starts_loses_only_its_own_group(tiny):
    with runner_for(tiny(), SCRIPTED, workers=2) as runner:
        bad, good = roll_out(runner, [live(do="raise in reset"), live("b", ending="failure")], size=16)
    assert {episode.ending for episode in bad} == {Ending.LOST}
    assert {episode.ending for episode in good} == {Ending.FAILURE}


def test_an_environment_that_always_fails_stops_the_run(tiny):
    with runner_for(tiny(), SCRIPTED, workers=1) as runner, pytest.raises(RunError, match=r"keeps failing.*KeyError"):
        roll_out(runner, [live(n, do="raise in step") for n in range(16)])


def test_a_worker_that_grows_is_replaced_between_episodes(tiny, log, capsys):
    with runner_for(tiny(), SCRIPTED, workers=1, max_growth_mb=45, options={"log": str(log)}) as runner:
        (episodes,) = roll_out(runner, [live(do="leak in reset", ending="success")], size=14)
    assert {episode.ending for episode in episodes} == {Ending.SUCCESS}
    assert list(Counter(pid for pid, *_, event in events(log) if event == "reset").values()) == [6, 6, 2]
    assert "env-1 has grown by" in capsys.readouterr().err


def test_a_slow_environment_holds_up_no_other_and_no_work_is_lost_or_doubled(tiny, log):
    """The first episode's step does not return until all the others have ended."""
    tasks = [live("slow", do="await in step", others=9, ending="success")]
    tasks += [live(n, length=1 + n % 4, ending="success") for n in range(9)]
    with runner_for(tiny(), SCRIPTED, workers=3, options={"log": str(log)}) as runner:
        groups = roll_out(runner, tasks, say=lambda one: f"{one.episode.task.id}.{one.turn}")
    taken = [step.action.text for (episode,) in groups for step in episode.steps]
    assert [len(episode.steps) for (episode,) in groups] == [2, *(1 + n % 4 for n in range(9))]
    assert sorted(taken) == sorted(event[5:] for *_, event in events(log) if event.startswith("step"))
    assert len(set(taken)) == len(taken)


def test_a_groups_members_start_alike_and_share_one_context_however_few_the_workers(tiny, capsys):
    with runner_for(tiny(), SCRIPTED, workers=2) as runner:
        groups = roll_out(runner, [live(n, seed, ending="success") for n, seed in enumerate((1, 2, 1))], size=5)
    firsts = [{episode.steps[0].context for episode in group} for group in groups]
    assert list(map(len, firsts)) == [1, 1, 1]
    a, b, again = (first.pop().tokens for first in firsts)
    assert a == again != b
    assert len({episode.steps[1].context for episode in groups[0]}) == 1
    assert "different states" not in capsys.readouterr().err


def test_a_member_that_starts_otherwise_acts_on_what_it_saw_itself(tiny, capsys):
    with runner_for(tiny(), SCRIPTED, workers=1) as runner:
        (group,) = roll_out(runner, [live(do="count", ending="success")], 3, lambda one: one.seen.observation.text)
    assert [episode.steps[0].action.text for episode in group] == ["Start 1.", "Start 2.", "Start 3."]
    assert all(e.steps[0].action.text in runner.renderer.decode(e.steps[0].context.tokens) for e in group)
    assert capsys.readouterr().err.count("start in different states") == 1


def test_success_failure_and_time_limits_stay_apart_and_each_episode_has_one_reset(tiny, log):
    tasks = [live(name, ending=name) for name in ("success", "failure", "cut_off")]
    tasks += [live("limit"), live("just in time", ending="success", length=3)]
    with runner_for(tiny(), SCRIPTED, workers=1, max_steps=3, options={"log": str(log)}) as runner:
        episodes = [group[0] for group in roll_out(runner, tasks)]
    assert [(e.ending, len(e.steps), e.last_observation and e.last_observation.text) for e in episodes] == [
        ("success", 2, None),
        ("failure", 2, None),
        ("cut_off", 2, "Step 2."),
        ("cut_off", 3, "Step 3."),
        ("success", 3, None),
    ]
    assert [event for _, _, task, event in events(log) if task == "success"] == ["reset", "step go", "step go", "end"]
    assert log.read_text().count("reset") == log.read_text().count(" end") == 5


def test_a_refused_action_is_explained_and_changes_no_state(tiny):
    with runner_for(tiny(), SCRIPTED, workers=0) as runner:
        ((episode,),) = roll_out(runner, [live(ending="success")], say=lambda one: ["refuse", "go"][one.turn])
    first, second = episode.steps
    assert (first.invalid, second.invalid, first.state) == (True, False, second.state)
    assert "Invalid action. Not that." in runner.renderer.decode(second.context.tokens)


def test_an_episode_is_cut_off_when_its_context_is_full(tiny, capsys):
    with runner_for(tiny(), SCRIPTED, workers=0, max_steps=100, recipe={"data.max_prompt_tokens": 120}) as runner:
        ((episode,),) = roll_out(runner, [live()])
    assert episode.timed_out
    assert 90 < len(episode.steps[-1].context.tokens) <= 120
    assert "data.max_prompt_tokens" in capsys.readouterr().err


def test_a_ranks_workers_see_only_its_gpu_and_are_named_without_a_login(tiny):
    with runner_for(tiny(), SCRIPTED, gpu="5", instances=["http://me:secret@localhost:1/app?key=secret"]) as runner:
        tasks = [live("lost", do="raise in step"), live(do="gpu", ending="success")]
        (lost,), (sound,) = roll_out(runner, tasks, say=lambda one: one.seen.observation.text)
    assert sound.steps[0].action.text == "On GPU 5."
    assert "env-1 (http://localhost:1/app) raised" in lost.fault


def test_an_instance_has_one_episode_at_a_time_and_one_that_is_down_costs_none(tiny, log):
    with runner_for(tiny(), SCRIPTED, instances=["down", "a", "b"], options={"log": str(log)}) as runner:
        groups = roll_out(runner, [live(n, ending="success") for n in range(4)], size=4)
    assert {episode.ending for group in groups for episode in group} == {Ending.SUCCESS}
    for instance in "ab":
        own = [event for _, where, _, event in events(log) if where == instance]
        assert own == ["reset", "step go", "step go", "end"] * max(1, len(own) // 4)
    assert log.read_text().count("down") <= 4


@pytest.mark.parametrize(
    ("outcome", "message"),
    [
        (["seen", 0, False, False, {}], "Return mmrl.Transition"),
        ({"ending": "done"}, "the ending 'done'"),
        ({"ending": "lost"}, "the ending 'lost'"),
        ({"observation": "a", "reward": float("nan")}, "finite number"),
        ({}, "neither an observation nor an ending"),
        ({"observation": 3}, "an observation holds 3"),
    ],
)
def test_what_step_returns_is_checked(tiny, outcome, message):
    with runner_for(tiny(), env_named("Returns"), workers=1, options={"outcome": outcome}) as runner:
        ((episode,),) = roll_out(runner, [live()])
    assert message in episode.fault


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        (env_named("Lok"), {}, "Did you mean Lock"),
        (env_named("is_letter"), {}, "An agent is called as"),
        (env_named("COLOURS"), {}, "COLOURS"),
        (env_named("Lock"), {"size": 3}, "env.options do not fit Lock"),
        ("absent.py:Env", {}, "does not exist"),
        ("game.py", {}, "name the class too"),
        ("CartPol-v1", {}, "CartPole"),
        ("miniwob", {"page": "clik-test"}, "Did you mean click-test"),
        ("web", {}, "env.instances"),
    ],
)
def test_a_wrong_environment_is_refused_by_name(tiny, env, options, message):
    with pytest.raises(InputError, match=message), runner_for(tiny(), env, options=options):
        pass


def test_the_children_of_a_worker_that_crashed_are_killed(tiny):
    def crash(one):
        time.sleep(1.5)  # for its guard to look
        worker = next(p for p in psutil.Process().children() if p.children())
        orphans.extend(worker.children())
        worker.kill()
        return "go"

    orphans = []
    with runner_for(tiny(), SCRIPTED, workers=1) as runner:
        ((episode,),) = roll_out(runner, [live(do="spawn in reset")], say=crash)
    assert (episode.ending, len(orphans)) == (Ending.LOST, 1)
    assert_all_end(orphans)


def assert_all_end(processes):
    def alive(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    for _ in range(300):
        time.sleep(0.1 * any(map(alive, processes)))
    assert not list(filter(alive, processes))


def test_an_interrupt_waits_for_no_hung_worker_and_leaves_no_process(tiny):
    def interrupt(one):
        if one.episode.task.id == "b":
            raise KeyboardInterrupt
        return "go"

    before = set(psutil.Process().children(recursive=True))
    with pytest.raises(KeyboardInterrupt), runner_for(tiny(), SCRIPTED, workers=2, timeout=600) as runner:
        roll_out(runner, [live(do="hang in reset"), live("b")], say=interrupt)
    assert set(psutil.Process().children(recursive=True)) <= before


@pytest.mark.parametrize("env", [SCRIPTED, pytest.param("miniwob", marks=pytest.mark.long)])
def test_no_process_outlives_a_trainer_that_is_killed(settings, tmp_path, env):
    rows = write_rows(tmp_path / "rows.jsonl", [{"do": "spawn in reset", "seed": 1}])
    overrides = {"env": env, "env.workers": 2, "env.max_steps": 2, "data.train": str(rows), "train.steps": 1000}
    with subprocess.Popen(
        command("train", "image_qa", settings | overrides), stderr=subprocess.PIPE, text=True
    ) as trainer:
        assert any(line.startswith("step") for line in trainer.stderr)
        family = psutil.Process(trainer.pid).children(recursive=True)
        trainer.send_signal(signal.SIGKILL)
    assert len(family) > 6
    assert_all_end(family)
