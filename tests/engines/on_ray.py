"""The tests that `test_ray.py` runs inside a network namespace. They share a cluster, and the last costs it a node."""

import os
import signal
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

import psutil
import pytest

import mmrl
from mmrl.config.tasks import EnvConfig
from mmrl.envs.pool import EnvFault, WorkerPool
from mmrl.errors import InputError
from mmrl.types import Action, Ending
from tests.support.ray_nodes import ADDRESS, Node, until
from tests.support.rollouts import env_named, live, roll_out, runner_for
from tests.support.runs import metrics

SCRIPTED = env_named("Scripted")


@pytest.fixture(scope="module")
def unshared(tmp_path_factory):
    """A folder that the second node does not have."""
    return tmp_path_factory.mktemp("unshared")


@pytest.fixture(scope="module")
def nodes(unshared):
    started = [Node("head", cpus=3)]
    try:
        started[0].wait()
        started.append(Node("second", cpus=3, hidden=unshared))
        started[1].wait()
        yield started
    finally:
        for node in reversed(started):
            node.kill()


def on_ray(name=SCRIPTED, **settings):
    return EnvConfig(name=name, **{"ray": ADDRESS, "workers": 1} | settings)


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE


def is_env_actor(process):
    with suppress(psutil.NoSuchProcess):
        return "".join(process.cmdline()).startswith("ray::RayEnvActor")


def family_of(log):
    """The latest worker in `Scripted`'s log, with its actor, guard and descendants."""
    actor = psutil.Process(int(log.read_text().splitlines()[-1].split()[0])).parent()
    return [actor, *actor.children(recursive=True)]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"ray": "auto"}, "cannot join a Ray cluster.*ray start --head"),
        ({"ray": ADDRESS}, "no Ray cluster answers.*ray start --head"),
        ({"ray": "local"}, "HOST:PORT"),
        ({"ray": "ray://127.0.0.1:10001"}, "HOST:PORT"),
        ({"ray_options": {"num_gpu": 1}}, "env.ray_options: .*num_gpu"),
        ({"ray_options": {"num_cpus": "two"}}, "env.ray_options: .*num_cpus"),
        ({"ray_options": {"lifetime": "detached"}}, "remove lifetime"),
    ],
)
def test_without_a_cluster_none_is_started(settings, message):
    with pytest.raises(InputError, match=message):
        WorkerPool(on_ray(**settings))
    assert not psutil.Process().children()


def test_without_ray_the_remedy_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    monkeypatch.delitem(sys.modules, "mmrl.envs.cluster", raising=False)
    with pytest.raises(InputError, match="pip install ray"):
        WorkerPool(on_ray())


def test_what_the_nodes_lack_is_named(nodes, unshared, tmp_path):
    with pytest.raises(InputError, match=r"No node .* has what a worker needs.*GPU"):
        WorkerPool(on_ray(ray_options={"num_gpus": 1}))

    (file := unshared / "game.py").write_text("")
    with pytest.raises(InputError, match=f"does not have {file}. Copy it"):
        WorkerPool(on_ray(f"{file}:Game", ray_options={"resources": {"second": 1}}))

    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['mmrl'] = None")
    with pytest.raises(InputError, match=r"node 127.0.0.1: ModuleNotFoundError.*mmrl.*Install mmrl"):
        WorkerPool(on_ray(ray_options={"runtime_env": {"env_vars": {"PYTHONPATH": str(tmp_path)}}}))


def test_a_worker_is_replaced_as_a_local_one_is(nodes, tmp_path, capsys):
    log, handler = tmp_path / "log.txt", signal.getsignal(signal.SIGTERM)
    config = on_ray(ray="auto", instances=["app"], options={"log": str(log)}, timeout=1.5, max_growth_mb=15)
    with closing(WorkerPool(config)) as pool:
        assert signal.getsignal(signal.SIGTERM) == handler
        lease = pool.lease()

        def reset(do=""):
            return lease.call("reset", live(do=do), False)

        reset("spawn in reset").result()
        actor, *family = family_of(log)
        with pytest.raises(EnvFault, match=r"env-1 \(app\) passed its deadline of 1.5 s"):
            reset("hang in reset").result()
        assert len(family) == 3
        until(lambda: not any(map(is_alive, family)))

        for _ in range(6):
            reset("leak in reset").result()
        assert "env-1 (app) has grown by" in capsys.readouterr().err
        with pytest.raises(EnvFault, match=r"raised KeyError at .*envs\.py line"):
            reset("raise in reset").result()

        reset("hang in step").result()
        hung = lease.call("step", Action(text="go"), False)
        until(lambda: log.read_text().endswith("step go\n"))
        pool.reclaim()  # as after Ctrl-C
        assert "died of signal 9" in str(hung.exception())
        assert pool.lease().call("reset", live(seed=7), False).result().observation.text == "Start 7."
        assert {line.split()[1] for line in log.read_text().splitlines()} == {"app"}
        family = family_of(log)
        assert family[0] == actor
        assert len(list(Path(os.environ["TMPDIR"]).glob("mmrl-*"))) == 1
    assert not list(Path(os.environ["TMPDIR"]).glob("mmrl-*"))
    until(lambda: not any(map(is_alive, family)))


