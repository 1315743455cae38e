"""Model families, by the `model_type` of their configuration. All quirks of a model live here."""

from mmrl.models.families.base import Family
from mmrl.registry import Registry

__all__ = ["FAMILIES", "Family"]

FAMILIES: Registry[type[Family]] = Registry(
    "model.family",
    {
        "gemma3": "mmrl.models.families.gemma3:Gemma3",
        "gemma4": "mmrl.models.families.gemma4:Gemma4",
        "glm46v": "mmrl.models.families.glm:GlmV",
        "glm4v": "mmrl.models.families.glm:GlmV",
        "glm4v_moe": "mmrl.models.families.glm:GlmV",
        "idefics3": "mmrl.models.families.smolvlm:SmolVLM",
        "internvl": "mmrl.models.families.internvl:InternVL",
        "llava": "mmrl.models.families.llava:Llava",
        "openvla": "mmrl.robots.policy.openvla.family:OpenVla",
        "pi0": "mmrl.robots.policy.pi.family:Pi",
        "pi05": "mmrl.robots.policy.pi.family:Pi",
        "qwen2_5_vl": "mmrl.models.families.qwen:Qwen25VL",
        "qwen2_vl": "mmrl.models.families.qwen:Qwen2VL",
        "qwen3_5": "mmrl.models.families.qwen:Qwen35",
        "qwen3_5_moe": "mmrl.models.families.qwen:Qwen35",
        "qwen3_vl": "mmrl.models.families.qwen:Qwen3VL",
        "qwen3_vl_moe": "mmrl.models.families.qwen:Qwen3VL",
        "smolvla": "mmrl.robots.policy.smolvla.family:SmolVla",
        "smolvlm": "mmrl.models.families.smolvlm:SmolVLM",
    },
)
