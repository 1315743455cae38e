"""Environment steps a second on 8 workers, in lock-step and pipelined.

    python benchmarks/pipelining.py [--policy-seconds 0.02]

Both modes run the same episodes through the trainer's own runner. In place of a model, a policy that sleeps for a
fixed time a batch stands for one on a GPU, which leaves the cores to the environments.
"""

import argparse
import time
from pathlib import Path

from common import print_header, print_row

from mmrl.config.recipes import config_from
from mmrl.envs.pools import EnvPools
from mmrl.models.renderer import PromptRenderer
from mmrl.rewards.scoring import Scorers
from mmrl.rollout.rollout import Rollout
from mmrl.rollout.runner import RolloutRunner
from mmrl.types import Observation, Task

EPISODES = 64
SETTINGS = {
    "Log-normal delays": {"env": f"{Path(__file__).with_name('slow_env.py')}:Slow", "env.max_steps": 8},
    "MiniWoB enter-text": {"env": "miniwob", "env.options.page": "enter-text"},
}


def throughput(settings: dict, deterministic: bool, policy_seconds: float) -> float:
    config = config_from(settings | {"env.workers": 8, "env.deterministic": deterministic})

    def act(ready: list[Rollout]) -> list:
        time.sleep(policy_seconds)
        return [rollout.written(rollout.seen.expert_action or "on") for rollout in ready]

    def run(seeds: range, limit: int) -> int:
        tasks = [Task(str(seed), Observation(()), settings=config.task_settings(), seed=seed) for seed in seeds]
        rollouts = [runner.new_rollout(task, limit, expert=True) for task in tasks]
        runner.scheduler.run([[one] for one in rollouts], act)
        assert not any(one.episode.fault for one in rollouts)
        return sum(one.turn for one in rollouts)

    with EnvPools() as envs:
        runner = RolloutRunner(PromptRenderer.without_weights(config), envs, Scorers([]))
        run(range(8), limit=1)  # starts the workers
        started = time.perf_counter()
        return run(range(EPISODES), config.env.max_steps) / (time.perf_counter() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.split("\n")[0])
    parser.add_argument("--policy-seconds", type=float, default=0.02, help="for each batch of actions")
    options = parser.parse_args()
    print_header("Environment", "Lock-step", "Pipelined", "Ratio")
    for name, settings in SETTINGS.items():
        lock_step, pipelined = (throughput(settings, mode, options.policy_seconds) for mode in (True, False))
        print_row(name, f"{lock_step:.1f}", f"{pipelined:.1f}", f"{pipelined / lock_step:.2f}")


if __name__ == "__main__":
    main()
