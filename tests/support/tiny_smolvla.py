"""Tiny seeded SmolVLA checkpoints in LeRobot's layout, and what `benchmarks/versus_lerobot.py` shows them.

The weights' names and shapes are written out here, apart from mmrl's model, and LeRobot loads them strictly.
"""

import json
import zlib
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from safetensors.torch import load_file, save_file

import mmrl
from mmrl.robots.policy.layers import RowRng
from tests.support.robots import TwoCameras
from tests.support.tiny_models import WIDTH, build
from tests.support.tiny_pi import tiny_statistics

STORED = Path(__file__).with_name("smolvla_actions.json")  # LeRobot's, which the benchmark writes
CAMERAS = ("observation.images.camera1", "observation.images.camera2")
INSTRUCTIONS = ("Go.", "Pick up the small red cube that lies behind the bowl, and then put it in the box on the left.")
SIZE, PADDED, LAYERS = len(TwoCameras.low), 32, 4
TABLE = {"observation.state": tiny_statistics(SIZE, 0.25), "action": tiny_statistics(SIZE, -0.125)}
# Settings of config.json that give another network.
VARIANTS = {
    "usual": {},
    "self_attending": {"num_vlm_layers": 0, "attention_mode": "self_attn", "empty_cameras": 1, "prefix_length": 200},
    "crossing": {"self_attn_every_n_layers": -1, "num_expert_layers": 2, "resize_imgs_with_padding": [32, 32]},
}


def build_backbone(folder):
    build("smolvlm", folder, text={"num_hidden_layers": 6, "rope_parameters": {"rope_theta": 1e5}})
    _update(Path(folder, "tokenizer_config.json"), {"truncation_side": "left"})  # as SmolVLM2's
    return str(folder)


def build_smolvla(folder, backbone, **settings):
    """A checkpoint on the folder that `build_backbone` made. `settings` change its config.json."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    inputs = {name: {"type": "VISUAL", "shape": [3, 48, 64]} for name in CAMERAS}
    inputs["observation.state"] = {"type": "STATE", "shape": [SIZE]}
    outputs = {"action": {"type": "ACTION", "shape": [SIZE]}}
    config = {"type": "smolvla", "input_features": inputs, "output_features": outputs, "vlm_model_name": backbone}
    config |= {"chunk_size": 6, "n_action_steps": 6, "num_vlm_layers": LAYERS, "resize_imgs_with_padding": [64, 64]}
    config |= settings
    (folder / "config.json").write_text(json.dumps(config))
    weights = {f"model.{name}": _seeded(name, shape) for name, shape in _shapes(backbone, config).items()}
    save_file(weights, folder / "model.safetensors")

    modes = {"VISUAL": "IDENTITY", "STATE": "MEAN_STD", "ACTION": "MEAN_STD"}
    pipelines = {
        "policy_preprocessor": {
            "rename_observations_processor": {"rename_map": {}},
            "to_batch_processor": {},
            "smolvla_new_line_processor": {},
            "tokenizer_processor": {"max_length": 48, "tokenizer_name": backbone, "padding": "max_length"},
            "device_processor": {"device": "cpu"},
            "normalizer_processor": {"eps": 1e-8, "features": inputs | outputs, "norm_map": modes},
        },
        "policy_postprocessor": {"unnormalizer_processor": {"eps": 1e-8, "features": outputs, "norm_map": modes}},
    }
    statistics = {f"{name}.{key}": torch.tensor(values) for name in TABLE for key, values in TABLE[name].items()}
    for pipeline, own in pipelines.items():
        steps = [{"registry_name": name, "config": options} for name, options in own.items()]
        steps[-1]["state_file"] = f"{pipeline}_statistics.safetensors"
        save_file(statistics, folder / steps[-1]["state_file"])
        (folder / f"{pipeline}.json").write_text(json.dumps({"name": pipeline, "steps": steps}))
    return str(folder)


def _shapes(backbone, config):
    depth, width, keys = config["num_vlm_layers"] or 6, WIDTH * 3 // 4, WIDTH // 2
    cut = tuple(f"model.text_model.layers.{layer}." for layer in range(depth, 6))
    saved = load_file(Path(backbone, "model.safetensors"))
    shapes = {f"vlm_with_expert.vlm.{name}": own.shape for name, own in saved.items() if not name.startswith(cut)}
    for layer in range(config.get("num_expert_layers", depth)):
        crosses = "attention_mode" not in config and (layer % 2 or "self_attn_every_n_layers" in config)
        own = dict.fromkeys(("self_attn.k_proj", "self_attn.v_proj"), (keys, keys if crosses else width))
        own |= {"self_attn.q_proj": (WIDTH, width), "self_attn.o_proj": (width, WIDTH)}
        own |= {"mlp.gate_proj": (256, width), "mlp.up_proj": (256, width), "mlp.down_proj": (width, 256)}
        own |= {"input_layernorm": (width,), "post_attention_layernorm": (width,)}
        shapes |= {f"vlm_with_expert.lm_expert.layers.{layer}.{name}.weight": shape for name, shape in own.items()}
    shapes["vlm_with_expert.lm_expert.norm.weight"] = (width,)
    linear = {"state_proj": (WIDTH, PADDED), "action_in_proj": (width, PADDED), "action_out_proj": (PADDED, width)}
    linear |= {"action_time_mlp_in": (width, 2 * width), "action_time_mlp_out": (width, width)}
    for name, shape in linear.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    return shapes


def _seeded(name, shape):
    """NumPy's `RandomState` gives the same numbers in every release."""
    normal = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(tuple(shape))
    values = normal / np.sqrt(normal[0].size) if len(shape) > 1 else 0.1 * normal + name.endswith("weight")
    return torch.tensor(values, dtype=torch.float32)


def _update(file, settings):
    file.write_text(json.dumps(json.loads(file.read_text()) | settings))


def observations(scale=1):
    """For each instruction: a wide picture, a tall one, the raw state, and noise [50, 32]."""
    random = np.random.RandomState(0)
    return [
        {
            "task": task,
            "wide": random.randint(256, size=(96 * scale, 128 * scale, 3), dtype=np.uint8),
            "tall": random.randint(256, size=(50 * scale, 35 * scale, 3), dtype=np.uint8),
            "state": random.uniform(-1, 2, SIZE).astype(np.float32),
            "noise": random.standard_normal((50, PADDED)).astype(np.float32),
        }
        for task in INSTRUCTIONS
    ]


def starting_from(noises):
    """Makes the flow head start its rows from these."""
    return patch.object(RowRng, "normal", lambda _, shape: torch.tensor(np.stack(noises))[:, : shape[0]])


def actions_of(agent, shown):
    """The agent's moves [observations, chunk, values] in the robot's units, from each observation's own noise."""
    chunks = []
    for own in shown:
        agent.reset(own["task"])
        seen = [mmrl.Camera(own["wide"], "front"), mmrl.Camera(own["tall"], "wrist"), mmrl.RobotState(own["state"])]
        with starting_from([own["noise"]]):
            chunks.append(agent.act(seen).controls)
    return np.stack(chunks)
