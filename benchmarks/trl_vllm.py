"""Sets TRL up to sample with vLLM in its own process, for trl_side.py."""

import argparse
from collections.abc import Callable
from copy import copy
from functools import partial
from itertools import cycle
from typing import Any

from trl.generation import vllm_generation
from workloads import PROMPT, BenchmarkError

CACHE_BYTES = 2**28  # on a CPU, where vLLM would otherwise take a share of all the memory


def settings(options: argparse.Namespace, model: Any) -> dict[str, Any]:
    """GRPOConfig's arguments. The correction for vLLM's log-probs is off, as it would take one more pass."""
    banned = {model.config.image_token_id, *(model.generation_config.suppress_tokens or ())}
    return {
        "use_vllm": True,
        "vllm_importance_sampling_correction": False,
        "vllm_max_model_length": 2048 + max(options.lengths),
        "cache_implementation": None,
        "generation_kwargs": {"logit_bias": dict.fromkeys(banned, -100)},
    }


def configure_engine(options: argparse.Namespace, processor: dict[str, Any]) -> None:
    """TRL passes few of vLLM's arguments on, so its constructor is given the others. Call it before the trainer's."""
    arguments = {"dtype": options.dtype, "mm_processor_kwargs": processor, "load_format": "dummy"}  # TRL sends weights
    arguments |= {"limit_mm_per_prompt": {"image": 1, "video": 0}}
    if options.device == "cpu":
        from tests.support.vllm_cpu import UNSIZED

        arguments |= UNSIZED | {"kv_cache_memory_bytes": CACHE_BYTES, "skip_mm_profiling": True}
    vllm_generation.LLM = partial(vllm_generation.LLM, **arguments)


def adapt_requests(trainer: Any, lengths: list[int], count: Callable[[int], None]) -> None:
    """Limits each request to its own length, as for mmrl. `count` is given the tokens that each one has read.

    TRL sends prompts whose image tokens are expanded, and vLLM would expand them again. So they are sent unexpanded.
    """
    engine, processor = trainer.vllm_generation.llm, trainer.processing_class
    chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": PROMPT}]}]
    text = processor.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    unexpanded, generate = processor.tokenizer.encode(text, add_special_tokens=False), engine.generate

    def adapted(prompts: list[dict[str, Any]], sampling_params: Any, **named: Any) -> list[Any]:
        each = [copy(sampling_params) for _ in prompts]
        for own, length in zip(each, cycle(lengths)):
            own.min_tokens = own.max_tokens = length
        outputs = generate([own | {"prompt_token_ids": unexpanded} for own in prompts], sampling_params=each, **named)
        for prompt, output in zip(prompts, outputs, strict=True):
            if list(output.prompt_token_ids) != list(prompt["prompt_token_ids"]):
                raise BenchmarkError("vLLM sampled from another prompt than TRL trains on.")
            count(len(output.prompt_token_ids) + len(output.outputs[0].token_ids) - 1)
        return outputs

    engine.generate = adapted
