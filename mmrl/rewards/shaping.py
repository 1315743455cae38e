"""Built-in rewards that read no `answer`: an environment's outcome, and shaping of format and length."""

import zlib
from collections.abc import Callable

from mmrl.rewards.parsing.formats import well_formed
from mmrl.rewards.tool_use import evidence, tool_cost, tool_success
from mmrl.types import Ending, Episode

RETURN = "return"


def success(episode: Episode) -> float:
    return float(episode.ending is Ending.SUCCESS)


def episode_return(episode: Episode) -> float:
    return sum(step.reward for step in episode.steps)


def step_accuracy(episode: Episode) -> float:
    """The share of a recording's steps at which the policy did what was recorded."""
    return sum(not step.corrected for step in episode.steps) / max(len(episode.task.recording), len(episode.steps))


def format_reward(response: str, *, style: str = "think_answer", think_opened: bool = False) -> float:
    """1 if the response has the layout of `style`. `think_opened` is for one saved without its template's <think>."""
    return float(well_formed(response, style, think_opened=think_opened))


def overlong(episode: Episode, *, max_tokens: int, buffer: int | None = None, factor: float = 1.0) -> float:
    """DAPO's overlong penalty: from 0 to `-factor` over the last `buffer` tokens, by default a fifth of them."""
    buffer = max(1, max_tokens // 5) if buffer is None else buffer
    if not 0 < buffer <= max_tokens:
        raise ValueError(f"buffer is {buffer}. Give a number of tokens from 1 to {max_tokens}.")
    longest = max(len(step.action.tokens) for step in episode.steps)
    return min(0.0, -factor * (min(longest, max_tokens) - (max_tokens - buffer)) / buffer)


def laser(episode: Episode, *, max_tokens: int, length: int | None = None, bonus: float = 0.5) -> float:
    """Added to a score of 1 or 0, this gives LASER's reward: a bonus for being right within `length` tokens.

    A wrong answer costs 0.5, and a response with no answer 1. `length` is by default half of the limit.
    """
    if not episode.solved:
        return -1.0 if episode.unparsable else -0.5
    return bonus * (episode.tokens <= (max_tokens // 2 if length is None else length))


def noise(response: str) -> float:
    """A hash of the response, in [0, 1). As a control, it shows what training gains with no signal at all."""
    return zlib.crc32(response.encode()) / 2**32


WITHOUT_ANSWER: dict[str, Callable[..., float | None]] = {
    "success": success,
    RETURN: episode_return,
    "step_accuracy": step_accuracy,
    "format": format_reward,
    "overlong": overlong,
    "laser": laser,
    "noise": noise,
    "tool_success": tool_success,
    "tool_cost": tool_cost,
    "evidence": evidence,
}
