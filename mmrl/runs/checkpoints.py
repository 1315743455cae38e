"""A checkpoint holds all that a run needs to go on, as safetensors and JSON. Nothing is pickled."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from mmrl.config.schema import Config
from mmrl.errors import RunError
from mmrl.models.policies import build_policy
from mmrl.models.policy import Policy
from mmrl.runs import files, identity
from mmrl.runs.checksums import write_checksums
from mmrl.runs.folder import RunFolder
from mmrl.runs.state import read_state, write_state

WEIGHTS, OPTIMIZER, REFERENCE = "weights.safetensors", "optimizer.safetensors", "reference.safetensors"


@dataclass(frozen=True)
class Checkpoint:
    weights: Mapping[str, Tensor]
    optimizer: Mapping[str, Tensor]
    reference: Mapping[str, Tensor]  # empty unless the stage has one
    state: Mapping[str, Any]  # the task order, and what each source remembers

    def save(self, path: Path) -> None:
        with files.atomically(path) as draft:
            draft.mkdir()
            for name, tensors in ((WEIGHTS, self.weights), (OPTIMIZER, self.optimizer), (REFERENCE, self.reference)):
                save_file({key: tensor.detach().contiguous() for key, tensor in tensors.items()}, draft / name)
            write_state(draft, self.state)
            write_checksums(draft)

    @classmethod
    def read(cls, path: Path) -> "Checkpoint":
        """The `RunFolder` has found it whole when it chose the step."""
        weights, optimizer, reference = (read_tensors(path, name) for name in (WEIGHTS, OPTIMIZER, REFERENCE))
        return cls(weights, optimizer, reference, read_state(path))


def read_tensors(checkpoint: Path, name: str) -> dict[str, Tensor]:
    try:
        return load_file(checkpoint / name)
    except (OSError, SafetensorError) as error:
        raise RunError(f"Cannot read {checkpoint / name}: {error}. Run the same command again.") from None


def open_policy(folder: RunFolder, config: Config, step: int) -> Policy:
    """The run's policy as it was after `step`."""
    policy = build_policy(config)
    changes = identity.changed_content(folder, {identity.MODEL: policy.fingerprint})
    identity.refuse(folder, changes, f"Put the original back, or correct its path in {folder.config_file}.")
    if step:
        policy.load_weights(read_tensors(folder.checkpoint_dir(step), WEIGHTS))
        policy.version = step
    return policy
