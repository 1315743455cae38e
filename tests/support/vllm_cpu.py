"""Lets the official wheel of vLLM 0.35, which has GPU kernels only, run on a CPU.

vLLM has a runner for processors without Triton. This plugin chooses it, and supplies its kernels in PyTorch. The
scheduler, caches, models, LoRA and sampler stay vLLM's own. Its CPU worker ignores sleep, so the plugin also has it
lose what a GPU's would. `variables` is the environment that turns it on.
"""

import json
import os
from functools import cache, partial
from pathlib import Path

import torch
from torch.nn import functional

ROOT = Path(__file__).resolve().parents[2]
# Arguments for the engine. It would otherwise look for compiled activations, and a server would take all the memory.
UNSIZED = {"enforce_eager": True, "compilation_config": {"custom_ops": ["none"]}, "block_size": 32}
OPTIONS = UNSIZED | {"kv_cache_memory_bytes": 64 << 20, "max_num_batched_tokens": 2048, "max_num_seqs": 32}
FLAGS = [f"--{name}" if value is True else f"--{name}={json.dumps(value)}" for name, value in OPTIONS.items()]
KERNELS = {}
_image_ranges = {}  # of the layer that is attending, by row
# Walking so many modules takes a second each time, and a third of a short test's time in all.
_NO_COLLECTING = "import atexit, gc\natexit.register(gc.freeze)\ngc.disable()\ngc.collect = lambda *_, **__: 0\n"


