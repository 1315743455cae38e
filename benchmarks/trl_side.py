"""TRL's half of versus_trl.py: an unmodified GRPOTrainer, set up to be as fast as it can be."""

import argparse
import json
import math
import os
import sys
import time
from collections.abc import Callable
from functools import lru_cache, wraps
from pathlib import Path
from typing import Any

# The Hugging Face libraries read this when they are imported.
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import torch
import trl_vllm
import versus_trl as work
from datasets import Dataset
from peft import LoraConfig
from PIL import Image
from transformers import (
    AutoModelForImageTextToText,
    AutoProcessor,
    LogitsProcessor,
    LogitsProcessorList,
    TrainerCallback,
)
from trl import DistillationConfig, DistillationTrainer, GRPOConfig, GRPOTrainer
from workloads import TILE

from mmrl.rewards.shaping import noise

LORA = {
    "r": work.LORA_RANK,
    "lora_alpha": work.LORA_ALPHA,
    "lora_dropout": 0.0,
    # Bare names would match the vision tower's projections too, and send gradients through it.
    "target_modules": r".*\.(text|language)_model\..*\.(q|k|v|o|gate|up|down)_proj",
}


def processor_settings(model: Any, size: int) -> dict[str, Any]:
    if model.config.model_type in ("qwen2_5_vl", "qwen3_vl"):
        return {"size": {"shortest_edge": 56**2, "longest_edge": size**2}}
    # Without `size`, SmolVLM's processor enlarges each image to 2048 px before it shrinks it to one tile.
    return {"do_image_splitting": size > TILE, "size": {"longest_edge": size}}


def trainer_settings(options: argparse.Namespace) -> dict[str, Any]:
    return {
        "use_cpu": options.device == "cpu",
        "max_steps": options.steps,
        **({"beta": 1.0} if options.teacher else {"beta": 0.0, "num_generations": options.group_size}),
        "per_device_train_batch_size": options.micro_batch,
        "gradient_accumulation_steps": options.prompts * options.group_size // options.micro_batch,
        "max_completion_length": max(options.lengths),
        # The checkpoint's configuration turns the cache off.
        "generation_kwargs": {"min_new_tokens": max(options.lengths), "use_cache": True},
        # On a CPU, a cache that grows at each token nearly doubles the time of decoding.
        "cache_implementation": "static" if options.device == "cpu" else None,
        "temperature": 1.0,
        "learning_rate": 1e-4,
        "lr_scheduler_type": "constant",
        "optim": "adamw_torch_fused",
        # TRL turns both of these on unless told otherwise.
        "activation_checkpointing": False,
        "bf16": options.trl_autocast,
        "pad_to_multiple_of": None,
        "shuffle_dataset": False,
        "dataloader_pin_memory": False,
        "save_strategy": "no",
        "report_to": "none",
        "logging_steps": 1,
        "disable_tqdm": True,
    }


def load_dataset(rows: Path, prompts: int, repeats: int) -> Dataset:
    # TRL fetches the whole batch for each micro-batch, and would decode a column of images each time.
    @lru_cache(maxsize=2 * prompts)
    def decode(name: str) -> Image.Image:
        return Image.open(rows.parent / name).convert("RGB")

    def as_conversations(batch: dict[str, list[Any]]) -> dict[str, list[Any]]:
        return {
            "prompt": [[{"role": "user", "content": prompt}] for prompt in batch["prompt"]],
            "images": [[decode(name) for name in names] for names in batch["images"]],
        }

    records = [json.loads(line) for line in rows.read_text().splitlines() for _ in range(repeats)]
    return Dataset.from_list(records).with_transform(as_conversations)


def reward(completions: list[list[dict[str, str]]], **_: Any) -> list[float]:
    return [noise(messages[-1]["content"]) for messages in completions]


class ForcedStops(LogitsProcessor):
    """Makes the last token of each answer a stop token. `min_new_tokens` has banned those everywhere else."""

    def __init__(self, ends: torch.Tensor, stop: int) -> None:
        """`ends` [rows] is the length of each row with its prompt."""
        self._ends, self._stop = ends, stop

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        if ending := (self._ends == input_ids.shape[1] + 1).nonzero()[:, 0].tolist():
            scores[ending] = -math.inf
            scores[ending, self._stop] = 0
        return scores


