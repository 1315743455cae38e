"""Advantages: how much better each rollout did than was to be expected.

A function of `rewards` [G] sees one group at a time. A function of `groups` sees the whole step, and gives a
tensor for each group, with an entry for each scored episode or for each of their steps. All are float64.
"""

import inspect
import math
from collections.abc import Callable, Hashable, Sequence
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from mmrl.types import Group

Advantage = Callable[[Sequence[Group]], list[Tensor]]
Compare = Callable[[Tensor], Tensor]
EPSILON = 1e-6
INVALID_COST = 0.1  # GiGPO's


def over_groups(function: Callable[..., Any]) -> Advantage:
    if "groups" in inspect.signature(function).parameters:
        return function
    return lambda groups: [function(rewards_of(group)) for group in groups]


def rewards_of(group: Group) -> Tensor:
    return _tensor([episode.reward for episode in group.scored])


def centred(rewards: Tensor) -> Tensor:
    """Dr.GRPO's."""
    differences = rewards - rewards.mean()
    # The mean of equal rewards can miss them by a rounding error, which must not become a signal.
    return differences * (differences.abs().max() > 1e-12 * rewards.abs().max())


def grpo(rewards: Tensor) -> Tensor:
    return centred(rewards) / (_std(rewards) + EPSILON)


def rloo(rewards: Tensor) -> Tensor:
    """Each reward less the mean of the others."""
    return centred(rewards) * len(rewards) / max(len(rewards) - 1, 1)


def ngrpo(rewards: Tensor) -> Tensor:
    """GRPO beside one imagined perfect rollout, so that a group that is all wrong is still pushed away from."""
    return grpo(torch.cat([rewards, rewards.max().clamp(min=1)[None]]))[:-1]


def lite_ppo(groups: Sequence[Group]) -> list[Tensor]:
    spread = _std(torch.cat([rewards_of(group) for group in groups]))
    return [centred(rewards_of(group)) / (spread + EPSILON) for group in groups]


def reinforce_pp(groups: Sequence[Group]) -> list[Tensor]:
    """Centred within each group, then whitened over all of the step's tokens."""
    own = [centred(rewards) if len(rewards) > 1 else rewards for rewards in map(rewards_of, groups)]
    lengths = torch.tensor([episode.tokens for group in groups for episode in group.scored], device="cpu")
    by_token = torch.cat(own).repeat_interleave(lengths)
    return [(values - by_token.mean()) / math.sqrt(_std(by_token) ** 2 + 1e-8) for values in own]


def bnpo(groups: Sequence[Group]) -> list[Tensor]:
    """Divides by a Beta density that is fitted to the groups' mean rewards."""
    rewards = [rewards_of(group) for group in groups]
    low, high = min(torch.cat(rewards).min().item(), 0), max(torch.cat(rewards).max().item(), 1)
    rewards = [(own - low) / (high - low) for own in rewards]
    rates = torch.stack([own.mean() for own in rewards])
    mean, variance = rates.mean().item(), _std(rates) ** 2
    k = mean * (1 - mean) / variance - 1 if variance > 1e-12 else 0.0
    a, b = max(1, 1 + k * mean / 3), max(1, 1 + k * (1 - mean) / 3)
    log_density = torch.xlogy(a - 1, rates) + torch.xlogy(b - 1, 1 - rates)
    scales = (math.lgamma(a) + math.lgamma(b) - math.lgamma(a + b) - log_density).exp().clamp(max=1e6)
    return [centred(own) * scale for own, scale in zip(rewards, scales, strict=True)]


def baseline(groups: Sequence[Group]) -> list[Tensor]:
    """Each reward less what the source expected of its task."""
    return [rewards_of(group) - (group.baseline or 0.0) for group in groups]


def spo(groups: Sequence[Group]) -> list[Tensor]:
    return standardised(baseline(groups))


def standardised(values: Sequence[Tensor]) -> list[Tensor]:
    together = torch.cat(list(values))
    return list((centred(together) / (_std(together) + 1e-8)).split([len(own) for own in values]))


def gae(rewards: Sequence[float], values: Sequence[float], gamma: float, lam: float, last_value: float = 0.0) -> Tensor:
    """[steps] for one episode. `last_value` is that of the state after it, if a limit cut it short."""
    advantages, advantage, following = [], 0.0, last_value
    for reward, value in zip(reversed(rewards), reversed(values), strict=True):
        advantage = reward + gamma * following - value + gamma * lam * advantage
        advantages.append(advantage)
        following = value
    return _tensor(advantages[::-1])


def gigpo(groups: Sequence[Group], gamma: float = 0.95, compare: Compare = grpo) -> list[Tensor]:
    """Each step's episode against the others, plus its return against those from the same observation."""
    advantages = []
    for group in groups:
        steps = [step for episode in group.scored for step in episode.steps]
        costs = _tensor([INVALID_COST * step.invalid for step in steps])
        totals = _tensor([episode.reward for episode in group.scored for _ in episode.steps])
        returns = _tensor([value for episode in group.scored for value in discounted(episode.step_rewards, gamma)])
        advantages.append(compare(totals - costs) + _within([s.state for s in steps], returns - costs, compare))
    return advantages


def ui_s1(groups: Sequence[Group], gamma: float = 0.5, compare: Compare = grpo) -> list[Tensor]:
    """Each step's reward against all the others, plus its return against those at the same place."""
    advantages = []
    for episodes in (group.scored for group in groups):
        rewards = _tensor([reward for episode in episodes for reward in episode.step_rewards])
        returns = [v for e in episodes for v in discounted(e.step_rewards, gamma, [s.corrected for s in e.steps])]
        places = [place for episode in episodes for place in range(len(episode.steps))]
        advantages.append(compare(rewards) + _within(places, _tensor(returns), compare))
    return advantages


def discounted(rewards: Sequence[float], gamma: float, corrected: Sequence[bool] = ()) -> list[float]:
    """Each step's return. A corrected step keeps its own reward, and passes nothing to those before it."""
    returns, following = [], 0.0
    for reward, cut in reversed(list(zip_longest(rewards, corrected))):
        returns.append(reward if cut else reward + gamma * following)
        following = 0.0 if cut else returns[-1]
    return returns[::-1]


def _within(keys: Sequence[Hashable], values: Tensor, compare: Compare) -> Tensor:
    compared = torch.zeros_like(values)
    for key in set(keys):
        alike = [index for index, other in enumerate(keys) if other == key]
        compared[alike] = compare(values[alike])
    return compared


def _std(values: Tensor) -> float:
    return values.std().item() if len(values) > 1 else 0.0


def _tensor(values: Sequence[float]) -> Tensor:
    return torch.tensor(values, dtype=torch.float64, device="cpu")


ADVANTAGES: dict[str, Callable[..., Any]] = {
    function.__name__: function
    for function in (grpo, centred, rloo, ngrpo, lite_ppo, reinforce_pp, bnpo, baseline, spo, gigpo, ui_s1)
}
