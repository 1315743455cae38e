"""Qwen3.5's linear attention, the gated delta net (Yang et al. 2024), on the shared-context path.

Only a short convolution and a recurrence mix its tokens. Both go on from a state, so every answer can start from the
state that its prompt left, and autograd sums their gradients into it.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.models.qwen3_5 import modeling_qwen3_5

from mmrl.models.lean_layers import with_mixin
from mmrl.models.shared_attention import AttentionLayout, State

_DELTA_NETS = ("Qwen3_5GatedDeltaNet", "Qwen3_5MoeGatedDeltaNet")


def delta_nets(language: nn.Module) -> Iterator[nn.Module]:
    return (module for module in language.modules() if type(module).__name__ in _DELTA_NETS)


def accept_layouts(language: nn.Module) -> None:
    """Lets each delta net take a `layout`, by swapping its class. Without one it runs transformers' own pass."""
    for module in delta_nets(language):
        if not isinstance(module, _DeltaNet):
            module.__class__ = with_mixin(_DeltaNet, cast(type, type(module)))


class _DeltaNet(nn.Module):
    def forward(
        self: Any, hidden_states: Tensor, *others: Any, layout: AttentionLayout | None = None, **named: Any
    ) -> Any:
        if layout is None:
            return super().forward(hidden_states, *others, **named)
        strengths = self.in_proj_b(hidden_states).sigmoid()
        log_decays = -self.A_log.float().exp() * functional.softplus(
            self.in_proj_a(hidden_states).float() + self.dt_bias
        )
        inputs = self.in_proj_qkv(hidden_states), log_decays, strengths
        mixed = layout.recur(self.layer_idx, partial(self._mix, self.conv1d.weight), inputs)
        gates = self.in_proj_z(hidden_states).reshape(-1, self.head_v_dim)
        return self.out_proj(self.norm(mixed.reshape(gates.shape), gates).reshape(*hidden_states.shape[:2], -1))

    def _mix(
        self: Any, kernel: Tensor, state: State | None, lengths: Tensor | None, *inputs: Tensor
    ) -> tuple[Tensor, State]:
        """A `Recurrence`. Its state is the convolution's latest inputs and the delta rule's memory."""
        projected, log_decays, strengths = inputs
        (rows, tokens, width), reach = projected.shape, kernel.shape[-1] - 1
        latest, memory = state or (projected.new_zeros(rows, reach, width), None)
        joined = torch.cat([latest, projected], dim=1)
        if lengths is None:
            latest = joined[:, tokens:].clone()  # a view would keep the whole prompt's alive
        else:
            kept = lengths[:, None] + torch.arange(reach, device=lengths.device)
            latest = joined.gather(1, kept[:, :, None].expand(-1, -1, width))
            # A token that neither decays the memory nor writes to it leaves it as it was.
            is_padding = (torch.arange(tokens, device=lengths.device) >= lengths[:, None])[:, :, None]
            log_decays, strengths = log_decays.masked_fill(is_padding, 0), strengths.masked_fill(is_padding, 0)

        convolved = functional.silu(functional.conv1d(joined.mT, kernel, groups=width)).mT
        query, key, value = convolved.split_with_sizes([self.key_dim, self.key_dim, self.value_dim], dim=-1)
        # transformers turns these into flash-linear-attention's kernels if it is installed. Of those, only the chunked
        # one has gradients.
        is_step = tokens == 1 and not torch.is_grad_enabled()
        rule = (
            modeling_qwen3_5.torch_recurrent_gated_delta_rule
            if is_step
            else modeling_qwen3_5.torch_chunk_gated_delta_rule
        )
        # Autocast would round the chunked rule's float32 products and not the step's, and so part trainer from sampler.
        with torch.autocast(projected.device.type, enabled=False):
            mixed, memory = rule(
                query.reshape(rows, tokens, -1, self.head_k_dim),
                key.reshape(rows, tokens, -1, self.head_k_dim),
                value.reshape(rows, tokens, -1, self.head_v_dim),
                g=log_decays,
                beta=strengths,
                initial_state=memory,
                output_final_state=True,
                use_qk_l2norm_in_kernel=True,
            )
        return mixed.flatten(2), (latest, memory)
