"""The modality adapter for what a robot observes."""

import hashlib

import numpy as np

from mmrl.errors import InputError
from mmrl.modalities.base import Budget, Modality
from mmrl.modalities.image import frozen_pixels, image_digest
from mmrl.types import Camera, RobotState, View


class RobotModality(Modality[Camera | RobotState]):
    """Cameras, which are shown as images, and the proprioceptive state, which only an action head can read."""

    name, noun, part_types = "robot", "a robot's observation", (Camera, RobotState)
    preview_scale = 0.5  # there are several at each of many steps

    def frozen(self, part: Camera | RobotState) -> Camera | RobotState:
        if isinstance(part, Camera):
            return Camera(frozen_pixels(part.source), str(part.name))
        try:
            values = np.array(part.values, np.float32)
            if values.ndim == 1 and np.isfinite(values).all():
                return RobotState(values)
        except (TypeError, ValueError):
            pass
        raise InputError(f"a RobotState holds {part.values!r:.80}. Give a flat list of finite numbers.")

    def digest(self, part: Camera | RobotState) -> str:
        if isinstance(part, Camera):
            return image_digest(part.source)
        return hashlib.sha256(part.values.tobytes()).hexdigest()

    def views(self, part: Camera | RobotState, budget: Budget) -> list[View]:
        return [View(part)] if isinstance(part, Camera) else list(super().views(part, budget))
