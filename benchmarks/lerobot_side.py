"""LeRobot's half of versus_lerobot.py. It runs in LeRobot's own environment, and imports nothing of mmrl's."""

import json
import os
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lerobot.configs import FeatureType, PolicyFeature, PreTrainedConfig
from lerobot.policies.factory import make_pre_post_processors
from lerobot.policies.smolvla.configuration_smolvla import SmolVLAConfig
from lerobot.policies.smolvla.modeling_smolvla import SmolVLAPolicy


def make(folder: str, cameras: list[str], statistics: dict[str, dict[str, list[float]]]) -> None:
    """Saves a SmolVLA of LeRobot's default sizes, with the pretrained backbone and a seeded expert."""
    torch.manual_seed(0)
    sizes = {name: (len(own["mean"]),) for name, own in statistics.items()}
    inputs = {name: PolicyFeature(FeatureType.VISUAL, (3, 480, 640)) for name in cameras}
    inputs["observation.state"] = PolicyFeature(FeatureType.STATE, sizes["observation.state"])
    outputs = {"action": PolicyFeature(FeatureType.ACTION, sizes["action"])}
    config = SmolVLAConfig(input_features=inputs, output_features=outputs, device="cpu", load_vlm_weights=True)
    SmolVLAPolicy(config).save_pretrained(folder)
    tensors = {name: {key: torch.tensor(values) for key, values in own.items()} for name, own in statistics.items()}
    for pipeline in make_pre_post_processors(config, dataset_stats=tensors):
        pipeline.save_pretrained(folder)


def act(folder: str, shown: str, how: str) -> list[Any]:
    """The unnormalised actions for a batch of observations. All weights must be in the checkpoint, and no others."""
    os.chdir(folder)  # an export may name its own backbone's folder, which LeRobot seeks from here
    config = PreTrainedConfig.from_pretrained(folder)
    if how == "own backbone":
        config.vlm_model_name = f"{folder}/backbone"
    policy = SmolVLAPolicy.from_pretrained(folder, config=config, strict=True)
    if how == "cast":
        policy.float()
    before, after = make_pre_post_processors(config, folder)
    given = np.load(shown)
    pictures = (torch.from_numpy(given[name]).permute(0, 3, 1, 2) / 255 for name in ("wide", "tall"))
    batch = dict(zip(config.image_features, pictures, strict=False))  # any empty camera is last
    batch |= {"observation.state": torch.from_numpy(given["state"]), "task": given["task"].tolist()}
    noise = torch.from_numpy(given["noise"])[:, : config.chunk_size]
    return after(policy.predict_action_chunk(before(batch), noise=noise)).tolist()


if __name__ == "__main__":
    file = Path(sys.argv[1])
    jobs = json.loads(file.read_text())
    file.write_text(json.dumps([{"make": make, "act": act}[job](*arguments) for job, *arguments in jobs]))
