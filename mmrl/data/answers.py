"""What the training rows tell of their answers: how to ask for one, and how long it may be."""

import re
from collections import Counter
from collections.abc import Sequence

from mmrl.data.labels import demonstrated_turns
from mmrl.rewards.verifiers import VERIFIERS
from mmrl.rewards.verifiers.prompt_cues import Question
from mmrl.types import Task
from mmrl.values import as_text

_LEAST_TOKENS, _OPEN_TOKENS, _REASONING_TOKENS = 16, 64, 512
_MOST_CLASSES, _LEAST_OF_A_CLASS, _MOST_WORDS = 12, 5, 4
_WORDS = ("match", "relaxed", "anls", "vqa", "number")  # the verifiers whose labels can be short phrases
_REASONING = re.compile(
    r"<think>|\bstep[- ]by[- ]step\b|\b(?:reasoning|explain|justify)\b|\bthink (?:first|about)", re.I
)
_TAGS = re.compile(r"<answer>|\\boxed")
_FORM = re.compile(r"\b(?:answer|respond|reply|output|json|format|(?:one|single)[- ]word|yes or no)\b", re.I)


def asks_for_reasoning(task: Task) -> bool:
    """Whether its prompt or its reward `format` wants more than an answer."""
    styles = (own.options.get("style", "think_answer") for own in task.settings.rewards if own.name == "format")
    return any(str(style).startswith("think_") for style in styles) or bool(_REASONING.search(_asked(task)))


def asks_for_tags(task: Task) -> bool:
    return bool(_TAGS.search(_asked(task)))


def instruction(tasks: Sequence[Task]) -> str | None:
    """A sentence that asks for answers like these tasks' labels.

    None unless all are questions whose short labels alone decide the score, and none says how to answer.
    """
    if not tasks or not all(_is_plain(task) and not _says_how(task) for task in tasks):
        return None
    if (verifiers := {_verifier(task) for task in tasks}) == {"choice"}:
        return "Answer with the option's letter."
    labels = [_label(task) for task in tasks]
    if not verifiers <= set(_WORDS) or 20 * sum(len(label.split()) > _MOST_WORDS for label in labels) > len(labels):
        return None
    if verifiers == {"number"}:
        return "Answer with a number."
    if {label.lower() for label in labels} == {"yes", "no"}:
        return "Answer yes or no."
    counts, questions = Counter(labels), {task.prompt.text for task in tasks}
    is_closed = len(questions) == 1 and 1 < len(counts) <= _MOST_CLASSES and min(counts.values()) >= _LEAST_OF_A_CLASS
    if is_closed and all(re.fullmatch(r"[\w -]+", label) for label in counts):  # or the list could be misread
        is_listed = all(map(Question(tasks[0].turns).mentions, counts))
        if not is_listed:
            return f"Answer with one of: {', '.join(sorted(counts))}."
    return "Answer the question using a single word or phrase."


def token_limit(tasks: Sequence[Task]) -> int:
    """A limit on responses that every label and demonstration fits in, whatever the tokenizer."""
    return max(map(_tokens, tasks), default=_OPEN_TOKENS)


def _tokens(task: Task) -> int:
    # No token is shorter than a byte. Boxes grow when they are written in the model's own syntax.
    texts = [*demonstrated_turns(task.demonstration), _label(task)]
    longest = max(len(text.encode(errors="replace")) for text in texts) * (2 if task.spatial else 1)
    least = _REASONING_TOKENS if asks_for_reasoning(task) else _LEAST_TOKENS if _is_plain(task) else _OPEN_TOKENS
    return max(least, (longest // 8 + 2) * 8)


def _is_plain(task: Task) -> bool:
    """Whether the bare label is the best response, as far as the recipe tells."""
    rewards = [own.name for own in task.settings.rewards]
    is_verified = rewards[0] in ("verifier", *VERIFIERS) and not any(":" in own or own == "format" for own in rewards)
    is_bare = task.answer is not None and not (task.demonstration or task.reply_start or asks_for_tags(task))
    return is_verified and is_bare and task.is_single_step and not task.settings.tools.use


def _says_how(task: Task) -> bool:
    return asks_for_reasoning(task) or bool(_FORM.search(_asked(task)))


def _asked(task: Task) -> str:
    return Question(task.turns).text


def _verifier(task: Task) -> str | None:
    return main if (main := task.settings.rewards[0].name) in VERIFIERS else task.verifier


def _label(task: Task) -> str:
    if task.answer is None:
        return ""
    try:
        return VERIFIERS[_verifier(task) or ""].write(task.answer)
    except (KeyError, ValueError):  # the preflight names the row, unless only the user's reward reads it
        return as_text(task.answer)
