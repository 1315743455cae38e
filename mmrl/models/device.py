"""Chooses where and in what precision the model runs."""

import torch
from torch.nn import functional

from mmrl.errors import InputError
from mmrl.log import log
from mmrl.ranks import ranks


def choose_device(name: str) -> torch.device:
    if name == "auto":
        if torch.cuda.is_available():
            return choose_device("cuda")
        if torch.backends.mps.is_available() and ranks.count == 1:
            if matches_cpu(torch.device("mps")):
                return torch.device("mps")
            log.warning("The Apple GPU did not reproduce the CPU's results in a short probe. Using the CPU.")
        return torch.device("cpu")
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise InputError(f"model.device is {name}, but torch sees {torch.cuda.device_count()} CUDA devices.")
    if device.type == "mps" and not (torch.backends.mps.is_available() and matches_cpu(device)):
        raise InputError("model.device is mps, but no Apple GPU here matches the CPU. Set model.device=cpu.")
    # With its number, since another thread's current GPU is always the first.
    return torch.device("cuda", torch.cuda.current_device()) if name == "cuda" else device


def choose_dtype(name: str, device: torch.device) -> torch.dtype:
    """Emulated bfloat16 is several times slower than float32, so `auto` wants it in hardware."""
    if name != "auto":
        return torch.bfloat16 if name == "bfloat16" else torch.float32
    native = False
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    elif device.type == "cpu":
        native = any(torch.cpu.get_capabilities().get(flag) for flag in ("amx_bf16", "avx512_bf16"))
    return torch.bfloat16 if native else torch.float32


def device_memory(device: torch.device) -> dict[str, int]:
    """A metric for a GPU: the most that tensors have taken up on it so far."""
    return {"device_bytes": torch.cuda.max_memory_allocated(device)} if device.type == "cuda" else {}


def matches_cpu(device: torch.device) -> bool:
    """Whether the operations that training relies on give the CPU's values and gradients there."""
    try:
        pairs = zip(_probe(device), _probe(torch.device("cpu")), strict=True)
        return all(torch.allclose(there.cpu(), here, rtol=1e-3, atol=1e-3) for there, here in pairs)
    except (RuntimeError, TypeError):  # an operation is missing there
        return False


def _probe(device: torch.device) -> list[torch.Tensor]:
    random = torch.Generator().manual_seed(0)
    pixels = torch.randn(1, 3, 32, 32, generator=random, device="cpu").to(device)
    kernel = (torch.randn(64, 3, 8, 8, generator=random, device="cpu") / 14).to(device).requires_grad_()
    states = functional.layer_norm(functional.conv2d(pixels, kernel, stride=8).flatten(2).mT, (64,))
    heads = states.reshape(1, 16, 4, 16).transpose(1, 2)
    mixed = functional.scaled_dot_product_attention(heads, heads[:, :2], heads[:, 2:], is_causal=True, enable_gqa=True)
    log_probs = (functional.gelu(mixed).transpose(1, 2).reshape(16, 64) @ states[0].T).log_softmax(-1)
    log_probs.index_select(1, torch.tensor([3, 3, 7], device=device)).mean().backward()
    totals = (log_probs.detach().exp() * 2**40).long().cumsum(-1)
    assert kernel.grad is not None
    return [log_probs.detach(), kernel.grad, totals.float() / 2**40]
