"""Finds how a reward wants a plain answer written: bare, in \\boxed{}, in tags, after "Answer:" and so on."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from mmrl.rewards.entries import VerifierReward
from mmrl.rewards.judging.reward import JudgeReward
from mmrl.rewards.scoring import Scorer
from mmrl.seeds import sample
from mmrl.types import Episode, Task

_TRIED_TASKS = 4
_MOST_FOUND = 6  # forms taken from prompts, and again from examples
_THOUGHT = "<think>Let me look.</think>"
_TAG = re.compile(r"<([A-Za-z][\w-]{0,30})>")
_JSON_KEY = re.compile(r'\{\s*+"([^"\n]{1,40})"\s*+:')
_QUOTED_LEAD = re.compile(r"""["'`]([A-Za-z][\w ]{0,30}[:=] ?)""")


@dataclass(frozen=True)
class Form:
    """Writes a plain answer between two fixed texts."""

    before: str = ""
    after: str = ""
    quoted: bool = False  # as a JSON string

    def __call__(self, answer: str) -> str:
        return self.before + (json.dumps(answer, ensure_ascii=False) if self.quoted else answer) + self.after


_USUAL = (
    Form(),
    Form("<answer>", "</answer>"),
    Form("\\boxed{", "}"),
    Form(f"{_THOUGHT}<answer>", "</answer>"),
    Form("<think>\nLet me look.\n</think>\n<answer>\n", "\n</answer>"),
    Form(f"{_THOUGHT} \\boxed{{", "}"),
    Form(f"{_THOUGHT}<answer>\\boxed{{", "}</answer>"),
    Form(_THOUGHT),
    Form("Answer: "),
    Form("ANSWER: "),
    Form("Final answer: "),
    Form("Final Answer: "),
    Form("The answer is "),
    Form("The answer is ", "."),
    Form("#### "),
    Form('{"answer": ', "}", quoted=True),
    Form('{"answer": ', "}"),
    Form('```json\n{"answer": ', "}\n```", quoted=True),
)


def best_form(
    scorer: Scorer, tasks: Sequence[Task], examples: Sequence[Episode] = (), reward: str | None = None
) -> Callable[[str], str]:
    """The form in which right answers score highest under `reward`, by default the main one.

    It tries the usual forms, those that the prompts ask for, and those in which the rows' demonstrations and the
    responses of `examples` hold their labels. Of equals it takes the plainest.
    """
    labelled = [task for task in tasks if task.answer is not None and not task.has_env]
    if isinstance(scorer.rewards[reward or scorer.main], VerifierReward | JudgeReward) or not labelled:  # they read any
        return Form()
    tried = {task: scorer.right_answer(task) for task in sample(labelled, _TRIED_TASKS, "forms")}
    shown = [(episode.task, episode.response) for episode in examples if episode.task.answer is not None]
    shown.sort(key=lambda pair: len(pair[1]))
    shown += [(task, task.demonstration) for task in labelled if task.demonstration]
    wrappings = (form for task, text in shown if (form := _wrapping(scorer.right_answer(task), text)))
    asked = (form for task in tried for form in _asked_for(task))
    forms = dict.fromkeys([*_USUAL, *_first_distinct(asked), *_first_distinct(wrappings)])

    def total(form: Form) -> tuple[int, float]:
        scores = scorer.try_responses([(task, form(label)) for task, label in tried.items()], reward)
        values = [score for score in scores if score is not None]
        return bool(values), sum(values)

    return max(forms, key=total)


def _first_distinct(forms: Iterator[Form]) -> list[Form]:
    return list(dict.fromkeys(islice(forms, 1000)))[:_MOST_FOUND]


def _wrapping(label: str, response: str) -> Form | None:
    """The form around the last mention of the label in a response."""
    mentions = list(re.finditer(rf"(?<![A-Za-z\d]){re.escape(label)}(?![A-Za-z\d])", response, re.I))
    return Form(response[: mentions[-1].start()], response[mentions[-1].end() :]) if mentions else None


def _asked_for(task: Task) -> Iterator[Form]:
    """Forms that a prompt spells out: pairs of tags, a JSON key, or a quoted lead such as "Result: "."""
    text = "\n".join(turn.text for turn in task.turns)
    if tags := [tag for tag in dict.fromkeys(_TAG.findall(text)) if f"</{tag}>" in text]:
        *working, last = tags
        yield Form("".join(f"<{tag}>Let me look.</{tag}>" for tag in working) + f"<{last}>", f"</{last}>")
        yield Form(f"<{last}>", f"</{last}>")
    for key in _JSON_KEY.findall(text):
        yield Form(f'{{"{key}": ', "}", quoted=True)
    for lead in _QUOTED_LEAD.findall(text):
        yield Form(lead)
