"""The plain values that are sent to a logger's process."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from mmrl.modalities.image import png_bytes
from mmrl.runs.pictures import latest_view
from mmrl.runs.privacy import shareable_text
from mmrl.types import Episode, Group

_GROUPS, _ROLLOUTS, _VIDEOS = 4, 8, 4
_SIDE, _CHARACTERS = 384, 2000


class Rollouts(NamedTuple):
    """A group's prompt, image and responses, as a logger shows them."""

    prompt: str
    answer: str
    png: bytes | None
    responses: list[tuple[str, float]]  # each with its reward


class Entry(NamedTuple):
    """The metrics, samples and videos that are logged at one step."""

    step: int
    numbers: Mapping[str, float]
    samples: Sequence[Rollouts] = ()
    videos: Sequence[Path] = ()


def step_entry(metrics: Mapping[str, Any], groups: Sequence[Group]) -> Entry:
    numbers = {f"train/{name}": value for name, value in _numbers(metrics).items() if name != "step"}
    return Entry(metrics["step"], numbers, list(map(_rollouts, [g for g in groups if g.scored][:_GROUPS])))


def evaluation_entry(step: int, result: Mapping[str, Any], saved: Path | None = None) -> Entry:
    kind = "eval" if result["split"] == "test" else result["split"]
    numbers = _numbers(result)
    numbers |= {f"source/{shareable_text(name)}": own["score"] for name, own in result["by_source"].items()}
    numbers |= {f"pass@{k}": rate for k, rate in result.get("pass_at_k", {}).items()}
    videos = sorted(saved.glob("videos/*.mp4"))[:_VIDEOS] if saved else []
    return Entry(step, {f"{kind}/{name}": value for name, value in numbers.items()}, videos=videos)


def _numbers(values: Mapping[str, Any]) -> dict[str, float]:
    return {shareable_text(name): value for name, value in values.items() if isinstance(value, int | float)}


def _rollouts(group: Group) -> Rollouts:
    task, episodes = group.task, group.scored[:_ROLLOUTS]
    if image := latest_view(episodes[0].steps[0].context):
        image.thumbnail((_SIDE, _SIDE))
    answer = "" if task.answer is None else str(task.answer)
    responses = [(_clean(_said(episode)), episode.reward) for episode in episodes]
    return Rollouts(_clean(task.prompt.text), _clean(answer), png_bytes(image) if image else None, responses)


def _said(episode: Episode) -> str:
    texts = [step.action.text for step in episode.steps]
    return "\n".join(texts) if any(texts) else f"({len(texts)} actions, {episode.ending})"


def _clean(text: str) -> str:
    return shareable_text(text)[:_CHARACTERS].encode(errors="replace").decode()
