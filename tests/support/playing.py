"""Episodes with no model in them."""

from contextlib import contextmanager
from functools import cache
from pathlib import Path

from mmrl.config.recipes import config_from
from mmrl.envs.pools import EnvPools
from mmrl.envs.tools.definition import load_tools
from mmrl.models.renderer import PromptRenderer
from mmrl.rollout.player import Player
from mmrl.rollout.round import Play
from mmrl.types import Episode, Observation, Task, Text

ROOT = Path(__file__).parents[2]


def env_named(name):
    return f"{Path(__file__).with_name('envs.py')}:{name}"


@cache
def renderer_of(model):
    return PromptRenderer.without_weights(config_from({"model.name": model}))


@contextmanager
def playing(model, env, gpu=None, **settings):
    config = config_from({"env": env, **{f"env.{key}": value for key, value in settings.items()}})
    with EnvPools(config.env, gpu) as envs:
        yield Player(renderer_of(model), envs, config)


def live(name="a", seed=0, prompt="", **columns):
    return Task(str(name), Observation((Text(prompt),) if prompt else ()), env="live", seed=seed, columns=columns)


def play(player, tasks, size=1, say=lambda play: "go"):
    """Each task's episodes, of a policy that writes what `say` returns in the model's own frame."""
    groups = [[Play(Episode(task), player.envs.config.max_steps) for _ in range(size)] for task in tasks]
    player.play(groups, lambda ready: [player.renderer.write(say(one)) for one in ready])
    return [[one.episode for one in group] for group in groups]


def scripted(renderer, config, task, *scripts):
    """A group in which each member writes its script, in the model's own frame, as if it had sampled it."""

    def act(ready):
        assert len({one.turn for one in ready}) == 1  # the group keeps step
        return [renderer.write(one.script[one.turn]) for one in ready]

    task = task.with_tools(load_tools(config.tools))
    with EnvPools(config.env) as envs:
        player = Player(renderer, envs, config)
        plays = [Play(Episode(task), player.max_steps, script=script) for script in scripts]
        player.play([plays], act)
    return [one.episode for one in plays]
