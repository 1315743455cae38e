"""The memory plan beside the tracked peak of mmrl's own training code, on random models on a CPU.

    python -m benchmarks.memory [fitted|held-out|unfilled|NAME ...]
    torchrun --nproc-per-node 2 -m benchmarks.memory

Under torchrun it runs the set-ups that name a backend. It fails if a plan is more than 15% off, unless that is
an overestimate for a set-up whose passes are not full.
"""

import gc
import sys
import tempfile
from importlib.util import find_spec

from benchmarks.common import print_header, print_row
from mmrl.ranks import Ranks
from tests.support.tracked_memory import Setup, compare, compare_run

TOLERANCE = 0.15
COLUMNS = ("sampling", "update", "whole run")
CHECKPOINTED = {"train.activation_checkpointing": True}
FLOAT32 = {"model.dtype": "float32"}
NARROW = {"width": 192, "layers": 3, "vocabulary": 4096, "side": 224}
FULL = {"model.language": "full", "model.connector": "full"}
DELTA = {"linear_key_head_dim": 64, "linear_value_head_dim": 64, "linear_num_key_heads": 3, "linear_num_value_heads": 6}
EXPERTS = {"num_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": 144}
ROBOT = {"rollout.prompts_per_step": 32, "rollout.group_size": 1, "algorithm": "ppo"}


def rollouts(prompts, members, tokens):
    return {"rollout.prompts_per_step": prompts, "rollout.group_size": members, "rollout.max_new_tokens": tokens}


# The formulas were corrected with these in view.
FITTED = {
    "Qwen3-VL, LoRA": Setup("qwen3_vl"),
    "Qwen2.5-VL, all weights, reference, checkpointing": Setup(
        "qwen2_5_vl", FULL | CHECKPOINTED | {"model.tower": "full", "algorithm.kl": 0.01}
    ),
    "SmolVLM, float32, plain path": Setup(
        "smolvlm",
        {"model.dtype": "float32", "train.shared_context": False, "data.max_pixels": 4096} | rollouts(2, 4, 48),
        words=230,
    ),
    "Qwen3.5, linear attention": Setup("qwen3_5", text=DELTA),
    "Qwen3-VL-MoE": Setup("qwen3_vl_moe", text=EXPERTS),
    "Gemma 3, large vocabulary, top-p, entropy": Setup(
        "gemma3",
        CHECKPOINTED | {"rollout.top_p": 0.9, "algorithm.entropy": 0.01} | rollouts(4, 8, 16),
        {"sliding_window": 128},
        width=192,
        vocabulary=65_536,
        words=300,
    ),
    "Qwen3-VL, all weights, FSDP2": Setup("qwen3_vl", FULL | CHECKPOINTED | {"train.backend": "fsdp2"}),
    "Qwen2.5-VL, 4 bits, LoRA on the connector": Setup(
        "qwen2_5_vl",
        CHECKPOINTED | {"model.quantization": "4bit", "model.connector": "lora"} | rollouts(4, 4, 8),
        width=768,
        layers=4,
    ),
    "InternVL, whole language model, 8-bit Adam, critic": Setup(
        "internvl", FULL | {"train.optimizer": "adamw_8bit", "algorithm": "ppo"} | rollouts(8, 2, 48), words=120
    ),
    "Gemma 4, windows, reused keys": Setup(
        "gemma4",
        {"data.max_pixels": 280 * 36},
        {"sliding_window": 128, "global_head_dim": 128, "num_kv_shared_layers": 3},
    ),
    "Qwen3, text only, many long answers": Setup(
        "qwen3", CHECKPOINTED | rollouts(4, 8, 160), width=192, layers=12, vocabulary=4096, words=400, side=0
    ),
    "Qwen3.5-MoE, plain path, checkpointing": Setup(
        "qwen3_5_moe",
        CHECKPOINTED | {"train.shared_context": False} | rollouts(2, 4, 24),
        DELTA | EXPERTS | {"shared_expert_intermediate_size": 144},
    ),
    "Qwen3-VL, video, LoRA on the tower": Setup(
        "qwen3_vl", {"model.tower": "lora", "model.connector": "lora"} | rollouts(4, 4, 16), side=256, frames=12
    ),
    "GLM-V, three turns": Setup("glm4v", CHECKPOINTED | rollouts(2, 4, 24), side=280, turns=3),
    "Qwen3-VL, Gaussian action head": Setup(
        "qwen3_vl", ROBOT | {"robot.head": "gaussian", "robot.reads": ["tower", "language"]}, side=256, words=10
    ),
    "π0.5, action expert": Setup(
        "pi05",
        ROBOT | {"robot.head": "flow_sde", "model.language": "frozen", "robot.flow_steps": 2},
        side=32,
        words=100,
    ),
    "Qwen2.5-VL, LoRA, FSDP2": Setup("qwen2_5_vl", CHECKPOINTED | {"train.backend": "fsdp2"}, width=576),
    "Qwen2.5-VL, all weights, ZeRO-3": Setup("qwen2_5_vl", FULL | CHECKPOINTED | {"train.backend": "zero3"}),
    "Qwen2-VL, DoRA": Setup(
        "qwen2_vl", {"model.lora_variant": "dora"} | rollouts(2, 6, 16), width=320, layers=5, side=392
    ),
}
# These were first run once the formulas were fixed. One that leads to a correction moves up, and a new one comes.
HELD_OUT = {
    "Llama, text only, all weights, float32": Setup(
        "llama",
        {"model.language": "full", "model.dtype": "float32", "train.minibatches": 2} | rollouts(4, 3, 12),
        width=256,
        layers=5,
        vocabulary=8192,
        words=260,
        side=0,
    ),
    "Qwen3.5, batches chosen for a card of 64 MiB": Setup(
        "qwen3_5", FLOAT32 | {"train.micro_batch_tokens": None} | rollouts(4, 4, 4), DELTA, card_mb=64, **NARROW
    ),
    "Gemma 4 with experts, checkpointing, reference": Setup(
        "gemma4_moe",
        FLOAT32 | CHECKPOINTED | {"data.max_pixels": 70 * 36, "algorithm.kl": 0.02} | rollouts(2, 4, 4),
        {"sliding_window": 64, "global_head_dim": 128, "num_experts": 12, "moe_intermediate_size": 128},
        words=100,
        **NARROW,
    ),
    "Mistral 3, which has no family": Setup(
        "mistral3", FLOAT32 | {"data.max_pixels": 224**2} | rollouts(2, 3, 4), **NARROW
    ),
    "GLM-V, all weights and the tower, two epochs a step": Setup(
        "glm4v", FLOAT32 | FULL | {"model.tower": "full", "train.update_epochs": 2} | rollouts(2, 4, 4), **NARROW
    ),
    "Qwen3-VL, DoRA on the language model and the connector": Setup(
        "qwen3_vl", {"model.lora_variant": "dora", "model.connector": "lora"} | rollouts(1, 4, 4), **NARROW
    ),
    "Qwen3, text only, all weights, reference, FSDP2": Setup(
        "qwen3",
        {"model.language": "full", "train.backend": "fsdp2", "algorithm.kl": 0.01} | rollouts(2, 3, 4),
        **NARROW | {"side": 0},
    ),
    "Qwen3, text only, all weights, float32, FSDP2": Setup(
        "qwen3",
        FLOAT32 | {"model.language": "full", "train.backend": "fsdp2"} | rollouts(2, 3, 4),
        **NARROW | {"side": 0, "layers": 6},
    ),
    "Llama, text only, LoRA, FSDP2": Setup(
        "llama", FLOAT32 | CHECKPOINTED | {"train.backend": "fsdp2"} | rollouts(2, 3, 4), **NARROW | {"side": 0}
    ),
}
# The plan takes every pass to be full, as shorter rows can make it. Here no two episodes or groups fit into one.
UNFILLED = {
    "Qwen3-VL, one group in a pass of 256 tokens": Setup(
        "qwen3_vl",
        FLOAT32 | {"train.micro_batch_tokens": 256} | rollouts(4, 4, 4),
        **NARROW | {"vocabulary": 2048, "side": 256},
    ),
    "Qwen2.5-VL, video, two turns": Setup(
        "qwen2_5_vl", CHECKPOINTED | rollouts(2, 3, 12), width=320, side=224, frames=8, turns=2
    ),
}


