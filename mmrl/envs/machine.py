"""Where an environment's workers run. `Machine` is the one that this process is on."""

import os
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Protocol

import psutil

from mmrl.envs.loading import make_env
from mmrl.envs.wrapper import EnvWrapper
from mmrl.workers import Worker, WorkerLost


class PlaceLost(WorkerLost):
    """A worker went with the place where it ran, such as a cluster's node."""


class EnvWorker(Protocol):
    """A `Worker` whose function is a `EnvWrapper`, wherever it runs."""

    name: str
    calls: int

    def call(self, /, *args: Any, deadline: float) -> Any: ...

    def interrupt(self) -> None: ...

    def close(self) -> None: ...

    def memory(self) -> int:
        """Resident bytes of the process and its descendants."""

    def find_place(self) -> bool:
        """Whether it has somewhere to run now."""


class Site(Protocol):
    def worker(self, name: str, options: Mapping[str, Any]) -> EnvWorker: ...

    def close(self) -> None:
        """Once its workers are closed."""


class Machine:
    def __init__(self, env: str, start_deadline: float, gpu: str | None = None) -> None:
        self._env, self._start_deadline, self._gpu = env, start_deadline, gpu
        self._scratch = tempfile.TemporaryDirectory(prefix="mmrl-", ignore_cleanup_errors=True)

    def worker(self, name: str, options: Mapping[str, Any]) -> EnvWorker:
        place = self._scratch.name, self._gpu
        return _Process(name, _serve, self._env, options, *place, start_deadline=self._start_deadline)

    def close(self) -> None:
        self._scratch.cleanup()


class _Process(Worker):
    def memory(self) -> int:
        total = 0
        with suppress(psutil.Error):
            for process in [leader := psutil.Process(self.pid), *leader.children(recursive=True)]:
                with suppress(psutil.Error):
                    total += process.memory_info().rss
        return total

    def find_place(self) -> bool:
        return True


def _serve(name: str, options: Mapping[str, Any], scratch: str, gpu: str | None) -> EnvWrapper:
    """A killed browser leaves its profile behind, so temporary files go where `Machine` will remove them."""
    os.environ["TMPDIR"] = tempfile.tempdir = scratch
    if gpu:  # or the simulators of all ranks would take the first
        os.environ["CUDA_VISIBLE_DEVICES"] = gpu
    return make_env(name, options)
