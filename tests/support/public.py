"""Lists what users may rely on, one name a line: python -m tests.support.public > tests/public_names.txt"""

import inspect
import json
from pkgutil import resolve_name

import typer.main

import mmrl
from mmrl.algorithms.losses import LossInputs
from mmrl.cli.commands import app
from mmrl.config.algorithm import PARTS, PRESETS
from mmrl.config.recipes import shipped_recipes
from mmrl.config.schema import Config, RewardConfig, SourceConfig
from mmrl.envs import loading
from mmrl.envs.tools import definition
from mmrl.rewards.shaping import WITHOUT_ANSWER
from mmrl.rewards.tool_use import SelfVerification
from mmrl.rewards.verifiers import VERIFIERS
from mmrl.training.sources.base import Supplies
from mmrl.types import Group, Observation, Step

# Users never make these, and may use only some of their members.
GIVEN = {
    mmrl.Run: "dir summary",
    mmrl.Agent: "answer reset act",
    mmrl.Task: "id prompt answer source seed columns images videos",
    Observation: "text images videos",
    mmrl.Episode: "task steps calls response ending tokens scores score solved reward",
    Step: "action reward invalid",
    mmrl.Action: "text tokens command error controls",
    Group: "task scored solved",
    LossInputs: "log_probs old_log_probs log_ratios advantages lengths sum_by_sample to_tokens",
    Supplies: "tasks step draw play rng",
}


def call(function, only_keywords=False):
    found = [own for own in inspect.signature(function).parameters.values() if own.name != "progress"]  # mmrl gives it
    kept = [own.replace(annotation=own.empty) for own in found if own.kind is own.KEYWORD_ONLY or not only_keywords]
    return str(inspect.Signature(kept))


def members(kind, names):
    for name in names:
        assert hasattr(kind, name) or name in inspect.get_annotations(kind), f"{kind.__name__} has no {name}"
        member = getattr(kind, name, None)
        yield f"{kind.__name__}.{name}{call(member) if inspect.isfunction(member) else ''}"


def python_names():
    for name in mmrl.__all__:
        found = getattr(mmrl, name)
        is_called = inspect.isfunction(found) or (inspect.isfunction(found.__init__) and inspect.isclass(found))
        yield f"mmrl.{name}{call(found) if is_called and found not in GIVEN else ''}"
    for kind in (mmrl.Env, mmrl.RobotEnv, mmrl.WebApp):
        yield from members(kind, [name for name in dir(kind) if not name.startswith("_")])
    for kind, names in GIVEN.items():
        yield from members(kind, names.split())


def commands():
    for name, command in typer.main.get_command(app).commands.items():
        yield " ".join([f"command {name}", *(own.opts[0] for own in command.params if own.opts[0][0] != "-")])
        yield from (f"command {name} {flag}" for own in command.params for flag in own.opts if flag[0] == "-")


def recipe_words():
    keys = Config().flat() | {f"rewards[].{key}": value for key, value in RewardConfig(name="NAME")}
    keys |= {f"source.{key}": value for key, value in SourceConfig(path="PATH")}
    yield from (f"key {key} = {json.dumps(value)}" for key, value in keys.items())
    yield from (f"recipe {name}" for name in shipped_recipes())
    yield from (f"preset {name} = {json.dumps(keys)}" for name, keys in PRESETS.items())
    yield from (f"part {part} {name}" for part, names in PARTS.items() for name in names)
    rewards = WITHOUT_ANSWER | {name: verifier.score for name, verifier in VERIFIERS.items()}
    yield from (f"reward {name}{call(function, only_keywords=True)}" for name, function in rewards.items())
    yield f"reward {SelfVerification.name}()"
    yield from (f"tool {name}" for name in definition.BUILT_IN)
    yield from (f"env {name}{call(resolve_name(place))}" for name, place in loading.BUILT_IN.items())


def public_names():
    return sorted({*python_names(), *commands(), *recipe_words()})


if __name__ == "__main__":
    print(*public_names(), sep="\n")
