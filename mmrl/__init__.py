"""Reinforcement fine-tuning of vision-language models. `__all__` is the whole public API."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from mmrl.errors import InputError, InvalidAction, RunError
from mmrl.types import Action, Camera, Command, Episode, Image, RobotState, Screenshot, Task, Video

if TYPE_CHECKING:
    from mmrl.agent import Agent, load_agent
    from mmrl.api import Run, check, export, plan, train
    from mmrl.envs.base import Env, Transition
    from mmrl.envs.tools.definition import Box, Span, tool
    from mmrl.envs.web import WebApp
    from mmrl.models.families.generic import GenericFamily
    from mmrl.models.families.text import TextFamily
    from mmrl.rewards.functions import reward
    from mmrl.robots.envs.base import RobotEnv

__version__ = "0.1.0"
__all__ = [
    "Action",
    "Agent",
    "Box",
    "Camera",
    "Command",
    "Env",
    "Episode",
    "GenericFamily",
    "Image",
    "InputError",
    "InvalidAction",
    "RobotEnv",
    "RobotState",
    "Run",
    "RunError",
    "Screenshot",
    "Span",
    "Task",
    "TextFamily",
    "Transition",
    "Video",
    "WebApp",
    "check",
    "export",
    "load_agent",
    "plan",
    "reward",
    "tool",
    "train",
]

# Imported on first use, so that `import mmrl` is quick and needs no torch.
_HOMES = {
    "Agent": "agent",
    "load_agent": "agent",
    "Run": "api",
    "check": "api",
    "export": "api",
    "plan": "api",
    "train": "api",
    "Env": "envs.base",
    "Transition": "envs.base",
    "RobotEnv": "robots.envs.base",
    "Box": "envs.tools.definition",
    "Span": "envs.tools.definition",
    "tool": "envs.tools.definition",
    "WebApp": "envs.web",
    "GenericFamily": "models.families.generic",
    "TextFamily": "models.families.text",
    "reward": "rewards.functions",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'mmrl' has no attribute {name!r}")
    return getattr(import_module(f"mmrl.{_HOMES[name]}"), name)
