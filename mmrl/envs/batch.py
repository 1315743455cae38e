"""A pool over a vectorised simulator, which steps many episodes at once."""

from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from mmrl.config.tasks import EnvConfig
from mmrl.envs.affinity import Affinity
from mmrl.envs.pool import EnvFault, Pool, WorkerPool
from mmrl.errors import InputError


@dataclass(frozen=True)
class _Slot:
    pool: "BatchPool"
    number: int

    def call(self, method: str, *arguments: Any) -> Future[Any]:
        if method not in self.pool.gathered:
            return self.pool.worker.call(method, *arguments)
        future: Future[Any] = Future()
        self.pool.gathered[method][self.number] = arguments, future
        return future


class BatchPool(Pool):
    """The slots of one batched simulator. Their calls are gathered, and made together."""

    def __init__(self, config: EnvConfig, gpu: str | None) -> None:
        options = {**config.options, "slots": config.batch}
        self._workers = WorkerPool(config.model_copy(update={"batch": None, "workers": 1, "options": options}), gpu)
        self._size = config.processes
        self.reclaim()

    def lease(self, affinity: Affinity | None = None) -> _Slot | None:
        return _Slot(self, self._free.pop()) if self._free else None

    def release(self, lease: _Slot, fault: EnvFault | None = None) -> None:
        self._free.append(lease.number)
        self.worker.faults = int(fault is not None)

    def flush(self) -> None:
        """Sends the gathered resets, or else the steps. A step moves every slot, so it waits for all resets."""
        method = "reset" if self.gathered["reset"] else "step"
        if not (calls := self.gathered[method]):
            return
        try:
            replies = self.worker.call(f"{method}_slots", {slot: call[0] for slot, call in calls.items()}).result()
        except EnvFault as fault:  # every episode was in that process
            for own in self.gathered.values():
                while own:
                    own.popitem()[1][1].set_exception(fault)
        else:
            for slot, reply in replies.items():
                if isinstance(reply, InputError):
                    calls.pop(slot)[1].set_exception(EnvFault(str(reply)))
                else:
                    calls.pop(slot)[1].set_result(reply)

    def reclaim(self) -> None:
        self._workers.reclaim()
        worker = self._workers.lease()
        assert worker is not None
        self.worker, self._free = worker, list(reversed(range(self._size)))
        self.gathered: dict[str, dict[int, tuple[tuple[Any, ...], Future[Any]]]] = {"reset": {}, "step": {}}

    def close(self) -> None:
        self._workers.close()