def end_answers_at(model: Any, lengths: list[int], stop: int) -> None:
    """GRPOConfig takes no logits processor, so the model's `generate` is given one."""
    generate = model.generate

    def with_stops(input_ids: torch.Tensor, **named: Any) -> torch.Tensor:
        ends = input_ids.shape[1] + torch.tensor(lengths).repeat(len(input_ids) // len(lengths))
        return generate(input_ids=input_ids, logits_processor=LogitsProcessorList([ForcedStops(ends, stop)]), **named)

    model.generate = with_stops


class Recorder(TrainerCallback):
    """Records each step's time and work, under the names of mmrl's metrics."""

    def __init__(self, model: Any, rollouts: int) -> None:
        self.steps: list[dict[str, float]] = []
        self.rollouts, self.tokens_before = rollouts, 0
        model.get_decoder().norm.register_forward_hook(lambda _, __, states: self.count_tokens(states[..., 0].numel()))
        self.start_step()

    def start_step(self) -> None:
        self.tokens_read = 0
        self.started = self.sampled = self.rewarded = time.perf_counter()

    def timed(self, score: Callable[..., list[float]]) -> Callable[..., list[float]]:
        """The reward function, whose call marks where sampling ends and the update begins."""

        @wraps(score)
        def marking(**named: Any) -> list[float]:
            self.sampled = time.perf_counter()
            rewards = score(**named)
            self.rewarded = time.perf_counter()
            return rewards

        return marking

    def sampling(self, sample: Callable[..., Any]) -> Callable[..., Any]:
        """Distillation has no reward, so the end of its sampling is marked here."""

        def marking(*arguments: Any) -> Any:
            batch = sample(*arguments)
            self.sampled = self.rewarded = time.perf_counter()
            return batch

        return marking

    def count_tokens(self, count: int) -> None:
        self.tokens_read += count

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.start_step()

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **_: Any) -> None:
        if "num_tokens" not in logs or "train_runtime" in logs:  # the summary at the end of training
            return
        tokens = logs["num_tokens"] - self.tokens_before
        self.tokens_before = logs["num_tokens"]
        response_tokens = logs["completions/mean_length"]
        self.steps.append(
            {
                "step": state.global_step,
                "seconds": time.perf_counter() - self.started,
                "sampling_seconds": self.sampled - self.started,
                "reward_seconds": self.rewarded - self.sampled,
                "update_seconds": time.perf_counter() - self.rewarded,
                "prompt_tokens": tokens / self.rollouts - response_tokens,
                "response_tokens": response_tokens,
                "trained_tokens": response_tokens * self.rollouts if logs["grad_norm"] > 0 else 0,
                "useful_groups": 1 - logs.get("frac_reward_zero_std", 0),
                "device_bytes": torch.cuda.max_memory_allocated() if torch.cuda.is_initialized() else 0,
                "tokens_read": self.tokens_read,
            }
        )
        self.start_step()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", type=Path)
    parser.add_argument("output", type=Path, help="the JSON file to write")
    parser.add_argument("options", type=json.loads, help="versus_trl.py's, with `micro_batch`, as JSON")
    given = parser.parse_args()
    options = argparse.Namespace(**given.options)

    # cuDNN builds a plan for each new shape, and so for each token of the first step. mmrl turns it off too.
    torch.backends.cuda.enable_cudnn_sdp(options.trl_cudnn_attention)
    loading = {"dtype": options.dtype, "attn_implementation": "sdpa"}
    model = AutoModelForImageTextToText.from_pretrained(options.model, **loading)
    settings, processor = trainer_settings(options) | options.trl_config, processor_settings(model, options.image_size)
    if unwritable := model.generation_config.suppress_tokens:  # TRL would replace them with the image token alone
        settings["generation_kwargs"]["suppress_tokens"] = unwritable
    if options.trl_vllm:
        settings |= trl_vllm.settings(options, model) | options.trl_config
        trl_vllm.configure_engine(options, processor)
    recorder = Recorder(model, options.prompts * options.group_size)
    folder = str(given.output.with_suffix(""))
    common = {
        "model": model,
        "processing_class": AutoProcessor.from_pretrained(options.model, padding_side="left", **processor),
        "peft_config": LoraConfig(**LORA),
        # The DistillationTrainer has no groups, and samples once from each row.
        "train_dataset": load_dataset(given.rows, options.prompts, options.group_size if options.teacher else 1),
        "callbacks": [recorder],
    }
    if options.teacher:
        teacher = AutoModelForImageTextToText.from_pretrained(options.teacher, **loading)
        trainer = DistillationTrainer(args=DistillationConfig(folder, **settings), teacher_model=teacher, **common)
        trainer._generate_and_score_completions = recorder.sampling(trainer._generate_and_score_completions)
    else:
        trainer = GRPOTrainer(args=GRPOConfig(folder, **settings), reward_funcs=recorder.timed(reward), **common)
    if options.trl_vllm:
        trl_vllm.adapt_requests(trainer, options.lengths, recorder.count_tokens)
    elif len(set(options.lengths)) > 1:
        end_answers_at(model, options.lengths, trainer.eos_token_ids[0])
    try:
        trainer.train()
    except torch.OutOfMemoryError:
        sys.exit(work.OUT_OF_MEMORY)

    config = {
        "model": {"name": options.model, **loading},
        "processor": processor,
        "lora": LORA,
        "grpo": settings,
        "device": torch.cuda.get_device_name() if options.device == "cuda" else "cpu",
        "threads": torch.get_num_threads(),
    }
    trained = trainer.get_num_trainable_parameters()
    given.output.write_text(json.dumps({"steps": recorder.steps, "trained_parameters": trained, "config": config}))


if __name__ == "__main__":
    main()
