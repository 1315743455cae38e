"""Saves and reads checkpoints: all that a run needs to resume, as safetensors and JSON. Nothing is pickled."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from mmrl.errors import RunError, explaining
from mmrl.models.tensor_files import LazyTensors, write_tensors
from mmrl.ranks import Ranks
from mmrl.runs import files
from mmrl.runs.checksums import OPTIMIZER, REFERENCE, WEIGHTS, write_checksums
from mmrl.runs.state import read_state, write_state


@dataclass(frozen=True)
class Checkpoint:
    """A stage's weights, optimiser, KL reference and state. Each tensor is whole, so any number of ranks can read it.

    The tensors are gathered or read one at a time, and no process ever holds them all.
    """

    weights: Mapping[str, Tensor]
    optimizer: Mapping[str, Tensor]
    reference: Mapping[str, Tensor]  # empty unless the stage has one
    state: Mapping[str, Any]  # the task order, and what each source remembers

    def save(self, path: Path, ranks: Ranks) -> None:
        """Saves it atomically. All ranks call it together: they gather each tensor, and the first writes it."""
        contents = {WEIGHTS: self.weights, OPTIMIZER: self.optimizer, REFERENCE: self.reference}
        gathered = (tensors[name] for tensors in contents.values() for name in tensors)

        def write() -> None:
            try:
                with files.atomically(path) as draft:
                    draft.mkdir()
                    for file, tensors in contents.items():
                        write_tensors(draft / file, tensors, gathered)
                    write_state(draft, self.state)
                    write_checksums(draft)
            except RunError:
                only_gather()  # or the others would wait in the next gather, and never hear of a full disk
                raise

        def only_gather() -> None:
            while next(gathered, None) is not None:
                pass

        ranks.each(write if ranks.is_first else only_gather)

    @classmethod
    def read(cls, path: Path) -> "Checkpoint":
        """Opens a checkpoint, whose checksums the `RunFolder` verified when it chose the step."""
        weights, optimizer, reference = (read_tensors(path, name) for name in (WEIGHTS, OPTIMIZER, REFERENCE))
        return cls(weights, optimizer, reference, read_state(path))


def read_tensors(checkpoint: Path, name: str) -> LazyTensors:
    """Opens a checkpoint's file, whose tensors are read on access. It is not mapped, so none stays resident."""
    path, again = checkpoint / name, "Run the same command again."
    reading = partial(explaining, f"Cannot read {path}", OSError, SafetensorError, remedy=again, raises=RunError)
    with reading():
        file: Any = safe_open(path, "pt", backend="pread")

    def read(key: str) -> Tensor:
        with reading():
            tensor: Tensor = file.get_tensor(key)
        return tensor

    return LazyTensors({key: partial(read, key) for key in file.keys()})  # noqa: SIM118 - it is no dict
