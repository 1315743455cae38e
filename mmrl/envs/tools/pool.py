"""Runs the tool calls of many episodes side by side, in processes that can be killed."""

from collections import Counter
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from queue import LifoQueue

from mmrl.envs.observations import observation_digest
from mmrl.envs.tools.calling import open_tools
from mmrl.envs.wrapper import StepResult
from mmrl.errors import InputError, InvalidAction, MendableError
from mmrl.log import log
from mmrl.modalities import modality_of, timed
from mmrl.types import Action, Command, Ending, Image, Observation, Task, Text
from mmrl.workers import Worker, WorkerError, WorkerLost

_HOPELESS = 16  # failures of a tool that has never worked


class ToolPool:
    """Answers tool calls as an environment answers actions: with a future `StepResult`.

    Whatever goes wrong, the policy is told and may try again.
    """

    def __init__(self, codes: Sequence[str | bytes], processes: int) -> None:
        self._workers = [Worker("for tools", open_tools, codes) for _ in range(processes)]
        self._idle: LifoQueue[Worker] = LifoQueue()  # so that no more are started than are needed
        for worker in self._workers:
            self._idle.put(worker)
        self._threads = ThreadPoolExecutor(processes, "mmrl-tools")
        self._calls: list[Future[StepResult]] = []
        self._warned: set[str] = set()
        self._failures: Counter[str] = Counter()
        self._working: set[str] = set()

    def submit(self, action: Action, task: Task, image: Image | None, state: str, last: bool) -> Future[StepResult]:
        """Starts a call. Its boxes refer to `image`. A refused call leaves the episode in its `state`."""

        def answer() -> StepResult:
            ending = Ending.CUT_OFF if last else None
            try:
                if action.command is None:
                    raise InvalidAction(action.error)
                result = _with_frames(self._call(action.command, task, image))
            except InvalidAction as reason:
                return StepResult(Observation((Text(f"Error: {reason}"),), "tool"), state, ending=ending, invalid=True)
            return StepResult(result, observation_digest(result), ending=ending)

        self._calls.append(self._threads.submit(answer))
        return self._calls[-1]

    def flush(self) -> None:
        """Waits for every call, so that the next actions are sampled in one batch."""
        wait(self._calls)
        self._calls.clear()

    def reclaim(self) -> None:
        for call in self._calls:
            call.cancel()
        while wait(self._calls, timeout=0.05).not_done:
            for worker in self._workers:
                worker.interrupt()
        self._calls.clear()

    def close(self) -> None:
        self.reclaim()
        for worker in self._workers:
            worker.close()
        self._threads.shutdown()

    def _call(self, call: Command, task: Task, image: Image | None) -> Observation:
        tool = next(own for own in task.tools if own.name == call.name)
        source = image and image.source  # which the worker decodes
        known = {"task": task.without_settings(), "image": source, "video": next(iter(task.videos), None)}
        for name in (name for name in tool.supplied if known[name] is None):
            raise InvalidAction(f"No {name} has been shown.")
        supplied, worker = {name: known[name] for name in tool.supplied}, self._idle.get()
        try:
            result: Observation = worker.call(tool.code, call.arguments, supplied, deadline=tool.deadline)
        except WorkerError as error:
            if error.kind == InvalidAction.__name__:
                raise InvalidAction(error.message) from None
            raise self._failure(call, f"{error.kind}: {error.message:.300}") from None
        except WorkerLost as error:
            raise self._failure(call, str(error).replace(f"The worker {worker.name}", "It")) from None
        finally:
            self._idle.put(worker)
        self._working.add(call.name)
        return result

    def _failure(self, call: Command, cause: str) -> InvalidAction | MendableError:
        self._failures[call.name] += 1
        if call.name not in self._working and self._failures[call.name] >= _HOPELESS:
            return MendableError(
                f"The tool {call.name} has failed {_HOPELESS} times, and never worked. The latest: {cause}\n"
                "Mend it. To refuse a call's arguments, raise mmrl.InvalidAction.",
                "tools.use",
            )
        if (kind := f"{call.name} {cause.partition(':')[0]}") not in self._warned:
            self._warned.add(kind)
            log.warning(
                f"The tool {call.name} failed on {dict(call.arguments)!r:.200}. {cause}\n"
                "The policy is told of this and of later failures, which count among `invalid_actions`."
            )
        return InvalidAction(f"{call.name} failed. {cause}")


def _with_frames(result: Observation) -> Observation:
    """Refuses a result that holds a part of a clip with no frames in it."""
    for part in timed(result.media):
        try:
            modality_of(part).check(part)
        except InputError as error:  # its message names the file, and a name can give the answer away
            log.debug(error)
            raise InvalidAction(f"The {modality_of(part).name} has no frames there.") from None
    return result
