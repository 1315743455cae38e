"""Built-in rewards that are no verifiers: an environment's outcome, and shaping of format, length and reasoning."""

import zlib
from collections.abc import Callable, Mapping, Sequence
from itertools import islice
from typing import Any

from mmrl.config.tasks import NO_REWARD
from mmrl.errors import InputError
from mmrl.rewards.abstention import ABSTENTION, abstention
from mmrl.rewards.functions import reward
from mmrl.rewards.parsing.formats import well_formed
from mmrl.rewards.step_rules import RECORDING_SCORES
from mmrl.rewards.tool_use import TOOL_REWARDS
from mmrl.rewards.verifiers.labels import column_of, decoded, numbers_in
from mmrl.rewards.verifiers.semantic import ENCODER, similarities_of
from mmrl.syntax.thoughts import split_thought
from mmrl.types import Ending, Episode, Task

RETURN = "return"


def success(episode: Episode) -> float:
    return float(episode.ending is Ending.SUCCESS)


def episode_return(episode: Episode) -> float:
    return sum(step.reward for step in episode.steps)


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


def difficulty(episode: Episode, *, levels: Mapping[Any, float] | None = None) -> float | None:
    """Added to the score, this multiplies it by RewardMap's weight for the row's `difficulty`."""
    weight = difficulty_of(episode.task, levels)
    return None if weight is None or episode.score is None else (weight - 1) * episode.score


def difficulty_of(task: Task, levels: Mapping[Any, float] | None = None) -> float | None:
    """The row's `difficulty` as a weight: that of the level which it names, or without `levels` the number itself."""
    if (written := column_of(task, "difficulty")) is None:
        return None
    named = {str(level): weight for level, weight in (levels or {}).items()}
    weight = numbers_in([named.get(str(written).removesuffix(".0")) if levels else written])
    if not weight or weight[0] <= 0:
        raise InputError(
            f"`difficulty` is {written!r:.60}. Give a number above 0, or name one for it in the reward's options, as "
            "in levels: {easy: 1, hard: 1.5}."
        )
    return weight[0]


@reward(batched=True)
def reasoning(episodes: Sequence[Episode], *, model: str = ENCODER, text_weight: float = 0.5) -> list[float | None]:
    """The similarity of the policy's reasoning to the nearest of the row's `reasonings`, after GRiP (Wei et al. 2025).

    Its reasoning is each turn's thought, or all of a turn that marks none.
    """
    pairs = [[(_reasoned(episode), reference) for reference in reasonings_of(episode.task)] for episode in episodes]
    scores = iter(similarities_of([pair for own in pairs for pair in own], model, text_weight))
    return [max(islice(scores, len(own)), default=None) for own in pairs]


def reasonings_of(task: Task) -> list[str]:
    """The row's reference reasonings, without any <think> tags."""
    written = decoded(column_of(task, "reasonings"))
    texts = [] if written is None else written if isinstance(written, list | tuple) else [written]
    if not all(isinstance(text, str) and text.strip() for text in texts):
        raise InputError(f"`reasonings` is {written!r:.60}. Give a text or a list of texts, none empty.")
    return list(map(_thought, texts))


def _reasoned(episode: Episode) -> str:
    turns = [*(step.action.text for step in episode.steps[:-1]), episode.response]
    return " ".join(step.action.thought or _thought(text) for step, text in zip(episode.steps, turns, strict=True))


def _thought(text: str) -> str:
    thought, said = split_thought(text)
    return said if thought is None else thought


def noise(response: str) -> float:
    """A hash of the response, in [0, 1). As a control, it shows what training gains with no signal at all."""
    return zlib.crc32(response.encode()) / 2**32


# The built-in rewards that are plain functions: all but the verifiers, judge and self_verification.
BUILT_IN_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "success": success,
    RETURN: episode_return,
    **RECORDING_SCORES,
    "format": format_reward,
    "overlong": overlong,
    "laser": laser,
    ABSTENTION: abstention,
    "difficulty": difficulty,
    "reasoning": reasoning,
    "noise": noise,
    NO_REWARD: lambda response: 0.0,
    **TOOL_REWARDS,
}
