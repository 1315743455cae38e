"""A Gymnasium environment, whose actions the policy writes as numbers or names."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.envs.toy_text import FrozenLakeEnv

from mmrl.envs.base import Env, Transition
from mmrl.errors import InputError, InvalidAction
from mmrl.rewards.parsing.commitment import answer_span
from mmrl.types import Action, Ending, Task

_NUMBER = re.compile(r"(?<![\w.])-?\d{1,18}(?:\.\d+)?(?!\d)", re.A)
_MOST_VALUES = 256  # of an observation that is shown as text
_SUCCESS_KEYS = ("success", "is_success")
_PROBE_STEPS = 200


class Gym(Env):
    """Adapts a Gymnasium environment. An episode succeeds only where its info says so, whatever the reward."""

    def __init__(
        self,
        kind: Any,
        /,
        action_names: Sequence[str] = (),
        render: bool = False,
        success_key: str | None = None,
        **options: Any,
    ) -> None:
        """`action_names` are for a discrete space. `render` shows a rendered frame in place of the observation.

        `success_key` is the entry of a step's info that is true on success, by default `success` or `is_success`.
        """
        self._success_key = success_key
        options |= {"render_mode": "rgb_array"} if render else {}
        try:
            self._env = gymnasium.make(kind, **options) if isinstance(kind, str) else kind(**options)
        except gymnasium.error.Error as error:
            raise InputError(f"it is neither built in nor file.py:Class, and Gymnasium says: {error}") from None
        self._space: Any = self._env.action_space
        self._names, self._render = [str(name) for name in action_names], render
        if action_names and len(action_names) != getattr(self._space, "n", None):
            raise InputError(f"action_names has {len(action_names)} entries, and the actions are {self._space}.")
        self._instruction = self._describe_actions()

    def reset(self, task: Task) -> list[Any]:
        return [*self._shown(self._env.reset(seed=task.seed)[0]), f"\n{self._instruction}"]

    def step(self, action: Action) -> Transition:
        seen, reward, terminated, truncated, info = self._env.step(self._read(answer_span(action.text) or ""))
        if self._success(info):
            return Transition(self._shown(seen), float(reward), Ending.SUCCESS)
        ending = Ending.FAILURE if terminated else Ending.CUT_OFF if truncated else None
        return Transition(self._shown(seen), float(reward), ending)

    def reports_success(self) -> bool:
        """Looks for a success key in steps of random actions, since Gymnasium declares no keys of its info."""
        if self._success_key:
            return True
        self._space.seed(0)
        info, ended = self._env.reset(seed=0)[1], False
        for _ in range(_PROBE_STEPS):
            if self._success(info) is not None:
                break
            if ended:
                self._env.reset()
            _, _, terminated, truncated, info = self._env.step(self._space.sample())
            ended = terminated or truncated
        return self._success(info) is not None

    def close(self) -> None:
        self._env.close()

    def _success(self, info: Mapping[str, Any]) -> bool | None:
        """Whether the step succeeded, or None where the environment does not say."""
        if isinstance(lake := self._env.unwrapped, FrozenLakeEnv):  # which marks its goal on its map
            return bool(np.ravel(lake.desc)[lake.s] == b"G")
        keys = [self._success_key] if self._success_key else _SUCCESS_KEYS
        return next((bool(info[key]) for key in keys if key in info), None)

    def _describe_actions(self) -> str:
        space = self._space
        if isinstance(space, spaces.Discrete):
            choices = ", ".join(self._names) or f"a number from {space.start} to {space.start + space.n - 1}"
            return f"Reply with one action: {choices}."
        if isinstance(space, spaces.Box):
            return f"Reply with {space.low.size} numbers, from {_listed(space.low)} to {_listed(space.high)}."
        if isinstance(space, spaces.MultiDiscrete):
            last = space.start + space.nvec - 1
            return f"Reply with {last.size} whole numbers, from {_listed(space.start)} to {_listed(last)}."
        if isinstance(space, spaces.Text):
            return "Reply with your action."
        raise InputError(f"its actions are {space}. Use Discrete, MultiDiscrete, Box or Text, or subclass mmrl.Env.")

    def _read(self, text: str) -> Any:
        space, numbers = self._space, [float(number) for number in _NUMBER.findall(text)]
        if self._names:
            # The longest first, or "up-left" would also say "up" and "left".
            any_name = "|".join(map(re.escape, sorted(self._names, key=len, reverse=True)))
            said = {name.casefold() for name in re.findall(rf"(?<!\w)(?:{any_name})(?!\w)", text, re.I)}
            numbers = [float(space.start + index) for index, name in enumerate(self._names) if name.casefold() in said]
        action: Any = text
        if not isinstance(space, spaces.Text):
            whole = isinstance(space, spaces.Box) or all(number.is_integer() for number in numbers)
            if len(numbers) != np.prod(space.shape) or not whole:
                raise InvalidAction(self._instruction)
            action = np.array(numbers).astype(space.dtype).reshape(space.shape)
        if not space.contains(action):
            raise InvalidAction(self._instruction)
        return int(action) if isinstance(space, spaces.Discrete) else action

    def _shown(self, seen: Any) -> list[Any]:
        return [self._env.render()] if self._render else list(_parts(seen))


def _parts(seen: Any) -> Iterator[Any]:
    if isinstance(seen, Mapping):
        for name, value in seen.items():
            yield from (f"\n{name}: ", *_parts(value))
    elif isinstance(seen, tuple):
        for value in seen:
            yield from (*_parts(value), " ")
    elif isinstance(seen, str) or (getattr(seen, "dtype", None) == np.uint8 and np.ndim(seen) == 3):
        yield seen
    elif np.size(seen) > _MOST_VALUES:
        raise InputError(f"its observation has {np.size(seen)} numbers. Set env.options.render=true to show a picture.")
    else:
        yield _listed(seen)


def _listed(values: Any) -> str:
    text = ", ".join(f"{value:.4g}" if isinstance(value, float) else str(value) for value in np.ravel(values).tolist())
    return f"[{text}]" if np.ndim(values) else text
