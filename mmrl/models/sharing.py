"""Decides whether a model takes the shared-context path, and checks that it may."""

from dataclasses import dataclass
from typing import Literal

import torch

from mmrl.log import log
from mmrl.models.plain_path import PlainPath
from mmrl.models.policy import Policy
from mmrl.types import Context

_NOISE_MARGIN = 4


@dataclass(frozen=True)
class Comparison:
    """Mean absolute differences in log-prob, or in what an action head reads."""

    difference: float  # between the two paths
    tolerance: float

    @property
    def agrees(self) -> bool:
        return self.difference <= self.tolerance


def choose_path(policy: Policy, wish: bool | Literal["force"], context: Context | None = None) -> None:
    """Share if the configuration allows it and, given a `context` to try, if both paths agree on it."""
    if not policy.has_paths:
        return
    obstacle = policy.family.sharing_obstacle() if wish is True else None
    if obstacle:
        log.info(f"This model takes the plain path, which repeats each prompt, because {obstacle}.")
    share = bool(wish) and not obstacle
    if share and context is not None and not (comparison := compare_paths(policy, context)).agrees:
        share = False
        log.warning(
            f"Taking the plain path: on this model the shared-context path's log-probs differ from it by "
            f"{comparison.difference:.2g}, where rounding explains {comparison.tolerance:.2g}."
        )
    policy.share_context(share)


@torch.no_grad()
def compare_paths(policy: Policy, context: Context) -> Comparison:
    """Score one small group on both paths.

    The tolerance is a multiple of the plain path's own noise in this dtype: how far its result moves when
    the rows run alone and at shifted positions, which in exact arithmetic would change nothing.
    """
    shared_before = policy.shares_context
    try:
        policy.share_context(True)
        shared = policy.try_path(context, together=True)
        policy.share_context(False)
        plain = policy.try_path(context, together=True)
        policy.path = PlainPath(policy.family, policy.vision, first_position=17)
        noise = (policy.try_path(context, together=False) - plain).abs().mean().item()
    finally:
        policy.share_context(shared_before)
    floor = max(torch.finfo(policy.dtype).eps, 1e-4)
    return Comparison((shared - plain).abs().mean().item(), max(_NOISE_MARGIN * noise, floor))
