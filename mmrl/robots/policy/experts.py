"""What models with a flow-matching action expert share, in loading their weights and in reading prompts."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from mmrl.config.schema import Config
from mmrl.errors import InputError
from mmrl.models.architecture import Architecture
from mmrl.robots.policy.checkpoints import loading


class ExpertArchitecture(Architecture):
    """Loads a vision-language model with an action expert, which reads its keys and values."""

    has_expert = True

    def check_recipe(self, config: Config) -> None:
        kind = self.config.model_type
        if not config.robot.is_flow:
            raise InputError(
                f"model.name is a {kind}, which acts by flow matching. Set robot.head to flow_sde or flow_noise."
            )
        if config.train.activation_checkpointing or config.robot.reads != ["language"]:
            raise InputError(
                f"A {kind} reads its backbone's keys and values. Unset robot.reads and train.activation_checkpointing."
            )

    def explaining(self) -> AbstractContextManager[None]:
        return loading(self._name)

    def on_meta(self) -> Any:
        with self.explaining(), torch.device("meta"):
            return self.auto_class(deepcopy(self.config)).eval()

    def converts_to(self, dtype: torch.dtype | None) -> bool:
        return False  # its weights are not read by transformers

    def _load_whole(self, folder: str | None, config: Any, dtype: torch.dtype | None, **source: Any) -> Any:
        """Calls `from_pretrained`, and refuses weights that are missing, left over or of another shape."""
        options = {"config": config, "output_loading_info": True, "ignore_mismatched_sizes": True}
        options["use_kernels"] = False  # those from the Hub are chosen for inference
        model, report = self.auto_class.from_pretrained(folder, dtype=dtype or torch.float32, **options, **source)
        faults = {
            "lacks {} weights": report["missing_keys"],
            "has {} weights of the wrong shape": [key for key, *_ in report["mismatched_keys"]],
            "has {} weights that the model has no place for": report["unexpected_keys"],
        }
        for fault, keys in faults.items():
            if keys:
                raise InputError(
                    f"model.name: {self._name} {fault.format(len(keys))}, such as {min(keys)}. "
                    "Use a whole checkpoint, with the config.json that it was saved with."
                )
        return model


def require_room(kind: str, needs: Mapping[str, tuple[int, float]]) -> None:
    """Refuses a robot that needs more than the model takes. `needs` gives each size, and the model's limit on it."""
    for what, (wanted, most) in needs.items():
        if wanted > most:
            raise InputError(f"This {kind} takes at most {most} as {what}, which is {wanted}.")


def padded_prompts(prompts: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Pads embeddings [tokens, width] on the right. Gives [N, tokens, width], and a mask [N, tokens] of real tokens."""
    embeddings = pad_sequence(list(prompts), batch_first=True)
    lengths = torch.tensor([[len(own)] for own in prompts], device=embeddings.device)
    return embeddings, torch.arange(embeddings.shape[1], device=embeddings.device) < lengths
