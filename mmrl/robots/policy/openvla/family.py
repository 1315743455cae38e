"""OpenVLA and OpenVLA-OFT: a Llama 2 that writes its moves as tokens."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import PIL.Image
from torch import nn

from mmrl.config.robot import RobotConfig
from mmrl.errors import InputError
from mmrl.log import log
from mmrl.models.families.base import ProcessedImage
from mmrl.models.policy import Policy
from mmrl.robots.embodiment import Embodiment
from mmrl.robots.policy.checkpoints import Json, loading
from mmrl.robots.policy.openvla.processor import write_settings
from mmrl.robots.policy.openvla.reader import OftReader
from mmrl.robots.policy.openvla.statistics import STATISTICS, entry_of, norm_stats, scale_of
from mmrl.robots.policy.readers import Reader
from mmrl.robots.policy.token_readers import SequentialReader
from mmrl.robots.policy.vla import VlaFamily


class OpenVla(VlaFamily):
    """The parts, prompt and export of OpenVLA and OpenVLA-OFT."""

    tower_path = "vision_backbone"
    connector_path = "projector"
    language_path = "language_model.model"

    _statistics: Json  # an export's `norm_stats`

    @property
    def backbone(self) -> Any:
        return self.model

    @property
    def unused(self) -> list[nn.Module]:
        return list(self.model.vision_backbone.unused)

    @property
    def is_causal(self) -> bool:
        return not self.config.is_parallel

    def sharing_obstacle(self) -> str | None:
        return super().sharing_obstacle() if self.is_causal else "its tokens attend in both directions"

    def stop_token_ids(self) -> set[int]:
        return {self.processor.tokenizer.eos_token_id}

    def prepare(self, image: PIL.Image.Image, **options: Any) -> ProcessedImage:
        side, patch = self.config.vision_config.image_size, self.config.vision_config.patch_size
        placeholder = self.processor.image_token * (side // patch) ** 2
        return ProcessedImage({"pixel_values": self.processor.pixel_values(image)}, placeholder, side**2)

    def prompt(self, instruction: str, state: Sequence[float], cameras: int) -> str:
        """It holds no state. Its last space is a token of its own, as before the actions in training."""
        start = self.processor.tokenizer.bos_token + self.processor.image_token * cameras
        return f"{start}In: What action should the robot take to {instruction.lower()}?\nOut: "

    def reader(self, policy: Policy, robot: RobotConfig, embodiment: Embodiment) -> Reader:
        if robot.cameras is None and len(embodiment.cameras) > 1:
            raise InputError(
                f"An OpenVLA does not record its cameras, and this robot has {', '.join(embodiment.cameras)}. "
                "List those that it was trained with in robot.cameras. Most have one, of the whole scene."
            )
        for key, entry in self._own_statistics(embodiment).items():
            actions = entry["action"]
            is_from_0_to_1 = not actions.get("mask", [True])[-1] and actions["q01"][-1] >= 0
            if is_from_0_to_1 and embodiment.gripper_open is not None and embodiment.gripper != "open_is_1":
                raise InputError(
                    f"For {key}, this OpenVLA opens with 1 and closes with 0. Set robot.gripper=open_is_1."
                )
            if key.startswith("libero") and embodiment.orientation != "mirrored":
                log.warning(f"The usual data set {key} has mirrored pictures. For it, set robot.orientation=mirrored.")
        return (SequentialReader if self.is_causal else OftReader)(policy, robot, embodiment)

    def keep_statistics(self, embodiment: Embodiment) -> None:
        self._statistics = self._own_statistics(embodiment) or {"fine_tuning": entry_of(embodiment.actions)}

    def _own_statistics(self, embodiment: Embodiment) -> Json:
        """The checkpoint's entry that the run uses, if any, under its key."""
        checkpoint = self.processor.checkpoint
        with loading(checkpoint.name):
            used = {key: own for key, own in norm_stats(checkpoint).items() if scale_of(own) == embodiment.actions}
        key = checkpoint.config.get("unnorm_key")
        return {key: used[key]} if key in used else dict([*used.items()][-1:])

    def save(self, folder: Path) -> None:
        """Saves upstream's layout. Its config.json is the checkpoint's own, with the run's statistics alone."""
        super().save(folder)
        changes = {"norm_stats": self._statistics, "unnorm_key": next(iter(self._statistics))}
        changes["torch_dtype"] = str(self.model.dtype).removeprefix("torch.")
        write_settings(folder / "config.json", self.processor.checkpoint.config | changes)
        write_settings(folder / STATISTICS, self._statistics)