def variables(folder, collect_garbage=True):
    """Installs the plugin in `folder`, where vLLM's own files go too."""
    (record := Path(folder, "vllm_cpu-0.dist-info")).mkdir(parents=True, exist_ok=True)
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: vllm-cpu-plugin\nVersion: 0\n")
    (record / "entry_points.txt").write_text(f"[vllm.general_plugins]\ncpu = {__name__}:register\n")
    if not collect_garbage:
        Path(folder, "sitecustomize.py").write_text(_NO_COLLECTING)
    return {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH"), str(ROOT)])),
        "VLLM_TARGET_DEVICE": "cpu",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "VLLM_CACHE_ROOT": str(folder),
        "VLLM_CONFIG_ROOT": str(folder),
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # or a server starts one more process
        "VLLM_USE_LAYERNAME": "0",  # so that an operator takes a layer's name as a string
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

    # These take their kernels from there as they are imported.
    from vllm.model_executor.layers.fused_moe.oracle import unquantized
    from vllm.model_executor.layers.mamba.ops.cpu import gdn_attention
    from vllm.v1.attention.backends import cpu_attn
    from vllm.v1.worker.cpu_worker import CPUWorker

    unquantized.UnquantizedMoEKernelOracle.return_or_raise = _experts_on_cpu
    gdn_attention.cpu_gdn_attention_core = _gated_delta_net
    _pass_on_image_ranges(cpu_attn)
    CPUWorker.sleep, CPUWorker.wake_up = _sleep, _wake_up


def kernel(function):
    KERNELS[function.__name__] = function
    return function


def _layout(requests, starts):
    """For each token of a batch: the request that it belongs to, and its index among that request's tokens there."""
    starts = starts[: len(requests) + 1].long()
    rows = torch.repeat_interleave(starts.diff())
    return requests.long()[rows], torch.arange(len(rows)) - starts[rows]


# Sleep


def _sleep(worker, level=1):
    """On a GPU, level 1 keeps the parameters on the host and level 2 drops them."""
    parameters = dict(worker.get_model().named_parameters())
    worker.kept = {name: weight.data.clone() for name, weight in parameters.items() if level == 1}
    _fill(parameters, {})


def _wake_up(worker, tags=None):
    """Whatever was written to them meanwhile is lost too."""
    if tags is None or "weights" in tags:
        _fill(dict(worker.get_model().named_parameters()), vars(worker).pop("kept"))


def _fill(parameters, kept):
    for name, weight in parameters.items():
        weight.data.copy_(kept.get(name, torch.nan))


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
    for held, new in ((key_cache, keys), (value_cache, values)):
        held[slots // size, :, slots % size] = new[: len(real)][real]


@cache
def _pass_on_image_ranges(backend):
    """Only vLLM's GPU backends read where an image's tokens see each other both ways. The ranges are vLLM's own."""
    build, forward = backend.CPUAttentionMetadataBuilder.build, backend.CPUAttentionBackendImpl.forward

    def building(builder, common_prefix_len, common_attn_metadata, **options):
        built = build(builder, common_prefix_len, common_attn_metadata, **options)
        built.mm_prefix_range = common_attn_metadata.mm_req_doc_ranges
        return built

    def attending(attention, layer, query, key, value, kv_cache, attn_metadata, *rest, **options):
        _image_ranges.clear()
        _image_ranges.update(getattr(attn_metadata, "mm_prefix_range", None) or {})
        return forward(attention, layer, query, key, value, kv_cache, attn_metadata, *rest, **options)

    backend.CPUAttentionMetadataBuilder.build, backend.CPUAttentionBackendImpl.forward = building, attending


@kernel
def cpu_attention_with_kv_cache(*, query, key_cache, value_cache, output, seq_lens, block_table, scale, **rest):
    assert rest["causal"] is True
    assert not any(rest[name] for name in ("softcap", "alibi_slopes", "s_aux"))
    bounds, size, window = rest["query_start_loc"].tolist(), key_cache.shape[2], rest["sliding_window"]
    for row, length in enumerate(seq_lens.tolist()):
        own, places = slice(*bounds[row : row + 2]), torch.arange(length)
        seen = (held[block_table[row, places // size].long(), :, places % size] for held in (key_cache, value_cache))
        count = own.stop - own.start
        visible = torch.ones(count, length, dtype=torch.bool).tril(length - count)
        for first, last in _image_ranges.get(row, ()):
            visible[max(0, first - length + count) : max(0, last + 1 - length + count), first : last + 1] = True
        if window > 0:
            visible = visible.triu(length - count - window + 1)
        by_head = (states.transpose(0, 1)[None] for states in (query[own], *seen))
        mixed = functional.scaled_dot_product_attention(*by_head, visible, scale=scale, enable_gqa=True)
        output[own] = mixed[0].transpose(0, 1)


# Linear attention


def _gated_delta_net(
    mixed_qkv: torch.Tensor, b: torch.Tensor, a: torch.Tensor, core_attn_out: torch.Tensor, layer_name: str
) -> None:
    """A token at a time, from each request's two states. torch reads the operator's schema off the annotations."""
    from vllm.forward_context import get_forward_context
    from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first

    context = get_forward_context()
    if context.attn_metadata is None:
        return
    layer = context.no_compile_layers[layer_name]
    batch, (recent, recurrent) = context.attn_metadata[layer.prefix], layer.kv_cache
    recent = recent if is_conv_state_dim_first() else recent.mT
    decays, rates = (-layer.A_log.exp() * functional.softplus(a.float() + layer.dt_bias)).exp(), b.float().sigmoid()
    bounds = batch.non_spec_query_start_loc.tolist()
    for row, slot in enumerate(batch.non_spec_state_indices_tensor.tolist()):
        if batch.has_initial_state is not None and not batch.has_initial_state[row]:
            recent[slot], recurrent[slot] = 0, 0
        joined = torch.cat([recent[slot], mixed_qkv[bounds[row] : bounds[row + 1]].T], dim=1)
        recent[slot] = joined[:, -recent.shape[2] :]
        convolved = functional.silu(functional.conv1d(joined, layer.conv1d.weight, groups=len(joined))).T
        queries, keys, values = (own[0].float() for own in layer.rearrange_mixed_qkv(convolved))
        queries, keys = (
            (own * (own.square().sum(-1, keepdim=True) + 1e-6).rsqrt()).repeat_interleave(
                values.shape[1] // own.shape[1], dim=1
            )
            for own in (queries, keys)
        )
        state = recurrent[slot].float()  # [heads, value width, key width]
        for place, (query, key, value) in enumerate(zip(queries, keys, values, strict=True), bounds[row]):
            state = state * decays[place, :, None, None]
            state += rates[place, :, None, None] * (value[..., None] - state @ key[..., None]) * key[:, None]
            core_attn_out[place] = (state @ query[..., None])[..., 0] * key.shape[-1] ** -0.5
        recurrent[slot] = state


# Experts


def _experts_on_cpu(*_, **__):
    """Once LoRA is on, vLLM asks for Triton's experts, although they get no LoRA."""
    from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUUnquantizedExperts
    from vllm.model_executor.layers.fused_moe.oracle.unquantized import UnquantizedMoeBackend

    return UnquantizedMoeBackend.CPU, CPUUnquantizedExperts


@kernel
def cpu_prepack_moe_weight(weight, _):
    return weight


@kernel
def cpu_fused_moe(output, states, gate_up, down, gate_up_bias, down_bias, shares, chosen, activation, _, is_weighted):
    assert (gate_up_bias, down_bias, is_weighted) == (None, None, False)
    activate = {"silu": functional.silu, "gelu_tanh": partial(functional.gelu, approximate="tanh")}[activation]
    mixed = torch.zeros_like(states, dtype=torch.float32)
    for expert in range(len(down)):
        rows, turns = (chosen == expert).nonzero(as_tuple=True)
        gate, up = functional.linear(states[rows], gate_up[expert]).chunk(2, dim=-1)
        mixed[rows] += shares[rows, turns, None] * functional.linear(activate(gate) * up, down[expert])
    output.copy_(mixed)
