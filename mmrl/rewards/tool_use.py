"""Rewards for how tools were used."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from statistics import fmean

from mmrl.errors import InputError
from mmrl.modalities.video.timeline import Timeline
from mmrl.rewards.functions import Failure, Outcome, Score
from mmrl.rewards.verifiers.labels import column_of, decoded, numbers_in
from mmrl.rewards.verifiers.spatial import box_iou
from mmrl.rewards.verifiers.temporal import span_iou
from mmrl.types import Context, Episode, Observation, Task, Text

Ask = Callable[[Sequence[Task]], list[Episode]]
"""Has the policy answer each task greedily."""
Judge = Callable[[Sequence[Episode], float | None], list[Outcome]]
_MAY_ABSTAIN = "\nIf what is shown does not tell, say: I don't know."


def tool_success(episode: Episode) -> float:
    """1 for a right answer after a call that worked. Rewarded for calls alone, a policy would only call."""
    return float(episode.solved and any(not step.invalid for step in episode.calls))


def tool_cost(episode: Episode) -> float:
    """Minus one for each call, also for one that failed. The weight is the price."""
    return float(-len(episode.calls))


def tool_validity(episode: Episode) -> float:
    """The share of the calls that worked, or 0 with none (ARTIST, Singh et al. 2025)."""
    return fmean([not step.invalid for step in episode.calls] or [0])


def tool_variety(episode: Episode) -> float:
    """1 for a right answer after calls of two different tools that worked (Tool-Star, Dong et al. 2025)."""
    used = {step.action.command.name for step in episode.calls if step.action.command and not step.invalid}
    return float(episode.solved and len(used) > 1)


def retool(episode: Episode) -> float:
    """A penalty for a wrong answer, which the first four calls lessen (ReTool, Feng et al. 2025)."""
    return 0.0 if episode.solved else min(-0.6, -1 + 0.1 * len(episode.calls))


def ikea(episode: Episode) -> float:
    """Favours a right answer with few calls, and a wrong one that at least searched (IKEA, Huang et al. 2025)."""
    if episode.solved:
        return 0.2 * max(0, episode.task.settings.tools.max_calls - len(episode.calls))
    return -1.0 if episode.unparsable or not episode.response.strip() else 0.05 * bool(episode.calls)


def evidence(episode: Episode) -> float | None:
    """The best IoU between the row's `evidence` and a box or span that a tool was called on. Of several, the mean."""
    if not (labels := all_evidence(episode.task)):
        return None
    named = {tool.name: tool.arguments_for(labels[0]) for tool in episode.task.tools}
    looked = episode.steps[:-1]  # the policy never sees the result of its last step
    calls = [step.action.command for step in looked if step.action.command and not step.invalid]
    seen = [numbers_in(call[name]) for call in calls for name in named[call.name] if name in call.arguments]
    iou = box_iou if len(labels[0]) == 4 else span_iou
    return fmean(max((iou(own, label) for own in seen if len(own) == len(label)), default=0.0) for label in labels)


def evidence_purity(episode: Episode) -> float | None:
    """For a right answer, the share of the distinct frames from its calls that show the evidence, after EARL."""
    if not (spans := evidence_spans(episode.task)):
        return None
    in_prompt = sum(len(set(media.times)) for media in episode.steps[0].context.media)
    if not (episode.solved and (times := set(episode.frame_times[in_prompt:]))):
        return 0.0
    timeline = Timeline.of(episode.task.videos[0])
    return fmean(any(timeline.shown_since(start) <= time <= end for start, end in spans) for time in times)


TOOL_REWARDS: dict[str, Callable[..., float | None]] = {
    own.__name__: own
    for own in (tool_success, tool_cost, tool_validity, tool_variety, retool, ikea, evidence, evidence_purity)
}


def evidence_spans(task: Task) -> list[tuple[float, ...]]:
    """The spans of the row's `evidence` that a tool could show."""
    return [span for span in all_evidence(task) if len(span) == 2] if task.tools and task.videos else []


def evidence_of(task: Task) -> tuple[float, ...]:
    """The row's `evidence` as a box or its first span. It is empty if the row has none, or has a quotation there."""
    return next(iter(all_evidence(task)), ())


def all_evidence(task: Task) -> list[tuple[float, ...]]:
    """The row's `evidence`: a box, or one or more spans of its video."""
    written = column_of(task, "evidence")
    if written is None or not re.fullmatch(r"[][(), '\"]*+[-.\d][][(), '\"\d.eE+-]*", str(written)):
        return []
    value = decoded(written)
    are_spans = task.videos and isinstance(value, list | tuple) and all(len(numbers_in(own)) == 2 for own in value)
    labels = list(map(numbers_in, value if are_spans else [value]))
    for label in labels:
        half = len(label) // 2
        if len(label) not in (2, 4) or any(low >= high for low, high in zip(label[:half], label[half:], strict=True)):
            raise InputError(
                f"`evidence` is {written!r:.60}. Give [x1, y1, x2, y2] in pixels, or [start, end] in seconds, or a "
                "list of such spans."
            )
    return labels


class SelfVerification:
    """TimeSearch-R's test that the calls found enough: the policy answers again, from only what they returned."""

    name = "self_verification"
    ask: Ask | None = None  # there is none while rewards are tried without a model
    judge: Judge | None = None  # the first reward

    def check(self, task: Task) -> None:
        return

    def score(self, episodes: Sequence[Episode], progress: float | None) -> list[Outcome]:
        tasks = {e.steps[-1].context: task for e in episodes if (e.score or 0) > 0 and (task := _asked_again(e))}
        again: dict[Context, Outcome] = {}
        if tasks and self.ask and self.judge:
            answers = self.ask(list(tasks.values()))
            judged = zip(tasks, answers, self.judge(answers, progress), strict=True)
            again = {context: Failure(answer.fault) if answer.fault else outcome for context, answer, outcome in judged}
        outcomes = (again.get(episode.steps[-1].context, Score(0.0)) for episode in episodes)
        return [
            Score(_capped(episode.score) * _capped(outcome.value)) if isinstance(outcome, Score) else outcome
            for episode, outcome in zip(episodes, outcomes, strict=True)
        ]


def _asked_again(episode: Episode) -> Task | None:
    task, turns = episode.task, episode.steps[-1].context.turns
    results = [turn for turn in turns[len(task.turns) :] if isinstance(turn, Observation)]
    if not (found := [part for turn in results for part in turn.parts if not isinstance(part, Text)]):
        return None
    prompt = Observation((*found, Text(task.prompt.text + _MAY_ABSTAIN)))
    return replace(task, prompt=prompt, history=tuple(t for t in task.history if t.role == "system"), tools=())


def _capped(score: float | None) -> float:
    return 1.0 if (score or 0) > 0.5 else max(0.0, score or 0)
