"""Tasks and episodes as the JSON that a run folder keeps."""

from collections.abc import Mapping
from statistics import fmean
from typing import Any

import numpy as np

from mmrl.modalities import modality_of
from mmrl.types import Action, Command, Ending, Episode, Given, Group, Image, Script, Step, Task


def identify(task: Task) -> dict[str, Any]:
    """The fields that pair a task's predictions, and group them in intervals."""
    return {"id": task.id, "source": task.source, "unit": task.unit}


def describe_task(task: Task) -> dict[str, Any]:
    return {
        **identify(task),
        "row": task.name,
        "prompt": task.prompt.text,
        **_describe_media(task),
        "answer": task.answer,
        "verifier": task.verifier,
    }


def describe_episode(episode: Episode) -> dict[str, Any]:
    return {
        "response": episode.response,
        **({"written": episode.steps[-1].action.text} if episode.steps and episode.task.spatial else {}),
        "tokens": episode.tokens,
        "reward": episode.reward,
        "scores": episode.scores,
        "ending": episode.ending,
        **({"solved": True} if episode.solved and episode.ending is not Ending.SUCCESS else {}),
        "unparsable": episode.unparsable,
        "fault": episode.fault,
        **({} if episode.task.is_single_step else {"steps": list(map(_describe_step, episode.steps))}),
        **({"results": _tool_results(episode)} if episode.task.tools else {}),
        **({"frame_times": episode.frame_times} if episode.frame_times else {}),
    }


def _describe_media(task: Task) -> dict[str, list[Any]]:
    media: dict[str, list[Any]] = {"images": []}
    for part in task.media:
        column = "images" if isinstance(part, Image) else modality_of(part).columns[0]
        media.setdefault(column, []).append(modality_of(part).describe(part))
    return media


def _tool_results(episode: Episode) -> list[str]:
    turns = [step.context.turns[-1] for step in episode.steps[1:] if step.context.turns]
    return [turn.text for turn in turns]


def _describe_step(step: Step) -> dict[str, Any]:
    command, controls = step.action.command, step.action.controls
    return {
        "written": step.action.text,
        **({} if controls is None else {"moves": controls[: step.parts[0]].astype(float).round(4).tolist()}),
        "command": command and {"name": command.name, "arguments": dict(command.arguments)},
        "reward": step.reward,
        "invalid": step.invalid,
        "corrected": step.corrected,
    }


def saved_script(episode: Mapping[str, Any]) -> Script:
    """The actions that were carried out in what `describe_episode` wrote."""

    def action(step: Mapping[str, Any]) -> Given:
        if "moves" in step:
            return np.array(step["moves"], np.float32)
        return Command(**step["command"]) if step["command"] else str(step["written"])

    return [action(step) for step in episode["steps"] if not step["invalid"]]


def describe_group(group: Group, advantages: Mapping[Action, float]) -> dict[str, Any]:
    written = {"demonstration": group.demonstration, "rejected": [group.rejected] if group.rejected else []}
    return {
        **describe_task(group.task),
        **{name: "\n".join(step.action.text for step in steps).strip() for name, steps in written.items() if steps},
        "episodes": [_with_advantages(episode, advantages) for episode in group.episodes],
    }


def _with_advantages(episode: Episode, advantages: Mapping[Action, float]) -> dict[str, Any]:
    """The episode's record with the mean of its steps' advantages, or null if nothing was trained on."""
    record, own = describe_episode(episode), [advantages.get(step.action) for step in episode.steps]
    known = [value for value in own if value is not None]
    if len(set(known)) > 1:
        for step, value in zip(record["steps"], own, strict=True):
            step["advantage"] = value and round(value, 6)
    return {**record, "advantage": round(fmean(known), 6) if known else None}
