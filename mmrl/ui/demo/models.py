"""One model that runs each task twice: with the weights that training began with, and with a checkpoint's."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace

from torch import Tensor

from mmrl.config.tasks import EnvConfig
from mmrl.data.loading import Splits
from mmrl.envs.pools import EnvPools
from mmrl.errors import InputError
from mmrl.models.request import Request
from mmrl.rewards.scoring import Scorers
from mmrl.robots.resolving import resolve_embodiment
from mmrl.rollout.runner import RolloutRunner
from mmrl.rollout.sampler import LocalSampler
from mmrl.rollout.transcript import open_interface
from mmrl.runs.checkpoints import read_tensors
from mmrl.runs.checksums import WEIGHTS
from mmrl.types import Episode, Observation, Step, Task
from mmrl.ui.demo.opening import OpenedRun


class BeforeAndAfter:
    """Holds one policy, and swaps its trained weights to answer as before and as after training."""

    def __init__(self, run: OpenedRun) -> None:
        self._run = run
        self._untrained: dict[str, Tensor] | None = None  # only a run has them
        if run.model.kind == "run":
            self._policy = replace(run.model, step=0).acting_policy(run.config)
            self._untrained = self._policy.snapshot()
            self._policy.load_weights(read_tensors(run.model.folder.checkpoint_dir(run.model.step), WEIGHTS))
            weights = self._policy.gathered()
            self._untrained |= {name: weights[name] for name in weights if self._policy.is_calibrated(name)}
        else:
            self._policy = run.model.acting_policy(run.config)
        self._envs = EnvPools(_with_one_worker)
        # Requests take turns on one thread, since they share the weights, and a browser or a renderer is tied to one.
        self._thread = ThreadPoolExecutor(1, "mmrl-demo")
        try:
            self._runner = self._thread.submit(self._open).result()
        except BaseException:
            self.close()
            raise

    @property
    def sees_images(self) -> bool:
        return self._policy.renderer.sees_images

    def run_both(self, task: Task, is_upload: bool = False) -> tuple[Episode, ...]:
        """A greedy episode before training, if it is a run, and one after. An upload has no label, and so no score."""
        run = self._try_upload if is_upload else self._run_example

        def both() -> tuple[Episode, ...]:
            if self._untrained is None:
                return (run(task),)
            with self._policy.with_weights(self._untrained):
                before = run(task)
            return before, run(task)

        return self._thread.submit(both).result()

    def close(self) -> None:
        self._thread.submit(self._envs.close).result()
        self._thread.shutdown()

    def _open(self) -> RolloutRunner:
        config, examples = self._run.config, Splits([], self._run.examples)
        resolve_embodiment(config, examples, self._envs, self._run.model.embodiment())  # checks the simulator
        scorers = Scorers(task.settings for task in self._run.examples)
        return RolloutRunner(self._policy.renderer, self._envs, scorers, LocalSampler(self._policy))

    def _run_example(self, task: Task) -> Episode:
        episode = self._run_once(task)
        with suppress(InputError):  # a stand-in for the run's reward may not read its labels
            self._runner.scorers[task].check(task)
            self._runner.scorers.apply([episode])
        return episode

    def _try_upload(self, task: Task) -> Episode:
        if not self._run.prompting.actions:
            return self._run_once(task)
        screen, *words = task.prompt.parts  # there is no environment behind it, so one action is all
        asked = replace(task, prompt=replace(task.prompt, parts=tuple(words)))
        interface = open_interface(self._policy.renderer, task.settings.env, self._run.prompting.actions)
        transcript = interface.begin(asked, Observation((screen,)))
        self._runner.check_length(task, len(transcript.context.tokens))
        request = Request(transcript.context, max_new_tokens=task.settings.max_new_tokens)
        action = transcript.read(self._runner.sampler.sample([request])[0])
        return Episode(task, [Step(transcript.context, action, invalid=action.command is None)])

    def _run_once(self, task: Task) -> Episode:
        self._runner.check(task)
        rollout = self._runner.new_rollout(task)
        rollout.with_final = True
        self._runner.scheduler.run([[rollout]], self._runner.act)
        return rollout.episode


def _with_one_worker(env: EnvConfig) -> EnvConfig:
    return env.model_copy(update={"batch": 1} if env.batch else {"workers": 0 if env.workers == 0 else 1})
