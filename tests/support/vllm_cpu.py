"""Lets the official wheel of vLLM 0.35, which has GPU kernels only, run on a CPU.

vLLM has a runner for processors without Triton. This plugin chooses it, and supplies its kernels in PyTorch. The
scheduler, caches, models, LoRA and sampler stay vLLM's own. `variables` is the environment that turns it on.
"""

import json
import os
from pathlib import Path

import torch
from torch.nn import functional

ROOT = Path(__file__).resolve().parents[2]
# Arguments for the engine. It would otherwise look for compiled activations, and size its cache by all of the memory.
OPTIONS = {
    "enforce_eager": True,
    "compilation_config": {"custom_ops": ["none"]},
    "kv_cache_memory_bytes": 64 << 20,
    "max_num_batched_tokens": 2048,
    "max_num_seqs": 32,
    "block_size": 32,
}
FLAGS = [f"--{name}" if value is True else f"--{name}={json.dumps(value)}" for name, value in OPTIONS.items()]
KERNELS = {}
# Walking so many modules takes a second each time, and a third of a short test's time in all.
_NO_COLLECTING = "import gc\ngc.disable()\ngc.collect = lambda *_, **__: 0\n"


def variables(folder, collect_garbage=True):
    """Installs the plugin in `folder`, where vLLM's own files go too."""
    (record := Path(folder, "vllm_cpu-0.dist-info")).mkdir(parents=True, exist_ok=True)
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: vllm-cpu-plugin\nVersion: 0\n")
    (record / "entry_points.txt").write_text(f"[vllm.general_plugins]\ncpu = {__name__}:register\n")
    if not collect_garbage:
        Path(folder, "sitecustomize.py").write_text(_NO_COLLECTING)
    return {
        "PYTHONPATH": os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(folder), str(ROOT)])),
        "VLLM_TARGET_DEVICE": "cpu",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "VLLM_CACHE_ROOT": str(folder),
        "VLLM_CONFIG_ROOT": str(folder),
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # or a server starts one more process
        "TORCHDYNAMO_DISABLE": "1",
        "CUDA_VISIBLE_DEVICES": "-1",  # if empty, vLLM would expect a GPU later, and keep to Triton
    }


def register():
    from vllm import _cpu_ops
    from vllm.model_executor.models import registry
    from vllm.platforms import CpuArchEnum
    from vllm.platforms.cpu import CpuPlatform

    CpuPlatform.get_cpu_architecture = staticmethod(lambda: CpuArchEnum.OTHER)
    torch.ops._C.init_cpu_memory_env = lambda nodes: None
    torch.ops._C.gelu_quick = None  # looked up even when the plain activation is used
    registry._run_in_subprocess = lambda inspect: inspect()  # which would import vLLM once more for each family
    vars(_cpu_ops).update(KERNELS)


def kernel(function):
    KERNELS[function.__name__] = function
    return function


def _layout(requests, starts):
    """For each token of a batch: the request that it belongs to, and its index among that request's tokens there."""
    starts = starts[: len(requests) + 1].long()
    rows = torch.repeat_interleave(starts.diff())
    return requests.long()[rows], torch.arange(len(rows)) - starts[rows]


# The batch


@kernel
def prepare_prefill_inputs_cpu(input_ids, _next_tokens, requests, starts, all_tokens, prefill_lengths, computed):
    owners, offsets = _layout(requests, starts)
    (reading,) = (computed[owners] < prefill_lengths[owners]).nonzero(as_tuple=True)
    input_ids[reading] = all_tokens[owners, computed[owners] + offsets][reading].to(input_ids.dtype)


@kernel
def prepare_pos_seq_lens_cpu(requests, starts, computed, positions, lengths):
    owners, offsets = _layout(requests, starts)
    positions[: len(owners)] = computed[owners] + offsets
    lengths[len(requests) :] = 0
    lengths[: len(requests)] = computed[requests.long()] + starts[: len(requests) + 1].diff()


@kernel
def prepare_mrope_positions_cpu(positions, of_prompts, ahead, requests, starts, prefill_lengths, computed):
    owners, offsets = _layout(requests, starts)
    places, is_prompt = computed[owners] + offsets, computed[owners] < prefill_lengths[owners]
    known = of_prompts.unflatten(0, (-1, len(positions)))[owners, :, places].T
    positions[:, : len(owners)] = torch.where(is_prompt, known, places + ahead[owners])


