"""Rollouts in which a script stands in for the model."""

import os
import shutil
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path

import pytest

from mmrl.config.recipes import config_from
from mmrl.config.tasks import TaskSettings
from mmrl.envs.pools import EnvPools
from mmrl.envs.tools.definition import load_tools
from mmrl.models.renderer import PromptRenderer
from mmrl.rewards.scoring import Scorers
from mmrl.rollout.runner import RolloutRunner
from mmrl.types import Observation, Task, Text
from tests.support.policies import configure

ROOT = Path(__file__).parents[2]
LIVE = TaskSettings(env={"name": "any"})
HAS_SANDBOX = bool(shutil.which("bwrap")) or os.environ.get("CI") == "true"
needs_sandbox = pytest.mark.skipif(not HAS_SANDBOX, reason="needs bubblewrap")


def env_named(name):
    return f"{Path(__file__).with_name('envs.py')}:{name}"


@cache
def renderer_of(model):
    return PromptRenderer.without_weights(config_from({"model.name": model}))


@contextmanager
def runner_for(model, env, gpu=None, recipe=None, **settings):
    """A runner with no model. `roll_out` gives tasks its `settings`."""
    config = config_from({"env": env, **{f"env.{key}": value for key, value in settings.items()}, **(recipe or {})})
    with EnvPools(gpu=gpu) as envs:
        runner = RolloutRunner(renderer_of(model), envs, Scorers([]))
        runner.settings = config.task_settings()
        envs.spec(runner.settings.env)
        yield runner


def live(name="a", seed=0, prompt="", settings=LIVE, **columns):
    return Task(
        str(name), Observation((Text(prompt),) if prompt else ()), settings=settings, seed=seed, columns=columns
    )


def roll_out(runner, tasks, size=1, say=lambda rollout: "go"):
    """Each task's episodes, of a policy that writes what `say` returns in the model's own frame."""
    tasks = [replace(task, settings=runner.settings).with_tools(load_tools(runner.settings.tools)) for task in tasks]
    groups = [[runner.new_rollout(task) for _ in range(size)] for task in tasks]
    runner.scheduler.run(groups, lambda ready: [runner.renderer.write(say(one)) for one in ready])
    return [[one.episode for one in group] for group in groups]


def scripted(renderer, config, task, *scripts, functions=None):
    """A group in which each member writes its script, in the model's own frame, as if it had sampled it."""

    def act(ready):
        assert len({one.turn for one in ready}) == 1  # the group keeps step
        return [renderer.write(one.script[one.turn]) for one in ready]

    task = replace(task, settings=config.task_settings()).with_tools(load_tools(config.tools, functions))
    with EnvPools() as envs:
        runner = RolloutRunner(renderer, envs, Scorers([]))
        rollouts = [runner.new_rollout(task, script=script) for script in scripts]
        runner.scheduler.run([rollouts], act)
    return [one.episode for one in rollouts]


def rolled_out(model, tools, media, *scripts, **settings):
    config = configure(model, {"tools": tools, "data.max_pixels": 128**2, "env.workers": 1, **settings})
    renderer = PromptRenderer.without_weights(config)
    return renderer, scripted(renderer, config, Task("a", Observation((*media, Text("What?")))), *scripts)


def results(episode):
    return [step.context.turns[-1] for step in episode.steps[1:]]