def chosen(words, ranks):
    for kind, setups in (("fitted", FITTED), ("held-out", HELD_OUT), ("unfilled", UNFILLED)):
        for name, setup in setups.items():
            is_named = not words or kind in words or any(word in name for word in words)
            if is_named and ("train.backend" in setup.settings) == (ranks.count > 1):
                yield kind, name, setup


def measure(setup, ranks):
    """The planned and the tracked bytes of each column that applies."""
    found = {}
    with tempfile.TemporaryDirectory() as folder:
        built = setup.build(f"{folder}/model")
        model = ranks.first(lambda: built)  # transformers saves it on the first rank alone
        if setup.card_mb is None:
            plan, peaks = compare(setup, model, ranks)
            found = {phase: (plan.tensors(phase), peak) for phase, peak in peaks.items()}
        if setup.has_rows:
            found["whole run"] = compare_run(setup, model, ranks.first(lambda: folder))
    return found


def cell(planned, tracked):
    return f"{tracked / 2**20:.0f}, {planned / 2**20:.0f} ({planned / tracked - 1:+.0%})"


def main(words, ranks):
    ranks.join("cpu")
    gc.freeze()  # so that counting tensors does not walk the libraries' objects
    if ranks.is_first:
        print_header("Set-up", "Kind", "Sampling: tracked, plan (MiB)", "Update", "Whole run")
    errors = []
    for kind, name, setup in chosen(words, ranks):
        if setup.needs_bitsandbytes and not find_spec("bitsandbytes"):
            print_row(name, kind, "skipped, as bitsandbytes is not installed", "", "")
            continue
        found = measure(setup, ranks)
        signed = (planned / tracked - 1 for planned, tracked in found.values())
        errors += [-error if kind == "unfilled" else abs(error) for error in signed]
        if ranks.is_first:
            print_row(name, kind, *(cell(*found[column]) if column in found else "" for column in COLUMNS))
    return 0 if errors and max(errors) <= TOLERANCE else 1


if __name__ == "__main__":
    with Ranks.from_launcher() as launched:
        status = main(sys.argv[1:], launched)
    sys.exit(status)
