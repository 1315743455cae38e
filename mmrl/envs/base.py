"""The interface that an environment implements."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, ClassVar

from mmrl.syntax.commands import SCREEN_ACTIONS, Actions
from mmrl.types import Action, Command, Ending, Task


@dataclass(frozen=True)
class Transition:
    """The result of an action: the next observation and a reward, or how the episode ended.

    `ending` is `success`, `failure`, or `cut_off` for a time limit of the environment's own.
    """

    observation: Any = None
    reward: float = 0.0
    ending: Ending | str | None = None


class Env:
    """Base class of environments. A recipe names one as `env: file.py:Class`. `env.options` go to the constructor.

    An observation is text, an `Image`, a `Screenshot`, a PIL image, or a list of those. An instance runs one
    episode at a time, and may be replaced between any two.
    """

    actions: Actions = SCREEN_ACTIONS
    """What the policy may do on a `Screenshot`: `{name: {argument: kind}}`."""
    kept_scenes: int = 1
    """With `scene_key`: how many scenes an instance keeps built. It is taken to drop the least recently used."""
    wrapper_class: ClassVar[str] = "mmrl.envs.wrapper:EnvWrapper"  # the class that mmrl runs it in
    interface: ClassVar[str | None] = None  # how its observations become contexts, if not in the usual way

    def reset(self, task: Task) -> Any:
        """The first observation, which the task's prompt follows. It must depend on the task alone, seed included."""
        raise NotImplementedError(f"{type(self).__name__} needs a method reset(task).")

    def step(self, action: Action) -> Transition:
        """Carry out `action.command` on a screen, or else `action.text`. Raise `InvalidAction` to refuse it."""
        raise NotImplementedError(f"{type(self).__name__} needs a method step(action).")

    def refused(self, reason: str) -> Transition:
        """The transition after an action that could not be parsed, or that `step` refused."""
        return Transition(f"Invalid action. {reason}")

    def solved_at_reset(self) -> bool:
        """Whether the task needs no action, which makes it an error. Only `step` can report a success."""
        return False

    def reports_success(self) -> bool:
        """Whether an episode can end in `success`. Some Gymnasium environments never say."""
        return True

    def expert(self) -> Command | str | None:
        """The expert's next action, if one is known. Demonstrations are made of these."""
        return None

    def scene_key(self, task: Task) -> Hashable:
        """Name what is slow to build for this task, so that its episodes go to a worker that has built it.

        Any instance may be asked, even during an episode, and may still be given any task.
        """
        return None

    def final_view(self) -> Any:
        """What a judge and the demo are shown after the last action, if its transition had no observation."""
        return None

    def end_episode(self) -> None:
        """Called after each episode, however it ended, unless its worker was killed."""

    def close(self) -> None:
        """Called when the instance is no longer needed."""
