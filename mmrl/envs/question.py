"""A question is an episode of one step, and of one more for each call of a tool."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

from mmrl.envs.base import Env, Transition
from mmrl.envs.pool import LocalLease, Pool
from mmrl.envs.tools.calling import Toolbox
from mmrl.envs.wrapper import EnvWrapper
from mmrl.types import Action, Ending, Observation, Task, Text


class Question(Env):
    def __init__(self, toolbox: Toolbox) -> None:
        self._toolbox = toolbox

    def reset(self, task: Task) -> Observation:
        self._task = task
        return Observation(())  # there is nothing to see but the task's prompt

    def step(self, action: Action) -> Transition:
        """Only the rewards know whether an answer is right; they turn a failure into a success."""
        if action.command and self._task.tools:
            return Transition(self._toolbox.call(action.command, self._task))
        return Transition(ending=Ending.CUT_OFF if action.cut_off else Ending.FAILURE)

    def refused(self, reason: str) -> Transition:
        return Transition(Observation((Text(f"Error: {reason}"),), "tool"))


class QuestionPool(Pool):
    """A round's calls run side by side. All are waited for, so that the next actions are sampled in one batch."""

    def __init__(self, processes: int) -> None:
        self._toolbox, self._threads = Toolbox(processes), ThreadPoolExecutor(processes, "mmrl-tools")
        self._calls: list[Future[Any]] = []

    def lease(self) -> "_QuestionLease":
        return _QuestionLease(EnvWrapper(Question(self._toolbox), to_observation=lambda seen: seen), self._submit)

    def release(self, lease: Any, fault: Exception | None = None) -> None:
        return

    def flush(self) -> None:
        wait(self._calls)
        self._calls.clear()

    def reclaim(self) -> None:
        for call in self._calls:
            call.cancel()
        while wait(self._calls, timeout=0.05).not_done:
            self._toolbox.interrupt()
        self._calls.clear()

    def close(self) -> None:
        self.reclaim()
        self._toolbox.close()
        self._threads.shutdown()

    def _submit(self, host: EnvWrapper, *arguments: Any) -> Future[Any]:
        self._calls.append(self._threads.submit(host, *arguments))
        return self._calls[-1]


class _QuestionLease(LocalLease):
    """Only a step that calls a tool is worth a thread."""

    def __init__(self, host: EnvWrapper, submit: Callable[..., Future[Any]]) -> None:
        super().__init__(host)
        self._submit = submit

    def call(self, method: str, *arguments: Any) -> Future[Any]:
        if method == "step" and arguments[0].command:
            return self._submit(self.host, method, *arguments)
        return super().call(method, *arguments)