def test_idle_workers_that_are_lost_cost_no_episode(nodes, tiny):
    """They are as many as a reset has tries."""
    with runner_for(tiny(), SCRIPTED, ray=ADDRESS, workers=3) as runner:
        actors = [own for node in nodes for own in node.processes() if is_env_actor(own)]
        assert len(actors) == 3
        for actor in actors:
            actor.kill()
        (group,) = roll_out(runner, [live(ending="success")], size=2)
    assert [episode.ending for episode in group] == [Ending.SUCCESS] * 2


TRAINER = """
import sys
from mmrl.config.tasks import EnvConfig
from mmrl.envs.pool import WorkerPool
from mmrl.types import Observation, Task

lease = WorkerPool(EnvConfig(name=sys.argv[1], ray="auto", workers=1, options={"log": sys.argv[2]})).lease()
for do in ("spawn in reset", "hang in reset"):
    lease.call("reset", Task("a", Observation(()), columns={"do": do}), False).result()
"""


def test_nothing_outlives_a_trainer_that_is_killed(nodes, tmp_path):
    (log := tmp_path / "log.txt").touch()
    with subprocess.Popen([sys.executable, "-c", TRAINER, SCRIPTED, log]) as trainer:
        try:
            until(lambda: log.read_text().count("reset") == 2)
            family = family_of(log)
        finally:
            trainer.kill()
    assert len(family) == 4
    until(lambda: not any(map(is_alive, family)), 60)


GAME = """
import os, time
from pathlib import Path
import mmrl

class Game(mmrl.Env):
    def __init__(self, folder):
        self.metrics, self.steps = Path(folder, "run", "metrics.jsonl"), Path(folder, "steps.txt")

    def reset(self, task):
        return "Start."

    def step(self, action):
        node, has_trained = os.environ["NODE"], self.metrics.exists() and self.metrics.stat().st_size
        with self.steps.open("a") as file:
            print(node + "-stuck" * bool(has_trained and node == "second"), os.getpid(), file=file)
        on_head = {line for line in self.steps.read_text().splitlines() if line.startswith("head")}
        time.sleep(0.05 if not has_trained else 600 if node == "second" else 1.5 * (len(on_head) < 3))
        return mmrl.Transition(ending="success")
"""


def test_a_run_survives_the_loss_of_the_second_node(nodes, settings, tmp_path, capfd):
    """In step 2, its two workers stall until it is killed. The head has room for one of them, and waits for it."""
    (game := tmp_path / "game.py").write_text(GAME)
    (steps := tmp_path / "steps.txt").touch()

    def workers():
        return Counter(line.split()[0] for line in set(steps.read_text().splitlines()))

    def cut_power():
        until(lambda: workers()["second-stuck"] == 2)
        nodes[1].kill()

    settings |= {"env": f"{game}:Game", "env.options": {"folder": str(tmp_path)}, "env.ray": ADDRESS, "env.workers": 4}
    settings |= {"data.train": [{"seed": seed} for seed in range(8)], "train.steps": 5}
    capfd.readouterr()
    with ThreadPoolExecutor(1) as thread:
        cut = thread.submit(cut_power)
        run = mmrl.train("image_qa", settings)
        cut.result()
    assert [step["lost_episodes"] for step in metrics(run.dir)] == [0, 2, 0, 0, 0]
    assert all(step["grad_norm"] > 0 for step in metrics(run.dir))
    assert workers() == {"head": 3, "second": 2, "second-stuck": 2}
    out, err = capfd.readouterr()
    assert err.count("lost its Ray node") == 2
    assert "raylet" not in out + err
    until(lambda: not any(map(is_env_actor, nodes[0].processes())))
