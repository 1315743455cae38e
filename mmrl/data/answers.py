"""What the training rows tell of their answers: how to ask for one, and how long it may be."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from statistics import fmean

from mmrl.data.labels import demonstrated_turns
from mmrl.grouping import grouped
from mmrl.rewards.verifiers import VERIFIERS
from mmrl.rewards.verifiers.prompt_cues import Cue, Question
from mmrl.types import Task
from mmrl.values import as_text

_USUAL = 0.2  # the share of a source's prompts from which a wording is an instruction, and no accident of one question
_MOST_CLASSES, _LEAST_OF_A_CLASS, _MOST_WORDS = 12, 5, 4
_SURE_TOKENS, _MOST_TOKENS = 512, 2048
_WORDS = ("match", "relaxed", "anls", "vqa", "number", "choice")  # the verifiers whose labels can be short phrases
_REASONING = re.compile(
    r"<think>|\bstep[- ]by[- ]step\b|\b(?:reasoning|explain|explanation|justify|final answer|show your work\w*)\b"
    r"|(?:^|[.:?!] )(?:please |let's )?(?:think|reason)\b|\bfirst\b[^?]*\bthen (?:give|answer|say|state|write)\b",
    re.I | re.M,
)
_NEGATED = re.compile(r"\b(?:no|not|don't|never|without)\b[^.?!\n]*|\bonly (?:the|your) final answer", re.I)
_TAGS = re.compile(r"<answer>|\\boxed")
_FORM = re.compile(r"\b(?:answer|respond|reply|output|json|format|give only|(?:one|single)[- ]word|yes or no)\b", re.I)


def asks_for_reasoning(tasks: Sequence[Task]) -> bool:
    """Whether the prompts of a source, or a reward `format`, want more than an answer."""
    if any(task.settings.has_think_format for task in tasks):
        return True
    return _is_usual(tasks, lambda text: "<think>" in text or _REASONING.search(_NEGATED.sub("", text)))


def asks_for_tags(tasks: Sequence[Task]) -> bool:
    return _is_usual(tasks, _TAGS.search)


def are_plain(tasks: Sequence[Task]) -> bool:
    """Whether the bare label is the best response to each, as far as the recipe and the prompts tell."""
    return all(map(_has_a_verified_label, tasks)) and not (asks_for_reasoning(tasks) or asks_for_tags(tasks))


def instruction(tasks: Sequence[Task]) -> str | None:
    """A sentence that asks for answers like these tasks' labels. None unless those are short, and no prompt says so."""
    if not (tasks and are_plain(tasks)) or _is_usual(tasks, _FORM.search):
        return None
    verifiers, labels = {verifier_name(task) for task in tasks}, [_label(task) for task in tasks]
    if verifiers == {"choice"} and all(Question(task.turns).says(Cue.OPTIONS) for task in tasks):
        return "Answer with the option's letter."
    if not verifiers <= set(_WORDS) or fmean(len(label.split()) > _MOST_WORDS for label in labels) > 0.05:
        return None
    if verifiers == {"number"}:
        return "Answer with a number."
    if (counts := Counter(map(str.lower, labels))).keys() == {"yes", "no"}:
        return "Answer yes or no."
    classes = sorted({label.lower(): label for label in reversed(labels)}.values(), key=str.lower)
    is_closed = 1 < len(classes) <= _MOST_CLASSES and min(counts.values()) >= _LEAST_OF_A_CLASS
    is_one_question = len({task.prompt.text for task in tasks}) == 1
    is_readable = all(re.fullmatch(r"[\w -]+", label) for label in classes)  # as a list, and in a template
    if is_closed and is_one_question and is_readable and not all(map(Question(tasks[0].turns).mentions, classes)):
        return f"Answer with one of: {', '.join(classes)}."
    return "Answer the question using a single word or phrase."


def tokens_needed(task: Task) -> int:
    """Room for the label and the demonstration, whatever the tokenizer.

    No token is shorter than a byte, and those of a long text have two on average. Boxes grow in a model's own syntax.
    """
    texts = [*demonstrated_turns(task), _label(task)]
    size = max(len(text.encode(errors="replace")) for text in texts) * (2 if task.spatial else 1)
    return min(_MOST_TOKENS, (min(size, max(_SURE_TOKENS, size // 2)) // 8 + 2) * 8)


def _has_a_verified_label(task: Task) -> bool:
    rewards = [own.name for own in task.settings.rewards]
    is_verified = rewards[0] in ("verifier", *VERIFIERS) and not any(":" in own or own == "format" for own in rewards)
    is_bare = task.answer is not None and not (task.demonstration or task.reply_start)
    return is_verified and is_bare and task.is_single_step and not task.settings.tools.use


def _is_usual(tasks: Sequence[Task], says: Callable[[str], object]) -> bool:
    """Whether enough of the prompts of any one source, as any one stage poses them, say it."""
    sources = grouped(tasks, lambda task: (task.source, task.settings.prompt_template, task.settings.system_prompt))
    return any(fmean(bool(says(Question(task.turns).text)) for task in own) > _USUAL for own in sources.values())


def verifier_name(task: Task) -> str | None:
    """The verifier that the first reward names, or else the task's own."""
    return main if (main := task.settings.rewards[0].name) in VERIFIERS else task.verifier


def _label(task: Task) -> str:
    if task.answer is None:
        return ""
    try:
        return VERIFIERS[verifier_name(task) or ""].write(task.answer)
    except (KeyError, ValueError):  # the preflight names the row, unless only the user's reward reads it
        return as_text(task.answer)
