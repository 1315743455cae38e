"""The configurations of the models that the GPU recipes name, so that plans are tested with no download."""

import json
from pathlib import Path

import torch
import transformers as hf
from safetensors.torch import save_file

QWEN3_TEXT = {"vocab_size": 151_936, "num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 262_144}
QWEN3_VISION = {"depth": 24, "hidden_size": 1024, "intermediate_size": 4096, "num_heads": 16}
QWEN3_VISION |= {"deepstack_visual_indexes": [5, 11, 17]}


def qwen3_vl(width, mlp, layers, heads):
    text = {"hidden_size": width, "intermediate_size": mlp, "num_hidden_layers": layers, "num_attention_heads": heads}
    vision = QWEN3_VISION | {"out_hidden_size": width}
    return hf.Qwen3VLConfig(text_config=QWEN3_TEXT | text, vision_config=vision, tie_word_embeddings=True)


def qwen2_5_vl_7b():
    text = {"hidden_size": 3584, "intermediate_size": 18_944, "num_hidden_layers": 28, "vocab_size": 152_064}
    text |= {"num_attention_heads": 28, "num_key_value_heads": 4, "max_position_embeddings": 128_000}
    text |= {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [16, 24, 24]}}
    vision = {"depth": 32, "hidden_size": 1280, "intermediate_size": 3420, "num_heads": 16, "out_hidden_size": 3584}
    return hf.Qwen2_5_VLConfig(text_config=text, vision_config=vision, tie_word_embeddings=False)


CONFIGS = {
    "Qwen/Qwen3-VL-2B-Instruct": lambda: qwen3_vl(2048, 6144, 28, 16),
    "Qwen/Qwen3-VL-4B-Instruct": lambda: qwen3_vl(2560, 9728, 36, 32),
    "Qwen/Qwen2.5-VL-7B-Instruct": qwen2_5_vl_7b,
}
# The published numbers of weights, which a wrong size above would miss.
WEIGHTS = {
    "Qwen/Qwen3-VL-2B-Instruct": 2_127_532_032,
    "Qwen/Qwen3-VL-4B-Instruct": 4_437_815_808,
    "Qwen/Qwen2.5-VL-7B-Instruct": 8_292_166_656,
}
PI05 = "RLinf/RLinf-Pi05-LIBERO-SFT"
OPENVLA = "Haozhan72/Openvla-oft-SFT-libero-spatial-traj1"
# What mmrl reads of openvla/openvla-7b's, from which that one was tuned.
OPENVLA_CONFIG = {
    "model_type": "openvla",
    "architectures": ["OpenVLAForActionPrediction"],
    "auto_map": {"AutoConfig": "configuration_prismatic.OpenVLAConfig"},
    "vision_backbone_id": "dinosiglip-vit-so-224px",
    "llm_backbone_id": "llama2-7b-pure",
    "timm_model_ids": ["vit_large_patch14_reg4_dinov2.lvd142m", "vit_so400m_patch14_siglip_224"],
    "image_sizes": [224, 224],
    "n_action_bins": 256,
    "pad_to_multiple_of": 64,
    "pad_token_id": 32000,
    "text_config": {"model_type": "llama", "pad_token_id": 32000, "torch_dtype": "bfloat16", "vocab_size": 32064},
    "torch_dtype": "bfloat16",
}


def write_config(name, folder):
    """A folder that holds only the model's config.json."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    if name == PI05:  # which has none, and is known by the names of its weights and of its statistics' folder
        names = ("paligemma_with_expert.paligemma.lm_head.weight", "time_mlp_in.weight")
        save_file({key: torch.zeros(1) for key in names}, Path(folder, "model.safetensors"))
        (statistics := Path(folder, "physical-intelligence/libero")).mkdir(parents=True)
        (statistics / "norm_stats.json").touch()
    elif name == OPENVLA:
        Path(folder, "config.json").write_text(json.dumps(OPENVLA_CONFIG))
    else:
        CONFIGS[name]().save_pretrained(folder)
    return str(folder)
