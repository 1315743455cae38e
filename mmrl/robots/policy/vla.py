"""The base class of model families that were pretrained to act."""

from collections.abc import Sequence

from mmrl.config.robot import RobotConfig
from mmrl.models.families.base import Family
from mmrl.models.policy import Policy
from mmrl.robots.embodiment import Embodiment
from mmrl.robots.policy.readers import Reader


class VlaFamily(Family):
    """A vision-language-action model. It has a prompt of its own in place of a chat template, and its own reader."""

    @property
    def horizon(self) -> int:
        """The moves that it predicts at once."""
        return int(self.model.config.chunk_size)

    def prompt(self, instruction: str, state: Sequence[float], cameras: int) -> str:
        """The whole text of a context, with an image token for each camera."""
        raise NotImplementedError

    def reader(self, policy: Policy, robot: RobotConfig, embodiment: Embodiment) -> Reader:
        raise NotImplementedError

    def keep_statistics(self, embodiment: Embodiment) -> None:
        """Puts the run's statistics where an export's other readers look for them."""

    def stop_token_ids(self) -> set[int]:
        """None, since the model writes no text and has no generation config."""
        return set()
