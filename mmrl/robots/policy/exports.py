"""What a robot's export holds beside the transformers model."""

from pathlib import Path

from pydantic import ValidationError

from mmrl.config.robot import RobotConfig
from mmrl.config.schema import ModelConfig
from mmrl.errors import InputError
from mmrl.text_files import read_text

HEAD_FILE, ROBOT_FILE = "action_head.safetensors", "robot.json"


def robot_folder(model: ModelConfig) -> Path:
    """Where they would be: with an adapter that has them, or else with the model."""
    return model.adapter if model.adapter and (model.adapter / ROBOT_FILE).is_file() else Path(model.name)


def read_robot(folder: Path) -> RobotConfig | None:
    if not any((folder / name).is_file() for name in (HEAD_FILE, ROBOT_FILE)):
        return None
    if not (folder / HEAD_FILE).is_file():
        raise InputError(f"{folder} has a {ROBOT_FILE} and no {HEAD_FILE}. Export it again.")
    try:
        return RobotConfig.model_validate_json(read_text(folder / ROBOT_FILE))
    except ValidationError as error:
        raise InputError(f"{folder / ROBOT_FILE} is damaged: {error.errors()[0]['msg']}. Export it again.") from None