@kernel
def combine_sampled_and_draft_tokens_cpu(input_ids, requests, last_sampled, starts, lengths, prefill_lengths, *_):
    requests, lasts = requests.long(), starts[1 : len(requests) + 1].long() - 1
    decoding = lengths[: len(requests)] > prefill_lengths[requests]
    input_ids[lasts[decoding]] = last_sampled.flatten()[requests[decoding]].to(input_ids.dtype)
    return lasts


@kernel
def post_update_cpu(requests, computed, last_sampled, counts, sampled, how_many, rejected, starts, all_tokens, totals):
    assert sampled.shape[1] == 1, "no speculative decoding"
    requests = requests.long()
    grown, tokens = requests[how_many > 0], sampled[how_many > 0, 0]
    last_sampled.view(-1)[grown] = tokens.to(last_sampled.dtype)
    all_tokens[grown, totals[grown].long()] = tokens.to(all_tokens.dtype)
    totals[grown] += 1
    if counts is not None:
        counts[grown, tokens.long()] += 1
    computed[requests] += (starts[: len(requests) + 1].diff() - rejected).to(computed.dtype)


# Sampling


@kernel
def apply_logit_bias_cpu(logits, requests, positions, allowed, _ids, biased, where, bias, least, counts, _, stops, __):
    for row, request in enumerate(requests.tolist()):
        assert allowed[request] == 0, "only logit_bias and min_tokens"
        logits[row, where[request, : biased[request]].long()] += bias[request, : biased[request]]
        if positions[row] + 1 < least[request]:
            logits[row, stops[request, : counts[request]].long()] = -torch.inf


@kernel
def gumbel_sample_cpu(logits, requests, temperatures, seeds, positions, apply_temperature, *_):
    scores = logits.to(torch.float64, copy=True)
    for row, request in enumerate(requests.tolist()):
        if temperature := temperatures[request].item():
            random = torch.Generator().manual_seed(hash((seeds[request].item(), positions[row].item())))
            scores[row] /= temperature if apply_temperature else 1
            scores[row] -= torch.empty_like(scores[row]).exponential_(generator=random).log()
    return scores.argmax(-1)


# Attention. A cache is [blocks, heads, places in a block, width]


@kernel
def gather_block_table_cpu(tables, output, requests, *_):
    output[: len(requests)] = tables[requests.long()]


@kernel
def compute_slot_mapping_cpu(tables, slots, requests, starts, positions, block_size, enabled, padding):
    slots[:] = padding
    if enabled:
        owners, _ = _layout(requests, starts)
        places = positions[: len(owners)]
        slots[: len(owners)] = tables[owners, places // block_size] * block_size + places % block_size


@kernel
def cpu_attn_get_scheduler_metadata(**_):
    """Only the compiled kernel divides its work."""


@kernel
def cpu_attn_reshape_and_cache(keys, values, key_cache, value_cache, slots, *_, **__):
    real = slots[: len(keys)] >= 0
    slots, size = slots[: len(keys)][real], key_cache.shape[2]
    for cache, new in ((key_cache, keys), (value_cache, values)):
        cache[slots // size, :, slots % size] = new[: len(real)][real]


@kernel
def cpu_attention_with_kv_cache(*, query, key_cache, value_cache, output, seq_lens, block_table, scale, **rest):
    assert rest["causal"] is True
    assert not any(rest[name] for name in ("softcap", "alibi_slopes", "s_aux"))
    bounds, size, window = rest["query_start_loc"].tolist(), key_cache.shape[2], rest["sliding_window"]
    for row, length in enumerate(seq_lens.tolist()):
        own, places = slice(*bounds[row : row + 2]), torch.arange(length)
        seen = (cache[block_table[row, places // size].long(), :, places % size] for cache in (key_cache, value_cache))
        count = own.stop - own.start
        visible = torch.ones(count, length, dtype=torch.bool).tril(length - count)
        if window > 0:
            visible = visible.triu(length - count - window + 1)
        by_head = (states.transpose(0, 1)[None] for states in (query[own], *seen))
        mixed = functional.scaled_dot_product_attention(*by_head, visible, scale=scale, enable_gqa=True)
        output[own] = mixed[0].transpose(0, 1)
