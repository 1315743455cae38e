"""A checkpoint holds all that a run needs to go on, as safetensors and JSON. Nothing is pickled."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from mmrl.config.schema import Config
from mmrl.errors import RunError
from mmrl.models.policies import build_policy
from mmrl.models.policy import Policy
from mmrl.models.tensor_files import LazyTensors, write_tensors
from mmrl.ranks import Ranks
from mmrl.runs import files, identity
from mmrl.runs.base_model import changed_parts, refuse_other_base, require_folder
from mmrl.runs.checksums import write_checksums
from mmrl.runs.folder import RunFolder
from mmrl.runs.state import read_state, write_state

WEIGHTS, OPTIMIZER, REFERENCE = "weights.safetensors", "optimizer.safetensors", "reference.safetensors"
_WHERE = "Say where it is now with model.name=FOLDER, or in Python with load_agent(..., base=FOLDER)."


@dataclass(frozen=True)
class Checkpoint:
    """A stage's weights, optimiser, reference and memory. Each tensor is whole, so any number of ranks can read it.

    The tensors are gathered or read one at a time, and no process ever holds them all.
    """

    weights: Mapping[str, Tensor]
    optimizer: Mapping[str, Tensor]
    reference: Mapping[str, Tensor]  # empty unless the stage has one
    state: Mapping[str, Any]  # the task order, and what each source remembers

    def save(self, path: Path, ranks: Ranks) -> None:
        """All ranks call it together. They gather each tensor, and the first writes it."""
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
        """The `RunFolder` has found it whole when it chose the step."""
        weights, optimizer, reference = (read_tensors(path, name) for name in (WEIGHTS, OPTIMIZER, REFERENCE))
        return cls(weights, optimizer, reference, read_state(path))


def read_tensors(checkpoint: Path, name: str) -> LazyTensors:
    """The file stays open for as long as they are kept. It is not mapped, so what was read does not stay resident."""
    with _reading(path := checkpoint / name):
        file: Any = safe_open(path, "pt", backend="pread")

    def read(key: str) -> Tensor:
        with _reading(path):
            tensor: Tensor = file.get_tensor(key)
        return tensor

    return LazyTensors({key: partial(read, key) for key in file.keys()})  # noqa: SIM118 - it is no dict


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise RunError(f"Cannot read {path}: {error}. Run the same command again.") from None


def starting_policy(config: Config, will_shard: bool = False) -> Policy:
    """The policy before any training. An exported adapter is merged only into the model that it was trained on."""
    require_folder(config.model.name, _WHERE)
    policy = build_policy(config, will_shard)
    refuse_other_base(config.model.adapter, config.model.name, "Set model.name to the original.")
    return policy


def refuse_other_model(folder: RunFolder, config: Config, policy: Policy) -> None:
    """Unless `policy` was built from the model that the run started from."""
    parts = changed_parts(folder.manifest().get("base_model"), config.model.name)
    changes = identity.changed_content(folder, {identity.MODEL: policy.fingerprint})
    named = [f"the base model's {part} changed (model.name)" for part in parts if not (changes and part == "weights")]
    identity.refuse(folder, changes + named, f"The run needs the original. {_WHERE}")


def open_policy(folder: RunFolder, config: Config, step: int) -> Policy:
    """The run's policy as it was after `step`."""
    policy = starting_policy(config)
    refuse_other_model(folder, config, policy)
    if step:
        policy.load_weights(read_tensors(folder.checkpoint_dir(step), WEIGHTS))
        policy.version = step
    return policy
