"""Lets the runs of learning.py share the frozen tower's work, and charges each as if it had done that work alone."""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import psutil
import safetensors.torch
import torch

from mmrl.models.feature_cache import host_copies
from mmrl.models.tower_passes import Pixels, TowerOutput, TowerPasses
from mmrl.training import progress
from mmrl.types import Media

_run_tower = TowerPasses.run


def cpu_time_with_workers() -> float:
    """The CPU seconds of this process and all below it, such as browsers. One that has ended counts in its parent's."""
    total = sum(os.times()[:4])
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            total += sum(child.cpu_times()[:4])
    return total


@dataclass
class TrainingClock:
    """Times a run's steps. An output of the tower that is found in `store` costs the seconds that it first took."""

    store: Path
    now: Callable[[], float]
    tower_seconds: float = 0.0  # within steps
    _saved: float = 0.0
    _is_in_step: bool = False

    @contextmanager
    def timing(self) -> Iterator[None]:
        self.store.mkdir(parents=True, exist_ok=True)
        with (
            mock.patch.object(progress, "time", SimpleNamespace(perf_counter=self._read)),
            mock.patch.object(TowerPasses, "run", lambda *arguments: self._outputs(*arguments)),
        ):
            yield

    def _read(self) -> float:
        self._is_in_step = not self._is_in_step  # a step reads the time as it starts and as it ends
        return self.now() + self._saved

    def _outputs(
        self, passes: TowerPasses, images: Sequence[Media], load: Callable[[Media], Pixels]
    ) -> Iterator[TowerOutput]:
        family = passes._family
        weights = list(family.tower.parameters())  # two models' towers may differ only in their values
        tower = f"{sum(map(torch.numel, weights))}-{weights[0].double().sum():.6f}-{family.tower.dtype}"
        for media in images:
            started, path = time.process_time(), self.store / f"{tower}-{family.max_pixels}-{media.key}.safetensors"
            if not path.exists():
                (output,) = _run_tower(passes, [media], load)
                seconds = time.process_time() - started
                made = {"states": host_copies(output.states)[0], "seconds": torch.tensor(seconds)}
                safetensors.torch.save_file(made, draft := self.store / str(os.getpid()))
                draft.replace(path)
            stored = safetensors.torch.load_file(path)
            self._saved += (seconds := stored["seconds"].item()) - (time.process_time() - started)
            self.tower_seconds += seconds * self._is_in_step
            yield TowerOutput(media, [stored["states"]], None)
