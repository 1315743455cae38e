"""Sends a run's progress to wandb and TensorBoard.

Each logger has a process of its own, fed by a thread, so one that fails, hangs or lags costs training nothing.
"""

import threading
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from mmrl.config.schema import Config
from mmrl.errors import InputError, RunError
from mmrl.log import log
from mmrl.runs.folder import RunFolder
from mmrl.runs.privacy import shareable
from mmrl.runs.tracking.entries import Entry, evaluation_entry, step_entry
from mmrl.runs.tracking.loggers import LOGGERS
from mmrl.types import Group
from mmrl.workers import Worker

DEADLINE = 120.0  # seconds, for each call and for finishing
_BACKLOG = 1000
_SAMPLES_EVERY = 10


def check_loggers(config: Config) -> None:
    for name in config.run.loggers:
        if find_spec(name) is None:
            raise InputError(f"run.loggers: {name} is not installed. Run: pip install {name}")


class Tracking:
    """Sends metrics and samples to the loggers. Make it after the folder is rewound: a new one gets the history."""

    def __init__(self, folder: RunFolder, config: Config, names: Sequence[str]) -> None:
        history, settings = folder.metrics(), {key: shareable(key, value) for key, value in config.flat().items()}
        self._feeds = []
        for name in dict.fromkeys(names):
            is_new = not (folder.path / name).exists()
            self._feeds.append(feed := _Feed(name, folder.path / name, settings, len(history)))
            if is_new and history:
                evaluations = [evaluation_entry(n, found, None) for n, found in folder.evaluations().items()]
                feed.put(sorted([*(step_entry(m, ()) for m in history), *evaluations], key=lambda entry: entry.step))

    def step(self, metrics: Mapping[str, Any], groups: Sequence[Group]) -> None:
        shown = metrics["step"] == 1 or metrics["step"] % _SAMPLES_EVERY == 0
        for feed in self._feeds:
            feed.put([step_entry(metrics, groups if shown else ())])

    def evaluation(self, step: int, result: Mapping[str, Any], saved: Path) -> None:
        for feed in self._feeds:
            feed.put([evaluation_entry(step, result, saved)])

    def close(self) -> None:
        for feed in self._feeds:
            feed.close()


class _Feed:
    def __init__(self, name: str, *arguments: Any) -> None:
        self._name, self._worker = name, Worker(name, LOGGERS[name], *arguments, start_deadline=DEADLINE)
        self._queue: SimpleQueue[Sequence[Entry] | None] = SimpleQueue()  # None closes it
        self._failed = False
        self._thread = threading.Thread(target=self._run, name=f"mmrl-{name}", daemon=True)
        self._thread.start()

    def put(self, entries: Sequence[Entry]) -> None:
        if self._queue.qsize() >= _BACKLOG:
            self._give_up(f"It is {_BACKLOG} steps behind.")
        if not self._failed:
            self._queue.put(entries)

    def close(self) -> None:
        self._queue.put(None)
        self._thread.join(DEADLINE)
        if self._thread.is_alive():
            self._give_up(f"It did not finish in {DEADLINE:g} s.")
            self._thread.join()

    def _run(self) -> None:
        try:
            while (entries := self._queue.get()) is not None and not self._failed:
                self._worker.call("write", entries, deadline=DEADLINE)
            if self._worker.pid and not self._failed:
                self._worker.call("close", deadline=DEADLINE)
        except RunError as error:
            self._give_up(str(error))
        finally:
            self._worker.close()

    def _give_up(self, cause: str) -> None:
        if not self._failed:
            self._failed = True
            log.warning(f"Training goes on without {self._name}, and metrics.jsonl has every number. {cause}")
            self._worker.interrupt()
