"""Model families, by the `model_type` of their configuration. All quirks of a model live here."""

from mmrl.models.families.base import Family
from mmrl.models.families.gemma3 import Gemma3
from mmrl.models.families.gemma4 import Gemma4
from mmrl.models.families.glm import GlmV
from mmrl.models.families.internvl import InternVL
from mmrl.models.families.llava import Llava
from mmrl.models.families.qwen import Qwen2VL, Qwen3VL, Qwen25VL, Qwen35
from mmrl.models.families.smolvlm import SmolVLM
from mmrl.robots.policy.pi_family import Pi

__all__ = ["FAMILIES", "Family"]

FAMILIES: dict[str, type[Family]] = {
    "gemma3": Gemma3,
    "gemma4": Gemma4,
    "glm46v": GlmV,
    "glm4v": GlmV,
    "glm4v_moe": GlmV,
    "idefics3": SmolVLM,
    "internvl": InternVL,
    "llava": Llava,
    "pi0": Pi,
    "pi05": Pi,
    "qwen2_5_vl": Qwen25VL,
    "qwen2_vl": Qwen2VL,
    "qwen3_5": Qwen35,
    "qwen3_5_moe": Qwen35,
    "qwen3_vl": Qwen3VL,
    "qwen3_vl_moe": Qwen3VL,
    "smolvlm": SmolVLM,
}
