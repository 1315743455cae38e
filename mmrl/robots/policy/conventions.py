"""Reads what a pretrained robot policy's checkpoint says of how it was trained, whatever its architecture."""

from collections.abc import Collection

from mmrl.errors import InputError
from mmrl.robots.policy.checkpoints import VlaCheckpoint

_RELATIVE = "writes its actions relative to the robot's state"
_UNSUPPORTED = {
    "use_relative_actions": _RELATIVE,
    "use_delta_actions": _RELATIVE,
    "use_delta_joint_actions_aloha": _RELATIVE,
    "extra_delta_transform": _RELATIVE,
    "adapt_to_pi_aloha": "converts joints and grippers for ALOHA",
    "use_visual_memory": "reads earlier images",
    "use_proprioceptive_memory": "reads earlier states",
}
_COMMON_STEPS = {
    f"{step}_processor"
    for step in ("rename_observations", "to_batch", "device", "normalizer", "unnormalizer", "tokenizer")
}


def refuse_unsupported(checkpoint: VlaCheckpoint, own_steps: Collection[str] = ()) -> None:
    """Refuses settings that mmrl would misread. `own_steps` are the LeRobot steps that the architecture carries out."""
    name, config = checkpoint.name, checkpoint.config
    for key, effect in _UNSUPPORTED.items():
        if config.get(key):
            raise InputError(f"model.name: {name} {effect} ({key}), and mmrl does not. Use one trained without that.")
    if config.get("normalization_mapping", {}).get("VISUAL", "IDENTITY") != "IDENTITY":
        raise InputError(f"model.name: {name} normalises images by its data set. Use one whose VISUAL is IDENTITY.")
    for title, step in (checkpoint.steps("pre") | checkpoint.steps("post")).items():
        if title not in {*_COMMON_STEPS, *own_steps} and step["config"].get("enabled", True):
            raise InputError(f"model.name: {name} needs LeRobot's step {title}, which mmrl lacks. Use one without it.")
