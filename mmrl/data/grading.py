"""`data.responses`: turns each response to a row into a task of grading it, on which a reward model is trained."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from mmrl.columns import Row
from mmrl.config.data import SourceConfig
from mmrl.data.fingerprints import content_keys
from mmrl.data.layouts import LAYOUTS
from mmrl.data.media import refuse_unsaved_media
from mmrl.data.readers import read_records
from mmrl.data.readers.records import Record
from mmrl.errors import InputError, Problem
from mmrl.grouping import grouped
from mmrl.rewards.judging.prompts import FRAME_QUESTIONS, frame_prompt, verdict_prompt, visible_response
from mmrl.rewards.judging.verdicts import NO, YES
from mmrl.rewards.known_responses import Known, flag_in, is_right, label_pair, responses_in
from mmrl.types import Episode, Observation, Task
from mmrl.values import as_text, whole_text

_LABEL_KEYS = [key for layout in LAYOUTS.values() for key in layout.labels]
_IN_A_RUN = ("rollouts/step_*.jsonl", "evals/step_*/predictions.jsonl", "validation/step_*/predictions.jsonl")
Saved = Mapping[str, Sequence[Record]]  # by the id of their task


def grading_tasks(tasks: Sequence[Task], source: SourceConfig) -> tuple[list[Task], list[Problem], str]:
    """A Yes-or-No task for each distinct response, the problems of rows that give none, and a note for the user."""
    if source.responses in FRAME_QUESTIONS:
        return _frame_tasks(tasks, source)
    saved = None if source.responses in ("rows", "labels") else _saved(Path(str(source.responses)), source.encoding)
    if source.responses == "rows" and "answer" not in source.columns:
        tasks = [task if has_label(task) else replace(task, answer=None) for task in tasks]
    labelled = grouped((task for task in tasks if task.answer is not None), lambda task: task.source)
    graded, problems = [], []
    for task in tasks:
        try:
            if task.has_env:
                raise InputError("a reward model is trained on responses to questions. Unset env or data.responses.")
            if saved is not None:
                known = list(_saved_responses(task, saved))
            else:
                known = label_pair(task, labelled.get(task.source, [])) if source.responses == "labels" else _own(task)
            graded += _graded(task, known)
        except InputError as error:
            problems.append(task.problem(error))
    counts, rows = Counter(task.answer for task in graded), len({task.origin for task in graded})
    note = f"{rows:,} of {len(tasks):,} rows give {counts[YES]:,} good and {counts[NO]:,} bad responses to grade"
    if len(counts) < 2 and not problems:
        remedy = "Give both kinds" if graded or saved is None else "Name the rows from which data.responses was made"
        problems.append(Problem(f"{source.title}: {note}. {remedy}."))
    return graded, problems, note


def _frame_tasks(tasks: Sequence[Task], source: SourceConfig) -> tuple[list[Task], list[Problem], str]:
    """Each row is a frame, with its label in the column of the grading's name. One that is blank is left out."""
    grading, graded, problems = str(source.responses), [], []
    for task in tasks:
        if (row := Row(task.columns)).get(grading) is None:
            continue
        try:
            if task.has_env or not task.images:
                raise InputError("a frame needs `images`, and no env.")
            prompt, episode = frame_prompt(grading, task.prompt.text, task.images), row.get("episode")
            group = task.group or (None if episode is None else f"{task.source}/{as_text(episode)}")
            graded.append(_asking(task, prompt, flag_in(row, grading), group))
        except InputError as error:
            problems.append(task.problem(error))
    counts = Counter(task.answer for task in graded)
    note = f"{counts[YES]:,} frames show {grading}, and {counts[NO]:,} do not"
    if len(counts) < 2 and not problems:
        problems.append(Problem(f"{source.title}: {note}. Give both kinds in the column `{grading}`."))
    return graded, problems, note


def has_label(task: Task) -> bool:
    """Whether it has an answer apart from its row's response, which some layouts take for one, right or wrong."""
    row = Row(task.columns)
    return task.answer is not None and bool(row.first(_LABEL_KEYS) or not row.first(("response", "completion")))


def _own(task: Task) -> list[Known]:
    refuse_unsaved_media(Row(task.columns), task.media)
    known = list(responses_in(task.columns))
    if not (known or "response" in task.columns or "episodes" in task.columns):  # an empty one teaches nothing
        raise InputError(
            "there is no response to grade. Give `chosen` and `rejected`, or `response` and `correct`. Or set "
            "data.responses to `labels`, or to a run or a file of saved responses."
        )
    return known


def _saved(path: Path, encoding: str | None) -> Saved:
    files = sorted(file for pattern in _IN_A_RUN for file in path.glob(pattern)) if path.is_dir() else [path]
    if not (files and files[0].is_file()):
        raise InputError(f"data.responses: {path} has no saved responses. Give `rows`, `labels`, a run or a file.")
    records = []
    for item in (item for file in files if file.stat().st_size for item in read_records(str(file), encoding=encoding)):
        if isinstance(item, Record):
            records.append(item)
        elif item.level == "error":
            raise InputError(f"data.responses: {item.message}")
    # A run numbers an id that two of its sources have.
    return grouped(records, lambda record: as_text(Row(record.fields).get("id")).partition("#")[0])


def _saved_responses(task: Task, saved: Saved) -> Iterator[Known]:
    for record in saved.get(task.id.partition("#")[0], ()):
        line: Mapping[str, Any] = record.fields
        if isinstance(line.get("row"), str) and line["row"].rpartition("/")[2] != task.name.rpartition("/")[2]:
            continue  # a row of another file
        is_other_label = line.get("answer") is not None and as_text(line["answer"]) != as_text(task.answer)
        if is_other_label and task.answer is not None:
            raise InputError(
                f"{record.origin} was saved for the answer {line['answer']!r:.60}, and this row has another. "
                "Give the rows as they were, and responses from a run without data.augment."
            )
        yield from responses_in(line)


def _graded(task: Task, known: Sequence[Known]) -> list[Task]:
    verdicts: dict[str, bool] = {}
    for text, is_good in dict.fromkeys(known):
        if is_good is None and task.answer is None:
            raise InputError("nothing says whether its response is right. Add `correct`, or an `answer` to verify.")
        if shown := visible_response(Episode.written(task, whole_text(text))):
            verdicts.setdefault(shown, is_right(task, text) if is_good is None else is_good)
    if len(verdicts) < 2 and Row(task.columns).first(["chosen"]) and len(known) == 2:
        raise InputError("`chosen` and `rejected` are the same, or one is empty, outside their thoughts. Remove it.")
    # Rows without media share a unit by their text, in which the responses differ.
    group = task.group or (None if task.media else content_keys(task)[0])
    return [
        replace(_asking(task, verdict_prompt(task, text), is_good, group), id=f"{task.id}/{number}")
        for number, (text, is_good) in enumerate(verdicts.items(), start=1)
    ]


def _asking(task: Task, prompt: Observation, is_yes: bool, group: str | None) -> Task:
    plain = replace(task, history=(), demonstration=None, written_answer=None, reply_start="", group=group)
    return replace(plain, prompt=prompt, answer=YES if is_yes else NO, verifier="match", spatial=False)
