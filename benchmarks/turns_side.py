"""One side of turns.py: samples groups of episodes with whichever mmrl is on the path, and prints what each turn cost.

It takes the workload as JSON, and uses only what older revisions have too.
"""

import gc
import json
import sys
import time
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

import mmrl
from mmrl.config.recipes import config_from, parse_overrides
from mmrl.config.schema import Config
from mmrl.envs.pools import EnvPools
from mmrl.models.language_policy import LanguagePolicy
from mmrl.ranks import Ranks
from mmrl.rewards.scoring import Scorers
from mmrl.rollout.runner import RolloutRunner
from mmrl.rollout.samplers import open_sampler
from mmrl.types import Observation, Task, Text

PROMPT = "Look at each screen, and say which action to take next."
WARM_UP_TURNS = 2


class Meter:
    """Records the seconds and the work between one round of actions and the next."""

    def __init__(self, policy: LanguagePolicy, runner: RolloutRunner) -> None:
        self._policy = policy
        self._after(policy.vision, "language_inputs", self._count_tokens)
        self._after(runner.sampler, "sample", self._end_turn)
        policy.family.tower.register_forward_pre_hook(lambda *_: self._counts.subtract(tower_seconds=self._now()))
        policy.family.tower.register_forward_hook(lambda *_: self._counts.update(tower_seconds=self._now()))

    def start(self) -> None:
        self.turns: list[dict[str, float]] = []
        self._start_turn()

    def _start_turn(self) -> None:
        self._counts = Counter(tokens_read=0, tower_seconds=0)
        self._started, self._images_before = self._now(), self._policy.vision.images_encoded

    def _count_tokens(self, tokens: torch.Tensor, *_: Any) -> None:
        self._counts["tokens_read"] += tokens.numel()

    def _end_turn(self, requests: Sequence[Any], *_: Any) -> None:
        images = self._policy.vision.images_encoded - self._images_before
        self.turns.append({"seconds": self._now() - self._started, "images": images, **self._counts})
        self._start_turn()

    def _now(self) -> float:
        if self._policy.device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()

    @staticmethod
    def _after(owner: object, method: str, note: Callable[..., None]) -> None:
        """Calls `note` with the method's positional arguments, each time that it has returned."""
        original = getattr(owner, method)

        def noted(*arguments: Any, **named: Any) -> Any:
            result = original(*arguments, **named)
            note(*arguments)
            return result

        setattr(owner, method, noted)


def configure(work: dict[str, Any]) -> Config:
    settings = {
        "model.name": work["model"],
        "model.device": work["device"],
        "model.dtype": work["dtype"],
        "data.max_pixels": work["image_size"] ** 2,
        "data.max_prompt_tokens": 10**6,
        "env.name": f"{Path(__file__).with_name('picture_env.py')}:Pictures",
        "env.options.size": work["image_size"],
        "env.instances": [str(member) for member in range(work["group_size"])],
        "env.history": None,
        "env.max_steps": work["turns"],
        "rollout.group_size": work["group_size"],
        "rollout.min_new_tokens": work["response_tokens"],
        "rollout.max_new_tokens": work["response_tokens"],
    }
    return config_from(settings | parse_overrides(work["overrides"]))


def main() -> None:
    work = json.loads(sys.argv[1])
    policy = LanguagePolicy(config := configure(work))
    policy.share_context(True)
    settings, found = config.task_settings(), {}
    with EnvPools() as envs:
        runner = RolloutRunner(policy.renderer, envs, Scorers([]), open_sampler(policy, config, Ranks()))
        envs.live(settings.env).pool.lockstep = True  # so that a round of actions is one turn of every episode
        meter = Meter(policy, runner)
        gc.freeze()  # or a full collection of the libraries' objects adds up to a second to some turn
        for case in ("warm-up", *work["pictures"]):
            columns = {"own_pictures": case == "own"}
            task = Task(case, Observation((Text(PROMPT),)), settings=settings, columns=columns)
            meter.start()
            (group,) = runner.sample([task], work["group_size"], 0, WARM_UP_TURNS if case == "warm-up" else 0)
            episodes = [
                [(len(step.context.tokens), len(step.context.media), len(step.action.tokens)) for step in own.steps]
                for own in group.episodes
            ]
            found[case] = {"turns": meter.turns, "episodes": episodes}
    print(json.dumps({"code": str(Path(mmrl.__file__).parents[1]), "dtype": str(policy.dtype), "cases": found}))


if __name__ == "__main__":
    main()
