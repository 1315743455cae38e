"""Reinforcement fine-tuning of vision-language models. `__all__` is the whole public API."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from mmrl.errors import InputError, InvalidAction, RunError
from mmrl.types import Action, Command, Episode, Image, Screenshot, Task

if TYPE_CHECKING:
    from mmrl.agent import Agent, load_agent
    from mmrl.api import Run, check, train
    from mmrl.envs.base import Env, Transition
    from mmrl.envs.web import WebApp
    from mmrl.rewards.functions import reward

__version__ = "0.1.0"
__all__ = [
    "Action",
    "Agent",
    "Command",
    "Env",
    "Episode",
    "Image",
    "InputError",
    "InvalidAction",
    "Run",
    "RunError",
    "Screenshot",
    "Task",
    "Transition",
    "WebApp",
    "check",
    "load_agent",
    "reward",
    "train",
]

# Imported on first use, so that `import mmrl` is quick and needs no torch.
_HOMES = {
    "Agent": "agent",
    "load_agent": "agent",
    "Run": "api",
    "check": "api",
    "train": "api",
    "Env": "envs.base",
    "Transition": "envs.base",
    "WebApp": "envs.web",
    "reward": "rewards.functions",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'mmrl' has no attribute {name!r}")
    return getattr(import_module(f"mmrl.{_HOMES[name]}"), name)
