"""What a robot's export holds beside the transformers model."""

from pathlib import Path

from mmrl.config.robot import RobotConfig
from mmrl.config.schema import ModelConfig
from mmrl.errors import InputError, explaining, parse_object
from mmrl.robots.embodiment import Embodiment
from mmrl.text_files import read_text

HEAD_FILE, ROBOT_FILE = "action_head.safetensors", "robot.json"


def robot_folder(model: ModelConfig) -> Path:
    """The folder that would hold those files: the adapter's if it has them, and else the model's."""
    return model.adapter if model.adapter and (model.adapter / ROBOT_FILE).is_file() else Path(model.name)


def read_robot(folder: Path) -> tuple[RobotConfig, Embodiment] | None:
    """The `robot` section and the embodiment that an export was trained with. None for any other model."""
    if not any((folder / name).is_file() for name in (HEAD_FILE, ROBOT_FILE)):
        return None
    if not (folder / HEAD_FILE).is_file():
        raise InputError(f"{folder} has a {ROBOT_FILE} and no {HEAD_FILE}. Export it again.")
    section = parse_object(read_text(file := folder / ROBOT_FILE), file)
    with explaining(f"{file} is damaged", ValueError, KeyError, TypeError, remedy="Export it again."):
        settings = {key: value for key, value in section.items() if key != "embodiment"}
        return RobotConfig.model_validate(settings), Embodiment.from_section(section)
