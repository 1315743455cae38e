"""Tasks and episodes as the JSON that a run folder keeps."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from mmrl.types import Command, Episode, Given, Group, Script, Step, Task


def describe_task(task: Task) -> dict[str, Any]:
    return {
        "id": task.id,
        "row": task.name,
        "source": task.source,
        "prompt": task.prompt.text,
        "images": [str(image.source) if isinstance(image.source, Path) else None for image in task.images],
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
        "unparsable": episode.unparsable,
        "fault": episode.fault,
        **({} if episode.task.env == "question" else {"steps": list(map(_describe_step, episode.steps))}),
    }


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


def describe_group(group: Group) -> dict[str, Any]:
    written = {"demonstration": group.demonstration, "rejected": [group.rejected] if group.rejected else []}
    return {
        **describe_task(group.task),
        **{name: "\n".join(step.action.text for step in steps).strip() for name, steps in written.items() if steps},
        "episodes": [describe_episode(episode) for episode in group.episodes],
    }
