"""Runs the tool calls of many episodes side by side, in any environment."""

from concurrent.futures import Future, ThreadPoolExecutor, wait

from mmrl.envs.observations import observation_digest
from mmrl.envs.tools.calling import Toolbox
from mmrl.envs.wrapper import StepResult
from mmrl.errors import InvalidAction
from mmrl.types import Action, Ending, Image, Observation, Task, Text


class ToolPool:
    """Answers tool calls as an environment answers actions: with a future `StepResult`."""

    def __init__(self, processes: int) -> None:
        self._toolbox, self._threads = Toolbox(processes), ThreadPoolExecutor(processes, "mmrl-tools")
        self._calls: list[Future[StepResult]] = []

    def submit(self, action: Action, task: Task, image: Image | None, state: str, last: bool) -> Future[StepResult]:
        """Starts a call. Its boxes refer to `image`. A refused call leaves the episode in its `state`."""

        def call() -> StepResult:
            ending = Ending.CUT_OFF if last else None
            try:
                if action.command is None:
                    raise InvalidAction(action.error)
                result = self._toolbox.call(action.command, task, image)
            except InvalidAction as reason:
                return StepResult(Observation((Text(f"Error: {reason}"),), "tool"), state, ending=ending, invalid=True)
            return StepResult(result, observation_digest(result), ending=ending)

        self._calls.append(self._threads.submit(call))
        return self._calls[-1]

    def flush(self) -> None:
        """Waits for every call, so that the next actions are sampled in one batch."""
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
