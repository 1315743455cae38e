"""Sends a run's progress to wandb, TensorBoard and MLflow.

Each logger has a process of its own, fed by a thread, so one that fails, hangs or lags costs training nothing.
"""

import threading
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from queue import SimpleQueue
from typing import Any

from mmrl.config.schema import Config
from mmrl.errors import InputError, RunError
from mmrl.log import log
from mmrl.runs.callbacks import Callback, Training
from mmrl.runs.folder import RunFolder
from mmrl.runs.privacy import shareable
from mmrl.runs.tracking.entries import Entry, evaluation_entry, step_entry
from mmrl.runs.tracking.loggers import LOGGERS
from mmrl.workers import Worker

DEADLINE = 120.0  # seconds, for each call and for finishing
_BACKLOG = 1000
_SAMPLES_EVERY = 10


def check_loggers(config: Config) -> None:
    for name in config.run.loggers:
        if find_spec(name) is None:
            raise InputError(f"run.loggers: {name} is not installed. Run: pip install {name}")


class Loggers(Callback):
    """Sends metrics and samples to the loggers of `run.loggers`. One that is new to a run gets its history."""

    def __init__(self) -> None:
        self._feeds: list[_Feed] = []

    def on_start(self, training: Training) -> None:
        folder, settings = RunFolder(training.dir), {k: shareable(k, value) for k, value in training.settings.items()}
        history = folder.metrics()
        for name in dict.fromkeys(training.settings["run.loggers"]):
            is_new = not (folder.path / name).exists()
            self._feeds.append(feed := _Feed(name, folder.path / name, settings, len(history)))
            if is_new and history:
                tests = [evaluation_entry(n, own | {"split": "test"}) for n, own in folder.evaluations().items()]
                feed.put(sorted([*(step_entry(m, ()) for m in history), *tests], key=lambda entry: entry.step))

    def on_step(self, training: Training, metrics: Mapping[str, Any]) -> None:
        shown = training.step == 1 or training.step % _SAMPLES_EVERY == 0
        for feed in self._feeds:
            feed.put([step_entry(metrics, training.groups if shown else ())])

    def on_evaluation(self, training: Training, result: Mapping[str, Any]) -> None:
        saved = RunFolder(training.dir).eval_dir(training.step) if result["split"] == "test" else None
        for feed in self._feeds:
            feed.put([evaluation_entry(training.step, result, saved)])

    def on_end(self, training: Training) -> None:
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
